"""One shared container serves all invocations of a user, and each invocation keeps its own process state."""

import os
import resource
import signal
import subprocess

import pytest

from support import LAUNCH_MODES, PRIVATE_MOUNTS, UNPRIVILEGED, build_once, helpers, run, wait_until
from support.helpers import MARK_CONTAINER, find_fuse_servers, find_namespace_servers, find_processes
from support.runtimes import use_runtime
from support.sites import Site

pytestmark = pytest.mark.slow


@pytest.fixture
def user(user, tmp_path):
    (tmp_path / "node").mkdir()
    user.env |= {"EBTORCH_NODE_DIR": str(tmp_path / "node"), "EBTORCH_IDLE_SECONDS": "20", **LAUNCH_MODES["joined"]}
    yield helpers.track_processes(user)
    helpers.kill_processes(find_namespace_servers(user))


def get_fuse_server_pid(user):
    (server,) = find_fuse_servers(user)
    return server


def test_invocations_share_a_container_unless_their_configuration_differs(user):
    variants = [
        "",
        "A=1",
        "APPTAINER_BIND=$PWD:/data",
        "EBTORCH_MOUNT=private",
        "setpriv --regid=1 --keep-groups",
    ]
    lines = user.get_output_lines("; ".join(f"{variant} {MARK_CONTAINER}" for variant in variants))
    assert lines == ["new", "joined", "new", "new", "new"]
    assert "joined through its namespace" in user.sh("pytorch-doctor").stdout


def test_recreated_bind_source_is_visible(user):
    command = "APPTAINER_BIND=data:/data start-shell -c 'ls /data'"
    lines = user.get_output_lines(
        f"mkdir data; touch data/a; {command}; rm -r data; mkdir data; touch data/b; {command}"
    )
    assert lines == ["a", "b"]


def test_each_invocation_keeps_its_own_process_state(each_launch_mode):
    user, cpus = each_launch_mode, os.sched_getaffinity(0)
    code = """import os, resource
print(os.path.basename(os.getcwd()), os.getenv("A"), oct(os.umask(0)), resource.getrlimit(resource.RLIMIT_NOFILE)[0],
      *os.sched_getaffinity(0), os.read(7, 9))"""
    (user.home / "state.py").write_text(code)
    script = """
        mkdir a b; echo one >a/in; echo two >b/in
        (cd a; umask 077; ulimit -n 100; A=1 taskset -c $FIRST python ../state.py 7<in)
        (cd b; umask 022; ulimit -n 200; taskset -c $LAST python ../state.py 7<in)
    """
    assert user.get_output_lines(script, env={"FIRST": str(min(cpus)), "LAST": str(max(cpus))}) == [
        f"a 1 0o77 100 {min(cpus)} b'one\\n'",
        f"b None 0o22 200 {max(cpus)} b'two\\n'",
    ]


def test_container_does_not_inherit_the_first_callers_cpu_affinity(user):
    user.sh(f"taskset -c {min(os.sched_getaffinity(0))} python -c pass")
    assert os.sched_getaffinity(get_fuse_server_pid(user)) >= os.sched_getaffinity(0)


def test_python_keeps_the_command_pid_and_has_no_child(user):
    code = "import os\nprint(os.getpid())\ntry: os.waitpid(-1, os.WNOHANG)\nexcept ChildProcessError: print('none')"
    with user.start_python(code) as process:
        assert process.stdout.read().split() == [str(process.pid), "none"]


def test_joined_process_has_no_more_privileges_than_the_runtime_grants(user):
    command = "start-shell -c \"grep -E '^(Uid|Gid|Cap(Inh|Prm|Eff|Amb)|NoNewPrivs|Seccomp):' /proc/self/status\""
    shared_status, per_command_status = (
        user.get_output_lines(f"EBTORCH_MOUNT={mount_mode} {command}", prefix=UNPRIVILEGED)
        for mount_mode in ("shared", "runtime")
    )
    assert shared_status == per_command_status and "NoNewPrivs:\t1" in shared_status and find_namespace_servers(user)


