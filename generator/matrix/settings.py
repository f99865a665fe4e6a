"""Resolve a cell's settings from its profiles, its entry and the overrides."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import InputError, SourceLocation, format_suggestion
from .cells import Cell
from .conditions import Rule, RuleSet
from .loader import Matrix
from .schema import ADDON_SETTINGS, ARCHES, SETTINGS, SETTINGS_BY_KIND, TOOLS_SETTINGS
from .value_types import Section

Settings = dict[str, Any]

# A later layer replaces these lists, and appends to all others.
REPLACED_LISTS = ("sources", "cuda_compute_capabilities", "gfx_targets", "pip_wheels", "pip_build_wheels")
PER_ARCH = ("image_uri", "torch_version", "accelerator_version")

_KEYS_WITH_PLACEHOLDERS = ("image_uri", "sources", "suffix", "versionsuffix")
_KEYS_BY_KIND = {**SETTINGS_BY_KIND, "addon": set(ADDON_SETTINGS)}
_IMAGE_KEYS = {"sources", "image_uri"}


class Layer(NamedTuple):
    """A section that contributes settings to a cell. `ebtorch explain` prints its `origin`."""

    origin: str | Rule
    section: Section

    @property
    def is_profile(self) -> bool:
        return isinstance(self.origin, str) and self.origin.startswith("profile ")


def _get_unsupported_keys(cell: Cell, profiles: list[str], *, is_plain_bundle: bool) -> set[str]:
    """Return the settings that are valid for a native cell's kind, but not for this cell."""
    if not cell.toolchain.name:
        return set()
    if cell.kind == "addon":
        return {"compression", "host_commands"}
    if cell.kind == "wheel":
        return {*TOOLS_SETTINGS, "keep_revisions_days"} if is_plain_bundle else set()
    return set() if profiles else set(TOOLS_SETTINGS)


