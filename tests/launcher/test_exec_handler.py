"""A host program that fails before exec reports the cause on the caller's stderr."""

import os

import pytest
from easybuild.easyblocks.generic._ebtorch.launcher import processes
from easybuild.easyblocks.generic._ebtorch.launcher.host import exec_handler
from easybuild.easyblocks.generic._ebtorch.launcher.ipc import messages, process_proxy
from easybuild.easyblocks.generic._ebtorch.model.invocation import HostAccess

from support import launcher


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("module", "function_name"), [(processes, "set_limits"), (process_proxy, "renumber_descriptors")]
)
def test_an_exception_before_exec_is_reported(module, function_name, monkeypatch, tmp_path):
    def raise_error(*_):
        raise OverflowError("int too large")

    monkeypatch.setattr(module, function_name, raise_error)
    invocation = launcher.make_invocation("true", working_directory=str(tmp_path))
    client, server = messages.create_socket_pair()
    server_pid = processes.fork_child(
        lambda: exec_handler.handle_request(launcher.make_settings(), invocation, HostAccess(), server)
    )
    server.close()
    with open(tmp_path / "stderr", "w") as stderr:
        request = {"invocation": vars(invocation), "umask": 0, "descriptors": [2], "is_tool": False}
        messages.send_message(client, request, [stderr.fileno()])
    assert [messages.receive_message(client)[0], messages.receive_message(client)[0]] == ["started", 126]
    os.waitpid(server_pid, 0)
    expected = "PyTorch/1: true could not start on the host: OverflowError: int too large\n"
    assert (tmp_path / "stderr").read_text() == expected
