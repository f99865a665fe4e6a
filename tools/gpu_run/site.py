"""An EasyBuild site in a temporary directory, made of the bundle and the clone."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from . import bundle, image
from .machine import PROGRAMS, Machine
from .running import Runner, StepError

REPO = Path(__file__).resolve().parents[2]
# What the machine's own site, runtime or Python has set.
FOREIGN = re.compile(
    r"APPTAINER|SINGULARITY|_?EBTORCH|EASYBUILD|EBROOT|EBVERSION|_*LMOD|_Module|MODULE|LOADEDMODULES|_LMFILES_|BASH_"
    r"|LUA_|PYTHON|VIRTUAL_ENV|CONDA|XDG_|SLURM|TRITON_CACHE_DIR|TORCHINDUCTOR_CACHE_DIR"
)
SETUP = """
import setuptools
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

kernel = CUDAExtension("doubling", ["doubling.cu"])
setuptools.setup(name="doubling", version="1.0", ext_modules=[kernel], cmdclass={"build_ext": BuildExtension})
"""


class Site:
    def __init__(self, directory: Path, deadline: float) -> None:
        self.directory, self.sif, self.tools = directory, directory / "pytorch.sif", directory / "bundle"
        self.env = {name: value for name, value in os.environ.items() if not FOREIGN.match(name)}
        self.env |= {
            "PATH": f"{directory}/wrapper:{self.tools}/apptainer/bin:{os.environ['PATH']}:/usr/sbin:/sbin",
            "HOME": str(directory),
            "XDG_CONFIG_DIRS": str(directory),
            "EBTORCH_NODE_DIR": str(directory),
            "EBTORCH_IDLE_SECONDS": "20",
        }
        if not os.path.exists("/usr/bin/python3"):
            self.env["EBTORCH_HOST_PYTHON"] = sys.executable
        self.run = Runner(directory, self.env, deadline)

    def run_with_lmod(self, script: str, *arguments: str | Path) -> str:
        return self.run("bash", "-c", f'source "$0" && {script}', self.tools / bundle.LMOD / "init/bash", *arguments)

    def run_with_module(self, *command: str | Path, name: str = "PyTorch") -> str:
        return self.run_with_lmod(f'module use "$HOME/modules/all" && module load {name} && exec "$@"', *command)

    def unpack_tools(self, archive: Path, machine: Machine) -> str:
        bundle.unpack_bundle(archive, self.tools)
        # --nv asks ldconfig, which does not know a driver that a container platform has put on LD_LIBRARY_PATH.
        directories = {Path(path).parent for path in machine.libraries if Path(path).name.startswith("libcuda.so")}
        driver = sorted(
            path for directory in directories for path in directory.glob("lib*.so*") if image.DRIVER.search(str(path))
        )
        with (self.tools / "apptainer/etc/apptainer/nvliblist.conf").open("a") as names:
            names.writelines(f"\n{path}" for path in driver if path.exists())
        return self.run("apptainer", "--version").strip()

    def make_image(self, machine: Machine) -> str:
        squashfs = self.directory / "pytorch.sqsh"
        image.build_sif(self.run, machine, squashfs, self.sif)
        mount_description = "mounted with FUSE" if self._can_mount() else self._unpack_image(squashfs)
        squashfs.unlink()
        return f"{self.sif.stat().st_size / 1e9:.1f} GB, {mount_description}"

    def _try_image(self) -> None:
        self.run("apptainer", "--silent", "exec", "--userns", self.sif, "true")

    def _can_mount(self) -> bool:
        """Some sandboxes have the device, and still cannot mount."""
        with contextlib.suppress(OSError, StepError), open("/dev/fuse", "r+b", buffering=0):
            self._try_image()
            return True
        return False

    def _unpack_image(self, squashfs: Path) -> str:
        self.run("unsquashfs", "-quiet", "-no-progress", "-no-xattrs", "-dest", self.directory / "unpacked", squashfs)
        (self.directory / "wrapper").mkdir()
        shutil.copy(Path(__file__).with_name("unpacked.sh"), self.directory / "wrapper/apptainer")
        try:
            self._try_image()
        except StepError as error:
            raise StepError(f"{error}\nApptainer cannot start a container here. It needs user namespaces.") from None
        return "unpacked, because FUSE is missing"

    def install_pytorch(self, machine: Machine) -> str:
        version = machine.release
        values = {
            "easyblock": "PyTorchContainer",
            "name": "PyTorch",
            "version": version,
            "homepage": "https://pytorch.org/",
            "description": "This machine's own PyTorch.",
            "sources": [self.sif.name],
            "image_dirs": [str(self.directory)],
            "copy_image": False,
            "image_python": f"{image.VENV}/bin/python",
            "accelerator": "cuda" if machine.cuda else "cpu",
            "accelerator_version": machine.cuda,
        }
        self._run_eb(values)
        return f"PyTorch/{version}"

    def install_extension(self, machine: Machine, targets: list[str]) -> None:
        """With the machine's own nvcc and setuptools, because there may be no network."""
        project = self.directory / "doubling"
        project.mkdir()
        shutil.copy(PROGRAMS / "doubling.cu", project)
        (project / "setup.py").write_text(SETUP)
        values = {
            "easyblock": "PyTorchLayer",
            "name": "doubling",
            "version": "1.0",
            "homepage": "https://pytorch.org/",
            "description": "One kernel.",
            "dependencies": [("PyTorch", machine.release)],
            "cuda_compute_capabilities": targets,
            "pip_requirements": [str(project)],
            "pip_env": {"PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_INDEX": "1", "CUDA_VISIBLE_DEVICES": ""},
        }
        self._run_eb(values)

    def _run_eb(self, values: Mapping[str, object]) -> None:
        easyconfig = self.directory / f"{values['name']}-{values['version']}.eb"
        easyconfig.write_text("toolchain = SYSTEM\n" + "".join(f"{key} = {value!r}\n" for key, value in values.items()))
        options = [f"--prefix={self.directory}", f"--tmpdir={self.directory}", "--ignore-osdeps"]
        options += [f"--include-easyblocks={REPO}/easyblocks/*.py", "--allow-use-as-root-and-accept-consequences"]
        variables = [f"PYTHONPATH={self.tools}/python", f"EB_PYTHON={sys.executable}"]
        self.run_with_lmod('exec env "$@"', *variables, self.tools / "python/bin/eb", easyconfig, *options)
