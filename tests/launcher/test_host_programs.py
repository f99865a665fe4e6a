"""Host programs that are called from the container. The image has no git."""

from pathlib import Path

import pytest

from support import LAUNCH_MODES, PRIVATE_MOUNTS, build_once, helpers, launcher, pypi, run, wait_until
from support.terminal import run_in_terminal

pytestmark = pytest.mark.slow
# Links against its module's library, and prints -1 if it runs on the host.
C_PROGRAM = "#include <stdio.h>\n#include <unistd.h>\nint answer(void);\n"
C_PROGRAM += 'int main(void) { printf("%d %d\\n", answer(), access("/.singularity.d", F_OK)); }\n'
# Defines host(), which starts a shell script on the host.
PRELUDE = "import os, signal, subprocess, sys\ndef host(script, **options):\n"
PRELUDE += "    return subprocess.Popen(['hostsh', '-c', script], text=True, **options)\n"


@pytest.fixture(scope="session")
def modules(shared):
    """A module with a program, a shell under another name and a compiler, and a Python module with a script."""

    def build_modules(directory):
        for name in "Tool/bin", "Tool/lib", "Snake/bin":
            (directory / name).mkdir(parents=True)
        run(
            ["cc", "-shared", "-xc", "-", "-o", directory / "Tool/lib/libanswer.so"],
            input="int answer(void) {return 42;}",
        )
        run(
            ["cc", "-xc", "-", f"-L{directory}/Tool/lib", "-lanswer", "-o", directory / "Tool/bin/answer"],
            input=C_PROGRAM,
        )
        for name in "Tool/bin/hostsh", "Tool/bin/gfortran", "Tool/bin/ls", "Snake/bin/python3", "Snake/bin/cython":
            (directory / name).symlink_to("/bin/bash")
        for name in "Tool", "Snake":
            lines = [
                f'setenv("EBROOT{name.upper()}", "{directory}/{name}")',
                f'prepend_path("PATH", "{directory}/{name}/bin")',
            ]
            lines.append(f'prepend_path("LD_LIBRARY_PATH", "{directory}/{name}/lib")')
            (directory / f"{name}.lua").write_text("\n".join(lines))

    return build_once(shared / "host-modules", build_modules)


@pytest.fixture
def user(installed, tmp_path, modules):
    user = installed("pytorch-system").create_user(tmp_path)
    user.env |= {"EBROOTTOOL": str(modules / "Tool"), "PATH": f"{modules}/Tool/bin:{user.env['PATH']}"}
    return helpers.track_processes(user)


def test_another_modules_program_runs_with_its_libraries(each_launch_mode, modules):
    code = "import subprocess; subprocess.run(['answer'], check=True)"
    script = f'module use {modules}; module load Tool PyTorch; python -c "{code}"'
    assert each_launch_mode.get_output_lines(script, load=False, env={"EBROOTTOOL": ""}) == ["42 -1"]


def test_stubs_exclude_toolchains_unless_requested(user, modules):
    list_stubs = (
        "start-shell -c 'for n in git gfortran cython tclsh ls; do p=$(type -P $n); p=${p%/*}; echo :${p##*/}; done'"
    )
    script = f"module use {modules}; module load Snake PyTorch; {list_stubs}; EBTORCH_RUN_ON_HOST=gfortran {list_stubs}"
    by_default, by_name = [":last", ":", ":", ":last", ":bin"], [":last", ":last", ":", ":last", ":bin"]
    assert user.get_output_lines(script, load=False) == by_default + by_name


def test_the_programs_on_the_users_path_keep_their_precedence(each_launch_mode):
    """Each program prints its path, and whether it runs on the host. The image has tac and torchrun too."""
    paths = ["bin/ffmpeg", "bin/tac", "bin/cmake", "bin/torchrun", "bin/sh", "late/ffmpeg", "relative/tool"]
    for path in *paths, "front/torchrun":
        file = each_launch_mode.home / path
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"#!/bin/sh\n[ -d /.singularity.d ] && echo {path} container || echo {path} host\n")
        file.chmod(0o755)
    (each_launch_mode.home / "bin/data").touch()
    (each_launch_mode.home / "check.py").write_text("""if True:
        import shutil, subprocess, sys
        shutil.copy("bin/ffmpeg", "bin/new")
        for name in "ffmpeg", "tac", "cmake", "tool", "new":
            subprocess.run([shutil.which(name)], check=True)
        print(shutil.which("data"), shutil.which("torchrun") == f"{sys.prefix}/bin/torchrun", shutil.which("sh"))
    """)
    script = """
        PATH=$PWD/bin:$PATH:$PWD/late:relative; module load PyTorch; python check.py
        PATH=$PWD/front:$PATH python -c 'import os; os.system("torchrun")'
    """
    assert each_launch_mode.get_output_lines(script, load=False) == [
        *["bin/ffmpeg host", "bin/tac host", "bin/cmake container", "relative/tool container", "bin/ffmpeg container"],
        *["None True /usr/bin/sh", "front/torchrun host"],
    ]


