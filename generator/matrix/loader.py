"""Load a matrix file and the files that it extends."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ..easyconfigs.rendering import fingerprints
from ..errors import InputError, SourceLocation, format_suggestion
from . import schema
from .conditions import Rule
from .value_types import Section

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
DEFAULT_MATRIX = Path("ebtorch.yaml")
CATALOGUE = DATA_DIRECTORY / "catalogue.yaml"
PATCH_RULES = Path("patches", "rules.yaml")
MAX_FILES = 100

_SOURCE_RULES = DATA_DIRECTORY / "upstream" / "rules.yaml"
_SHIPPED = {"shipped": CATALOGUE, "shipped-rules": _SOURCE_RULES}
# Where setup.cfg installs the project's patches/ folder.
_SHIPPED_PATCH_RULES = DATA_DIRECTORY.parents[1] / "easybuild" / "easyconfigs" / "PyTorch" / PATCH_RULES.name


@dataclass
class Matrix:
    path: Path
    description: str = ""
    files: list[Path] = field(default_factory=list)  # each after those that it extends
    profiles: dict[str, Section] = field(default_factory=dict)
    builds: list[Section] = field(default_factory=list)
    excludes: list[Rule] = field(default_factory=list)
    overrides: list[Rule] = field(default_factory=list)
    patch_rule_files: list[Path] = field(default_factory=list)
    addons: list[Section] = field(default_factory=list)
    imported_files: set[Path] = field(default_factory=set)  # the files that `ebtorch import` made from source builds

    def get_profile_chain(self, name: str, place: SourceLocation) -> list[tuple[str, Section]]:
        """A profile, after those that it extends."""
        chain: dict[str, Section] = {}
        while name:
            if name not in self.profiles:
                raise InputError(f"there is no profile '{name}'. {format_suggestion(name, self.profiles)}", place)
            if name in chain:
                raise InputError(f"profile '{name}' extends itself", place)
            profile = chain[name] = self.profiles[name]
            name, place = profile.get("extends", ""), profile.key_locations.get("extends", place)
        return list(chain.items())[::-1]

    def get_site_files(self) -> set[Path]:
        """Those that the user of this matrix maintains."""
        files = {*self.files, *self.patch_rule_files}
        return files if self.path == CATALOGUE else {file for file in files if not is_shipped(file)}

    def get_site_mappings(self, key: str) -> list[Section]:
        """Each mapping that a file other than the shipped ones gives for a setting."""
        sections = [*self.profiles.values(), *self.builds, *self.addons, *(rule.section for rule in self.overrides)]
        sections += [override for profile in self.profiles.values() for override in profile.get("overrides", [])]
        sections += [include for build in self.builds for include in build.get("include", [])]
        values = (section.get(key) for section in sections if DATA_DIRECTORY not in section.location.file.parents)
        return [value for value in values if isinstance(value, Section)]


def is_shipped(file: Path) -> bool:
    return DATA_DIRECTORY in file.parents or file == _SHIPPED_PATCH_RULES


def load_matrix(path: Path) -> Matrix:
    matrix = Matrix(path)
    for file in (DATA_DIRECTORY / "profiles.yaml", path):
        _merge_file(matrix, file, [])
    for name, profile in matrix.profiles.items():
        matrix.get_profile_chain(name, profile.location)
    return matrix


def _merge_file(matrix: Matrix, path: Path, children: list[Path]) -> None:
    if any(path.samefile(known) for known in matrix.files):
        return
    content = schema.load_file(path, schema.MATRIX)
    for name in content.get("extends", ["shipped-rules"]):
        parent, place = _SHIPPED.get(name.lower(), path.parent / name), content.key_locations.get("extends")
        if not parent.is_file():
            raise InputError(f"there is no file {parent}; 'extends' takes files, shipped or shipped-rules", place)
        if any(parent.samefile(child) for child in (*children, path)):
            raise InputError(f"{parent} extends itself through this line", place)
        if len(matrix.files) + len(children) >= MAX_FILES:
            raise InputError(f"a matrix may have at most {MAX_FILES} files", place)
        _merge_file(matrix, parent, [*children, path])

    matrix.files.append(path)
    if fingerprints.has_fingerprint(path.read_bytes()):
        matrix.imported_files.add(path)
    matrix.description = content.get("description", "")
    matrix.builds += content.get("builds", [])
    matrix.addons += content.get("addons", [])
    matrix.excludes += parse_exclusions(content)
    matrix.overrides += map(Rule.from_section, content.get("overrides", []))
    for name, profile in content.get("profiles", {}).items():
        if name in matrix.profiles:
            message = f"profile '{name}' exists already; give yours another name and 'extends: {name}'"
            raise InputError(message, content["profiles"].places[name])
        matrix.profiles[name] = profile

    rules = _SHIPPED_PATCH_RULES if path.samefile(_SOURCE_RULES) else path.parent / PATCH_RULES
    if rules.exists() and not any(rules.samefile(known) for known in matrix.patch_rule_files):
        matrix.patch_rule_files.append(rules)


def parse_exclusions(section: Section) -> list[Rule]:
    """The section's `exclude` list, as rules."""
    for clause in section.get("exclude", []):
        if not clause:
            raise InputError("an empty condition would exclude every cell; name an axis, or remove it", clause.place)
    return [Rule([clause], [], clause.place, clause) for clause in section.get("exclude", [])]
