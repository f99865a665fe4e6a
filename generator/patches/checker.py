"""Test a patch list against a source tree, without modifying the tree."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..errors import InputError

APPLIES, APPLIED, FAILS, ABSENT = "applies", "already applied", "fails", "touches absent files"

_HEADER = re.compile(r"^--- ([^\t\r\n]+).*\n\+\+\+ ([^\t\r\n]+).*\n@@ -(\d+(?:,\d+)?) ", re.MULTILINE)
# Verdict, detail and options of `patch`. Exact matches come first: with fuzz, a patch that only adds lines may apply
# a second time.
_ATTEMPTS: tuple[tuple[str, str, list[str]], ...] = (
    (APPLIES, "", ["--fuzz=0"]),
    (APPLIED, "", ["--fuzz=0", "--reverse"]),
    (APPLIES, "with fuzz", []),
    (APPLIED, "with fuzz", ["--reverse"]),
)


class PatchResult(NamedTuple):
    name: str
    verdict: str
    detail: str = ""
    files: tuple[str, ...] = ()  # all files that the patch modifies
    missing_files: tuple[str, ...] = ()  # those of `files` that are not in the tree
    rejected_hunks: str = ""  # for the files that exist


def check_patches(patches: Iterable[Path], tree: Path) -> Iterator[PatchResult]:
    """Apply the patches in order to temporary copies. A patch that fails does not affect later ones."""
    if not shutil.which("patch"):
        raise InputError("the command 'patch' is not on PATH; install GNU patch")
    with tempfile.TemporaryDirectory(prefix="ebtorch-") as temporary_directory:
        # Only the files that a patch modifies are copied. This maps each relative path to its latest copy.
        patched_copies: dict[str, Path] = {}
        for patch in patches:
            yield _try_patch(patch, tree, patched_copies, Path(temporary_directory))


def _try_patch(patch: Path, tree: Path, patched_copies: dict[str, Path], temporary_directory: Path) -> PatchResult:
    """Run `patch` for each of _ATTEMPTS until one succeeds. Update `patched_copies` if the patch applies."""
    headers = _HEADER.findall(patch.read_text(encoding="utf-8", errors="replace"))
    paths = [PurePosixPath((old if new.strip() == "/dev/null" else new).strip()) for old, new, _ in headers]
    if not paths:
        return PatchResult(patch.name, FAILS, "it is not a unified diff")
    if any(".." in path.parts for path in paths):
        return PatchResult(patch.name, FAILS, "it names a file outside the source")
    strip_level = _guess_strip_level(paths, tree)
    names = ["/".join(path.parts[strip_level:]) for path in paths]
    files = {name: patched_copies.get(name, tree / name) for name in names}
    created = {name for name, (_, _, old_lines) in zip(names, headers) if old_lines == "0,0"}
    missing = tuple(name for name, file in files.items() if not file.is_file() and name not in created)
    result = PatchResult(patch.name, ABSENT if missing else FAILS, ", ".join(missing), tuple(files), missing)
    for verdict, detail, options in _ATTEMPTS:
        if missing and options:
            continue
        directory = Path(tempfile.mkdtemp(dir=temporary_directory))
        for name, file in files.items():
            if file.is_file():
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, directory / name)
        command = ["patch", "--force", f"--strip={strip_level}", f"--input={patch.absolute()}", *options]
        process = subprocess.run(command, cwd=directory, capture_output=True, env={**os.environ, "LC_ALL": "C"})
        if process.returncode == 0 and not missing:
            if verdict == APPLIES:
                patched_copies.update({name: directory / name for name in files})
            return PatchResult(patch.name, verdict, detail, result.files)
        if not options:
            rejects = {name: directory / f"{name}.rej" for name in files if (directory / f"{name}.rej").is_file()}
            output_tail = (process.stdout + process.stderr).decode(errors="replace").splitlines()[-1:]
            hunks = "".join(path.read_text(encoding="utf-8", errors="replace") for path in rejects.values())
            result = result._replace(detail=", ".join(missing or list(rejects) or output_tail), rejected_hunks=hunks)
    return result


def _guess_strip_level(paths: list[PurePosixPath], tree: Path) -> int:
    """Return the number of leading path components to strip, for `patch --strip`.

    EasyBuild strips until it finds a file, which in a tree without submodules can be the wrong CMakeLists.txt.
    """
    for level in range(max(len(path.parts) for path in paths)):
        if any(part != "/" and (tree / part).exists() for path in paths for part in path.parts[level : level + 1]):
            return level
    return 1
