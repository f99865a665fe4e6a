"""Process state is the same in the container as on the host, apart from what docs/differences.md lists."""

import json
import os
import re
import signal
import struct
import subprocess
import time
from pathlib import Path

import pytest

from support import LAUNCH_MODES, REPO, UNPRIVILEGED, helpers, images, run, wait_until
from support.terminal import run_in_terminal

pytestmark = pytest.mark.slow
# The image is built from this machine's distribution, so its Python also runs on the host.
NATIVE_PYTHON = images.BASE / "usr/bin/python3"
DUMP_PROCESS_STATE = """
import json, os, resource, signal, sys
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
descriptors = [fd for fd in map(int, os.listdir("/proc/self/fd")) if os.path.exists(f"/proc/self/fd/{fd}")]
entries = open("/proc/self/environ", errors="surrogateescape").read().split("\\0")
state = {
    "signals": [status["SigIgn"], status["SigBlk"]],
    "limits": {name: resource.getrlimit(getattr(resource, name)) for name in dir(resource) if "RLIMIT_" in name},
    "descriptors": {fd: [os.readlink(f"/dev/fd/{fd}").partition(":")[0], os.get_blocking(fd)] for fd in descriptors},
    "umask": os.umask(0),
    "context": [os.getcwd(), os.uname()[1], os.nice(0), sorted(os.sched_getaffinity(0)), os.getuid(), os.getgid()],
    "arguments": sys.argv[1:],
    "variables": dict(entry.split("=", 1) for entry in entries if entry),
}
json.dump(state, open("state.json", "w"))
"""
# Variables that a hardened site profile exports, and others that change the behaviour of Bash or Python.
HARDENED_ENV = {
    "TMOUT": "1",
    "HOSTNAME": "another-node",
    "POSIXLY_CORRECT": "1",
    "SHELLOPTS": "noclobber:nounset:errexit:noglob",
    "BASHOPTS": "failglob:nullglob",
    "IFS": "abc/",
    "CDPATH": "/usr",
    "GLOBIGNORE": "*",
    "FUNCNEST": "1",
    "PS1": "mine> ",
    "PS4": "$(false)",
    "OLDPWD": "/no/such",
    "OPTIND": "7",
    "RANDOM": "4",
    "UID": "12345",
    "BASH_FUNC_exec%%": "() { exit 9; }",
    "odd.name": "line\nbreak \udcff",
    "PYTHONSAFEPATH": "1",
    "PYTHONWARNINGS": "error::ImportWarning",
}
# Code that configures the calling process before it execs the Python under test.
CALLER_SETUPS = {
    "default": "",
    "hardened": """
os.umask(0o77), os.nice(1), os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
for kind, limits in {"NOFILE": (200, 300), "CORE": (0, 0), "CPU": (600, 900), "STACK": (2**24, 2**25)}.items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + kind), limits)
for name in "HUP", "INT", "QUIT", "PIPE":
    signal.signal(getattr(signal, "SIG" + name), signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
os.dup2(os.open("/etc/passwd", os.O_RDONLY | os.O_NONBLOCK), 10), os.dup2(os.pipe()[1], 63)
""",
}


def get_documented_variable_pattern():
    """Return a regex for the environment variables that docs/differences.md lists. A name there may end in *."""
    table = (REPO / "docs/differences.md").read_text().partition("## Variables")[2].partition("\n## ")[0]
    names = re.findall(r"`([A-Z_]+\*?)`", "".join(re.findall(r"(?m)^\|(.*?)\|", table)))
    return re.compile("|".join(name.replace("*", ".*") for name in names))


def capture_process_state(user, python, caller, env, *arguments):
    code = "import json, os, resource, signal, sys\n"
    code += "signal.signal(signal.SIGPIPE, signal.SIG_DFL), signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
    code += f"env = json.load(sys.stdin)\n{CALLER_SETUPS[caller]}\nos.execve(sys.argv[1], sys.argv[1:], env)"
    command = ["/usr/bin/python3", "-c", code, python, *arguments]
    assert run(command, input=json.dumps(env), cwd=user.home).output == ""
    return json.loads((user.home / "state.json").read_text())


