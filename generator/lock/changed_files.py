"""Compare locked files with the previous lock, and with what their indexes list now."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from easybuild.easyblocks.generic._ebtorch.model.urls import LockedFile

from ..errors import InputError
from ..planning.lock_entry import UrlsByArch
from .indexes import IndexClient


def _index_by_filename(wheels: UrlsByArch) -> dict[str, LockedFile]:
    return {file.name: file for urls in wheels.values() for file in map(LockedFile.from_url, urls)}


def _format_hash_mismatch(file: LockedFile) -> str:
    return (
        f"{file.name} no longer has the bytes that were locked. Ask the index's administrators why; "
        f"to accept the new file, run 'ebtorch lock --upgrade-package {file.project}'"
    )


def check_replaced_files(before: UrlsByArch, after: UrlsByArch, accepted: Collection[str] | None) -> list[str]:
    """Return a message for each file whose hash has changed.

    Raise InputError if such a file's project is not in `accepted`. None accepts every project.
    """
    old_files = _index_by_filename(before)
    changed_files = [
        file for file in _index_by_filename(after).values() if old_files.get(file.name, file).sha256 != file.sha256
    ]
    if refused := [file for file in changed_files if accepted is not None and file.project not in accepted]:
        raise InputError("; ".join(map(_format_hash_mismatch, refused)))
    return [f"{file.name} has new bytes, with the SHA-256 {file.sha256}" for file in changed_files]


def check_against_indexes(
    wheels: UrlsByArch, index_urls: Sequence[str], indexes: IndexClient
) -> Iterator[tuple[bool, str]]:
    """Yield (is_error, message) for each file that its index has removed, changed or yanked."""
    for file in _index_by_filename(wheels).values():
        index_files = [
            index_file
            for index_url in index_urls
            for index_file in indexes.list_files(index_url, file.project)
            if index_file.filename == file.name
        ]
        # If an index publishes no hash, eb verifies the file when it downloads it.
        matching = [
            index_file
            for index_file in index_files
            if index_file.digests.get("sha256", file.sha256).lower() == file.sha256
        ]
        advice = f"to choose again, run 'ebtorch lock --upgrade-package {file.project}'"
        if not index_files:
            yield True, f"{file.name} has vanished from its index; {advice}"
        elif not matching:
            yield True, _format_hash_mismatch(file)
        elif yanked := [index_file for index_file in matching if index_file.is_yanked]:
            yield False, f"{file.name} has been yanked ({yanked[0].yanked_reason or 'no reason is given'}); {advice}"