class SettingsResolver:
    """Merges each cell's layers, and tracks which overrides and `without` items have had an effect."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.overrides = RuleSet(matrix.overrides)
        # An override for PyTorch modules must not apply its suffix or its requirements to add-ons.
        self._addon_overrides = RuleSet([rule.restrict_to_axes("kind", "addon") for rule in matrix.overrides])
        # Imported rules describe source builds, although some of their conditions omit `kind`.
        self._wheel_overrides = RuleSet(
            [rule for rule in matrix.overrides if rule.location.file not in matrix.imported_files]
        )
        self._file_indexes = {file: index for index, file in enumerate(matrix.files)}
        self._rule_file_indexes = {
            rule: self._file_indexes[rule.location.file] for rule in (*matrix.overrides, *self._addon_overrides.rules)
        }
        self._profile_overrides = {
            name: RuleSet([Rule.from_section(section) for section in profile.get("overrides", [])])
            for name, profile in matrix.profiles.items()
        }
        self._used_profiles: set[str] = set()
        rule_sets = [self.overrides, *self._profile_overrides.values()]
        self._has_arch_conditions = any(rule.uses_axis("arch") for rules in rule_sets for rule in rules.rules)
        self._site_files = matrix.get_site_files()
        self._merge_cache: dict[tuple[object, ...], Settings] = {}
        self._removals: dict[tuple[SourceLocation, str], bool] = {}

    def get_arches(self, cell: Cell) -> tuple[str, ...]:
        """Return the architectures to resolve the settings for, where '' means all."""
        return cell.arches or (ARCHES if self._has_arch_conditions else ("",))

    def get_layers(self, cell: Cell, arch: str) -> list[Layer]:
        """Return the layers by increasing precedence: overrides of extended files, profiles, entry, other overrides."""
        file_index = self._file_indexes[cell.location.file]
        overrides = {"addon": self._addon_overrides, "wheel": self._wheel_overrides}.get(cell.kind, self.overrides)
        inherited_rules = cell.get_inherited_rules(overrides, arch)
        matching_rules = overrides.get_matching_rules(cell.get_axis_values(arch))
        defaults = [Layer("its base", cell.base_settings)] if cell.base_settings else []
        defaults += [
            Layer(rule, rule.section) for rule in inherited_rules if self._rule_file_indexes[rule] < file_index
        ]
        explicit = [Layer("the entry", section) for section in cell.sections]
        explicit += [
            Layer(rule, rule.section) for rule in matching_rules if self._rule_file_indexes[rule] >= file_index
        ]
        profiles: dict[str, Section] = {}
        for _, section in defaults + explicit:
            if "profile" in section:
                profiles.update(self.matrix.get_profile_chain(section["profile"], section.key_locations["profile"]))
        self._used_profiles.update(profiles)
        for name, profile in profiles.items():
            defaults.append(Layer(f"profile {name}", profile))
            rules = self._profile_overrides[name].get_matching_rules(cell.get_axis_values(arch))
            defaults += [Layer(f"profile {name}, {rule}", rule.section) for rule in rules]
        return defaults + explicit

    def resolve_settings(self, cell: Cell) -> Settings:
        settings_by_arch = {arch: self._resolve_for_arch(cell, arch) for arch in self.get_arches(cell)}
        return settings_by_arch[""] if "" in settings_by_arch else _merge_arch_settings(cell, settings_by_arch)

    def record_removal(self, location: SourceLocation, item: str, found: bool) -> None:
        """Record whether a cell had `item`, which the `without` at `location` removes."""
        self._removals[location, item] = found or self._removals.get((location, item), False)

    def get_unused_overrides(self) -> list[Rule]:
        """Return the overrides that have matched no cell, except those of unused profiles."""
        rule_sets = [self.overrides, *(self._profile_overrides[name] for name in sorted(self._used_profiles))]
        all_rule_sets = (*rule_sets, self._addon_overrides, self._wheel_overrides)
        used_ids = {id(rule.section) for rules in all_rule_sets for rule in rules.used_rules}
        return [rule for rules in rule_sets for rule in rules.rules if id(rule.section) not in used_ids]

    def get_unused_removals(self) -> Iterator[tuple[SourceLocation, str]]:
        """Return (location, item) for each item of `without` that no cell had."""
        return (removal for removal, found in self._removals.items() if not found)

    def _resolve_for_arch(self, cell: Cell, arch: str) -> Settings:
        layers = self.get_layers(cell, arch)
        sections = [layer.section for layer in layers]
        # Most cells of an entry have the same layers.
        cache_key = (cell.kind, bool(cell.toolchain.name), *map(id, sections))
        if cache_key not in self._merge_cache:
            profiles = list(dict.fromkeys(section["profile"] for section in sections if "profile" in section))
            is_plain_bundle = next(
                (section["plain_bundle"] for section in reversed(sections) if "plain_bundle" in section), False
            )
            keys = _KEYS_BY_KIND[cell.kind] - _get_unsupported_keys(cell, profiles, is_plain_bundle=is_plain_bundle)
            self._merge_cache[cache_key] = self.merge_sections(sections, keys) | {
                "profiles": profiles,
                "unused": self._get_unused_keys(layers, keys),
            }
        settings = dict(self._merge_cache[cache_key])
        for name in _KEYS_WITH_PLACEHOLDERS:
            if name in settings:
                location = next(section.key_locations[name] for section in reversed(sections) if name in section)
                settings[name] = _expand_placeholders(settings[name], cell, arch, location)
        return settings

    def _get_unused_keys(self, layers: list[Layer], supported_keys: set[str]) -> list[str]:
        """Return the settings in profiles and site files that are not in `supported_keys`."""
        files = self._site_files - self.matrix.imported_files
        sections = [layer.section for layer in layers if layer.is_profile or layer.section.location.file in files]
        keys = {key for section in sections for key in section if key in SETTINGS}
        if any("name" in section for section in sections):
            # In an add-on entry, `version` is not a setting.
            keys.discard("version")
        return sorted(keys - supported_keys)

    def merge_sections(self, sections: list[Section], keys: set[str]) -> Settings:
        """Merge the settings named in `keys`, and apply `without`. Later sections take precedence."""
        merged: Settings = {"without_patches": {}}
        for section in sections:
            if "without" in section:
                self._apply_removals(merged, section["without"])
            if "sources" in section and "image_uri" in section:
                raise InputError("give 'sources' or 'image_uri', not both", section.key_locations["image_uri"])
            _drop_replaced_image(merged, section)
            for key, value in section.items():
                # The catalogue's `installed` does not describe a site's installation.
                if key not in keys or (key == "installed" and section.location.file not in self._site_files):
                    continue
                if key == "checksums":
                    value = _merge_checksums(merged.get(key, {}), value)
                elif isinstance(value, list) and key not in REPLACED_LISTS:
                    value = list({get_item_name(item): item for item in (*merged.get(key, []), *value)}.values())
                elif isinstance(value, dict) and isinstance(merged.get(key, {}), dict) and key not in PER_ARCH:
                    value = {**merged.get(key, {}), **value}
                merged[key] = value
        return merged

    def _apply_removals(self, merged: Settings, without: Section) -> None:
        for key, items in without.items():
            if key == "patches":
                merged["without_patches"].update(dict.fromkeys(items, without.key_locations[key]))
                continue
            old_value = merged.get(key, [])
            for item in items:
                self.record_removal(without.key_locations[key], item, item in map(get_item_name, old_value))
            if isinstance(old_value, dict):
                merged[key] = {name: value for name, value in old_value.items() if name not in items}
            elif old_value:
                merged[key] = [item for item in old_value if get_item_name(item) not in items]


def _drop_replaced_image(merged: Settings, section: Section) -> None:
    """If `section` sets an image, remove the previous one from `merged`, and its metadata if the two differ."""
    for key in _IMAGE_KEYS.intersection(section):
        for old_key in _IMAGE_KEYS.intersection(merged):
            old_image, new_image = merged.pop(old_key), section[key]
            if key == old_key == "sources":
                # Only the first source is the image.
                old_image, new_image = old_image[:1], new_image[:1]
            if old_image != new_image:
                merged.pop("compilers", None)
                if merged.get("checksums", {}).pop("", None):
                    merged["checksum_lost_at"] = section.key_locations[key]


def _merge_checksums(earlier: dict[str, str], value: str | dict[str, str]) -> dict[str, str]:
    """Merge checksums by file name, in layer order. A bare checksum is the first source's, and has the key ''."""
    later = {"": value} if isinstance(value, str) else value
    return {**{name: sha256 for name, sha256 in earlier.items() if name not in later}, **later}


