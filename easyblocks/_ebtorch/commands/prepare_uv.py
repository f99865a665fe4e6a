"""prepare-uv: make a uv project use this Python and its torch. uv ignores the system site-packages of a venv."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from ..model import files, loaded
from ..model.errors import CommandError
from ..model.names import canonicalize_name
from ..startup import running_python, torch_compatibility, uv_settings

SETTING_KEYS = ("constraint-dependencies", "build-constraint-dependencies", "cache-dir")
MARKER_COMMENT = "# prepare-uv: the PyTorch module has these"


def run() -> None:
    """Make 'uv run' and 'uv sync' in this project use the module's Python, torch and loaded add-ons."""
    candidates = (directory / "pyproject.toml" for directory in (Path.cwd(), *Path.cwd().parents))
    projects = list(filter(Path.is_file, candidates))
    if not projects:
        raise CommandError("there is no pyproject.toml in this directory or above it. Run 'uv init' first.")
    packages = uv_settings.find_provided_packages()
    if not packages:
        raise CommandError("this Python does not see the module's torch. Run 'deactivate' first.")
    versions = {name: package.version for name, package in packages.items()}
    path = projects[0]
    # uv has one venv for a workspace, and reads the constraints only at the workspace's root.
    if len(projects) > 1 and path in _find_workspace_members(projects[1]):
        path = projects[1]
    for project in [path, *_find_workspace_members(path)]:
        with _read_project(project) as tables:
            _check_project(project, tables, versions)
    venv = path.parent / (os.environ.get("UV_PROJECT_ENVIRONMENT") or ".venv")
    is_in_use = venv.exists() and any(venv.iterdir())
    if is_in_use and not loaded.is_venv_of(running_python.ROOT, running_python.SITE, str(venv)):
        raise CommandError(f"{venv} belongs to another Python. Remove it, and run this again.")
    python = f"{running_python.ROOT}/bin/python"
    if subprocess.call([python, "-m", "venv", "--system-site-packages", "--without-pip", venv]):
        raise CommandError(f"cannot make the venv {venv}.")
    settings = dict(zip(SETTING_KEYS, uv_settings.write_uv_stubs(venv, packages)))
    edited = add_uv_settings(path.read_bytes().decode("utf-8-sig"), settings)
    if not edited:
        lines = "".join(f"\n{line}" for line in _format_settings(settings))
        raise CommandError(f"{path} has settings of its own there. Add these to them, under [tool.uv]:{lines}")
    # uv would replace a venv whose Python version differs from the one in this file.
    files.write_text_atomically(path.with_name(".python-version").resolve(), "{}.{}\n".format(*sys.version_info))
    files.write_text_atomically(path.resolve(), edited)
    summary = ", ".join(f"{name} {version}" for name, version in versions.items())
    print(f"Made {venv}. 'uv run' and 'uv sync' now take these from the module: {summary}.")
    print(f"{path} has marked lines for that. Where the project runs without the module, remove them.")


def _parse_toml(text: str) -> dict[str, Any]:
    return import_module("tomllib" if sys.version_info >= (3, 11) else "pip._vendor.tomli").loads(text)


@contextlib.contextmanager
def _read_project(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the parsed pyproject.toml. An error from a value of the wrong type in the block becomes a CommandError."""
    try:
        yield _parse_toml(path.read_bytes().decode("utf-8-sig"))
    except ValueError as error:
        raise CommandError(f"{path} is not valid TOML: {error}") from None
    except (AttributeError, TypeError) as error:
        raise CommandError(f"{path} has a value of the wrong kind ({error}). 'uv lock' names it.") from None


def _find_workspace_members(path: Path) -> list[Path]:
    """Return the pyproject.toml of each member of the workspace that `path` defines."""

    def expand_patterns(patterns: list[str]) -> set[Path]:
        return {file.resolve() for pattern in patterns for file in path.parent.glob(f"{pattern}/{path.name}")}

    with _read_project(path) as tables:
        workspace = tables.get("tool", {}).get("uv", {}).get("workspace", {})
        return sorted(expand_patterns(workspace.get("members", [])) - expand_patterns(workspace.get("exclude", [])))


def _check_project(path: Path, tables: dict[str, Any], versions: dict[str, str]) -> None:
    """Reject a project that conflicts with the module's `versions`. uv would only report an unsatisfied constraint."""
    parse_requirement = import_module("pip._vendor.packaging.requirements").Requirement
    project = tables.get("project", {})
    available = {**versions, "python": platform.python_version()}
    sources = tables.get("tool", {}).get("uv", {}).get("sources", {})
    for name in versions.keys() & set(map(canonicalize_name, sources)):
        raise CommandError(f"{path} takes {name} from elsewhere, under [tool.uv.sources]. Remove that line.")
    groups = [*project.get("optional-dependencies", {}).values(), *tables.get("dependency-groups", {}).values()]
    lines = [line for group in [project.get("dependencies", []), *groups] for line in group if isinstance(line, str)]
    for line in [f"python {project.get('requires-python', '')}", *lines]:
        try:
            requirement = parse_requirement(line)
        except ValueError:
            raise CommandError(f"{path} has a requirement that cannot be read: {line}") from None
        version = available.get(canonicalize_name(requirement.name))
        if version and torch_compatibility.rejects_version(requirement, version):
            raise CommandError(
                f"{path} asks for {line}, but the module has {version}. Change that, or load another module."
            )


def add_uv_settings(text: str, settings: dict[str, Any]) -> str:
    """Return the pyproject.toml `text` with a line for each of `settings`, or '' if those conflict with its own."""
    newline = "\r\n" if "\r\n" in text else "\n"
    edited = re.sub(rf"(?m)^[\w-]+ = .*{re.escape(MARKER_COMMENT)}\r?\n", "", text)
    existing = _parse_toml(edited).get("tool", {}).get("uv", {})
    missing = {
        key: value
        for key, value in settings.items()
        if key not in existing or not _satisfies_setting(existing[key], value)
    }
    if not missing:
        return edited
    if not edited.endswith("\n"):
        edited += newline
    if header := re.search(r"(?m)^[ \t]*\[ *tool\.uv *\].*\n", edited):
        before, after = edited[: header.end()], edited[header.end() :]
    else:
        before, after = f"{edited}{newline}[tool.uv]{newline}", ""
    edited = before + "".join(f"{line}  {MARKER_COMMENT}{newline}" for line in _format_settings(missing)) + after
    try:
        return edited if missing.items() <= _parse_toml(edited)["tool"]["uv"].items() else ""
    except (ValueError, KeyError):
        return ""


def _satisfies_setting(existing: Any, required: Any) -> bool:
    """Any cache directory is acceptable. A list of constraints must contain the required ones."""
    return isinstance(required, str) or set(required) <= set(existing)


def _format_settings(settings: dict[str, Any]) -> list[str]:
    return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
