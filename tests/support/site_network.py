"""A site's MPI modules, and small plugins for NCCL."""

from . import WORK, run

MPIS = {"OpenMPI/5.0": WORK / "openmpi-5.0", "MPICH/4.3": WORK / "mpich-4.3"}


def write_module(site, name, prefix):
    path = site.path / "modules/all" / f"{name}.lua"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'prepend_path("PATH", "{prefix}/bin")\nprepend_path("LD_LIBRARY_PATH", "{prefix}/lib")\n')
    return name


def build_library(path, code, *links):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{path.name},--no-as-needed", "-o", path, "-xc", "-", "-xnone"]
    run([*command, f"-L{path.parent}", *links], input=code)
    return path


def build_plugin(directory, *versions, links=()):
    code = "".join(f'const char *ncclNetPlugin_v{version}[40] = {{"Ours"}};\n' for version in versions)
    return build_library(directory / "lib/libnccl-net-ofi.so", code, *links)
