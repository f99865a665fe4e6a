"""Install wheel cells on the stub toolchain, with real eb and Lmod."""

import contextlib
import functools
import http.server
import re
import shutil
import threading
import urllib.request
import zipfile
from pathlib import Path

from easybuild.easyblocks.generic._ebtorch.startup.pip_guard import NEWEST_TESTED_PIP

from ebtorch.lock.indexes import IndexClient

from . import WORK, build_once, run, toolchain, wheels
from .sites import Site, User

# Upstream's easyconfigs that depend on PyTorch 2.1.2, and their sources on PyPI.
DEPENDENTS = {
    "THOP-0.1.1.post2209072238": {"thop": "thop-0.1.1.post2209072238-py3-none-any.whl"},
    "PyTorch-Ignite-0.4.13": {"pytorch-ignite": "pytorch-ignite-0.4.13.tar.gz"},
    "pyro-ppl-1.9.0": {
        "opt-einsum": "opt_einsum-3.3.0.tar.gz",
        "pyro-api": "pyro-api-0.1.2.tar.gz",
        "pyro-ppl": "pyro-ppl-1.9.0.tar.gz",
    },
}


class NativeSite(Site):
    def __init__(self, path):
        super().__init__(path)
        self.env |= {"MODULEPATH": f"{self.path}/modules/all:{toolchain.get_module_path()}"}
        self.env = {name: value for name, value in self.env.items() if not name.startswith("PIP_")}
        self.env |= {"PIP_CONFIG_FILE": "/dev/null"}

    def sh(self, script, **options):
        return run(
            ["bash", "-c", f"source {self.init}; set -eo pipefail\n{script}"], env=self.env, cwd=self.path, **options
        )

    def ebtorch(self, arguments, **options):
        return self.sh(f"ebtorch {arguments}", **options).output

    def create_user(self, home, **env):
        return User(self, Path(home), {"MODULEPATH": self.env["MODULEPATH"], **env})

    def write_dependents(self, upstream, names, pytorch):
        """Copy upstream's easyconfigs `names`, with `pytorch` as their PyTorch dependency. Return the paths."""
        paths = []
        for name in names:
            download_files(self.path / "sources", DEPENDENTS[name])
            (original,) = upstream.glob(f"?/*/{name}-foss-2023a.eb")
            text, count = re.subn(r"\('PyTorch', '2.1.2'\)", repr(("PyTorch", *pytorch)), original.read_text())
            assert count == 1
            paths.append(self.path / original.name)
            paths[-1].write_text(text)
        return paths


def _get_cached_download(project, name):
    def download_file(cache):
        indexes = IndexClient()
        (url,) = (file.url for file in indexes.list_files(indexes.default_url, project) if file.filename == name)
        urllib.request.urlretrieve(url, cache / name)

    return build_once(WORK / "downloads" / name, download_file) / name


def download_files(directory, files):
    """Download `files`, a dict of file names by project, from pip's index into `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for project, name in files.items():
        shutil.copy(_get_cached_download(project, name), directory)


def get_newest_pip():
    return _get_cached_download("pip", f"pip-{NEWEST_TESTED_PIP}-py3-none-any.whl")


def build_cuda_libraries(directory, release):
    """Build libcusparse and its dependency libnvJitLink, which it finds through a RUNPATH as NVIDIA's does."""
    directory.mkdir(parents=True, exist_ok=True)
    compile_command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-xnone"]
    run([*compile_command, "-o", directory / "libnvJitLink.so"], input=f"int linked(void) {{ return {release}; }}")
    link_options = [
        "-o",
        directory / "libcusparse.so",
        f"-L{directory}",
        "-lnvJitLink",
        "-Wl,--enable-new-dtags,-rpath,$ORIGIN",
    ]
    run([*compile_command, *link_options], input="int linked(void); int release(void) { return linked(); }")
    return sorted(directory.iterdir())


def write_stub_torch(directory, version="2.13.0+cpu", *, requires=(), hip=None):
    """Write a torch wheel that passes a wheel cell's sanity check and, like the real one, has version.py."""
    code = wheels.STUB_TORCH_CODE.format(version=version, cuda=None, hip=hip) + "from_numpy = lambda array: array\n"
    extra_files = {"torch/version.py": f"__version__ = {version!r}\ncuda: str = None\nhip: str = {hip!r}\n"}
    extra_files["torch/lib/libtorch.so"] = ""
    return wheels.write_wheel(
        directory, "torch", version, code=code, requires=requires, scripts=["torchrun"], extra_files=extra_files
    )


def add_files(wheel, files):
    with zipfile.ZipFile(wheel, "a") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def write_torch_dependencies(directory):
    """Write stub wheels for what torch 2.13 requires and foss/2023a lacks. Return the real torch's requirements."""
    wheels.write_wheel(directory, "typing_extensions", "4.15.0")
    wheels.write_wheel(directory, "sympy", "1.14.0", requires=["mpmath<1.4,>=1.1.0"])
    wheels.write_wheel(directory, "setuptools", "80.9.0")
    names = "filelock typing-extensions>=4.10.0 setuptools>=77.0.3 sympy>=1.13.3 networkx>=2.5.1 jinja2 fsspec>=0.8.5"
    return names.split()


@contextlib.contextmanager
def serve_directory_listings(directory):
    """Serve an index of plain directory listings with no hashes or metadata, like AMD's. Yield its URL."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