def test_run_on_host_works_with_a_noexec_node_directory(site, tmp_path):
    user = site.install(run_on_host=["make"], copy_image=False).create_user(tmp_path / "home")
    script = """
        mkdir node; mount -t tmpfs -o noexec none node
        EBTORCH_NODE_DIR=$PWD/node start-shell -c 'make -sf - <<<"all:; test -d /.singularity.d || echo 1"'
    """
    assert user.get_output_lines(script, prefix=PRIVATE_MOUNTS) == ["1"]


def test_gitpython_reads_a_commit_through_the_hosts_git(user):
    wheel_directory = pypi.download_wheels("GitPython")
    script = f"""
        git init -q; echo content >file; git add file; git -c user.name=t -c user.email=t@localhost commit -qm subject
        pip -q install -f {wheel_directory} GitPython
        python -c 'import git; c = git.Repo().head.commit; print(c.summary, c.tree["file"].data_stream.read())'
    """
    assert user.get_output_lines(script) == ["subject b'content\\n'"]


def test_pipes_files_exit_status_and_working_directory_pass_through(each_launch_mode):
    code = """
from subprocess import PIPE
os.mkdir("sub")
script = 'while read; do echo "$REPLY ${PWD##*/}"; done; echo oh >&2; exit 130'
child = host(script, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd="sub")
for word in "ab":
    print(word, file=child.stdin, flush=True)
    print(child.stdout.readline(), end="")
print(child.communicate(), child.returncode)
open("in", "w").write("1\\n2\\n3\\n")
with open("in") as lines, open("out", "w") as out:
    for _ in "12":
        host("read; echo $REPLY; echo error >&2", stdin=lines, stdout=out, stderr=out).wait()
    print(lines.read().split(), open("out").read().split())
endless = host("exec yes", stdout=PIPE)
endless.stdout.readline(), endless.stdout.close()
print(endless.wait(), host("kill -KILL $$").wait(), len(host("head -c 1000000 /dev/zero", stdout=PIPE).stdout.read()))
"""
    assert each_launch_mode.python(PRELUDE + code).stdout.splitlines() == [
        *["a sub", "b sub", "('', 'oh\\n') 130"],
        *["['3'] ['1', 'error', '2', 'error']", "-13 -9 1000000"],
    ]


def test_signals_reach_the_program(each_launch_mode):
    code = """
for number in signal.SIGUSR1, signal.SIGINT:
    child = host("trap 'echo got; exit 5' USR1 INT; echo; while :; do sleep 0.1; done", stdout=subprocess.PIPE)
    child.stdout.readline()
    child.send_signal(number)
    print(child.stdout.read().strip(), child.wait())
child = host("echo; exec sleep 100", stdout=subprocess.PIPE)
child.stdout.readline()
child.terminate()
print(child.wait())
"""
    assert each_launch_mode.python(PRELUDE + code).stdout.splitlines() == ["got 5", "got 5", "-15"]


@pytest.mark.parametrize("kill_statement", ["child.kill()", "os.killpg(0, 9)"])
def test_program_exits_when_its_stub_or_process_group_is_killed(user, kill_statement):
    code = f"""
child = host("trap '' TERM; echo $$; while :; do sleep 0.1; done", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
print(child.stdout.readline(), flush=True)
{kill_statement}
"""
    pid = int(user.python(PRELUDE + code, check=False, start_new_session=True).stdout)
    stat_file = Path(f"/proc/{pid}/stat")
    wait_until(lambda: not stat_file.exists() or ") Z " in run(["cat", stat_file], check=False).stdout)


@pytest.mark.parametrize("exit_statement", ["", "os.kill(os.getpid(), 9)"])
def test_a_program_outlives_the_caller_that_read_its_output(user, exit_statement):
    """Like any child process, it runs until a write to the closed pipe fails."""
    script = "echo; until [[ -e go ]]; do sleep 0.1; done; sleep 0.5; touch uploaded; while echo; do :; done"
    code = f"host({script!r}, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout.readline(); {exit_statement}"
    user.python(PRELUDE + code, check=False, env=LAUNCH_MODES["joined"] | {"EBTORCH_IDLE_SECONDS": "1"})
    (user.home / "go").touch()
    wait_until(lambda: not helpers.find_processes(user))
    assert (user.home / "uploaded").exists()


