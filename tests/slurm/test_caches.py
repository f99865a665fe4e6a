"""The location of kernel caches, and their archive."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from easybuild.easyblocks.generic._ebtorch.launcher.container import caches

from support import LAUNCH_MODES, launcher, run, wait_until

COMMON_VARIABLES = {"TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "EBTORCH_CACHE_DIR"}


@pytest.fixture
def env(tmp_path):
    (tmp_path / "local $(id)").mkdir()
    return {"EBTORCH_NODE_DIR": str(tmp_path / "local $(id)")}


@pytest.fixture
def archive(env, tmp_path):
    env["EBTORCH_CACHE_ARCHIVE"] = str(tmp_path / "warm 'cache'.zip")
    return Path(env["EBTORCH_CACHE_ARCHIVE"])


def get_cache_environment(env, accelerator="cpu"):
    """Return `env` with the cache variables that the launcher adds."""
    invocation = launcher.make_invocation(env=env)
    caches.set_cache_variables(
        launcher.make_settings(accelerator, root=launcher.get_code_root()), invocation, invocation.env
    )
    return invocation.env


def run_concurrently(count, function):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: function(), range(count)))


def run_save_caches(env, **options):
    return run(
        [sys.executable, f"{launcher.get_code_root()}/libexec/python/tools.py", "save-caches"],
        env=get_cache_environment(env),
        **options,
    )


def get_cache_directory(env, **extra_env):
    return Path(get_cache_environment(env | extra_env)["EBTORCH_CACHE_DIR"])


@pytest.mark.parametrize(
    ("accelerator", "accelerator_variables"),
    [
        ("cpu", set()),
        ("cuda", {"CUDA_CACHE_PATH"}),
        ("rocm", {"MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR"}),
        ("xpu", {"SYCL_CACHE_DIR", "NEO_CACHE_DIR"}),
    ],
)
def test_caches_are_in_a_private_node_local_directory(env, accelerator, accelerator_variables):
    cache_env = get_cache_environment(env, accelerator)
    (private_directory,) = Path(env["EBTORCH_NODE_DIR"]).iterdir()
    assert private_directory.stat().st_mode & 0o777 == 0o700
    names = {name for name, value in cache_env.items() if value.startswith(f"{private_directory}/")}
    assert names == COMMON_VARIABLES | accelerator_variables
    assert all(os.path.isdir(cache_env[name]) for name in accelerator_variables)


@pytest.mark.parametrize("extra_env", [{}, {"EBTORCH_CACHE_ARCHIVE": "/no/such.zip"}])
@pytest.mark.parametrize("name", ["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"])
def test_each_revision_has_its_own_compiler_caches(env, extra_env, name):
    def get_cache_path(**values):
        invocation = launcher.make_invocation(env=env | extra_env)
        caches.set_cache_variables(launcher.make_settings(**values), invocation, invocation.env)
        return invocation.env[name]

    first = {"revision": "/a/revisions/1"}
    others = {"revision": "/a/revisions/2"}, {"revision": "/b/revisions/1"}, first | {"image_labels": "{}"}
    assert len({get_cache_path(**values) for values in (first, first, *others)}) == 4


def test_user_value_takes_precedence(env):
    assert get_cache_environment(env | {"TRITON_CACHE_DIR": "/mine"})["TRITON_CACHE_DIR"] == "/mine"


@pytest.mark.parametrize(
    "create_command",
    ["install -d -m 700 -o daemon $1", "mkdir -m 777 $1", "ln -s . $1", "ln -s nowhere $1", "touch $1"],
)
def test_concurrent_ranks_agree_on_a_fallback_if_the_directory_is_unsafe(env, create_command, capfd):
    default_directory = Path(env["EBTORCH_NODE_DIR"], f"ebtorch-{os.geteuid()}-here")
    run(["bash", "-c", create_command.replace("$1", '"$1"'), "-", default_directory])
    paths = run_concurrently(12, lambda: get_cache_environment(env, "rocm")["MIOPEN_USER_DB_PATH"])
    assert capfd.readouterr().err == ""
    assert paths == [f"{default_directory}.1/{default_directory.name}/cache/PyTorch/1/node/miopen"] * 12


def test_unusable_node_directory_is_reported(capfd):
    assert "TRITON_CACHE_DIR" not in get_cache_environment({"EBTORCH_NODE_DIR": "/no/such"})
    assert "/no/such on here" in capfd.readouterr().err


def test_concurrent_ranks_unpack_the_archive_without_changing_running_jobs(env, archive):
    old_cache = get_cache_directory(env, SLURM_JOB_ID="1")
    kernel = old_cache / "triton/HASH"
    kernel.mkdir(parents=True)
    (kernel / "add.cubin").write_text("code")
    (kernel / "__grp__add.json").write_text(json.dumps({"child_paths": {"add.cubin": f"{kernel}/add.cubin"}}))
    run_save_caches(env | {"SLURM_JOB_ID": "1"})
    (kernel / "add.cubin").write_text("in use")

    assert (
        run_concurrently(4, lambda: (get_cache_directory(env, SLURM_JOB_ID="2") / "triton/HASH/add.cubin").read_text())
        == ["code"] * 4
    )
    new_kernel = get_cache_directory(env, SLURM_JOB_ID="2") / "triton/HASH"
    assert json.loads((new_kernel / "__grp__add.json").read_text()) == {
        "child_paths": {"add.cubin": f"{new_kernel}/add.cubin"}
    }
    assert (kernel / "add.cubin").read_text() == "in use"
    assert sorted(path.name for path in old_cache.parent.glob("[!.]*")) == ["job-1", "job-2"]


def test_invalid_archive_neither_stops_the_job_nor_is_overwritten(env, archive, capfd):
    archive.write_text("results")
    get_cache_environment(env)
    assert "caches start empty" in capfd.readouterr().err
    (get_cache_directory(env) / "kernel").touch()
    assert "is no cache archive" in run_save_caches(env, check=False).stderr
    assert archive.read_text() == "results"


def test_save_caches_reports_each_missing_prerequisite(env, tmp_path):
    assert "Set EBTORCH_CACHE_ARCHIVE" in run_save_caches(env, check=False).stderr
    env["EBTORCH_CACHE_ARCHIVE"] = f"{tmp_path}/no/such.zip"
    assert "is empty" in run_save_caches(env, check=False).stderr
    (get_cache_directory(env) / "kernel").touch()
    assert run_save_caches(env, check=False).stderr.startswith(f"Cannot save the caches in {tmp_path}/no/such.zip")


def test_save_caches_merges_with_what_another_job_saved(env, archive):
    directories = {job_id: get_cache_directory(env, SLURM_JOB_ID=job_id) for job_id in "12"}
    for job_id, directory in directories.items():
        (directory / f"kernel-{job_id}").write_text(job_id)
        run_save_caches(env | {"SLURM_JOB_ID": job_id})
    assert sorted(path.name for path in get_cache_directory(env, SLURM_JOB_ID="3").glob("kernel-*")) == [
        "kernel-1",
        "kernel-2",
    ]
    assert not list(
        get_cache_directory(env, SLURM_JOB_ID="3", EBTORCH_CACHE_ARCHIVE=f"{archive}.other").glob("kernel-*")
    )


@pytest.mark.slow
@pytest.mark.parametrize("launch_mode", LAUNCH_MODES)
def test_running_job_uses_only_a_private_directory_after_tmp_cleanup(installed, tmp_path, launch_mode):
    (tmp_path / "node").mkdir()
    user = installed("system").create_user(
        tmp_path / "home", EBTORCH_NODE_DIR=str(tmp_path / "node"), **LAUNCH_MODES[launch_mode]
    )
    code = """if True:
        import os, sys
        for line in sys.stdin:
            os.makedirs(os.environ["TRITON_CACHE_DIR"], exist_ok=True)
            print(os.path.realpath(os.environ["TRITON_CACHE_DIR"]))
    """
    with user.start_python(code) as job:

        def query_directory():
            print(file=job.stdin, flush=True)
            return tmp_path / "node" / Path(job.stdout.readline()).relative_to(tmp_path / "node").parts[0]

        initial_directory = query_directory()
        shutil.rmtree(initial_directory)
        wait_until(
            lambda: query_directory() == initial_directory and initial_directory.stat().st_mode & 0o777 == 0o700, 10
        )
        # Simulate another user recreating the directory after a tmp cleaner has deleted it.
        initial_directory.chmod(0o777)
        os.chown(initial_directory, 2, 2)
        wait_until(lambda: query_directory() != initial_directory, 10)
        assert query_directory().stat().st_mode & 0o777 == 0o700
        job.stdin.close()
