"""Configure uv for a module. uv ignores the system site-packages of a venv, and would download another torch."""

from __future__ import annotations

import os
import shlex
from importlib import metadata
from pathlib import Path

from ..model.compiling import TORCH_FAMILY
from . import stub_wheels, torch_compatibility

WHEEL_DIRECTORY = "module-wheels"
_MARKER_COMMENT = "# uv takes the module's torch."


def find_provided_packages() -> dict[str, metadata.Distribution]:
    """Return the module's packages of torch's family, and the compiled ones that require torch. Empty without torch."""
    packages = {}
    for name, package in sorted(torch_compatibility.find_importable_packages(include_user=False).items()):
        is_pure_python = "-none-any" in (package.read_text("WHEEL") or "-none-any")
        needs_torch = torch_compatibility.requires_torch(package.requires or [])
        if TORCH_FAMILY.fullmatch(name) or (needs_torch and not is_pure_python):
            packages[name] = package
    return packages if "torch" in packages else {}


def write_uv_stubs(venv: Path, packages: dict[str, metadata.Distribution]) -> tuple[list[str], list[str], str]:
    """Write stub wheels into `venv`. Returns uv's constraints, its build constraints and its cache directory."""
    torch, directory = packages["torch"], venv / WHEEL_DIRECTORY
    pins = torch_compatibility.get_exact_pins(torch)
    constraints = stub_wheels.write_stub_wheels(directory, packages, for_uv=True)
    constraints += [line for name, line in pins.items() if name not in packages and "triton" in line]
    build_constraints = stub_wheels.write_stub_wheels(directory / "for-builds", packages, for_builds=True, for_uv=True)
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    uv_cache = os.environ.get("UV_CACHE_DIR") or f"{cache_home}/uv"
    return constraints, build_constraints, f"{uv_cache}/{torch_compatibility.compute_build_tag(torch)}"


def add_to_activation(venv: Path) -> None:
    """Make `activate` set uv's environment variables, and `deactivate` restore them. uv reads no settings in a venv."""
    packages, script = find_provided_packages(), venv / "bin/activate"
    if not packages or _MARKER_COMMENT in script.read_text(encoding="utf-8"):
        return
    constraints, build_constraints, _ = write_uv_stubs(venv, packages)
    uv_cache = '"${UV_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/uv}"'
    values = {"UV_CACHE_DIR": f"{uv_cache}/{shlex.quote(torch_compatibility.compute_build_tag(packages['torch']))}"}
    for name, lines in ("UV_CONSTRAINT", constraints), ("UV_BUILD_CONSTRAINT", build_constraints):
        path = venv / WHEEL_DIRECTORY / f"{name.lower()}.txt"
        path.write_text("".join(f"{line}\n" for line in lines))
        values[name] = f'"${{{name}:+${name} }}"{shlex.quote(path.as_uri())}'
    # The old values are exported, so that another venv's `activate` in a job script restores them too.
    exports = "".join(f'    export _OLD_{name}="${{{name}-}}" {name}={value}\n' for name, value in values.items())
    set_code = f'if [ "${{{torch_compatibility.REPLACE_TORCH_VARIABLE}-}}" != 1 ]; then\n{exports}fi\n'
    restore_code = "".join(
        f'    if [ -n "${{_OLD_{name}+x}}" ]; then\n'
        f'        {name}="$_OLD_{name}"; unset _OLD_{name}; [ -n "${name}" ] || unset {name}\n    fi\n'
        for name in values
    )
    deactivate_header = "deactivate () {\n"
    text = script.read_text(encoding="utf-8").replace(deactivate_header, deactivate_header + restore_code, 1)
    script.write_text(f"{text}\n{_MARKER_COMMENT}\n{set_code}", encoding="utf-8")
