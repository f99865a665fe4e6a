"""Classify patches by the result of applying them to a source tree."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from . import checker
from .rules import Patch
from .tree import SourceTree

KEPT, UNTRIED, DROPPED, FAILED = "kept", "untried", "dropped", "failed"
_TEST_FILE = re.compile(r"(.*/)?tests?/.*|(torch|tools)/testing/.*|.*_test\.(cc|cpp|cu)|pytest\.ini")


class Outcome(NamedTuple):
    name: str
    status: str  # KEPT, UNTRIED, DROPPED or FAILED
    reason: str
    touches_product: bool  # False if the patch modifies only tests
    rejected_hunks: str


def classify_patches(patches: Iterable[Patch], tree: SourceTree) -> list[Outcome]:
    outcomes = []
    for result in checker.check_patches((patch.path for patch in patches), tree.path):
        only_tests = bool(result.files) and all(map(_TEST_FILE.fullmatch, result.files))
        status, reason = _classify_result(result, tree)
        outcomes.append(Outcome(result.name, status, reason, not only_tests, result.rejected_hunks))
    return outcomes


def _classify_result(result: checker.PatchResult, tree: SourceTree) -> tuple[str, str]:
    """Return the status and the reason."""
    if result.verdict == checker.APPLIES:
        return KEPT, f"it applies {result.detail}".strip()
    if result.verdict == checker.APPLIED:
        return DROPPED, "it is already applied"
    submodules = {file: tree.find_missing_submodule(file) for file in result.missing_files}
    deleted_files = [file for file, submodule in submodules.items() if not submodule]
    if deleted_files and len(deleted_files) == len(result.files):
        return DROPPED, f"its files are gone: {', '.join(deleted_files)}"
    if deleted_files:
        return FAILED, f"some of its files are gone: {', '.join(deleted_files)}"
    if submodules and not result.rejected_hunks:
        return UNTRIED, f"the tree lacks the submodule {', '.join(sorted(set(submodules.values())))}"
    return FAILED, "these hunks are rejected" if result.rejected_hunks else result.detail
