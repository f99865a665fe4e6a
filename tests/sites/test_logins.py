"""Commands outside jobs, with each runtime."""

import json
import re

import pytest

from sites import software
from support import wait_until
from support.helpers import MARK_CONTAINER


def test_node_configuration_matches_the_emulated_site(alice, runtime):
    """Kernel mounts need loop devices, and a runtime without setuid needs a user namespace."""
    script = """
        apptainer --silent exec $SIF cat /proc/self/uid_map /sys/block/loop0/size
        unshare --user true && echo allowed || echo forbidden
        stat --file-system --format=%T . $EBROOTPYTORCH"""
    mapping, loop_size, namespaces, *file_systems = alice.get_output_lines(script)
    assert (mapping.split()[2] == "1") == (runtime == "unprivileged")
    assert (loop_size != "0") == (namespaces == "forbidden") == (runtime == "lumi")
    assert file_systems == ["nfs", "nfs"]


def parse_launch_mode(report):
    return " ".join(re.findall(r"(?m)^(?:Container|Not joined) +(.*)", "\n".join(report)))


def test_commands_join_their_own_users_container(alice, bob, runtime):
    """A setuid site may set EBTORCH_JOIN if it allows user namespaces. Otherwise the setting is harmless."""
    env = {"EBTORCH_IDLE_SECONDS": "300", "EBTORCH_JOIN": "" if runtime == "unprivileged" else "namespace"}
    first, second, *report = alice.get_output_lines(
        f"{MARK_CONTAINER}; {MARK_CONTAINER}; pytorch-doctor || true", env=env
    )
    if runtime == "lumi":
        assert [first, second] == ["new", "new"]
        assert parse_launch_mode(report).startswith("started for this command the runtime failed:")
        return
    assert [first, second] == ["new", "joined"] and parse_launch_mode(report).startswith("joined")
    result = bob.sh(f"{MARK_CONTAINER}; ls /tmp/ebtorch-$(id -u alice)-node", env=env, check=False)
    assert result.stdout == "new\n" and "Permission denied" in result.stderr


@pytest.mark.parametrize("runtime", ["lumi"], indirect=True)
def test_setuid_runtime_uses_a_per_command_container_and_leaks_nothing(alice):
    software.end_sessions()
    report = alice.get_output_lines("pytorch-doctor || true; apptainer instance list")
    assert parse_launch_mode(report).startswith("started for this command the runtime is setuid")
    assert report[-1].startswith("INSTANCE NAME")
    wait_until(lambda: not software.find_leaked_resources())


def test_a_runtime_under_an_apparmor_profile_is_joined():
    alice = software.User("alice", software.install_lumi_module())
    software.use_runtime("apparmor")
    script = f"""
        apptainer --silent exec $SIF cat /proc/self/attr/current; {MARK_CONTAINER}; {MARK_CONTAINER}
        start-shell -c 'git init --quiet repository'; ls -A repository"""
    assert alice.get_output_lines(script) == ["apptainer (unconfined)", "new", "joined", ".git"]
    first, second = json.loads(alice.sh("srun --ntasks=2 conda-python-distributed $JOBS/ranks.py").stdout)
    assert first["namespaces"] == second["namespaces"]


@pytest.mark.parametrize("runtime", ["unprivileged"], indirect=True)
def test_chgrp_fails_in_a_user_namespace_and_the_workaround_succeeds(alice):
    """Verifies what docs/differences.md states."""
    script = """
        cd $(mktemp -d); touch file; start-shell -c 'chgrp team file' 2>&1 || true
        sg team -c "start-shell -c 'chgrp team file'"; stat -c %G file"""
    error, group = alice.get_output_lines(script)
    assert error.endswith("Invalid argument") and group == "team"


def test_idle_timeout_does_not_affect_a_running_program(alice):
    software.end_sessions()
    script = "python -c 'import time; time.sleep(5); import sqlite3, torch; print(torch.__version__)'"
    assert alice.get_output_lines(script, env={"EBTORCH_IDLE_SECONDS": "1"}) == [alice.installation.torch_version]
    wait_until(lambda: not software.find_leaked_resources())