def test_working_directory_is_translated_through_binds(user):
    for name in "run/sub", "data/sub":
        (user.home / name).mkdir(parents=True)
    env = {"APPTAINER_BIND": f"{user.home}/run:{user.home}/data"}
    assert user.python(PRELUDE + "host('pwd -P', cwd='data/sub').wait()", env=env).output == f"{user.home}/run/sub\n"


@pytest.mark.parametrize("launch_mode", LAUNCH_MODES)
def test_program_shares_the_controlling_terminal(user, launch_mode):
    """The program prompts on /dev/tty, as ssh does for a password. Ctrl-C is delivered once."""
    script = "test -t 0 -a -t 1 && read -p 'word? ' </dev/tty; n=0; trap '((++n))' INT; echo got $REPLY;"
    script += "until ((n)); do sleep 0.1; done; sleep 1; echo count $n"
    code = f"{PRELUDE}signal.signal(signal.SIGINT, lambda *_: None)\nhost({script!r}).wait()"
    steps = (b"word? ", b"secret\n"), (b"got secret", b"\x03"), (b"count 1", b"")
    assert run_in_terminal([user.root / "bin/python", "-c", code], user.env | LAUNCH_MODES[launch_mode], steps) == 0


def test_a_caller_may_close_its_descriptors_and_clear_its_environment(each_launch_mode):
    code = """
import shutil
os.closerange(3, 256)
files = [open(f"data{number}", "w") for number in range(30)]
print(host("true").wait(), sum(os.fstat(file.fileno()).st_size for file in files), flush=True)
subprocess.run([shutil.which("hostsh"), "-c", "echo ${HOME-none} $ONLY"], env={"ONLY": "this"})
subprocess.run([sys.executable, "-c", "import os; os.system('hostsh -c \\"echo nested\\"')"], env={})
"""
    assert each_launch_mode.python(PRELUDE + code).output == "0 0\nnone this\nnested\n"


def test_exec_server_accepts_only_the_users_own_container(user):
    client_code = "import marshal, os, socket, sys; s = socket.socket(socket.AF_UNIX); s.connect('\\0' + sys.argv[1])\n"
    invocation_fields = vars(
        launcher.make_invocation("env touch made", working_directory=str(user.home)).replace(env={}, limits={})
    )
    request = {"invocation": invocation_fields, "descriptors": [], "umask": 0, "is_tool": False}
    client_code += f"m = marshal.dumps(('utf-8', 0, {request!r}), 2)\n"
    client_code += "s.send(len(m).to_bytes(4, 'big') + m); assert s.makefile('rb').read()"
    user.env |= LAUNCH_MODES["joined"]
    with user.start_python("import os; print(os.environ['_EBTORCH_RELAY']); input()") as process:
        arguments = ["-c", client_code, process.stdout.readline().strip()]
        for unauthorized_python in helpers.OTHER_USER_PYTHON, [*PRIVATE_MOUNTS, "/usr/bin/python3"]:
            assert run([*unauthorized_python, *arguments], check=False).returncode and not (user.home / "made").exists()
        user.python(*arguments[1:])
        assert (user.home / "made").exists()
        process.communicate("\n")


def test_program_inherits_descriptors_umask_and_limits(each_launch_mode):
    code = """
import resource, socket
os.umask(0o77), resource.setrlimit(resource.RLIMIT_NOFILE, (500, 600)), os.nice(2)
ours, theirs = socket.socketpair()
many = [os.open("/dev/null", os.O_RDONLY) for _ in range(300)]
script = f"touch made; stat -Lc %i /dev/fd/{theirs.fileno()}; ulimit -n; nice; set /proc/$$/fd/*; echo $#"
seen = host(script, pass_fds=[theirs.fileno(), *many], stdout=subprocess.PIPE).communicate()[0].split()
print(seen[:3] == [str(os.fstat(theirs.fileno()).st_ino), "500", str(os.nice(0))], int(seen[3]) in range(304, 308))
print(oct(os.stat("made").st_mode & 0o777))
"""
    assert each_launch_mode.python(PRELUDE + code).output == "True True\n0o600\n"