@pytest.mark.parametrize("caller", CALLER_SETUPS)
def test_process_state_matches_a_native_python(each_launch_mode, caller):
    user, allowed = each_launch_mode, get_documented_variable_pattern()
    # Drop variables that name a file which the image shadows. They are documented to change, and vary by machine.
    env = {name: value for name, value in user.env.items() if not value.startswith(("/etc/", "/usr/", "/bin/"))}
    env |= {"PATH": user.env["PATH"], "LANG": "C.UTF-8"} | (HARDENED_ENV if caller == "hardened" else {})
    arguments = ["-c", DUMP_PROCESS_STATE, "", "a b", "\udcff"]
    native, containerized = (
        capture_process_state(user, python, caller, env, *arguments)
        for python in (NATIVE_PYTHON, user.root / "bin/python")
    )
    native_env, container_env = native.pop("variables"), containerized.pop("variables")
    assert containerized == native
    changed = [name for name in native_env | container_env if native_env.get(name) != container_env.get(name)]
    assert [name for name in changed if not allowed.fullmatch(name)] == []
    assert f"-{native['context'][1]}/" in container_env["EBTORCH_CACHE_DIR"]

    # A host program that is called from the container has exactly the state that it would have had without one.
    (user.home / "bin").mkdir()
    (user.home / "bin/observer").symlink_to(NATIVE_PYTHON)
    env |= {"PATH": f"{user.home}/bin:{env['PATH']}", "EBTORCH_RUN_ON_HOST": "observer"}
    exec_arguments = ["-c", "import os, sys; os.execvp('observer', ['observer', *sys.argv[1:]])", *arguments]
    native, containerized = (
        capture_process_state(user, python, caller, env, *exec_arguments)
        for python in (NATIVE_PYTHON, user.root / "bin/python")
    )
    assert containerized == native


@pytest.mark.parametrize(
    "code",
    [
        "sys.exit(255)",
        "os.abort()",
        "os.kill(os.getpid(), signal.SIGTERM)",
        "os.kill(os.getpid(), signal.SIGKILL)",
        "raise KeyboardInterrupt",
    ],
)
def test_exit_status_matches_a_native_python(each_launch_mode, code):
    arguments = ["-c", f"import os, signal, sys; {code}"]
    options = {"env": each_launch_mode.env, "cwd": each_launch_mode.home, "check": False}
    native, containerized = (
        run([python, *arguments], **options) for python in (NATIVE_PYTHON, each_launch_mode.root / "bin/python")
    )
    assert containerized.returncode == native.returncode


@pytest.mark.parametrize("redirections", ["<&- >&- 2>&-", "<&-", ">&-", "2>&-"])
def test_closed_standard_descriptors_stay_closed(each_launch_mode, redirections):
    code = "import os; state = [os.path.exists(f'/dev/fd/{fd}') for fd in range(3)]; print(state, file=open('s', 'w'))"
    native, containerized = each_launch_mode.get_output_lines(
        f'for python in {NATIVE_PYTHON} python; do $python -c "{code}" {redirections}; cat s; done'
    )
    assert containerized == native and "False" in containerized


def test_copying_an_acl_fails_in_a_user_namespace_and_the_documented_workaround_succeeds(user):
    (user.home / "file").write_text("data")
    # ACL_USER_OBJ, ACL_USER, ACL_GROUP_OBJ, ACL_MASK and ACL_OTHER.
    entries = (1, 6, -1), (2, 4, 4321), (4, 4, -1), (16, 4, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(user.home / "file", "system.posix_acl_access", acl)
    assert "Invalid argument" in user.run_expecting_failure("start-shell -c 'cp -a file one'", prefix=UNPRIVILEGED)
    lines = user.get_output_lines("start-shell -c 'cp -r --preserve=timestamps file two; cat two'", prefix=UNPRIVILEGED)
    assert lines == ["data"]


def test_uid_without_a_passwd_entry_gets_the_documented_error(user):
    unknown_user = ["unshare", "--user", "--map-user=54321", "--map-group=54321"]
    assert "unknown userid 54321" in user.run_expecting_failure("python -c pass", prefix=unknown_user)
    assert "`unknown userid`" in (REPO / "docs/differences.md").read_text()


def test_nohup_survives_sighup(each_launch_mode):
    command = ["nohup", each_launch_mode.root / "bin/python", "-uc", "print(); input(); import sqlite3; print('done')"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=each_launch_mode.env, start_new_session=True, **pipes) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGHUP)
        time.sleep(0.5)
        assert (process.communicate("\n")[0], process.returncode) == ("done\n", 0)


def test_sigstop_stops_python(user):
    user.env |= LAUNCH_MODES["joined"]
    with user.start_python("import os; print(os.getpid()); input()") as process:
        stat_file = Path(f"/proc/{int(process.stdout.readline())}/stat")
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: ") T " in stat_file.read_text())
        helpers.kill_processes([process.pid], signal.SIGCONT)
        process.communicate("\n")
    assert process.returncode == 0


def test_ctrl_c_interrupts_a_shell_loop(each_launch_mode):
    code = "import time; print(6 * 7, flush=True); [time.sleep(0.1) for _ in range(300)]"
    loop = f"for _ in 1 2; do {each_launch_mode.root}/bin/python -c '{code}'; done; exit 3"
    assert (
        run_in_terminal(
            ["/bin/bash", "-c", loop], each_launch_mode.env, [(b"42", b"\x03"), (b"KeyboardInterrupt", b"")]
        )
        == signal.SIGINT
    )
