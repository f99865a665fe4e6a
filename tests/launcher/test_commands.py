"""Host commands behave like ordinary programs in both launch modes."""

import json
import os
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import LAUNCH_MODES, UNPRIVILEGED, run
from support.sites import Site

pytestmark = pytest.mark.slow
PRINT_ARGUMENTS = "import json, sys; print(json.dumps(sys.argv[1:]))"
TEXT = st.text(st.sampled_from("ab \t\n'\"\\$`(){}[]*?;&|<>#~!,:=/-é"), max_size=12)


@pytest.fixture(params=["joined", "plain"])
def user(request, user):
    user.env |= LAUNCH_MODES[request.param]
    return user


@settings(max_examples=8)
@given(arguments=st.lists(TEXT, max_size=20), value=TEXT)
def test_arguments_and_environment_variables_pass_unchanged(user, arguments, value):
    arguments = ["", "$(id)", "--help", *arguments]
    # These names could collide with the launcher's own shell variables.
    names = ["path", "name", "root", "IMAGE", "mount", "entry"]
    code = f"{PRINT_ARGUMENTS}; import os; print(json.dumps([os.environ[name] for name in {names}]))"
    result = user.python(code, *arguments, env=dict.fromkeys(names, value))
    assert list(map(json.loads, result.stdout.splitlines())) == [arguments, [value] * len(names)]


def test_stdin_and_exit_status_pass_through_without_extra_output(user):
    result = user.python("import sys; sys.stdout.write(sys.stdin.read()); sys.exit(42)", input="a\n b", check=False)
    assert (result.returncode, result.stdout, result.stderr) == (42, "a\n b", "")
    assert user.sh("python -c pass").output == ""
    assert user.get_output_lines("python <(echo 'print(7)')") == ["7"]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("launch_mode", LAUNCH_MODES)
def test_signals_to_the_command_pid_reach_python(installed, tmp_path, launch_mode, signal_number):
    user = installed("system").create_user(tmp_path, **LAUNCH_MODES[launch_mode])
    handler = f"signal.signal({signal_number:d}, lambda n, _: (print(__import__('torch').__name__, n), sys.exit(3)))"
    # Python defers a signal that arrives just before a sleep until the sleep returns, so the sleeps are short.
    sleep_loop = "for _ in range(600): time.sleep(0.1)"
    with user.start_python(f"import signal, sys, time; {handler}; print('ready')\n{sleep_loop}") as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal_number)
        assert process.stdout.read() == f"torch {signal_number:d}\n"
        assert process.wait() == 3


def test_commands_run_by_path_through_symlinks_and_inside_the_container(user):
    (user.home / "first").symlink_to(user.root / "bin/torchrun")
    (user.home / "second").symlink_to("first")
    expected = f"2.13.0+cpu {user.root}/bin/python x"
    script = f"./second x; {user.root}/bin/start-shell -c 'torchrun x; ./second x; env -i {user.root}/bin/torchrun x'"
    assert user.get_output_lines(script, load=False, env={"PATH": "/usr/bin:/bin"}) == [expected] * 4


def test_every_standard_command_works(user):
    script = "python3 -V; $CONTAINERROOT/bin/python3.* -V; pip -V; list-packages; accelerate; conda-python-simple -V"
    lines = user.get_output_lines(script)
    assert lines[0] == lines[1] == lines[-1] == f"Python {user.site.manifest['facts']['python_version']}"
    assert lines[2].startswith("pip ")
    assert ["torch", "2.13.0+cpu"] in [line.split() for line in lines]
    assert user.get_output_lines("start-shell", input="echo $((6 * 7))") == ["42"]
    assert not (user.root / "bin/f2py").exists()


def test_working_directory_arguments_and_home_resolve_to_host_paths(user, unbound_directory):
    (unbound_directory / "real").mkdir()
    (unbound_directory / "real/data").write_text("here")
    (unbound_directory / "beside").write_text("beside")
    (user.home / "link").symlink_to(unbound_directory / "real")
    code = "import os; print(os.getcwd(), open('data').read(), open('../beside').read()); open('new', 'w')"
    for directory in unbound_directory / "real", user.home / "link":
        assert user.get_output_lines(f'cd {directory}; python -c "{code}"; rm new') == [
            f"{unbound_directory}/real here beside"
        ]
    assert user.python("import sys; print(open(sys.argv[1]).read())", unbound_directory / "beside").stdout == "beside\n"
    assert user.python("import os; print(os.path.expanduser('~'))").stdout == f"{user.home}\n"


