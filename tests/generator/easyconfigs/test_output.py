"""What generate writes, removes and leaves alone."""

import errno
import fcntl
import multiprocessing
import os
import signal
import subprocess
from concurrent.futures import ProcessPoolExecutor

import pytest

from ebtorch.easyconfigs.writing import output_lock


def format_matrix(*pytorch, image="a"):
    return f"extends: []\nbuilds: [{{pytorch: [{', '.join(pytorch)}], accelerator: cpu, image_uri: docker://{image}}}]"


def test_stale_files_are_removed_and_other_files_are_kept(maintainer):
    maintainer.generate(format_matrix("2.7.1", "2.8.0", "2.9.1"))
    maintainer.write("easyconfigs/Mine-1.0.eb", "name = 'Mine'")
    edited = maintainer.output / "PyTorch-2.8.0-cpu.eb"
    edited.write_text("# mine now\n" + edited.read_text())
    assert "PyTorch-2.8.0-cpu.eb is no longer in the matrix; kept" in maintainer.generate(format_matrix("2.9.1")).err
    assert sorted(maintainer.read_files(maintainer.output)) == [
        "Mine-1.0.eb",
        "PyTorch-2.8.0-cpu.eb",
        "PyTorch-2.9.1-cpu.eb",
    ]


@pytest.mark.parametrize("modification", ["edited", "rewritten", "linked", "directory"])
def test_nothing_is_written_if_one_file_is_not_generated(maintainer, modification):
    maintainer.generate(format_matrix("2.8.0", "2.9.1"))
    path = maintainer.output / "PyTorch-2.9.1-cpu.eb"
    moved = path.rename(maintainer.directory / "elsewhere")
    {
        "edited": lambda: path.write_text(moved.read_text() + "binds = ['/data']\n"),
        "rewritten": lambda: path.write_text("name = 'PyTorch'\n"),
        "linked": lambda: path.symlink_to(moved),
        "directory": path.mkdir,
    }[modification]()
    assert "by hand" in maintainer.generate_expecting_failure(format_matrix("2.7.1", "2.8.0", "2.9.1", image="b"))


@pytest.mark.parametrize("operation", ["open", "replace"])
def test_failure_halfway_leaves_the_old_files(maintainer, monkeypatch, operation):
    maintainer.generate(format_matrix("2.6.0", "2.8.0", "2.9.1"))
    original_function, temporary_paths = getattr(os, operation), []

    def fail_on_last(path, *arguments, **options):
        if "/.new-" in str(path):
            temporary_paths.append(path)
            if len(temporary_paths) == 3:
                raise OSError(errno.ENOSPC, "No space left on device", path)
        return original_function(path, *arguments, **options)

    monkeypatch.setattr(os, operation, fail_on_last)
    assert "No space left on device" in maintainer.generate_expecting_failure(
        format_matrix("2.7.1", "2.8.0", "2.9.1", image="b")
    )


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_halfway_leaves_the_old_files(maintainer, monkeypatch, request, signal_number):
    # A test run in the background or under nohup ignores some of these.
    old_handler = signal.signal(
        signal_number, signal.default_int_handler if signal_number == signal.SIGINT else signal.SIG_DFL
    )
    request.addfinalizer(lambda: signal.signal(signal_number, old_handler))
    maintainer.generate(format_matrix("2.8.0", "2.9.1"))
    maintainer.write_matrix(format_matrix("2.8.0", "2.9.1", image="b"))
    before, original_replace = maintainer.read_files(), os.replace

    def replace_then_signal(path, target):
        monkeypatch.setattr(os, "replace", original_replace)
        original_replace(path, target)
        assert signal.getsignal(signal_number) != signal.SIG_DFL
        signal.raise_signal(signal_number)

    monkeypatch.setattr(os, "replace", replace_then_signal)
    maintainer.run("generate", status=130)
    assert maintainer.read_files() == before


def test_forgotten_matrix_option_removes_nothing(maintainer):
    maintainer.generate(format_matrix("2.9.1"))
    (maintainer.directory / "ebtorch.yaml").rename("site.yaml")
    before = maintainer.read_files()
    for command in "generate", "outdated":
        assert "there is no ebtorch.yaml here" in maintainer.run(command, status=2).err
    assert maintainer.read_files() == before


def test_check_and_diff_write_nothing(maintainer):
    maintainer.generate(format_matrix("2.8.0", "2.9.1"))
    assert maintainer.run("generate", "--check").out == ""
    maintainer.write_matrix(format_matrix("2.7.1", "2.9.1", image="b"))
    before = maintainer.read_files()
    assert maintainer.run("generate", "--check", status=1).out.splitlines() == [
        "would create easyconfigs/PyTorch-2.7.1-cpu.eb",
        "would update easyconfigs/PyTorch-2.9.1-cpu.eb",
        "would remove easyconfigs/PyTorch-2.8.0-cpu.eb",
    ]
    assert "-image_uri = 'docker://a'\n+image_uri = 'docker://b'\n" in maintainer.run("generate", "--diff").out
    assert maintainer.read_files() == before


def test_check_notices_an_edit(maintainer):
    maintainer.generate(format_matrix("2.9.1"))
    with (maintainer.output / "PyTorch-2.9.1-cpu.eb").open("a") as stream:
        stream.write("binds = ['/data']\n")
    assert "edited by hand" in maintainer.run("generate", "--check", status=1).out


