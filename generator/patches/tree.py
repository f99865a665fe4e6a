"""Read the metadata of an unpacked PyTorch source tree, without executing any of its code."""

from __future__ import annotations

import ast
import contextlib
import re
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from ..errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_BUILD_SYSTEMS = {"setuptools": "setuptools", "scikit_build_core": "scikit-build-core"}


class SourceTree:
    def __init__(self, path: Path) -> None:
        if not (path / "torch").is_dir():
            raise InputError("this is not an unpacked PyTorch source; give the directory that contains torch/", path)
        self.path = path

    def _read_text(self, relative_path: str) -> str:
        """Return the file's text, or '' if it does not exist."""
        file = self.path / relative_path
        return file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""

    @property
    def version(self) -> str:
        """The PyTorch version. A release's version.txt ends in a0, and may lag behind the directory's patch number."""
        file_match = re.search(r"(\d+\.\d+)(\.\d+)?", self._read_text("version.txt"))
        if not file_match:
            raise InputError("this file must hold PyTorch's version, such as 2.10.0", self.path / "version.txt")
        directory_match = re.fullmatch(rf"pytorch-v?({re.escape(file_match[1])}\.\d+)", self.path.resolve().name)
        return directory_match[1] if directory_match else file_match[1] + (file_match[2] or ".0")

    @cached_property
    def _pyproject(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self._read_text("pyproject.toml"))
        except tomllib.TOMLDecodeError as error:
            raise InputError(
                f"not valid TOML: {error}. Unpack the source again", self.path / "pyproject.toml"
            ) from None

    @property
    def build_system(self) -> str:
        backend = str(self._pyproject.get("build-system", {}).get("build-backend", "setuptools"))
        if backend.partition(".")[0] not in _BUILD_SYSTEMS:
            message = f"it builds with {backend}, for which ebtorch has no recipe; use a wheel cell or a container"
            raise InputError(message, self.path / "pyproject.toml")
        return _BUILD_SYSTEMS[backend.partition(".")[0]]

    @property
    def build_requires(self) -> list[str]:
        """The build requirements, including Python and CMake, whose minimum versions are declared separately."""
        lines = list(self._pyproject.get("build-system", {}).get("requires", []))
        if self.build_system == "scikit-build-core":
            lines += [self.build_system, "cmake"]
        if python := self._pyproject.get("project", {}).get("requires-python"):
            lines.append(f"python{python}")
        cmake_lists = self._read_text("CMakeLists.txt")
        if cmake := re.search(r"(?i)cmake_minimum_required\s*\(\s*VERSION (\d+\.\d+)", cmake_lists):
            lines.append(f"cmake>={cmake[1]}")
        return self._merge_requirements(lines)

    @property
    def requires(self) -> list[str]:
        """The run-time requirements that are literals in pyproject.toml or setup.py."""
        lines = list(self._pyproject.get("project", {}).get("dependencies", []))
        if match := re.search(r"(?ms)^( *)install_requires = (\[.*?^\1\])", self._read_text("setup.py")):
            with contextlib.suppress(SyntaxError, ValueError):
                lines += ast.literal_eval(match[2])
        return self._merge_requirements(lines)

    def _merge_requirements(self, lines: list[str]) -> list[str]:
        """Intersect the specifiers of requirements that have the same project and marker."""
        merged: dict[tuple[str, str], Requirement] = {}
        for line in lines:
            try:
                requirement = Requirement(str(line))
            except InvalidRequirement:
                raise InputError(f"{line!r} is not a requirement. Unpack the source again", self.path) from None
            key = (requirement.name.lower(), str(requirement.marker))
            merged.setdefault(key, requirement).specifier &= requirement.specifier
        return list(map(str, merged.values()))

    def has_test(self, name: str) -> bool:
        """Return whether a test suite exists as a file or, like doctests, in `extra_tests` of the discovery script."""
        script = self._read_text("tools/testing/discover_tests.py") or self._read_text("test/run_test.py")
        match = re.search(r"(?s)extra_tests=\[(.*?)\]", script)
        name = name.strip()
        return (self.path / f"test/{name}.py").is_file() or bool(match and name in re.findall(r"[\w/]+", match[1]))

    def find_missing_submodule(self, file: str) -> str:
        """Return the path of the missing Git submodule that would contain `file`, or ''."""
        submodules = re.findall(r"(?m)^\s*path\s*=\s*(\S+)", self._read_text(".gitmodules"))
        # A tarball has no .gitmodules. If it has pybind11 it has all submodules, so a missing one was removed upstream.
        match = re.match(r"(third_party/[^/]+)/", file)
        if match and not submodules and ((self.path / match[1]).exists() or self._is_empty("third_party/pybind11")):
            submodules = [match[1]]
        return next((path for path in submodules if file.startswith(f"{path}/") and self._is_empty(path)), "")

    def _is_empty(self, directory: str) -> bool:
        return not any((self.path / directory).glob("*"))