@pytest.mark.parametrize("load", [True, False])
def test_user_binds_from_both_environment_variables_are_merged(user, load):
    for name in "ab":
        (user.home / name).mkdir()
        (user.home / name / name).touch()
    env = {"APPTAINER_BIND": f"{user.home}/a:/from-a:ro", "SINGULARITY_BIND": f"{user.home}/b:/mnt"}
    result = user.sh(
        f"{user.root}/bin/start-shell -c 'ls /from-a/a /mnt/b; ! touch /from-a/x 2>&-'", env=env, load=load
    )
    assert (result.stdout.split(), result.stderr) == (["/from-a/a", "/mnt/b"], "")


def test_works_for_an_unprivileged_user(user):
    assert user.get_output_lines("python -c 'import os, torch; print(os.getuid())'", prefix=UNPRIVILEGED) == ["1"]


def test_another_loaded_module_does_not_interfere(user, installed):
    other_root = installed("conda").root
    assert (
        user.get_output_lines(f"{other_root}/bin/torchrun; {other_root}/bin/start-shell -c torchrun")
        == [f"2.2.0+rocm5.6 {other_root}/bin/python"] * 2
    )


@pytest.mark.parametrize(
    ("layout", "device", "expected_flags"),
    [
        ("venv", "nvidia{ctl,0}", ["--nv"]),
        ("venv", "kfd", []),
        ("conda", "kfd", []),
        ("conda", "other", []),
        ("system", "nvidiactl", []),
    ],
)
def test_gpu_flag_needs_both_the_build_and_the_device(installed, tmp_path, layout, device, expected_flags):
    user = installed(layout).create_user(tmp_path)
    # A private /dev, with the real devices and an empty file as the GPU device.
    script = f"""
        mkdir dev; mount -t tmpfs none dev; touch dev/{device}
        for name in null zero urandom fuse; do touch dev/$name; mount --bind /dev/$name dev/$name; done
        mkdir dev/shm; ln -s /proc/self/fd dev/fd; mount --rbind dev /dev
        EBTORCH_DEBUG=1 python -c 'print("started")'
        pytorch-doctor >report || :
    """
    result = user.sh(script, prefix=["unshare", "--user", "--map-root-user", "--mount"])
    assert result.stdout == "started\n"
    assert [argument for argument in result.stderr.split() if argument in ("--nv", "--rocm")] == expected_flags
    expected_problems = {("venv", "kfd"): "a cuda build on a rocm node", ("conda", "kfd"): "torch sees no GPU"}
    expected_problems["venv", "nvidia{ctl,0}"] = "torch sees no GPU"
    report = (tmp_path / "report").read_text().splitlines()
    problems = [line for line in report if line.startswith("PROBLEM")]
    if (layout, device) in expected_problems:
        assert len(problems) == 1 and expected_problems[layout, device] in problems[0]
    else:
        assert problems == [] and report[-1] == "Result        works, with the limits above"


def test_missing_optional_bind_is_skipped_and_missing_required_bind_is_reported(site, tmp_path):
    required, optional = tmp_path / "needed", tmp_path / "extra"
    required.mkdir()
    optional.mkdir()
    site.install(
        binds=[f"{required}:/needed"], optional_binds=[f"{optional}:/extra:ro"], container_env={"A": "$(id) b", "B": 2}
    )
    user = site.create_user(tmp_path / "home")
    assert user.get_output_lines("""B=mine start-shell -c 'ls -d /needed /extra; echo "$A" $B'""") == [
        "/extra",
        "/needed",
        "$(id) b mine",
    ]
    # The directory existed when the module was loaded, and is missing when the command runs.
    assert user.get_output_lines(f"rmdir {optional}; start-shell -c 'ls -d /needed; test ! -e /extra'") == ["/needed"]
    assert f"Binds skipped {optional}" in user.get_output_lines("pytorch-doctor")
    required.rmdir()
    assert f"needs {required}, which" in user.run_expecting_failure("python -V")


def test_eb_runs_while_the_module_is_loaded(user, tmp_path):
    assert "This is EasyBuild" in user.sh("eb --version").stdout
    other_site = Site(tmp_path / "site")
    message = user.run_expecting_failure(f"eb --rebuild {other_site.write_easyconfig()}", env=other_site.env)
    assert "Run `module unload PyTorch` first" in message


def test_invalid_environment_variable_is_reported(user):
    assert "shared, private or runtime" in user.run_expecting_failure("EBTORCH_MOUNT=yes python -V")
    for directory in "relative", "/a,b", "/a:b":
        assert "absolute path with no comma" in user.run_expecting_failure(f"EBTORCH_USER_DIR={directory} python -V")


def test_copied_command_suggests_a_symlink(user):
    run(["cp", "-L", user.root / "bin/torchrun", user.home / "copy"])
    assert os.access(user.home / "copy", os.X_OK)
    assert "Use a symbolic link" in user.run_expecting_failure("./copy")