def test_selecting_cells_touches_no_other(maintainer):
    maintainer.generate(format_matrix("2.7.1", "2.8.0", "2.9.1"))
    maintainer.generate(format_matrix("2.8.0", "2.9.1", image="b"), "PyTorch-2.9.1-cpu.eb")
    assert [maintainer.read_easyconfig(f"{v}-cpu")["image_uri"][-1] for v in ("2.7.1", "2.8.0", "2.9.1")] == [
        "a",
        "a",
        "b",
    ]


@pytest.mark.slow
def test_output_does_not_depend_on_the_hash_seed(maintainer):
    for seed in "12":
        maintainer.run_offline("ebtorch", "generate", "--matrix=shipped", "--output", seed, PYTHONHASHSEED=seed)
    assert maintainer.read_files(maintainer.directory / "1") == maintainer.read_files(maintainer.directory / "2") != {}


@pytest.mark.slow
def test_easystack_lets_eb_find_everything(maintainer):
    maintainer.generate(format_matrix("2.8.0", "2.9.1"), "--output", "my directory", "--easystack", "stack.yaml")
    planned = maintainer.run_offline("eb", "--easystack", "stack.yaml", "--dry-run")
    assert "(module: PyTorch/2.8.0-cpu)" in planned and "(module: PyTorch/2.9.1-cpu)" in planned


@pytest.mark.slow
def test_second_run_waits_until_the_first_has_rolled_back(maintainer, monkeypatch):
    maintainer.generate(format_matrix("2.8.0", "2.9.1"))
    maintainer.write_matrix(format_matrix("2.8.0", "2.9.1", image="b"))
    original_replace, other_runs = os.replace, []

    def start_another_and_fail(path, target):
        monkeypatch.setattr(os, "replace", original_replace)
        original_replace(path, target)
        other_runs.append(subprocess.Popen(["ebtorch", "generate"], stderr=subprocess.PIPE, text=True))
        assert "another ebtorch is writing to easyconfigs; waiting" in other_runs[0].stderr.readline()
        maintainer.write_matrix(format_matrix("2.8.0", "2.9.1", image="c"))
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", start_another_and_fail)
    maintainer.run("generate", status=130)
    assert (other_runs[0].communicate()[1], other_runs[0].returncode) == ("", 0)
    assert [maintainer.read_easyconfig(f"{v}-cpu")["image_uri"] for v in ("2.8.0", "2.9.1")] == ["docker://c"] * 2
    assert len(maintainer.read_files(maintainer.output)) == 2


def increment_counter(counter):
    # Each release removes the lock file, and often its directory, while other processes wait for it.
    with output_lock.lock_directory(counter.parent / "new" / "output", lambda message: None):
        counter.write_text(str(int(counter.read_text()) + 1))


def test_output_lock_is_exclusive(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")
    with ProcessPoolExecutor(8, multiprocessing.get_context("fork")) as pool:
        list(pool.map(increment_counter, [counter] * 400))
    assert counter.read_text() == "400"


def test_failed_run_leaves_no_directory(maintainer):
    maintainer.generate_expecting_failure("builds: [{pytorch: 2.9.1}]", "--output", "new/output")
    assert not (maintainer.directory / "new").exists()


def test_file_system_without_locks_gets_a_warning(maintainer, monkeypatch):
    def fail_with_enosys(*_):
        # As Lustre does when it is mounted with noflock.
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", fail_with_enosys)
    assert "has no locks; run only one" in maintainer.generate(format_matrix("2.9.1")).err
    assert list(maintainer.read_files(maintainer.output)) == ["PyTorch-2.9.1-cpu.eb"]


SECRETS = """
    builds:
      - {pytorch: 2.8.0, accelerator: cpu, image_uri: docker://a}
      - {pytorch: 2.9.0, accelerator: cpu, image_uri: docker://a, pip_env: {TOKEN: battery}}
      - pytorch: 2.9.1
        accelerator: cpu
        image_uri: docker://a
        pip_index_url: https://ada:horse@example.org/simple
        pip_requirements: ['a @ https://example.org/a.zip?token=horse']
    addons: [{name: B, version: 1, when: {pytorch: 2.9.1}, pip_requirements: ['b @ git+https://horse@example.org/b']}]
"""


def test_no_command_prints_credentials(maintainer):
    maintainer.write_matrix(SECRETS)
    commands = "explain *", "list --markdown", "list --json", "generate --diff"
    outputs = {command: maintainer.run(*command.split()).out for command in commands}
    maintainer.write_matrix(SECRETS.replace("docker://a", "https//ada:x https://ada:horse@example.org"))
    outputs["error"] = maintainer.run("list", status=2).err
    assert [name for name, text in outputs.items() if "horse" in text] == []
    assert "https://****@example.org/simple" in outputs["explain *"] and "battery" not in outputs["explain *"]


def test_a_secret_is_no_more_readable_than_in_the_matrix(maintainer, request):
    old_umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(old_umask))

    def get_file_modes():
        return [path.stat().st_mode & 0o777 for path in sorted(maintainer.output.glob("PyTorch-*"))]

    maintainer.write("private.yaml", "format: 1" + SECRETS.replace("\n    ", "\n")).chmod(0o640)
    maintainer.generate("extends: private.yaml")
    assert get_file_modes() == [0o644, 0o640, 0o640]
    (maintainer.output / "PyTorch-2.8.0-cpu.eb").chmod(0o600)
    maintainer.generate("extends: private.yaml\noverrides: [{binds: /data}]")
    assert get_file_modes() == [0o600, 0o640, 0o640]
