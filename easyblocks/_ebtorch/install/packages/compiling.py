"""Compile a layer's sdists against its torch for the site's GPUs, and cache the wheels."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from easybuild.tools.build_log import EasyBuildError, print_msg, print_warning
from easybuild.tools.filetools import compute_checksum
from easybuild.tools.systemtools import get_cpu_features, get_total_memory

from ...model import compiling
from ...model.files import atomic_replace, read_text_or_empty, write_text_atomically
from ...model.urls import LockedFile, redact_credentials
from ..image.runtime import get_output_tail
from . import locked_wheels
from .layer import PipLayer

# The memory for one compiler job. torch's headers need gigabytes, and nvcc needs that for each GPU target.
JOB_MEGABYTES = {"cpu": 3000, "gpu": 8000}
CHECKSUM_SUFFIX = ".sha256"
COMPILER_ERROR = re.compile(
    r"(:\d+(:\d+)?:|\(\d+\):) (fatal |catastrophic )?error|undefined reference|cannot find -l|nvcc fatal"
)


def compute_job_count(max_job_count: int, megabytes: int, *, on_gpu: bool) -> int:
    return max(1, min(max_job_count, megabytes // JOB_MEGABYTES["gpu" if on_gpu else "cpu"]))


def get_available_megabytes() -> int:
    """Return the node's memory, or the cgroup's limit if that is lower."""
    cgroup = Path(read_text_or_empty("/proc/self/cgroup").rpartition("0::")[2].strip() or "/")
    limits = [read_text_or_empty(f"/sys/fs/cgroup{group}/memory.max").strip() for group in (cgroup, *cgroup.parents)]
    return min([get_total_memory(), *(int(limit) >> 20 for limit in limits if limit.isdigit())])


def store_wheel(wheel: Path, cache_directory: Path) -> None:
    """Copy `wheel` into `cache_directory`, and record its SHA-256 beside it."""
    cache_directory.mkdir(parents=True, exist_ok=True)
    write_text_atomically(cache_directory / f"{wheel.name}{CHECKSUM_SUFFIX}", f"{_hash_file(wheel)}  {wheel.name}\n")
    with atomic_replace(cache_directory / wheel.name) as temporary_path:
        shutil.copyfile(wheel, temporary_path)


def copy_verified_wheel(cached: Path, destination: Path) -> bool:
    """Copy the wheel `cached` if it has its recorded SHA-256. The copy is hashed, since the cache may change."""
    with contextlib.suppress(OSError):
        expected = Path(f"{cached}{CHECKSUM_SUFFIX}").read_text(errors="replace").split()[:1]
        shutil.copyfile(cached, destination)
        if [_hash_file(destination)] == expected:
            return True
    destination.unlink(missing_ok=True)
    return False


def _hash_file(path: Path) -> str:
    return str(compute_checksum(str(path), "sha256"))


@dataclass
class Compiler:
    """Builds wheels for `layer`.

    `system_identity` identifies the image or toolchain in the cache key. New wheels are stored in the first of
    `source_caches`, and `ignore_cache` skips existing ones.
    """

    layer: PipLayer
    accelerator: str
    cuda_version: str
    site_targets: list[str]
    max_job_count: int
    system_identity: object
    source_caches: list[str]
    ignore_cache: bool

    def __post_init__(self) -> None:
        self.build_requirements_directory = self.layer.build_directory / "build-requirements"
        self.on_gpu = self.accelerator in ("cuda", "rocm")
        self.cuda_home: Path | None = None

    @functools.cached_property
    def _gpu_variables(self) -> dict[str, str]:
        if not self.on_gpu:
            return {}
        return compiling.get_gpu_build_variables(self.site_targets or self.layer.query_python("targets", hermetic=True))

    @property
    def build_variables(self) -> dict[str, str]:
        """The environment variables for pip's builds. The easyconfig's pip_env overrides them."""
        job_count = str(compute_job_count(self.max_job_count, get_available_megabytes(), on_gpu=self.on_gpu))
        variables = {"MAX_JOBS": job_count, "CMAKE_BUILD_PARALLEL_LEVEL": job_count, "MAKEFLAGS": f"-j{job_count}"}
        variables |= self._gpu_variables
        if self.cuda_home:
            variables["CUDA_HOME"] = str(self.cuda_home)
        return variables

    def install_build_requirements(
        self, requirements: list[str], variables: dict[str, str], binds: list[str], *, hermetic: bool = False
    ) -> None:
        """Install `requirements` outside the layer, because only the build needs them."""
        pip = [
            self.layer.python,
            "-m",
            "pip",
            "install",
            "--no-compile",
            f"--target={self.build_requirements_directory}",
            *requirements,
        ]
        self.layer.run(pip, "pip", variables=variables, binds=binds, hermetic=hermetic)
        for nvcc in self.build_requirements_directory.glob("nvidia/cu*/bin/nvcc"):
            self.cuda_home = nvcc.parents[1]
            self.layer.query_python("toolkit", self.cuda_home)

    def obtain_wheel(self, sdist: LockedFile) -> Path:
        """Return a wheel of `sdist`: from the source cache if it was built from the same inputs, or else compiled."""
        subdirectory = Path("built", f"{sdist.project}-{sdist.version}-{self._compute_cache_key(sdist)}")
        caches = [] if self.ignore_cache else self.source_caches
        cached_wheels = [path for cache in caches for path in Path(cache, subdirectory).glob("*.whl")]
        output = self.layer.build_directory / subdirectory
        output.mkdir(parents=True)
        for path in cached_wheels:
            if copy_verified_wheel(path, output / path.name):
                print_msg(f"taking {sdist.project} as it was compiled before, from {path}")
                return output / path.name
            print_warning(f"{path} does not match the SHA-256 in {path.name}{CHECKSUM_SUFFIX}, and is not used")
        self._compile_wheel(sdist, output)
        (wheel,) = output.glob("*.whl")
        try:
            store_wheel(wheel, Path(self.source_caches[0], subdirectory))
        except OSError as error:
            print_warning(f"{sdist.project} will be compiled again the next time, because of this: {error}")
        return wheel

    def _compute_cache_key(self, sdist: LockedFile) -> str:
        options = self.layer.options
        checksums = sorted(
            locked_wheels.parse_locked_url(url).sha256 for url in (*options["pip_wheels"], *options["pip_build_wheels"])
        )
        # Many packages build with -march=native.
        machine = [platform.machine(), sorted(get_cpu_features())]
        inputs = [
            sdist.sha256,
            checksums,
            self._gpu_variables | options["pip_env"],
            self.system_identity,
            machine,
            self.layer.describe_hermetic_environment(),
            self.layer.query_python("describe", hermetic=True),
        ]
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:20]

    def _compile_wheel(self, sdist: LockedFile, output: Path) -> None:
        layer, archive = self.layer, self.layer.build_directory / locked_wheels.WHEEL_DIRECTORY / sdist.name
        if layer.options["pip_build_wheels"] and not self.build_requirements_directory.exists():
            files = map(locked_wheels.parse_locked_url, layer.options["pip_build_wheels"])
            paths = [layer.build_directory / locked_wheels.BUILD_WHEEL_DIRECTORY / file.name for file in files]
            self.install_build_requirements(
                ["--no-index", "--no-deps", *map(str, paths)], {}, locked_wheels.get_cache_binds(paths), hermetic=True
            )
        variables = self.build_variables | {"PIP_USE_PEP517": "1"}
        print_msg(f"compiling {sdist.project} {sdist.version}, with MAX_JOBS={variables['MAX_JOBS']}")
        pip = [layer.python, "-m", "pip", "wheel", "--verbose", "--no-build-isolation", "--no-index", "--no-deps"]
        result = layer.run_unchecked(
            [*pip, "--wheel-dir", output, archive],
            variables=variables,
            prepend_paths={
                "PYTHONPATH": str(self.build_requirements_directory),
                "PATH": str(self.build_requirements_directory / "bin"),
            },
            binds=locked_wheels.get_cache_binds([archive]),
            hermetic=True,
        )
        if result.returncode:
            raise self.create_build_error(f"Compiling {sdist.project} {sdist.version}", result)

    def create_build_error(self, action: str, result: subprocess.CompletedProcess[str]) -> EasyBuildError:
        """Save pip's output, and return an error with the compiler's messages, which may be far from its end."""
        log = self.layer.build_directory / "pip.log"
        log.write_text(redact_credentials(result.stdout), encoding="utf-8")
        errors = [line.strip() for line in result.stdout.splitlines() if COMPILER_ERROR.search(line)]
        lines = [redact_credentials("\n".join(list(dict.fromkeys(errors))[:8])) or get_output_tail(result)]
        if self.layer.base_metadata and not errors and re.search(r"(?i)building wheel|build wheel|metadata", lines[0]):
            lines += [
                text for text in self.layer.base_metadata.missing_compilers if not (self.cuda_home and "nvcc" in text)
            ]
        if re.search("ModuleNotFoundError", lines[0]) and self.layer.options["pip_wheels"]:
            lines.append("Name what the build imports in pip_build_requirements, and lock the module again.")
        return EasyBuildError("%s failed. All its output is in %s\n%s", action, log, "\n".join(lines))

    def verify_extensions(self) -> None:
        """Fail if a compiled extension in the layer does not load, or lacks code for the site's GPUs."""
        site_packages = self.layer.get_site_packages()
        if not any(site_packages.rglob("*.so")):
            return
        if errors := self.layer.query_python("check", self.layer.to_mounted_path(site_packages), *self.site_targets):
            raise EasyBuildError(
                "%s.\nName such a package in pip_compile, or give its build the variables that it reads in pip_env",
                ".\n".join(errors),
            )
