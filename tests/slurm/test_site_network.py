"""host_mpi and network_plugin."""

import shutil

import pytest
from easybuild.easyblocks.generic._ebtorch.install.image import host_libraries, runtime

from support import LAUNCH_MODES, build_once, images, native, run, site_network, toolchain, wheels
from support.cluster import NO_CROSS_MEMORY_ENV
from support.site_network import MPIS, build_library, build_plugin
from support.sites import Site

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
MPI_CHECK = "python $CONTAINERROOT/examples/mpi_check.py"
REFRAME = "tests=$CONTAINERROOT/examples/acceptance.py; reframe -C $tests -c $tests -r -n Mpi"
LAUNCHERS = {
    ("OpenMPI/5.0", "mpirun"): "salloc -Q -N2 -n3 mpirun --allow-run-as-root --bind-to none -n 3",
    ("OpenMPI/5.0", "srun"): "srun -N2 -n3 --mpi=pmix",
    ("MPICH/4.3", "mpirun"): "salloc -Q -N2 -n3 mpirun -n 3",
    ("MPICH/4.3", "srun"): "srun -N2 -n3 --mpi=pmi2",
}
IN_CI = {("OpenMPI/5.0", "mpirun", "joined"), ("MPICH/4.3", "srun", "plain")}


@pytest.fixture
def create_mpi_user(shared, create_cluster_user, wheelhouse):
    """Open MPI's module has mpi4py in a layer. With MPICH's, the user installs it."""

    def install_site(mpi_module, directory):
        site = Site(directory)
        layer = {"pip_requirements": ["mpi4py"], "pip_wheel_dir": str(wheelhouse)} if "Open" in mpi_module else {}
        site.install(host_mpi=site_network.write_module(site, mpi_module, MPIS[mpi_module]), copy_image=False, **layer)

    def create_user(mpi_module):
        user = create_cluster_user(
            Site(build_once(shared / f"site-{mpi_module[:4]}", lambda directory: install_site(mpi_module, directory))),
            **NO_CROSS_MEMORY_ENV,
        )
        user.sh(f"pip -q install -f {wheelhouse} mpi4py")
        return user

    return create_user


@pytest.mark.parametrize(
    ("mpi_module", "launcher", "launch_mode"),
    [
        pytest.param(*pair, launch_mode, marks=[] if (*pair, launch_mode) in IN_CI else pytest.mark.long)
        for pair in LAUNCHERS
        for launch_mode in LAUNCH_MODES
    ],
)
def test_mpi4py_uses_the_sites_mpi_on_two_nodes(create_mpi_user, mpi_module, launcher, launch_mode):
    lines = sorted(
        create_mpi_user(mpi_module).get_output_lines(
            f"{LAUNCHERS[mpi_module, launcher]} {MPI_CHECK}", env=LAUNCH_MODES[launch_mode]
        )
    )
    assert [line.partition(",")[0] for line in lines] == ["rank 0 of 3: n1", "rank 1 of 3: n1", "rank 2 of 3: n2"]
    assert all(f", {MPIS[mpi_module]}/lib/libmpi.so" in line for line in lines)


def test_only_mpi_libraries_are_bound_and_no_other_mpirun_takes_precedence(create_mpi_user, wheelhouse):
    user = create_mpi_user("MPICH/4.3")
    assert "MPI           MPICH Version: 4.3" in user.sh("pytorch-doctor").stdout
    bound_libraries = user.get_output_lines("start-shell -c 'ls /ebtorch-libs'")
    assert "libmpi.so.12" in bound_libraries
    assert not {"libc.so.6", "libgfortran.so.5", "libstdc++.so.6"} & set(bound_libraries)
    assert str(MPIS["MPICH/4.3"]) not in user.sh("start-shell -c 'echo $LD_LIBRARY_PATH'").stdout
    assert "would shadow the mpirun of MPICH/4.3" in user.run_expecting_failure(f"pip install -f {wheelhouse} mpich")
    message = user.run_expecting_failure(f"PATH={MPIS['OpenMPI/5.0']}/bin:$PATH pytorch-doctor")
    assert "'mpirun' in your shell is" in message
    env = {"RFM_POLL_RATE_MAX": "1"}
    assert "The all-reduce used: MPICH Version: 4.3" in user.sh(REFRAME, env=env | {"SLURM_MPI_TYPE": "pmi2"}).stdout


def test_pip_and_the_doctor_warn_of_a_shadowed_mpirun_without_host_mpi(user, wheelhouse):
    result = user.sh(f"pip -q install -f {wheelhouse} mpich; pytorch-doctor")
    assert (
        "comes before the site's" in result.stderr and "Your package mpich shadows the site's mpirun" in result.stdout
    )


def test_incompatible_mpi_fails_the_installation(site, tmp_path):
    extension = build_library(tmp_path / "MPI.so", "", f"-L{MPIS['OpenMPI/5.0']}/lib", "-lmpi")
    wheels.write_wheel(tmp_path / "wheels", "mpi4py", "3.1", extra_files={"mpi4py/MPI.so": extension.read_bytes()})
    layer = {"pip_requirements": ["mpi4py"], "pip_wheel_dir": str(tmp_path / "wheels")}
    mpi_module = site_network.write_module(site, "MPICH/4.3", MPIS["MPICH/4.3"])
    message = site.eb_expecting_failure(site.write_easyconfig(host_mpi=mpi_module, **layer))
    assert "mpi4py is built for Open MPI's ABI" in message

    newer_library = build_library(
        tmp_path / "new/lib/libmpi.so.12", "#include <unistd.h>\nint call(void) { return gettid(); }"
    )
    newer_library.write_bytes(newer_library.read_bytes().replace(b"GLIBC_2.30", b"GLIBC_2.99"))
    message = site.eb_expecting_failure(
        site.write_easyconfig(host_mpi=site_network.write_module(site, "New/1", tmp_path / "new"))
    )
    assert "GLIBC_2.99' not found" in message and "Use an image whose C library" in message
    assert "cannot be loaded here" in site.eb_expecting_failure(site.write_easyconfig(host_mpi="Absent/1"))


