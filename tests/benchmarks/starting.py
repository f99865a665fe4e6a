"""How long Python takes to start, to import torch, and to reach a first all-reduce."""

import json
import shutil
import tempfile
import time

from support import WORK, get_clean_environment, helpers, images, run, site_network, wait_until, wheels
from support.cluster import Cluster
from support.registry import write_oci_layout
from support.sites import Site

from . import make_timer, print_comparison

ROOT = WORK / "rootfs"
# As restricted root, the other wrappers need APPTAINER_USERNS. It has no effect on an unprivileged runtime.
ENV = get_clean_environment() | {"APPTAINER_USERNS": "1", "EBTORCH_IDLE_SECONDS": "40"}
BANDWIDTH = """
import time
from mpi4py import MPI
world, data, rounds = MPI.COMM_WORLD, bytearray(2**24), 100
for timed in False, True:
    world.Barrier()
    start = time.perf_counter()
    for _ in range(rounds):
        world.Send(data, 1) if world.rank == 0 else world.Recv(data, 0)
    world.Barrier()
if world.rank == 0:
    print(time.perf_counter() - start)
"""
CHILDREN = """
import subprocess, sys, time
start = time.perf_counter()
for _ in range(10):
    subprocess.run([sys.argv[1] or sys.executable, "-c", "pass"], check=True)
print((time.perf_counter() - start) / 10)
"""
ALL_REDUCE = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
print(time.time())
dist.destroy_process_group()
"""
MINIMAL_LAUNCHER = """
export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=n1 MASTER_PORT=$((20000 + SLURM_JOB_ID))
exec apptainer exec "$@"
"""


def install_module(directory, **parameters):
    if not parameters.keys() & {"sources", "image_uri"}:
        parameters |= {"sources": [images.REAL.name], "image_dirs": [str(WORK)], "copy_image": False}
    return Site(directory).install(None, **parameters).root


def build_bare_command(image):
    return ["apptainer", "exec", image, "python3"]


def install_shpc_wrapper(directory):
    """Install the same image with shpc, and return the path of its `python` wrapper script."""
    recipe = directory / "registry/local/pytorch"
    recipe.mkdir(parents=True)
    shutil.copyfile(images.REAL, recipe / "image.sif")
    digest = "sha256:" + run(["sha256sum", images.REAL]).stdout.split()[0]
    entry = {"path": "image.sif", "url": "https://pytorch.org/", "maintainer": "site", "description": "PyTorch"}
    entry |= {"latest": {"1": digest}, "tags": {"1": digest}, "aliases": {"python": "/usr/bin/python3"}}
    (recipe / "container.yaml").write_text(json.dumps(entry))
    settings = next(WORK.glob("venv-shpc/lib/*/site-packages/shpc/settings.yml")).read_text()
    settings = settings.replace("https://github.com/singularityhub/shpc-registry", str(directory / "registry"))
    (directory / "settings.yml").write_text(settings.replace("$root_dir", str(directory)))
    run([WORK / "venv-shpc/bin/shpc", "--settings-file", directory / "settings.yml", "install", "local/pytorch:1"])
    return next(directory.glob("modules/**/bin/python"))


def make_wrapper_timers(directory, code):
    python = install_module(directory / "site") / "bin/python"
    return {
        "bare `apptainer exec`": make_timer([*build_bare_command(images.REAL), "-c", code], env=ENV),
        "shpc": make_timer([install_shpc_wrapper(directory), "-c", code], env=ENV),
        "ebtorch": make_timer([python, "-c", code], env=ENV),
        "ebtorch, per-command container": make_timer([python, "-c", code], env=ENV | {"EBTORCH_MOUNT": "runtime"}),
    }


def benchmark_start(directory):
    variants = make_wrapper_timers(directory, "pass")
    print_comparison("`python -c pass`", variants, rounds=61)
    site = Site(directory / "site")

    def make_child_timer(python):
        return lambda: float(run([site.root / "bin/python", "-c", CHILDREN, python], env=ENV).stdout)

    pythons = {"the image's Python": make_child_timer("/usr/bin/python3"), "`sys.executable`": make_child_timer("")}
    print_comparison("A child's start in the container", pythons, rounds=41)

    def time_first_start():
        """Time a start with no shared container, then stop that container so that it cannot skew the next round."""
        with tempfile.TemporaryDirectory(prefix="home-", dir="/tmp") as home:
            user = helpers.track_processes(site.create_user(home, APPTAINER_USERNS="1"))
            seconds = make_timer([site.root / "bin/python", "-c", "pass"], env=user.env)()
            helpers.kill_processes(helpers.find_namespace_servers(user))
            wait_until(lambda: not helpers.find_processes(user))
        return seconds

    bare_start = variants["bare `apptainer exec`"]
    print_comparison("The first start", {"bare `apptainer exec`": bare_start, "ebtorch": time_first_start}, rounds=41)
    user = helpers.track_processes(site.create_user(directory / "home"))
    user.python("import torch")
    wait_until(lambda: not helpers.find_processes(user, "ebtorch-relay"))
    print(f"| An idle container, after `import torch` | ebtorch | {helpers.get_resident_megabytes(user):.0f} MB | | |")


def benchmark_addons(directory):
    site = Site(directory)
    python = install_module(directory) / "bin/python"
    for name in "abc":
        wheels.write_wheel(directory / "wheels", name, "1.0", scripts=[name])
    site.eb(*(site.write_addon(name, [name]) for name in "abc"))
    user = site.create_user(directory / "home", EBTORCH_IDLE_SECONDS="20")

    def get_module_environment(names):
        return dict(line.split("=", 1) for line in user.sh(f"module load {names}; env -0").stdout.split("\0") if line)

    environments = {"no add-on": get_module_environment("PyTorch"), "three add-ons": get_module_environment("a b c")}
    for workload, code, rounds in ("`python -c pass`", "pass", 61), ("`import torch`", "import torch", 5):
        variants = {name: make_timer([python, "-c", code], env=env) for name, env in environments.items()}
        print_comparison(f"Add-ons, {workload}", variants, rounds=rounds)


def benchmark_mpi(directory):
    """Time 100 messages of 16 MiB. A time ratio of 1.05 means 0.95 of the bandwidth."""
    name = "MPICH/4.3"
    site_network.write_module(Site(directory / "site"), name, site_network.MPIS[name])
    python = install_module(directory / "site", host_mpi=name) / "bin/python"
    env = ENV | {"PYTHONUSERBASE": str(directory / "mpi"), "EBTORCH_USER_DIR": str(directory / "packages")}
    run([python, "-m", "pip", "install", "-q", "mpi4py==4.1.2"], env=env)
    (directory / "mpi").symlink_to(directory / "packages/PyTorch/2.13.0")
    env["MPI4PY_LIBMPI"] = str(site_network.MPIS[name] / "lib/libmpi.so.12")

    def make_transfer_timer(command, **extra_env):
        argv = [site_network.MPIS[name] / "bin/mpiexec", "-n", "2", command, "-c", BANDWIDTH]
        return lambda: float(run(argv, env=env | extra_env).stdout)

    variants = {"no container": make_transfer_timer(ROOT / "usr/bin/python3"), "ebtorch": make_transfer_timer(python)}
    variants["ebtorch, per-command container"] = make_transfer_timer(python, EBTORCH_MOUNT="runtime")
    print_comparison("Large MPI messages", variants, rounds=41)


def benchmark_repeated_import(directory):
    # The image was made from this machine's own distribution, so its Python runs here too.
    native_timer = make_timer(
        [ROOT / "usr/bin/python3", "-c", f"import torch; assert torch.__file__.startswith('{ROOT}')"]
    )
    # The lower bound for any container: a sandbox directory has nothing to mount or decompress.
    sandbox_timer = make_timer([*build_bare_command(ROOT), "-c", "import torch"], env=ENV)
    variants = {
        "no container": native_timer,
        "bare `apptainer exec`, sandbox directory": sandbox_timer,
        **make_wrapper_timers(directory, "import torch"),
    }
    del variants["ebtorch, per-command container"], variants["shpc"]
    print_comparison("Repeated `import torch`", variants, rounds=9)


def benchmark_compression(directory):
    run(["apptainer", "build", directory / "gzip.sif", ROOT])
    write_oci_layout(ROOT, directory / "oci")
    pulled = install_module(directory / "pulled", image_uri=f"oci:{directory}/oci")
    base = {"sources": ["bare.sif"], "image_dirs": [str(images.get_sif("bare").parent)]}
    layered = install_module(
        directory / "layer", **base, pip_requirements=["torch", "numpy"], pip_wheel_dir=str(WORK / "wheels")
    )
    variants = {
        "gzip SIF, bare `apptainer exec`": build_bare_command(directory / "gzip.sif"),
        "ebtorch, pulled image": [pulled / "bin/python"],
        "ebtorch, pip layer": [layered / "bin/python"],
    }
    print_comparison(
        "`import torch`",
        {name: make_timer([*command, "-c", "import torch"], env=ENV) for name, command in variants.items()},
        rounds=11,
    )


def benchmark_srun(directory):
    runscript = install_module(directory / "site") / "runscripts/conda-python-distributed"

    def make_all_reduce_timer(*command, **env):
        def measure_seconds():
            start = time.time()
            argv = ["srun", "-N2", "--ntasks-per-node=2", *command, "-c", ALL_REDUCE]
            return max(map(float, cluster.run(argv, env=ENV | env, cwd=directory).stdout.split())) - start

        return measure_seconds

    with Cluster() as cluster:
        variants = {
            "minimal launcher": make_all_reduce_timer("bash", "-c", MINIMAL_LAUNCHER, "-", images.REAL, "python3"),
            "ebtorch": make_all_reduce_timer(runscript),
        }
        print_comparison("`srun` to the first all-reduce", variants, rounds=7)
