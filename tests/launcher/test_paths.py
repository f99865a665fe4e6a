"""A path refers to the same file in the container, on the user's command line, and in host programs."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from easybuild.easyblocks.generic._ebtorch.launcher import processes
from easybuild.easyblocks.generic._ebtorch.launcher.container import stubs
from easybuild.easyblocks.generic._ebtorch.launcher.host import exec_handler, path_translation
from easybuild.easyblocks.generic._ebtorch.model.errors import CommandError
from hypothesis import given
from hypothesis import strategies as st

from support import PRIVATE_MOUNTS, wait_until, wheels
from support.launcher import make_invocation

slow = pytest.mark.slow
BINDS = ["/work/run:/srv", "/sets/all.sqsh:/sets/all:image-src=/,ro", "/:/ebtorch-host"]


@pytest.mark.parametrize(
    ("working_directory", "command", "expected"),
    [
        ("/home", "curl -o /srv/a --output=/srv/", "-o /work/run/a --output=/work/run/"),
        ("/home", "curl -o/srv/b @/srv/c", "-o/work/run/b @/work/run/c"),
        ("/home", "rsync /srv2 other:/srv/a https://other/srv", "/srv2 other:/srv/a https://other/srv"),
        ("/home", "cat /ebtorch-host/etc/x", "/etc/x"),
        ("/", "cp srv/a /etc/../srv", "/work/run/a /work/run"),
        ("/srv/sub", "git add . ../a ../../home/b", "add . ../a /home/b"),
        ("/home", "ssh other ls /srv", "other ls /srv"),
        ("/home", "sbatch -o /srv/out job /sets/all/x", "-o /work/run/out job /sets/all/x"),
    ],
)
def test_host_program_arguments_are_translated(working_directory, command, expected):
    assert (
        path_translation.translate_invocation(
            make_invocation(command, working_directory=working_directory), BINDS
        ).arguments
        == expected.split()
    )


@pytest.mark.parametrize("argument", ["cp a /srv/b", "/srv/run.sh /srv/b", "a,/srv", "/srv/../etc", "/sets/all/x"])
def test_untranslatable_path_is_rejected(argument):
    with pytest.raises(CommandError, match="which only the container has there"):
        path_translation.translate_invocation(
            make_invocation("sh", working_directory="/home").replace(arguments=["-c", argument]), BINDS
        )


@slow
def test_host_program_writes_to_the_bind_source(each_launch_mode):
    user, target = each_launch_mode, each_launch_mode.home / "target"
    for name in "run", "target", "bin":
        (user.home / name).mkdir()
    (user.home / "bin/hosttee").symlink_to("/usr/bin/tee")
    (user.home / "link").symlink_to(target)
    (target / "a").write_text("the host's")
    env = {
        "APPTAINER_BIND": f"run:{target}",
        "EBTORCH_RUN_ON_HOST": "hosttee",
        "PATH": f"{user.home}/bin:{user.env['PATH']}",
    }
    user.python(f"import os; assert not os.system('echo new | hosttee {target}/a target/b link/c')", env=env)
    assert [path.read_text() for path in sorted(user.home.glob("run/*"))] == ["new\n"] * 3
    assert os.listdir(target) == ["a"] and (target / "a").read_text() == "the host's"


@slow
def test_path_in_an_argument_refers_to_the_host_file(each_launch_mode):
    code = """if True:
        import glob, sys
        for argument in sys.argv[1:]:
            for path in argument.rpartition("=")[2].strip("[]").split(","):
                print(*[len(open(name, "rb").read()) for name in glob.glob(path)])
    """
    with contextlib.ExitStack() as stack:
        parents = "/var/lib/misc", "/usr/share/misc"
        first, second = (Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent))) for parent in parents)
        (first / "set").write_text("x")
        (second / "set").write_text("xx")
        arguments = [f"data={first}/set", f"{second}/set", f"--all=[{first}/set,{second}/s*]", "/var/lib/dpkg/status"]
        sizes = each_launch_mode.python(code, *arguments).stdout.split()
    assert sizes == ["1", "2", "1", "2", str(os.path.getsize("/var/lib/dpkg/status"))]
    # These stay unchanged: host executables would not run in the image, and the other paths need no translation.
    unchanged = ["/bin/bash", "--shell=/usr/bin/env", "/.singularity.d/runscript", "/", "/etc/hosts"]
    assert each_launch_mode.python("import sys; print(*sys.argv[1:])", *unchanged).stdout.split() == unchanged


@slow
def test_symlink_resolves_to_the_host_file(each_launch_mode):
    code = """if True:
        import os, sys
        paths = [path for argument in sys.argv[1:] for path in argument.rpartition("=")[2].strip("[]").split(",")]
        print(*[open(path).read() for path in [*paths, os.environ["DATA"]]], sys.argv[-1])
    """
    home = each_launch_mode.home
    with contextlib.ExitStack() as stack:
        # The image has /var/lib/misc too. A new directory in /var/lib can be bound at its own path.
        shadowed, bindable = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
            for parent in ("/var/lib/misc", "/var/lib")
        )
        (shadowed / "set").write_text("hidden")
        (bindable / "set").write_text("bindable")
        targets = {"link": shadowed / "set", "directory": shadowed, "chain": "link", "bound": bindable / "set"}
        for name, target in targets.items():
            (home / name).symlink_to(target)
        arguments = [
            "link",
            f"{home}/link",
            "--link=link",
            "sets=[chain,directory/set]",
            os.path.relpath(shadowed / "set", home),
        ]
        output = each_launch_mode.python(code, *arguments, "bound", env={"DATA": f"{home}/link"}).stdout
    assert output.split() == [*["hidden"] * 6, "bindable", "hidden", "bound"]


@slow
def test_unresponsive_file_system_is_available_once_it_recovers(each_launch_mode):
    """A FUSE file system is unresponsive while its server is stopped."""
    script = """
        mkdir data; echo saved >data/checkpoint; mksquashfs data data.sqsh -quiet -no-progress
        squashfuse_ll -f -o allow_other data.sqsh /mnt & server=$!
        until grep -q " /mnt " /proc/self/mounts; do sleep 0.1; done; kill -STOP $server
        python -uc 'open("started", "w"); print(open("/" + "mnt/checkpoint").read())' & program=$!
        until [[ -e started ]]; do sleep 0.1; done; sleep 0.5; kill -0 $program
        kill -CONT $server; wait $program; umount -l /mnt
        kill $server || true  # It has already exited if nothing else uses the mount.
    """
    result = each_launch_mode.sh(script, prefix=PRIVATE_MOUNTS, timeout=100, env={"EBTORCH_IDLE_SECONDS": "0"})
    assert result.stdout == "saved\n\n" and "/mnt does not answer. This command waits only when" in result.stderr


@slow
def test_user_prefix_on_pythonpath_takes_precedence(user):
    wheels.write_wheel(user.home / "wheels", "numpy", "2.0")
    script = """
        pip -q install --ignore-installed --prefix pre numpy==2.0
        PYTHONPATH=$(echo $PWD/pre/lib/*/*-packages) python -c 'import numpy; print(numpy.__version__)'
    """
    assert user.get_output_lines(script) == ["2.0"]


@slow
def test_every_path_to_python_runs_python(each_launch_mode):
    (each_launch_mode.home / "train.py").write_text("import sys, torch; print(sys.prefix)")
    code = "import os, subprocess, sys; real = os.path.realpath(sys.executable); subprocess.run([real, 'train.py']); print(real)"  # noqa: E501
    container_prefix, real_path = each_launch_mode.python(code).stdout.split()
    script = f"{real_path} train.py; $(realpath $(type -P python)) train.py; ln -s $(type -P python) py; ./py train.py"
    assert [container_prefix, *each_launch_mode.get_output_lines(script + "; start-shell -c './py train.py'")] == [
        str(each_launch_mode.root)
    ] * 5


@slow
def test_python_can_call_the_runtime(each_launch_mode):
    code = "import os; os.system('apptainer --silent exec --userns $SIF echo nested; singularity --version')"
    nested, version = each_launch_mode.get_output_lines(f'python -c "{code}"')
    assert nested == "nested" and version.startswith("apptainer version")


def test_changed_environment_variable_reaches_a_host_program():
    caller_env = {
        "_EBTORCH_CHANGED": stubs.describe_changes({}, {"MASTER_ADDR": "127.0.0.1"}),
        "MASTER_ADDR": "10.0.0.1",
    }
    assert exec_handler.restore_host_environment(caller_env, {}) == {"MASTER_ADDR": "10.0.0.1"}


@pytest.mark.parametrize(("program_name", "expected_rank"), [("numactl", "3"), ("sbatch", None)])
def test_a_torchrun_worker_passes_its_rank_to_a_wrapper_but_not_to_a_new_job(program_name, expected_rank):
    worker_env = {"TORCHELASTIC_RUN_ID": "a", "RANK": "3"}
    assert exec_handler.restore_host_environment(worker_env, {}, program_name).get("RANK") == expected_rank


@given(st.sets(st.text("01.", max_size=40), min_size=2, max_size=20), st.text(max_size=20))
def test_each_part_of_a_digest_depends_on_the_whole_value(prefixes, suffix):
    for part in slice(8), slice(-12, None):
        assert len({processes.compute_digest(prefix + suffix)[part] for prefix in prefixes}) == len(prefixes)


@slow
def test_lumi_activation_commands_work(installed, tmp_path):
    user = installed("conda").create_user(tmp_path)
    wheels.write_wheel(user.home / "wheels", "mine", "1.0")
    (user.home / "tools").mkdir()
    (user.home / "tools/own").symlink_to("/bin/echo")
    script = """
        pip -q install mine
        for start in 'source /runscripts/init-conda-venv' '$WITH_CONDA; $WITH_VENV' '$WITH_CONDA_VENV'; do
            singularity_exec $SIF bash -ec "$start; python -c 'import mine'; printenv SET_BY_ACTIVATION"
        done
        export SINGULARITYENV_PREPEND_PATH=$PWD/tools
        singularity_exec $SIF bash -c 'own yes; conda-python-simple -c "import os; os.system(\\"own yes\\")"'
    """
    assert user.get_output_lines(script) == ["yes"] * 5


@slow
def test_a_program_in_the_background_finishes_after_its_parent(each_launch_mode):
    delayed_command = "sleep 1.5; python -c 'import sqlite3' && cp /etc/debian_version b"
    with subprocess.Popen(
        [each_launch_mode.root / "bin/start-shell", "-c", f'nohup sh -c "{delayed_command}" >out 2>&1 &'],
        env=each_launch_mode.env | {"EBTORCH_IDLE_SECONDS": "0"},
        cwd=each_launch_mode.home,
    ) as parent:
        assert parent.wait() == 0 and not (each_launch_mode.home / "b").exists()
    wait_until((each_launch_mode.home / "b").exists, 20)