def create_nccl_layer(directory, use_real_nccl):
    """Return the parameters for a layer with NCCL: the real wheel, or a stub that has only its version strings."""
    if use_real_nccl:
        run(["pip", "download", "--no-deps", "--dest", directory, "nvidia-nccl-cu13==2.30.7"])
    else:
        code = "".join(f'const char *v{number} = "ncclNetPlugin_v{number}";' for number in range(6, 13))
        content = build_library(directory / "libnccl.so.2", code).read_bytes()
        wheels.write_wheel(
            directory, "nvidia_nccl_cu13", "2.30.7", extra_files={"nvidia/nccl/lib/libnccl.so.2": content}
        )
    return {"pip_requirements": ["nvidia-nccl-cu13"], "pip_wheel_dir": str(directory), "copy_image": False}


@pytest.mark.parametrize(
    "use_real_nccl", [False, pytest.param(True, marks=pytest.mark.long)], ids=["strings", "real NCCL"]
)
def test_plugin_must_load_and_have_an_interface_version_that_nccl_supports(
    site, create_cluster_user, tmp_path, use_real_nccl
):
    settings = create_nccl_layer(tmp_path / "wheels", use_real_nccl) | {"multinode_env": {"NCCL_NET": "AWS Libfabric"}}
    missing_library = build_library(tmp_path / "lacking/lib/libgone.so", "")
    driver = build_library(missing_library.parent / "libcuda.so.1", "")
    expected_errors = {
        None: "Set network_plugin to",
        build_plugin(
            tmp_path / "old", 4, 5
        ): "too old: it offers version 4 and 5 of the interface, and libnccl.so.2 takes 6 to 12",
        build_plugin(tmp_path / "new", 99): "too new: it offers version 99",
        build_plugin(tmp_path / "lacking", 10, links=["-lgone"]): "does not load: libgone.so",
        # The dynamic loader would fail first on the driver library, which only a GPU node has.
        build_plugin(
            tmp_path / "both", 10, links=[f"-L{missing_library.parent}", "-l:libcuda.so.1", "-lgone"]
        ): "does not load: libgone.so",
    }
    missing_library.unlink()
    driver.unlink()
    for path, cause in expected_errors.items():
        message = site.eb_expecting_failure(
            site.write_easyconfig("venv", network_plugin=path and str(path), **settings)
        )
        assert cause in message and str(path or "NCCL_NET=AWS Libfabric") in message

    build_plugin(tmp_path / "ofi", 5, 10, links=["-l:libfabric.so.1"])
    site.install("venv", network_plugin=site_network.write_module(site, "aws-ofi-nccl/1", tmp_path / "ofi"), **settings)
    user = create_cluster_user(site)
    report = user.sh("pytorch-doctor").stdout
    assert "aws-ofi-nccl/1 (/ebtorch-libs/libnccl-net-site.so); libfabric offers" in report and " tcp" in report
    # The test's nodes have no other network.
    assert "finds no fast network, and would fall back on TCP" in user.run_expecting_failure("srun pytorch-doctor")
    message = user.run_expecting_failure("NCCL_NET_PLUGIN=none pytorch-doctor")
    assert "may fall back on TCP: NCCL finds no plugin" in message


@pytest.mark.parametrize("options", [[], pytest.param(["--filter-env-vars=LD_LIBRARY_PATH"], marks=pytest.mark.long)])
def test_pytorch_tools_provides_the_plugin_to_a_native_module(tmp_path, options):
    site, site_packages = native.NativeSite(tmp_path / "site"), tmp_path / "theirs" / toolchain.SITE
    create_nccl_layer(tmp_path / "wheels", use_real_nccl=False)
    native.write_stub_torch(tmp_path / "wheels", "2.9.1", hip="6.4")
    for wheel in tmp_path.glob("wheels/*.whl"):
        shutil.unpack_archive(wheel, site_packages, "zip")
    values = {"easyblock": "PyTorchTools", "name": "PyTorch-tools", "version": "1.0", "accelerator": None}
    for name in "libstdc++.so.6", "libhelper.so":
        build_library(tmp_path / "ofi/lib" / name, "")
    build_plugin(tmp_path / "ofi", 10, links=["-l:libstdc++.so.6", "-lhelper"])
    site.eb(site.write_easyconfig(None, **values, network_plugin=str(tmp_path / "ofi")), *options)
    linked_libraries = {path.name for path in site.path.glob("software/PyTorch-tools/*/current/network-plugin/*")}
    assert "libhelper.so" in linked_libraries and "libstdc++.so.6" not in linked_libraries
    script = f"module load {toolchain.PYTHON} PyTorch-tools; PYTHONPATH={site_packages} pytorch-doctor"
    assert f"NCCL plugin   {tmp_path}/ofi (" in site.sh(script).stdout


def test_plugin_directories_do_not_shadow_the_image():
    directories = ["/opt", "/opt/site", "/opt/site/lib", "/usr/local", "/usr/local/lib", "/usr/local/lib/ucx"]
    bindable = host_libraries._filter_absent_in_image(
        runtime.Runtime.find_on_path(), images.get_sif("system"), directories, []
    )
    assert bindable == ["/opt/site", "/usr/local/lib/ucx"]