def get_item_name(item: Any) -> str:
    """Return the name that identifies a list item when merging, and in `without`."""
    return item["filename"] if isinstance(item, dict) else item


def _expand_placeholders(value: Any, cell: Cell, arch: str, location: SourceLocation) -> Any:
    """Substitute {pytorch} and similar in a string, a list or a per-architecture mapping."""
    if isinstance(value, list):
        return [_expand_placeholders(item, cell, arch, location) for item in value]
    if isinstance(value, dict):
        return {item_arch: _expand_placeholders(item, cell, item_arch, location) for item_arch, item in value.items()}
    substitutions = {
        "pytorch": cell.pytorch,
        "accelerator": cell.accelerator.name,
        "accelerator_version": cell.accelerator.version,
        "python": cell.python,
        "arch": arch,
    }

    def substitute_placeholder(match: re.Match[str]) -> str:
        name = match[1].lower()
        if name not in substitutions:
            raise InputError(f"there is no placeholder {match[0]}. {format_suggestion(name, substitutions)}", location)
        if not substitutions[name]:
            raise InputError(
                f"the cell of line {cell.location.line} has no value for {match[0]}; give it one", location
            )
        return substitutions[name]

    return re.sub(r"\{(\w*)\}", substitute_placeholder, value)


def _merge_arch_settings(cell: Cell, settings_by_arch: dict[str, Settings]) -> Settings:
    """Combine the settings of all architectures. They share one easyconfig, so only a few settings may differ."""
    merged: Settings = {}
    for key in dict.fromkeys(key for settings in settings_by_arch.values() for key in settings):
        values = {arch: settings.get(key) for arch, settings in settings_by_arch.items()}
        if key in PER_ARCH:
            values = {arch: value.get(arch) if isinstance(value, dict) else value for arch, value in values.items()}
        first_value = next(iter(values.values()))
        if all(value == first_value for value in values.values()) and not (key == "image_uri" and cell.arches):
            merged[key] = first_value
        elif key in (*PER_ARCH, "excluded_tests"):
            merged[key] = {arch: value for arch, value in values.items() if value is not None}
        elif key in ("profiles", "unused"):
            merged[key] = sorted({name for names in values.values() for name in names or []})
        # If one architecture uses a different image, the compilers are unknown.
        elif key != "compilers":
            raise InputError(
                f"'{key}' differs between CPU architectures, which share one easyconfig. Only {', '.join(PER_ARCH)} "
                "and excluded_tests can; otherwise write an entry for each, with its own 'suffix'.",
                cell.location,
            )
    return {key: value for key, value in merged.items() if value is not None}