def test_container_with_an_extra_namespace_is_not_joined(user):
    script = "APPTAINER_UNSHARE_IPC=1 pytorch-doctor | grep -E '^(Container|Not joined)'"
    reason = "Not joined    the runtime gives the container another ipc namespace, which a joining process would lack"
    assert user.get_output_lines(f"{script}; {script}") == ["Container     started for this command", reason] * 2


def test_another_user_can_neither_join_nor_impersonate_the_namespace_server(user):
    user.sh("python -c pass")
    (server_pid,) = find_namespace_servers(user)
    socket_name = helpers.get_socket_name(server_pid)
    client_code = "import marshal, socket, sys; s = socket.socket(socket.AF_UNIX); s.connect('\\0' + sys.argv[1])\n"
    client_code += "m = marshal.dumps(('utf-8', 0, (1, 0)), 2); s.send(len(m).to_bytes(4, 'big') + m); assert s.recv(9)"
    assert run([*helpers.OTHER_USER_PYTHON, "-c", client_code, socket_name], check=False).returncode
    run(["/usr/bin/python3", "-c", client_code, socket_name])

    helpers.kill_processes([server_pid])
    wait_until(lambda: not find_processes(user))
    listener_code = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.bind('\\0' + sys.argv[1]); s.listen()\n"
    listener_code += "print(flush=True); print(s.accept()[0].recv(9), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*helpers.OTHER_USER_PYTHON, "-c", listener_code, socket_name], **pipes) as listener:
        listener.stdout.readline()
        assert user.get_output_lines("python -c 'print(1)'") == ["1"]
        assert listener.communicate("\n", timeout=60)[0] == "b''\n"


def test_idle_timeout_does_not_affect_a_running_program(user):
    (user.home / "late.py").write_text("import os, time\ntime.sleep(3)\nimport torch.late\nos.mkdir('done')")
    user.sh("start-shell -c 'python late.py >&- 2>&- &'", env={"EBTORCH_IDLE_SECONDS": "1"})
    wait_until(lambda: not find_namespace_servers(user) and not find_processes(user))
    assert (user.home / "done").exists()


def test_container_is_replaced_after_its_fuse_server_dies(user):
    user.sh("python -c pass")
    os.kill(get_fuse_server_pid(user), signal.SIGKILL)
    wait_until(lambda: not find_namespace_servers(user))
    assert user.get_output_lines("python -c 'import torch; print(1)'") == ["1"]


def test_unresponsive_mount_does_not_block_a_command(each_launch_mode):
    # A FUSE mount without a server is unresponsive.
    script = """
        exec 9<>/dev/fuse; mount -it fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 hung /mnt
        SCRATCH=/mnt/mine python -c 'print(1)' 9>&-
    """
    result = each_launch_mode.sh(script, prefix=PRIVATE_MOUNTS, timeout=100)
    assert (result.stdout, result.stderr) == (
        "1\n",
        "PyTorch/2.13.0: /mnt does not answer. This command waits only when it uses that.\n",
    )


@pytest.mark.parametrize("command", ["python -c pass --out=/mnt/run", "EBTORCH_NODE_DIR=/none python -c pass"])
def test_command_waits_for_an_unresponsive_mount_that_it_references_or_cannot_link(user, command):
    script = f"""
        exec 9<>/dev/fuse; mount -it fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 hung /mnt
        {command} 2>errors 9>&- &
        until [[ -s errors ]]; do sleep 0.1; done; sleep 1; kill -0 $!
        umount -l /mnt; exec 9>&-; wait $!; cat errors
    """
    lines = user.get_output_lines(script, prefix=PRIVATE_MOUNTS, timeout=100)
    assert lines[:1] == ["PyTorch/2.13.0: /mnt does not answer, so this command waits for it."]


def test_working_directory_is_the_hosts_even_if_the_image_has_that_path(each_launch_mode):
    listing = each_launch_mode.python("import os; print(sorted(os.listdir()))", cwd="/etc").stdout
    assert listing == f"{sorted(os.listdir('/etc'))}\n"


