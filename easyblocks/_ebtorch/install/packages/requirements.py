"""Validate requirements files before pip reads them. Reject each line that it would ignore, or apply only in part."""

from __future__ import annotations

import argparse
import codecs
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from easybuild.tools.build_log import EasyBuildError

from ...model.names import canonicalize_name
from ...model.urls import redact_credentials

# pip's options, by the lines on which it reads them.
FLAGS = "--no-index --pre --prefer-binary --require-hashes"
GLOBAL_OPTIONS = """
    -i,--index-url,--pypi-url --extra-index-url -f,--find-links --trusted-host --no-binary --only-binary
    --all-releases --only-final --use-feature
"""
STANDALONE_OPTIONS = "-r,--requirement -c,--constraint -e,--editable"
REQUIREMENT_OPTIONS = "--hash -C,--config-settings --global-option --install-option"


def _get_long_option_names(options: str) -> list[str]:
    return re.findall(r"--[\w-]+", options)


class _InvalidLineError(Exception):
    """The message has the reason and the fix."""


class _OptionParser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False)
        for flag in FLAGS.split():
            self.add_argument(flag, dest=flag, action="append_const", const="")
        for spellings in f"{GLOBAL_OPTIONS} {STANDALONE_OPTIONS} {REQUIREMENT_OPTIONS}".split():
            self.add_argument(*spellings.split(","), dest=_get_long_option_names(spellings)[0], action="append")

    def error(self, message: str) -> NoReturn:
        raise _InvalidLineError(f"{message}. Give each requirement and each of pip's options a line of its own")

    def parse_line(self, text: str) -> list[tuple[str, str]]:
        try:
            parsed = vars(self.parse_args(shlex.split(text)))
        except ValueError as error:
            raise _InvalidLineError(f"{error}. Correct the quoting") from None
        return [(name, value) for name, values in parsed.items() for value in values or []]


@dataclass
class Requirements:
    """The contents of the requirements files that have been added. pip will run in `build_directory`."""

    build_directory: Path
    # Their lines, without comments.
    lines: list[str] = field(default_factory=list)
    # The options that select the packages' sources, each with its value or "".
    options: list[tuple[str, str]] = field(default_factory=list)
    # By project, the options for its build.
    build_options: dict[str, str] = field(default_factory=dict)
    projects: set[str] = field(default_factory=set)
    files: list[str] = field(default_factory=list)
    # The host paths that must be bound for pip.
    host_paths: list[str] = field(default_factory=list)

    def add_file(
        self, path: Path, name: str = "", *, parents: tuple[Path, ...] = (), is_constraint: bool = False
    ) -> None:
        content = path.read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        lines = content.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").splitlines()
        self.host_paths.append(str(path.parent))
        self.files.append(str(path))
        self.add_lines(enumerate(lines, 1), name or str(path), path.parent, (*parents, path.resolve()), is_constraint)

    def add_lines(
        self,
        lines: Iterable[tuple[int, str]],
        name: str,
        directory: Path,
        parents: tuple[Path, ...] = (),
        is_constraint: bool = False,
    ) -> None:
        """Add the numbered `lines` of the file `name`.

        Paths are relative to `directory`; `parents` include this file.
        """
        for number, line in _join_continuation_lines(lines):
            self.lines.append(line)
            requirement, options = re.fullmatch(r"(.*?)(?:(?:^| )(-.*))?", line).groups("")  # type: ignore[union-attr]
            try:
                parsed_options = _OptionParser().parse_line(options)
                _check_option_positions(requirement, [option for option, _ in parsed_options])
                if requirement:
                    self._add_requirement(requirement.strip(), parsed_options, is_constraint)
                else:
                    for option, value in parsed_options:
                        self._add_option(option, value, directory, parents)
            except _InvalidLineError as error:
                raise EasyBuildError(
                    "%s", redact_credentials(f"{name}, line {number}, has {line!r}: {error}")
                ) from None

    def _add_requirement(self, requirement: str, parsed_options: list[tuple[str, str]], is_constraint: bool) -> None:
        self.host_paths += extract_host_paths(requirement)
        if not is_constraint:
            project = canonicalize_name(re.split(r"[^\w.-]", requirement)[0])
            self.projects.add(project)
            if settings := [shlex.join(pair) for pair in parsed_options if pair[0] != "--hash"]:
                self.build_options[project] = " ".join(settings)

    def _add_option(self, option: str, value: str, directory: Path, parents: tuple[Path, ...]) -> None:
        expanded = os.path.expandvars(value)
        path = directory / re.sub("^file://(localhost)?", "", expanded)
        if option in ("--requirement", "--constraint") and os.path.isfile(path):
            if path.resolve() in parents:
                raise _InvalidLineError("that file includes itself. Remove the line")
            self.add_file(path, parents=parents, is_constraint=option == "--constraint")
            return
        if option == "--index-url" and any(name == "--extra-index-url" for name, _ in self.options):
            raise _InvalidLineError("pip would forget the --extra-index-url above it. Put this line first")
        if option == "--find-links" and not re.match(r"[/~$]|\w+:", value):
            if not (path.exists() or (self.build_directory / value).exists()):
                raise _InvalidLineError(f"pip would ignore it, because {path} does not exist. Give an absolute path")
            if path.exists() and directory != self.build_directory:
                value = expanded = os.path.normpath(path)
        self.host_paths += extract_host_paths(expanded)
        # A file of requirements that only pip can read, on a server or in the image, may name indexes too.
        if option not in ("--constraint", "--require-hashes"):
            self.options.append((option, value))


def extract_host_paths(text: str) -> list[str]:
    return re.findall(r"(?:file://(?:localhost)?|^|\s)(/[^\s#@;,:]+/[^\s#@;,:\[]+)", text)


def _check_option_positions(requirement: str, options: list[str]) -> None:
    for option in options:
        if option == "--editable":
            raise _InvalidLineError(
                "an editable package would stay outside the layer, where users may not find it. Remove -e"
            )
        if option in _get_long_option_names(REQUIREMENT_OPTIONS):
            if not requirement:
                raise _InvalidLineError(
                    f"pip reads {option} only after a requirement. End the line above with a backslash"
                )
        elif requirement or (option in _get_long_option_names(STANDALONE_OPTIONS) and len(options) > 1):
            raise _InvalidLineError(f"pip reads {option} only on a line of its own. Give it one")


def _join_continuation_lines(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Yield the logical lines without comments, each with the number of its first physical line."""
    parts: list[str] = []
    for number, line in [*lines, (0, "")]:
        if not parts:
            first_number = number
        is_comment = line.lstrip().startswith("#")
        parts.append("" if is_comment else line.removesuffix("\\"))
        if is_comment or not line.endswith("\\"):
            if joined := re.sub(r"(^|\s)#.*", "", "".join(parts)).strip():
                yield first_number, joined
            parts = []