def test_full_disk_does_not_cause_silent_failures(each_launch_mode):
    script = """
        mkdir node; mount -t tmpfs -o size=64k,nr_inodes=3 none node; cat /dev/zero >node/full 2>&- || :
        EBTORCH_NODE_DIR=$PWD/node python -c 'import os; print(os.system("git init -q x"))'; echo x/.g*
        start-shell -c 'hostsh -c "head -c 9000 /dev/zero" >>node/full; echo $?'
    """
    result = each_launch_mode.sh(script, prefix=PRIVATE_MOUNTS)
    assert result.stdout.split() == ["0", "x/.git", "1"] and "head: " in result.stderr


def test_one_hundred_concurrent_programs(user):
    code = """
children = [host(f"echo {n}; exit {n}", stdout=subprocess.PIPE) for n in range(100)]
print([(int(child.stdout.read()), child.wait()) for child in children] == [(n, n) for n in range(100)])
"""
    assert user.python(PRELUDE + code).output == "True\n"


def test_exported_tmout_does_not_terminate_programs(each_launch_mode):
    code = f"{PRELUDE}print(host('sleep 2.5; echo $TMOUT').wait())"
    assert each_launch_mode.python(code, env={"TMOUT": "1"}).output == "1\n0\n"


def test_daemons_outlive_their_parent_and_can_run_host_programs(user):
    """One daemon has "fuse" in its name, one has an empty environment, and one is a host program."""
    script = user.home / "train_diffusers.sh"
    script.write_text("#!/bin/bash\nuntil [[ -e go ]]; do sleep 0.1; done; git init -q $1\n")
    script.chmod(0o755)
    code = """import os
os.system("nohup ./train_diffusers.sh one >log 2>&1 &")
os.system("env -i PATH=$PATH setsid ./train_diffusers.sh two >log 2>&1 &")
os.system("hostsh ./train_diffusers.sh three >log 2>&1 &")
"""
    user.python(code, env=LAUNCH_MODES["joined"] | {"EBTORCH_IDLE_SECONDS": "1"})
    wait_until(lambda: not helpers.find_namespace_servers(user))
    (user.home / "go").touch()
    wait_until(lambda: not helpers.find_processes(user))
    assert sorted(path.parent.name for path in user.home.glob("*/.git")) == ["one", "three", "two"]


def test_signal_to_the_process_group_is_delivered_once(user):
    code = """
signal.signal(signal.SIGUSR1, lambda *_: None)
counter = "import os, signal, time; r, w = os.pipe2(os.O_NONBLOCK); signal.set_wakeup_fd(w);"
counter += "signal.signal(10, lambda *_: 0); print(flush=True); time.sleep(2); print(len(os.read(r, 9)))"
child = host(f"exec /usr/bin/python3 -c '{counter}'", stdout=subprocess.PIPE)
child.stdout.readline()
os.killpg(0, signal.SIGUSR1)
print(child.stdout.read(), end="")
"""
    assert user.python(PRELUDE + code, env=LAUNCH_MODES["joined"], start_new_session=True).output == "1\n"


def test_job_control_works_in_an_interactive_shell(user):
    def generate_steps():
        yield b"> ", b"hostsh -c 'echo $$ >~/pid; read -p word$((1+1)) </dev/tty; echo got $REPLY'\n"
        yield b"word2", b"\x1a"
        yield b"Stopped", b""
        # The shell sees only the stub stop. Until the host program stops too, it could consume the shell's input.
        status_file = Path("/proc", (user.home / "pid").read_text().strip(), "status")
        wait_until(lambda: "(stopped)" in status_file.read_text())
        yield b"", b"fg\nsecret\n"
        yield b"got secret", b"exit\n"

    assert run_in_terminal([user.root / "bin/start-shell"], user.env | LAUNCH_MODES["joined"], generate_steps()) == 0


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_a_signal_to_a_programs_own_group_reaches_its_children(each_launch_mode, signal_name):
    code = f"""
child = host("sleep 100 2>&- & echo $!; wait", stdout=subprocess.PIPE, start_new_session=True)
print(child.stdout.readline(), flush=True)
os.killpg(child.pid, signal.{signal_name})
child.wait()
"""
    stat_file = Path(f"/proc/{int(each_launch_mode.python(PRELUDE + code).stdout)}/stat")
    wait_until(lambda: not stat_file.exists() or ") Z " in run(["cat", stat_file], check=False).stdout, 10)


def test_descriptor_just_below_the_limit_is_inherited(each_launch_mode):
    lines = each_launch_mode.get_output_lines(
        "ulimit -n 1024; start-shell -c \"hostsh -c 'echo got >&1022'\" 1022>high; cat high"
    )
    assert lines == ["got"]
