"""editor-sources: copy the sources of the module's packages to the host, where an editor can read them."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from .. import command_context
from ..model.errors import CommandError

MARKER_FILE = ".ebtorch-sources"
DEFAULT_PACKAGES = ("torch", "torchvision", "torchaudio", "numpy", "typing_extensions")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, help="the output directory")
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"import names (default: {', '.join(DEFAULT_PACKAGES)})"
    )
    parser.add_argument("--max-files", type=int, help="fail if it would create more files and directories than this")


def run(directory: Path, names: list[str], max_files: int | None) -> None:
    """Copy the sources of the module's packages to the host, and print the editor settings that use them."""
    directory = directory.resolve()
    if foreign_file := _find_foreign_file(directory):
        raise CommandError(
            f"{directory} holds other files than an unchanged export, such as {foreign_file}. Name a new directory."
        )
    if directory in (Path.cwd(), *Path.cwd().parents):
        raise CommandError(
            f"{directory} is replaced as a whole, and you are in it. Name a new directory, such as ./sources."
        )
    files: dict[Path, Path] = {}
    for name in names or DEFAULT_PACKAGES:
        sources = _find_source_files(name)
        if names and not sources:
            raise CommandError(f"this Python has no package that is imported as {name}.")
        files.update(sources)
    count = len(files) + len({parent for path in files for parent in path.parents})
    if max_files is not None and count > max_files:
        raise CommandError(f"that would be {count} files and directories. Name fewer packages, or raise --max-files.")
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{directory.name}.", dir=directory.parent) as scratch:
        staging = Path(scratch, "new")
        for path, source in files.items():
            (staging / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, staging / path)
        (staging / MARKER_FILE).write_text(command_context.get_manifest().module + "\n")
        if directory.exists():
            directory.rename(Path(scratch, "old"))
        staging.rename(directory)
    print(f"Wrote {count} files and directories. Keep {directory} off PYTHONPATH, and give your editor these settings.")
    for title, value in build_editor_settings(directory, files).items():
        print(f"\n{title}\n{json.dumps(value, indent=2)}")


def _find_foreign_file(directory: Path) -> Path | None:
    """Return a file that replacing `directory` would lose, if any. An export writes its marker file last."""
    marker = directory / MARKER_FILE
    if not marker.exists():
        return next(directory.iterdir(), None) if directory.exists() else None
    export_time = marker.stat().st_mtime_ns
    for parent, subdirectories, files in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
        for path in (Path(parent, name) for name in files if name != MARKER_FILE):
            if not _is_source(path.name) or path.lstat().st_ctime_ns > export_time:
                return path
    return None


def _is_source(name: str) -> bool:
    return name.endswith((".py", ".pyi")) or name == "py.typed"


def build_editor_settings(directory: Path, files: dict[Path, Path]) -> dict[str, object]:
    """Return each editor's settings by title. `files` maps a path below `directory` to its source in the container.

    `directory` must precede this Python's sys.path, which exists only in the container.
    """
    sites = {path: source.parents[len(path.parts) - 1] for path, source in files.items()}
    main_sites: dict[str, Path] = {}
    for path, site in sites.items():
        main_sites.setdefault(path.parts[0], site)
    # A split package's files in other site directories need their own mappings. Debuggers use the first match.
    pairs = [(path, site) for path, site in sites.items() if site != main_sites[path.parts[0]]]
    pairs += [(Path(name), site) for name, site in main_sites.items()]
    launch = {"name": "Python in the module", "type": "debugpy", "request": "launch", "program": "${file}"}
    mappings = [{"localRoot": str(directory / path), "remoteRoot": str(site / path)} for path, site in pairs]
    jedi = {"path": os.getcwd(), "environment_path": sys.executable, "sys_path": [str(directory), *sys.path[1:]]}
    return {
        "VS Code, in .vscode/settings.json:": {
            "python.defaultInterpreterPath": sys.executable,
            "python.analysis.extraPaths": [str(directory)],
        },
        "VS Code and other users of debugpy, among the configurations in .vscode/launch.json:": {
            **launch,
            "python": sys.executable,
            "justMyCode": False,
            "pathMappings": mappings,
        },
        "Editors that use Jedi, in .jedi/project.json:": [1, jedi],
    }


def _find_source_files(name: str) -> dict[Path, Path]:
    """Return the sources and type stubs of the package `name`, except its tests, by their paths in the export."""
    spec = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
    if not spec or not spec.submodule_search_locations:
        origin = (spec and spec.origin) or ""
        return {Path(f"{name}.py"): Path(origin)} if origin.endswith(".py") else {}
    files: dict[Path, Path] = {}
    for location in spec.submodule_search_locations:
        for parent, subdirectories, entries in os.walk(location):
            subdirectories[:] = [entry for entry in subdirectories if entry != "tests"]
            for entry in entries:
                if _is_source(entry):
                    files.setdefault(Path(name, os.path.relpath(parent, location), entry), Path(parent, entry))
    return files
