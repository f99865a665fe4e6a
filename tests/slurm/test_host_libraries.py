"""host_libraries replaces the image's libfabric with the host's real one."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest

from support import run, wheels

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
# Prints the version of each libfabric in argv, or of the copy in the package `bundle`.
PRINT_VERSIONS = """
import ctypes, os, sys, bundle
for name in sys.argv[1:] or [os.path.dirname(bundle.__file__) + "/libfabric.so.1"]:
    version = ctypes.CDLL(name).fi_version()
    print(f"{version >> 16}.{version & 0xFFFF}")
"""
# Loads each provider in /etc/libibverbs.d, by the file name that libibverbs would use.
LOAD_PROVIDERS = """
import ctypes, glob, re
suffix = re.search(rb"-rdmav[0-9]+[.]so", open("/ebtorch-libs/libibverbs.so.1", "rb").read())[0].decode()
for path in glob.glob("/etc/libibverbs.d/*.driver"):
    name = open(path).read().split()[1]
    ctypes.CDLL(f"lib{name}{suffix}")
    print(name)
"""


def find_host_library(name):
    return Path(re.search(rf"{re.escape(name)} .*=> (.*)", run(["/sbin/ldconfig", "-p"]).stdout)[1])


def test_the_hosts_libfabric_replaces_the_images(site, create_cluster_user, tmp_path):
    libfabric, libz = find_host_library("libfabric.so.1"), find_host_library("libz.so.1")
    # Three releases, of which only the highest is a real libfabric, and a libc that must not enter the container.
    for release, library in ("1.9", libz), ("1.15", libfabric), ("1.2", libz):
        directory = tmp_path / "cray" / release
        directory.mkdir(parents=True)
        shutil.copy(library, directory / "libfabric.so.1.0")
        for name in "libfabric.so", "libfabric.so.1":
            (directory / name).symlink_to("libfabric.so.1.0")
    (tmp_path / "more").mkdir()
    shutil.copy(find_host_library("libc.so.6"), tmp_path / "more")
    shutil.copy(libz, tmp_path / "more/libfabric.so.2")
    # A package that bundles its own copy, as MPI wheels do.
    with zipfile.ZipFile(wheels.write_wheel(tmp_path / "wheels", "bundle", "1.0"), "a") as wheel:
        wheel.write(libz, "bundle/libfabric.so.1")

    site.install(
        host_libraries=[f"{tmp_path}/cray/*/libfabric.so", f"{tmp_path}/more", "libibverbs", "libabsent"],
        pip_requirements=["bundle"],
        pip_wheel_dir=str(tmp_path / "wheels"),
    )
    user = create_cluster_user(site)
    (user.home / "versions.py").write_text(PRINT_VERSIONS)
    release = run(["dpkg-query", "-Wf", "${Version}", "libfabric1"]).stdout
    script = """
        srun -N2 python versions.py libfabric.so.1
        srun python versions.py
        srun singularity exec $SIF conda-python-simple versions.py libfabric.so.1
        srun singularity exec $SIF conda-python-simple versions.py
    """
    assert user.get_output_lines(script) == [re.match(r"\d+\.\d+", release)[0]] * 5
    (user.home / "providers.py").write_text(LOAD_PROVIDERS)
    assert set(user.get_output_lines("python providers.py")) == {
        path.stem for path in Path("/etc/libibverbs.d").iterdir()
    }
    bound_libraries = set(user.get_output_lines("start-shell -c 'ls /ebtorch-libs'"))
    assert {"libfabric.so.1", "libibverbs.so.1", "librdmacm.so.1", "libmlx5.so.1"} <= bound_libraries
    assert not bound_libraries & {"libc.so.6", "libm.so.6", "libgcc_s.so.1", "libfabric.so.2"}


def test_library_that_cannot_load_is_rejected(site, tmp_path):
    library = tmp_path / "libbroken.so"
    library.write_bytes(find_host_library("libfabric.so.1").read_bytes().replace(b"librdmacm.so.1", b"libmissing.so1"))
    message = site.eb_expecting_failure(site.write_easyconfig(host_libraries=[str(library)]))
    assert "does not load in the image" in message and "libmissing.so1" in message
