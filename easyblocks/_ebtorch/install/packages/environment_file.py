"""The parts of an environment.yml that conda's tools do not install as written: variables, pip: and unknown keys.

The easyblocks have no YAML library, so this parses the simple forms of those parts, and rejects all others.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from easybuild.tools.build_log import EasyBuildError

from ...model.urls import find_secrets, redact_credentials

TOP_LEVEL_KEYS = ("name", "prefix", "channels", "dependencies", "variables")
_QUOTED = r"""'(?:[^']|'')*'|"(?:[^"\\]|\\["\\/nt])*\""""
_COMMENT = r"(?:\s+#.*|\s*)"
# A value on one line, and one within [] or {}.
_VALUE = rf"""{_QUOTED}|[^\s'"\[{{|>&*!#].*?"""
_FLOW_VALUE = rf"""{_QUOTED}|[^\s,'"\[\]{{}}&*!#][^,\[\]{{}}]*?"""


@dataclass
class EnvironmentFile:
    path: Path
    text: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    # The items of pip:, with the numbers of their lines.
    pip: list[tuple[int, str]] = field(default_factory=list)
    # The replacement for each line of a pip: section, by line number.
    _line_replacements: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            self.text = self.path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise EasyBuildError("%s is not UTF-8 text (%s). Save it as UTF-8", self.path, error.reason) from error
        self._lines = [
            (number, line)
            for number, line in enumerate(self.text.splitlines(), 1)
            if not re.fullmatch(r"\s*(#.*)?|(---|\.\.\.)\s*(#.*)?", line)
        ]
        top_level_indent = min((_get_indent(line) for _, line in self._lines), default=0)
        for number, line in self._lines:
            if _get_indent(line) == top_level_indent and line[top_level_indent] not in "-]}":
                key = line.partition(":")[0].strip(" '\"")
                if key not in TOP_LEVEL_KEYS:
                    self._reject_line(
                        number, f"conda would ignore it. The keys are {', '.join(TOP_LEVEL_KEYS)}, one to a line"
                    )
                if key == "variables":
                    self._read_variables(number, line.partition(":")[2], top_level_indent)
            if section := re.match(r"""(\s*(?:-\s+)?)['"]?pip['"]?\s*:(.*)""", line):
                self._read_pip_section(number, section[2], len(section[1]))
                self._line_replacements[number] = f"{section[1]}pip"
            elif re.match(r"""[^#]*[\[{,]\s*['"]?pip['"]?\s*:""", line):
                self._reject_line(number, "pip: cannot be checked there. Give it a line of its own, as `- pip:`")

    def strip_pip_section(self) -> str:
        """Return the text with a dependency on pip in place of the pip: section, and with the same line numbers."""
        lines = enumerate(self.text.splitlines(), 1)
        return "".join(f"{self._line_replacements.get(number, line)}\n" for number, line in lines)

    def _read_variables(self, start: int, rest: str, indent: int) -> None:
        for number, item in self._read_items(start, rest, indent, "{}", rf"\w+:\s+(?:{_FLOW_VALUE})"):
            if not (match := re.fullmatch(rf"([A-Za-z_]\w*)\s*:\s+({_VALUE}){_COMMENT}", item, re.ASCII)):
                self._reject_line(number, "a variable must be NAME: VALUE on one line. Put the value in quotes")
            if find_secrets(match[2]):
                self._reject_line(number, "every user can read a module's variables. Take the credentials out")
            self.variables[match[1]] = _unquote_scalar(match[2])

    def _read_pip_section(self, start: int, rest: str, indent: int) -> None:
        for number, item in self._read_items(start, rest, indent, "[]", _FLOW_VALUE):
            if not (match := re.fullmatch(rf"(?:-\s+)?({_VALUE}){_COMMENT}", item)):
                self._reject_line(number, "a requirement must be a text on one line. Put it in quotes")
            self.pip.append((number, _unquote_scalar(match[1])))
            self._line_replacements[number] = ""

    def _read_items(
        self, start: int, rest: str, indent: int, brackets: str, item_pattern: str
    ) -> list[tuple[int, str]]:
        """Return the numbered items of the key on line `start`, which has `indent` and is followed by `rest`."""
        items = []
        for number, line in self._lines:
            if number > start:
                # The items of a list may have the same indentation as its key.
                if _get_indent(line) < indent or (_get_indent(line) == indent and line[indent] != "-"):
                    break
                items.append((number, line.strip()))
        if re.fullmatch(_COMMENT, rest):
            return items
        opening, closing = map(re.escape, brackets)
        item = rf"\s*({item_pattern})\s*(?:,|(?={closing}))"
        if items or not re.fullmatch(rf"\s*{opening}(?:{item})*\s*{closing}{_COMMENT}", rest):
            self._reject_line(start, "this form cannot be checked. Write one item to a line, below the key")
        flow_content = re.sub(rf"{closing}{_COMMENT}$", brackets[1], rest.strip()[1:])
        return [(start, found) for found in re.findall(item, flow_content)]

    def _reject_line(self, number: int, reason: str) -> NoReturn:
        line = dict(self._lines)[number].strip()
        raise EasyBuildError("%s", redact_credentials(f"{self.path}, line {number}, has {line!r}: {reason}"))


def _get_indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _unquote_scalar(value: str) -> str:
    if value.startswith('"'):
        return str(json.loads(value, strict=False))
    return value[1:-1].replace("''", "'") if value.startswith("'") else value
