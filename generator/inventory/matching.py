"""Match a requirement, such as torch<2.6 or libssl3, against packages. Each package type has its own version order."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable
from typing import Any

from packaging.version import InvalidVersion, Version

from ..errors import InputError

Package = dict[str, str]
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPERATORS |= {"==": operator.eq, "!=": operator.ne}
_CLAUSE = r"\s*([<>!~=]=|[<>=])\s*v?(\d[\w.+~^:!-]*?)(\.?\*)?\s*"


class PackageQuery:
    def __init__(self, text: str) -> None:
        match = re.fullmatch(r"\s*([\w*][\w.+*-]*)\s*(?:\[[^]]*\])?(.*)", text, re.ASCII | re.DOTALL)
        clauses = [re.fullmatch(_CLAUSE, part) for part in match[2].split(",")] if match and match[2].strip() else []
        if not match or not all(clauses):
            raise InputError(f"{text!r} is no requirement; write one like libssl3, 'torch<2.6' or 'numpy>=2,<2.3'")
        pattern = re.escape(re.sub(r"[-_.]+", "_", match[1])).replace("_", "[-_.]+").replace(r"\*", ".*")
        self._matches_name = re.compile(pattern, re.IGNORECASE).fullmatch
        self._clauses: list[tuple[str, str, bool]] = []
        for comparator, version, star in (clause.groups() for clause in clauses if clause):
            if (star and comparator not in ("=", "==", "!=")) or (comparator == "~=" and "." not in version):
                raise InputError(
                    f"{text!r} is no requirement; '*' goes with == or !=, and ~= takes two numbers or more"
                )
            if comparator == "~=":
                self._clauses += [(">=", version, False), ("==", version.rpartition(".")[0], True)]
            else:
                self._clauses.append(("==" if comparator == "=" else comparator, version, bool(star)))

    def filter_packages(self, packages: Iterable[Package]) -> list[Package]:
        """Return the matching packages. A deb's or rpm's source name counts too, since advisories often use it."""
        return [
            package
            for package in packages
            if (self._matches_name(package["name"]) and self._matches_version(package["type"], package["version"]))
            or (
                "source" in package
                and self._matches_name(package["source"])
                and self._matches_version(package["type"], package.get("source_version", package["version"]))
            )
        ]

    def _matches_version(self, package_type: str, installed: str) -> bool:
        for comparator, version, is_prefix in self._clauses:
            if is_prefix:
                epoch = "" if ":" in version else r"(\d+:)?"
                matches = bool(re.match(rf"{epoch}{re.escape(version)}(?!\d)", f"{installed}.0")) == (
                    comparator == "=="
                )
            else:
                matches = _OPERATORS[comparator](*_build_comparison_keys(package_type, installed, version))
            if not matches:
                return False
        return True


def _build_comparison_keys(package_type: str, installed: str, requested: str) -> tuple[Any, Any]:
    """Return sort keys for both versions. A component that `requested` omits is ignored."""
    if package_type not in ("deb", "rpm"):
        try:
            # Unlike pip, this takes NGC's 2.6.0a0 to be older than 2.6, since it lacks that release's fixes.
            return Version(installed if "+" in requested else installed.partition("+")[0]), Version(requested)
        except InvalidVersion:
            return _build_rpm_key(installed), _build_rpm_key(requested)
    installed_parts, requested_parts = (
        list(re.findall(r"(?:(\d+):)?(.*?)(?:-([^-]*))?$", text)[0]) for text in (installed, requested)
    )
    if not requested_parts[2] and not re.search("dfsg|ds|repack", requested):
        installed_parts[1] = re.sub(r"[.+~](dfsg|ds|repack).*", "", installed_parts[1])
    key: Any = _build_deb_key if package_type == "deb" else _build_rpm_key
    pairs = [
        (key(installed_part or "0"), key(requested_part))
        for installed_part, requested_part in zip(installed_parts, requested_parts)
        if requested_part
    ]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _build_deb_key(text: str) -> list[tuple[list[int], int]]:
    """Return a sort key as in deb-version(7): tilde, end of string, letters, other characters."""
    return [
        (
            [
                *(
                    -1 if character == "~" else ord(character) + 256 * (not character.isalpha())
                    for character in characters
                ),
                0,
            ],
            int(digits or 0),
        )
        for characters, digits in re.findall(r"(\D*)(\d*)", text)
    ]


def _build_rpm_key(text: str) -> list[tuple[int, Any]]:
    """Return a sort key as in rpm-version(7): tilde, end of string, caret, letters, numbers."""
    ranks = {"~": 0, "": 1, "^": 2}
    parts = [*re.findall(r"[0-9]+|[A-Za-z]+|[~^]", text), ""]
    return [(4, int(part)) if part.isdigit() else (ranks.get(part, 3), part) for part in parts]