def test_site_can_disable_automatic_binds_and_shared_containers(site, tmp_path, unbound_directory):
    user = site.install(automatic_binds=False, shared_container=False, copy_image=False).create_user(tmp_path / "home")
    (unbound_directory / "here").mkdir()
    (unbound_directory / "beside").touch()
    script = f"""
        cd {unbound_directory}/here; DATA={unbound_directory} start-shell -c 'ls ..'
        pytorch-doctor | grep ^Container
    """
    assert user.get_output_lines(script, env={"EBTORCH_MOUNT": "shared"}) == [
        "here",
        "Container     started for this command",
    ]
    message = user.run_expecting_failure(f"python -c pass data={unbound_directory}/beside")
    assert f"and not {unbound_directory}/beside. Add it to" in message
    # Commas and colons are separators in a bind specification.
    special_directory = unbound_directory / 'lr=0.1,bs=32:"a"'
    special_directory.mkdir()
    assert (
        user.python("import os; open('made', 'w'); print(os.getcwd())", cwd=special_directory).stdout
        == f"{special_directory}\n"
    )
    assert (special_directory / "made").exists()


def test_killed_command_closes_its_pipe_and_leaks_no_process(each_launch_mode):
    each_launch_mode.env["EBTORCH_IDLE_SECONDS"] = "1"
    with each_launch_mode.start_python("print('ready'); input()") as process:
        assert process.stdout.readline() == "ready\n"
        process.kill()
        assert process.stdout.read() == ""
    wait_until(lambda: not find_processes(each_launch_mode))


def test_background_child_does_not_keep_stdout_open(each_launch_mode):
    script = "start-shell -c '{ while [[ -d hold ]]; do sleep 0.2; done; } </dev/null &>/dev/null & echo left'"
    (each_launch_mode.home / "hold").mkdir()
    try:
        assert each_launch_mode.get_output_lines(script, timeout=60) == ["left"]
    finally:
        (each_launch_mode.home / "hold").rmdir()


def test_deleted_working_directory_is_an_error(each_launch_mode):
    message = each_launch_mode.run_expecting_failure("mkdir gone; cd gone; rmdir ../gone; python -V")
    assert "working directory no longer exists" in message


def test_arbitrary_bytes_and_many_arguments_pass_through(each_launch_mode):
    code = "import os, sys; print(len(sys.argv), os.fsencode(sys.argv[1]), os.environb[b'A'], sys.argv[-1])"
    arguments = [os.fsdecode(b"\xff\xe9'"), *map(str, range(60_000))]
    assert (
        each_launch_mode.python(code, *arguments, env={"A": arguments[0]}).stdout
        == '60002 b"\\xff\\xe9\'" b"\\xff\\xe9\'" 59999\n'
    )


def test_full_node_directory_gives_one_warning_and_leaks_no_process(user):
    script = """
        mount -t tmpfs -o size=64k none $EBTORCH_NODE_DIR; cat /dev/zero >$EBTORCH_NODE_DIR/full 2>&- || :
        python -c 'print(1)'; python -c 'print(2)'
    """
    result = user.sh(script, prefix=PRIVATE_MOUNTS)
    assert result.stdout == "1\n2\n" and ["is full" in line for line in result.stderr.splitlines()] == [True, True]
    helpers.kill_processes(find_namespace_servers(user))
    wait_until(lambda: not find_processes(user))


def test_concurrent_invocations_start_one_container(user):
    script = f"for _ in {{1..64}}; do {MARK_CONTAINER} & done; wait"
    result = user.sh(script)
    assert result.stderr == "" and sorted(result.stdout.splitlines()) == ["joined"] * 63 + ["new"]
    assert len(find_fuse_servers(user)) == 1


def test_different_venvs_and_paths_share_one_container(user):
    script = f"""
        mount -t tmpfs none /opt; mkdir /opt/data{{1..12}}; python -m venv --without-pip --system-site-packages v
        for n in {{1..10}}; do mkdir /opt/data$n/v; cp -a v/. /opt/data$n/v; done
        for n in {{1..12}}; do
            (cd /opt/data$n; PATH=$PWD/v/bin:$PATH VIRTUAL_ENV=$PWD/v DATA=$PWD EBROOTX=/x$n {MARK_CONTAINER} - $PWD)
        done
    """
    assert (
        user.get_output_lines(script, prefix=PRIVATE_MOUNTS) == ["new"] + ["joined"] * 11
        and len(find_fuse_servers(user)) == 1
    )


