"""copy-packages: reinstall a user's packages for another version of the module, or export them as requirements."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from .. import command_context
from ..model import files, loaded
from ..model.errors import CommandError
from ..model.urls import REDACTED, strip_credentials
from ..model.user_directory import STAMP, UserDirectory
from ..startup import running_python
from ..user_packages import pack_step, requirement_lines

USER_PATH = Path(command_context.USER_DIRECTORY.path)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="?",
        help="a version of this module, a venv, or a file from --export (default: the version last installed to)",
    )
    parser.add_argument(
        "--export", metavar="FILE", help="write a requirements file instead of installing; - is standard output"
    )


def run(source: str | None, export: str | None) -> None:
    """Reinstall the packages that you have for another version of this module, or export them as requirements."""
    is_file = source and os.path.isfile(source)
    if source and is_file:
        # An installation needs only the header comments. pip reads the file itself, in any encoding.
        text = Path(source).read_text(encoding="utf-8-sig", errors="strict" if export else "replace")
    else:
        directory = _find_source_directory(source, prefer_current=bool(export))
        header = _describe_source_environment(directory, is_explicit=bool(source))
        text = "".join(f"# {line}\n" for line in header) + _read_requirements(directory)
    if export:
        return _export_requirements(strip_credentials(text), export)
    for difference in compare_environments(text, _describe_current_environment()):
        command_context.print_warning(difference)
    if source and is_file:
        _install_requirements(source)
    elif not re.search(r"(?m)^\s*[^#\s]", text):
        print("There is no package to install: this module has them all.")
    else:
        with tempfile.NamedTemporaryFile("w", suffix="-requirements.txt", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            _install_requirements(file.name)


def _export_requirements(text: str, path: str) -> None:
    if REDACTED in text:
        command_context.print_warning(
            f"tokens in URLs are left out. Whoever installs the list must put their own for {REDACTED}."
        )
    if path == "-":
        print(text, end="")
    else:
        files.write_text_atomically(path, text)
        print(f"Wrote {path}. 'copy-packages {path}' installs these packages.")


def _install_requirements(path: str) -> None:
    if subprocess.call([sys.executable, "-m", "pip", "install", "--requirement", path]):
        raise CommandError(
            "pip could not install them all. Write the list with --export FILE, edit it, and give that file."
        )


def _describe_current_environment() -> list[str]:
    return [*loaded.read_from_environment().describe_modules(), f"built for: {command_context.get_manifest().build}"]


def _describe_source_environment(directory: Path, *, is_explicit: bool) -> list[str]:
    """Return the header lines for the packages in `directory`. Another version's directory records no add-ons."""
    if directory == USER_PATH or (directory == Path(sys.prefix) and not is_explicit):
        return _describe_current_environment()
    venv_modules, stamp = loaded.read_from_venv(str(directory)), directory / STAMP
    lines = venv_modules.describe_modules() if venv_modules.base else []
    if directory.parent == USER_PATH.parent:
        lines = [f"base: {directory.parent.name}/{directory.name.partition('@')[0]}"]
    if stamp.exists():
        lines.append(f"built for: {stamp.read_text().strip()}")
    return lines


def _parse_header(lines: list[str]) -> dict[str, str]:
    """Return the values by key: 'base', 'built for' or 'add-on NAME'."""
    pairs = re.findall(r"(?m)^# (base|add-on|built for): (.*\S)", "\n".join(lines))
    return {f"{kind} {value.partition('/')[0]}" if kind == "add-on" else kind: value for kind, value in pairs}


def compare_environments(exported_text: str, current_lines: list[str]) -> list[str]:
    """Return a warning for each difference between an export's header and what is loaded. Old exports have none."""
    exported = _parse_header(exported_text.splitlines())
    current = _parse_header([f"# {line}" for line in current_lines])
    warnings = []
    for key, value in exported.items():
        if key not in current:
            warnings.append(f"these packages were used with the add-on {value}, which is not loaded.")
        elif value not in (current[key], current[key].partition(", revision")[0]):
            warnings.append(f"these packages were used with {value}, and you have {current[key]}.")
    if "revision" in exported.get("base", ""):
        for key, value in current.items():
            if key not in exported and key.startswith("add-on"):
                warnings.append(f"these packages were used without the add-on {value}.")
    return warnings


def _find_source_directory(source: str | None, *, prefer_current: bool) -> Path:
    """Without `source`, take the active venv or this version if `prefer_current`, else the last one installed to."""
    versions = [stamp.parent for stamp in USER_PATH.parent.glob(f"*/{STAMP}")]
    if source:
        candidates = [Path(source), USER_PATH.with_name(source.rstrip("/").rpartition("/")[2] or ".x")]
        matches = [path for path in candidates if (path / STAMP).exists() or (path / "pyvenv.cfg").exists()]
    elif prefer_current and running_python.in_user_venv():
        matches = [Path(sys.prefix)]
    elif prefer_current and (USER_PATH in versions or running_python.ADDONS):
        matches = [USER_PATH]
    else:
        matches = sorted(set(versions) - {USER_PATH}, key=lambda path: -(path / STAMP).stat().st_mtime)
    if not matches:
        known = ", ".join(path.name for path in versions) or "none"
        raise CommandError(f"found no packages{f' in {source}' if source else ''}. Versions with packages: {known}.")
    return matches[0].absolute()


def _read_requirements(directory: Path) -> str:
    """Return the text of a requirements file for the packages in `directory`, which may be packed."""
    source = UserDirectory(str(directory))
    squashfs_path = source.get_squashfs_path()
    if not squashfs_path:
        return "".join(requirement_lines.list_requirements([directory]))
    if source.describe_missing_squashfs():
        raise CommandError(
            f"the file that held the packed packages is gone from {directory}. Restore it from a backup."
        )
    revision = command_context.get_manifest().revision
    command = pack_step.build_command(revision, command_context.USER_DIRECTORY.path, squashfs_path, "list", source.path)
    result = subprocess.run([command_context.get_host_env_stub(), *command], stdout=subprocess.PIPE, encoding="utf-8")
    if result.returncode:
        raise CommandError(f"cannot read the packed packages in {directory}.")
    return result.stdout