def test_rewritten_or_replaced_bind_source_is_reread(user):
    read_command = "APPTAINER_BIND=data.sqsh:/data:image-src=/ start-shell -c 'cat /data/value; tail -n 1 /etc/hosts'"
    script = f"""
        mkdir data; cp -a /etc/hosts hosts; mount --bind hosts /etc/hosts; echo "# one" >>hosts
        pack() {{ echo $1 >data/value; mksquashfs data new.sqsh -noappend >/dev/null; cat new.sqsh >data.sqsh; }}
        pack old; {read_command}; pack new; {read_command}
        echo "# two" >other; mount --bind other /etc/hosts; {read_command}
    """
    assert user.get_output_lines(script, prefix=PRIVATE_MOUNTS) == ["old", "# one", "new", "# one", "new", "# two"]


@pytest.mark.parametrize("first_prefix", ["ulimit -t 1;", "ulimit -S -t 1;", "nice -n 3", "ionice -c 3"])
def test_container_does_not_inherit_the_first_callers_limits_and_priorities(user, first_prefix):
    user.sh(f"({first_prefix} python -c pass)")
    with user.start_python("import os; print(os.stat('/usr').st_dev); input()") as process:
        process.stdout.readline()
        fuse_pid = max(find_fuse_servers(user), key=lambda pid: helpers.get_start_time(pid))
        assert resource.prlimit(fuse_pid, resource.RLIMIT_CPU) == resource.getrlimit(resource.RLIMIT_CPU)
        assert os.getpriority(os.PRIO_PROCESS, fuse_pid) == os.getpriority(os.PRIO_PROCESS, 0)
        assert run(["ionice", "-p", fuse_pid]).stdout == run(["ionice"]).stdout
        process.communicate("\n")


@pytest.mark.parametrize("stopped", ["caller", "namespace server"])
def test_stopped_first_invocation_does_not_block_others(user, stopped):
    command = [user.root / "bin/python", "-c", "pass"]
    with subprocess.Popen(command, env=user.env, cwd=user.home, start_new_session=True) as first_process:
        pids = wait_until(lambda: find_namespace_servers(user), interval_seconds=0)
        pids = pids if stopped == "namespace server" else [first_process.pid]
        helpers.kill_processes(pids, signal.SIGSTOP)
        try:
            assert user.python("print(1)", timeout=60).stdout == "1\n"
        finally:
            helpers.kill_processes(pids, signal.SIGCONT)
    assert first_process.returncode == 0


def test_idle_container_uses_little_memory(user):
    user.python("import torch")
    wait_until(lambda: not find_processes(user, "ebtorch-relay"))
    assert sorted(find_processes(user).values()) == ["ebtorch-keeper", "squashfuse_ll"]
    assert helpers.get_resident_megabytes(user) < 50


def test_sigint_to_the_process_group_is_delivered_once_and_keeps_the_image_mounted(shared, tmp_path):
    """Before 1.4.5, Apptainer's FUSE process is in the caller's process group, and SIGINT terminates it."""

    def install_site(directory):
        site = Site(directory)
        use_runtime(site, "apptainer-1.4.2")
        site.install(copy_image=False)

    user = Site(build_once(shared / "site-1.4.2", install_site)).create_user(tmp_path, **LAUNCH_MODES["joined"])
    assert "apptainer-1.4.2" in user.site.manifest["runtime"]
    code = """if True:
        import time
        try:
            print("ready", flush=True)
            for _ in range(600): time.sleep(0.1)
        except KeyboardInterrupt:
            time.sleep(1)
            import sqlite3
            print("imported")
    """
    command = [user.root / "bin/python", "-c", code]
    with subprocess.Popen(command, env=user.env, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert process.stdout.readline() == "ready\n"
        os.killpg(process.pid, signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == ("imported\n", 0)


def test_zero_idle_timeout_stops_the_container_with_its_command(user):
    user = helpers.track_processes(user)
    user.python("pass", env=LAUNCH_MODES["joined"] | {"EBTORCH_IDLE_SECONDS": "0"})
    wait_until(lambda: not helpers.find_processes(user), 4)
