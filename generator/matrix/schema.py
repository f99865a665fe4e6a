"""The schema of matrix files and patch rule files, format 1."""

from __future__ import annotations

import json
import re
from pathlib import Path

from easybuild.easyblocks.generic._ebtorch.model import parameters
from easybuild.easyblocks.generic.pytorchcontainer import ACCELERATORS
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ..errors import InputError, format_suggestion
from . import yamlfile
from .conditions import NameVersion, parse_specifier, union_covers_all_versions
from .value_types import AnyValue, Choice, Flag, ListOf, MapOf, OrMapping, Record, Section, Text, ValueType

FORMAT = 1
ARCHES = ("x86_64", "aarch64", "ppc64le")
CHECKS = ("python", "cuda", "wheel_index", "gcc", "gpu_target", "driver", "requirements")

# For each key: its type and its help text.
Fields = dict[str, tuple[ValueType, str]]


def _parse_version(text: str) -> str:
    text = text.strip().lower().removeprefix("v")
    Version(text)  # validates
    return text


def _parse_version_constraint(text: str) -> NameVersion:
    text = "".join(text.lower().split()).removeprefix("v")
    parse_specifier(text)  # validates
    return NameVersion(version=text)


def _parse_name_constraint(text: str) -> NameVersion:
    """Split foss/2023a, foss-2023a, 'foss >=2023a', foss or '>=2023a'."""
    match = re.fullmatch(r"([A-Za-z]+(?:-[A-Za-z]+)*)?[-/ ]*(.*)", text.strip())
    if not match:
        raise ValueError(text)
    return NameVersion(match[1] or "", _parse_version_constraint(match[2]).version)


def _parse_toolchain_constraint(text: str) -> NameVersion:
    """Also accept a toolchain version that is not PEP 440, such as 23.7-CUDA-12.1.1, which is compared as a string."""
    exact = re.fullmatch(r"([A-Za-z]+(?:-[A-Za-z]+)*)?[-/ ]*((?:==)?\d[\w.-]*)", text.strip())
    if not exact:
        return _parse_name_constraint(text)
    return NameVersion(exact[1] or "", exact[2] if "-" in exact[2] else exact[2].lower())


def _parse_toolchain(text: str) -> NameVersion:
    toolchain = _parse_toolchain_constraint(text)
    if not toolchain.name or not re.fullmatch(r"\d[\w.-]*", toolchain.version):
        raise ValueError(text)
    return toolchain


def _parse_addon(text: str) -> NameVersion:
    name, _, version = text.partition("/")
    return NameVersion(name, version)


def _parse_addon_constraint(text: str) -> NameVersion:
    """Split Lightning, Lightning/2.6 or 'Lightning >=2.6'. A name can contain digits and hyphens."""
    name, *versions = re.split(r"[/ ]+|(?=[<>=!~])", text, maxsplit=1)
    return NameVersion(name, _parse_version_constraint("".join(versions)).version)


class _Accelerator(Text):
    def parse_node(self, node: yamlfile.Node, key: str) -> NameVersion:
        name, version = super().parse_node(node, key)
        if name.lower() not in ACCELERATORS:
            hint = "Write CUDA 12.8 as cuda/12.8." if name.lower() == "cu" else format_suggestion(name, ACCELERATORS)
            raise InputError(f"'{node.text}' is not an accelerator. {hint}", node.location)
        accelerator = ACCELERATORS[name.lower()]
        if version and not (accelerator.version_attribute or accelerator.version_package):
            raise InputError(f"'{name.lower()}' takes no version", node.location)
        return NameVersion(name.lower(), version)


class _Alternatives(ListOf):
    """Constraints joined by OR. Rejects ['>=2.1', '<2.4'], which resembles a range but matches every version."""

    def parse_node(self, node: yamlfile.Node, key: str) -> list[NameVersion]:
        constraints = super().parse_node(node, key)
        if union_covers_all_versions(constraints):
            raise InputError(
                f"one item of a list is enough, so this '{key}' holds for every version. "
                "Put tests that must all hold in one text, as in '>=2.1,<2.4'.",
                node.location,
            )
        return constraints


class _NameConstraint(Choice):
    def parse_node(self, node: yamlfile.Node, key: str) -> NameVersion:
        return NameVersion(super().parse_node(node, key))


_ARCH_SYNONYMS = {"amd64": "x86_64", "x86-64": "x86_64", "arm64": "aarch64", "power": "ppc64le"}
_ARCH = Choice(ARCHES, _ARCH_SYNONYMS)
_TEXT = Text()
_TEXTS = ListOf(_TEXT)
_LABEL = Text("a name of letters, digits, '.', '_' and '-'", r"[\w.-]+", str.lower)
_VERSION = Text("a version such as 2.9.1 (write several as [a, b])", r"[\w.+ ]{1,64}", _parse_version)
_SHA256 = Text("a SHA-256 of 64 hex digits", r"(?i)(sha256:)?[0-9a-f]{64}", lambda text: text[-64:].lower())
_FILE = Text("a file name with no directory (see image_dirs)", r"(?!\.\.?$)[^/\x00-\x1f]{1,200}")
_SUFFIX = Text("'' or a suffix such as -mysite", r"([._+-][\w.+{}-]*)?")
_URI = Text("a URI that starts with docker://, oras:// or oci-archive:", r"([a-z]+://|oci:|[a-z]+-[a-z]+:)\S.*")
_SOFTWARE = Text("the name of an EasyBuild package (its version goes under 'pins')", r"\w[\w.+-]*")
_ADDON_NAME, _ADDON_VERSION = r"[A-Za-z][\w.+-]*", r"\w[\w.+-]*"
_VARIABLE = Text("the name of an environment variable", parameters.VARIABLE_NAME_PATTERN)
_VARIABLES = MapOf(_VARIABLE, _TEXT)
_SEARCH_PATH = Text("absolute paths joined by colons, such as /opt/a:/opt/b", r"/[^:\n]*(:/[^:\n]*)*")
_REQUIREMENT = Text("lines of a requirements file (quote one that holds a comma)", r"[^<>=!~\n][^\n]*")
_PROJECT = Text(parameters.PROJECT_NAME.expected, parameters.PROJECT_NAME.pattern, canonicalize_name)
_REQUIREMENT_LIST = ListOf(Text("requirements such as 'setuptools>=77'", convert=lambda text: str(Requirement(text))))
_CONDA_SPEC = Text("conda packages such as gxx or 'git>=2' (quote one that holds a comma)", r"\w[^\n]*")
_PROGRAM = Text("a list of programs' names, such as [git, ffmpeg]", r"[^/,:\s]+")
_WHOLE_NUMBER = Text("a whole number", r"\d{1,9}", int)
_VERSION_CONSTRAINT = Text("a version or a specifier such as '>=2.1,<2.4'", r".+", _parse_version_constraint)


def _make_nonempty_list(value_type: ValueType) -> ListOf:
    return ListOf(value_type, may_be_empty=False)


def _make_alternatives(constraint_type: ValueType) -> ListOf:
    return _Alternatives(constraint_type, may_be_empty=False)


def _allow_per_arch(value_type: ValueType) -> ValueType:
    return OrMapping(value_type, MapOf(_ARCH, value_type))


AXES: Fields = {
    "pytorch": (_make_nonempty_list(_VERSION), "PyTorch versions."),
    "toolchain": (
        _make_nonempty_list(Text("a toolchain such as foss/2023a", convert=_parse_toolchain)),
        "Toolchains. An entry with one is built from source, or from its 'wheels'.",
    ),
    "accelerator": (
        _make_nonempty_list(
            _Accelerator(
                "an accelerator such as cpu or cuda/12.1.1", r"[A-Za-z]+[-/ ]*(\d[\d.]*)? *", _parse_name_constraint
            )
        ),
        f"NAME or NAME/VERSION, where NAME is one of {', '.join(sorted(ACCELERATORS))}.",
    ),
    "python": (
        _make_nonempty_list(Text("a version such as 3.10", r"\d\.\d+(\.\d+)?", _parse_version)),
        "Python versions.",
    ),
}
_CELL: Fields = {
    "arch": (_make_nonempty_list(_ARCH), "CPU architectures. They share one easyconfig."),
    "group": (_LABEL, "A label by which conditions can choose these cells."),
    "like": (_make_nonempty_list(_VERSION), "Also use the patches and inherited settings of these PyTorch versions."),
}
_PATCH_CLAUSE: Fields = {
    "kind": (
        _make_nonempty_list(
            _NameConstraint(("container", "source", "wheel", "addon"), {"add-on": "addon", "wheels": "wheel"})
        ),
        "container, source, wheel or addon.",
    ),
    "addon": (
        _make_alternatives(
            Text("a test such as Lightning or Lightning/2.6", rf"{_ADDON_NAME}([/ <>=!~].*)?", _parse_addon_constraint)
        ),
        "Lightning, Lightning/2.6 or 'Lightning >=2.6'.",
    ),
    "group": (_make_nonempty_list(Text(_LABEL.expected, _LABEL.pattern, NameVersion)), "The entry's group."),
    "pytorch": (_make_alternatives(_VERSION_CONSTRAINT), "A version or a specifier."),
    "toolchain": (
        _make_alternatives(Text("a test such as foss/2023a or '>=2023a'", r".+", _parse_toolchain_constraint)),
        "foss, foss/2023a or '>=2023a'.",
    ),
    "accelerator": (
        _make_alternatives(
            _Accelerator("a test such as cuda, cuda/12.1 or 'cuda >=12'", r".+", _parse_name_constraint)
        ),
        "cuda, cuda/12.1 or 'cuda >=12'.",
    ),
    "python": (_make_alternatives(_VERSION_CONSTRAINT), "A version or a specifier."),
}
_CLAUSE = Record(
    {**_PATCH_CLAUSE, "arch": (_make_nonempty_list(_NameConstraint(ARCHES, _ARCH_SYNONYMS)), "A CPU architecture.")}
)


def _make_rule_fields(clause: Record) -> Fields:
    return {
        "when": (
            _make_nonempty_list(clause),
            "The cells that this applies to. In a list, any one condition is enough.",
        ),
        "unless": (ListOf(clause), "The cells that are exempt."),
        "reason": (_TEXT, "The reason for the rule; shown by 'ebtorch explain'."),
    }


# Where the matrix normalizes a value, detects a YAML mistake, or leaves the exact check to the easyblock.
_TYPE_OVERRIDES: dict[str, ValueType] = {
    "torch_index_url": _TEXT,
    "pip_requirements": ListOf(_REQUIREMENT),
    "pip_compile": ListOf(_PROJECT),
    "conda_tools": ListOf(_CONDA_SPEC),
    "run_on_host": ListOf(_PROGRAM),
    "container_paths": MapOf(_VARIABLE, _SEARCH_PATH),
}


def _derive_value_type(parameter: parameters.Parameter) -> ValueType:
    """Return the matrix's value type for an easyconfig parameter's declared type and check."""
    value_format = parameter.value_format
    scalar: ValueType = _TEXT
    if parameter.choices:
        scalar = Choice(parameter.choices)
    elif value_format:
        scalar = Text(value_format.expected, value_format.pattern)
    value_types: dict[type, ValueType] = {
        str: scalar,
        list: ListOf(scalar),
        dict: _VARIABLES,
        bool: Flag(),
        int: _WHOLE_NUMBER,
    }
    value_type = value_types[parameter.value_type]
    return _allow_per_arch(value_type) if parameter.per_architecture else value_type


def _derive_fields(declarations: dict[str, parameters.Parameter]) -> Fields:
    return {
        name: (_TYPE_OVERRIDES.get(name) or _derive_value_type(parameter), parameter.description)
        for name, parameter in declarations.items()
    }


# These three groups are written to the easyconfig unchanged; docs/parameters.md is their reference.
IMAGE_SETTINGS = _derive_fields(parameters.IMAGE_PARAMETERS)
PACKAGE_SETTINGS = _derive_fields(parameters.PACKAGE_PARAMETERS)
RUN_SETTINGS = _derive_fields(parameters.RUN_PARAMETERS)
CONTAINER_SETTINGS: Fields = {
    "sources": (ListOf(_FILE), "One SIF, or a definition file and the files that it copies in."),
    "image_uri": (_allow_per_arch(_URI), "The image that the container runtime pulls, instead of 'sources'."),
    "wheels": (
        ListOf(Choice(("torch", "torchvision", "torchaudio"))),
        "Official wheels to install, from the index for the cell's accelerator.",
    ),
    "version": (Text("a module version", r"\w[\w.+]*"), "The module's version, if it differs from PyTorch's."),
    "torch_version": (_allow_per_arch(_VERSION), "The expected version of torch, if it differs from the cell's."),
    "accelerator_version": (
        _allow_per_arch(Text("a version, or any", r"(?i)any|\d+(\.\d+)*", str.lower)),
        "The expected CUDA or ROCm version, if it differs from the cell's. 'any' disables the check.",
    ),
    "lock_packages": (Flag(), "false keeps the packages out of the lock file."),
    "pip_build_requirements": (_REQUIREMENT_LIST, "Build requirements that sdists need but do not declare."),
    "short_name": (Flag(), "Also write PyTorch-VERSION-ACCELERATOR.eb."),
    "compilers": (_TEXT, "The compilers that the image has; shown by 'ebtorch list --markdown'."),
    "gfx_targets": (
        ListOf(Text("a target such as gfx90a", r"(?i)gfx\w+", str.lower)),
        "AMD GPUs that must work, and that packages are compiled for.",
    ),
    **IMAGE_SETTINGS,
    **PACKAGE_SETTINGS,
    **RUN_SETTINGS,
}
_EXTRA_SOURCE = Record(
    {
        "filename": (Text("a file name", r"[^/%\s]+"), "Give the name under which the file is kept."),
        "download_filename": (_TEXT, "The file name on the server."),
        "source_urls": (_TEXTS, "The base URLs to download it from."),
        "extract_cmd": (_TEXT, "The command that extracts it."),
        "alt_location": (_TEXT, "The software name under which EasyBuild's source cache stores it."),
        "git_config": (AnyValue(), "The Git repository and revision to clone."),
    },
    required=["filename"],
)
_PORTED = Record(
    {
        "from": (_TEXT, "Give the cell that it was ported from."),
        "build_system": (Choice(("setuptools", "scikit-build-core")), "Give the tree's build system."),
        "build_requires": (_REQUIREMENT_LIST, "The source tree's build requirements."),
        "requires": (_REQUIREMENT_LIST, "The source tree's run-time requirements."),
        "applied": (_TEXTS, "The patches that applied to the tree."),
        "failed": (_TEXTS, "The patches that failed and are omitted, except those that modify only tests."),
    },
    required=["from", "build_system"],
)
SOURCE_SETTINGS: Fields = {
    "ported": (_PORTED, "The results of 'ebtorch port' for a source tree."),
    "external_modules": (
        ListOf(Text("the names of modules, such as cray-python", r"\w[\w.+/-]*")),
        "Dependencies that EasyBuild has not installed. One with 'python' in its name provides Python.",
    ),
    "dependencies": (ListOf(_SOFTWARE), "Names of run-time dependencies."),
    "builddependencies": (ListOf(_SOFTWARE), "Names of build dependencies."),
    "pins": (MapOf(_SOFTWARE, Text("a version", r"\w[\w.+-]*")), "Versions of dependencies."),
    "extra_sources": (ListOf(_EXTRA_SOURCE), "Sources after the tarball, in EasyBuild's form."),
    "excluded_tests": (_TEXTS, "Test suites to skip."),
    "max_failed_tests": (_WHOLE_NUMBER, "The maximum number of failed tests."),
    "custom_opts": (_TEXTS, "Build options such as USE_MKLDNN=0."),
}
_NOTICE = Record(
    {
        "reason": (Text("a reason", r"(?s)\s*\S.*"), "State why the module should no longer be used."),
        "successor": (Text("a module's name, such as PyTorch/2.9.1-cpu", r"[\w.+/-]+"), "The module to use instead."),
    },
    required=["reason"],
)
_COMMON_SETTINGS: Fields = {
    "suffix": (_SUFFIX, "Appended to the automatic version suffix. Source builds have -ebtorch, and wheel cells -whl."),
    "versionsuffix": (_SUFFIX, "Replaces the automatic version suffix."),
    "hide_upstream": (Flag(), "Allow the name to shadow an easyconfig on the robot path."),
    "default": (Flag(), "Make this the default version of its name, through the easystack file."),
    "description": (_TEXT, "The module's description."),
    "deprecated": (_NOTICE, "Mark the module as deprecated. 'module load' then shows the reason and any successor."),
    "checksums": (OrMapping(_SHA256, MapOf(_FILE, _SHA256)), "The first source's SHA-256, or one for each file name."),
    "cuda_compute_capabilities": (
        ListOf(Text(parameters.COMPUTE_CAPABILITY.expected, parameters.COMPUTE_CAPABILITY.pattern)),
        "NVIDIA GPUs that must work, and that source builds and packages are compiled for.",
    ),
    "allow": (
        MapOf(Choice(CHECKS, {name.replace("_", "-"): name for name in CHECKS}), Text("a reason", r"(?s)\s*\S.*")),
        "Failed compatibility checks to ignore, each with a reason.",
    ),
    "modextravars": (_VARIABLES, "Environment variables that the module sets."),
    "parameters": (
        MapOf(Text("the name of an easyconfig parameter", r"[A-Za-z]\w*"), AnyValue()),
        "Other easyconfig parameters. EasyBuild's templates work here.",
    ),
    "unverified": (_TEXT, "What has not been tested. Setting it makes the cell's status 'unverified'."),
    "installed": (_TEXT, "How this entry has been installed; shown by 'ebtorch list --markdown'."),
}
SETTINGS: Fields = {
    **_COMMON_SETTINGS,
    **CONTAINER_SETTINGS,
    **SOURCE_SETTINGS,
    "glibc": (
        Text("a version such as 2.34", r"2\.\d\d"),
        "The oldest glibc of a wheel cell's nodes. The default is 2.28.",
    ),
    "plain_bundle": (Flag(), "Write a wheel cell as a plain PythonBundle without PyTorch-tools, to send upstream."),
}
# PyTorch-tools applies these for a wheel cell, and for a source build that has a profile.
TOOLS_SETTINGS = parameters.TOOLS_RUN_PARAMETER_NAMES
# The settings that each kind of entry can have.
SETTINGS_BY_KIND = {
    "container": {*_COMMON_SETTINGS, *CONTAINER_SETTINGS},
    "source": {*_COMMON_SETTINGS, *SOURCE_SETTINGS, *TOOLS_SETTINGS},
    "wheel": {
        *_COMMON_SETTINGS.keys() - {"checksums"},
        *("wheels", "torch_index_url", "pip_index_url", "pip_requirements", "pip_wheels"),
        *("dependencies", "external_modules", "pins", "gfx_targets", "glibc", "keep_revisions_days"),
        "plain_bundle",
        *TOOLS_SETTINGS,
    },
}
_REMOVABLE = [
    "pip_wheels",
    "pip_build_wheels",
    *(name for name, (value_type, _) in SETTINGS.items() if isinstance(value_type, (ListOf, MapOf))),
]
_LAYER: Fields = {
    **SETTINGS,
    "without": (
        MapOf(Choice([*_REMOVABLE, "patches"]), _TEXTS),
        "Items to remove from inherited lists and mappings, or from the patch list.",
    ),
}
_PROFILE: Fields = {"profile": (_LABEL, "The site profile.")}
_SITE_PROFILE = Record(
    {
        "extends": (_LABEL, "The profile to start from."),
        **_LAYER,
        "overrides": (
            ListOf(Record({**_make_rule_fields(_CLAUSE), **_LAYER})),
            "Settings for some of the profile's cells.",
        ),
    }
)
_INCLUDE = Record({**AXES, **_CELL, **_PROFILE, **_LAYER})
_BUILD = Record(
    {
        **_INCLUDE.fields,
        "include": (ListOf(_INCLUDE), "Cells to add. They inherit the entry's settings and axes."),
        "exclude": (ListOf(_CLAUSE), "Cells of this entry to omit."),
    }
)
# Written to an add-on's easyconfig unchanged.
ADDON_PARAMETERS = (
    *(name for name in parameters.ADDON_PARAMETER_NAMES if name != "gfx_targets"),
    "cuda_compute_capabilities",
    "gfx_targets",
)
ADDON_SETTINGS: Fields = {
    name: SETTINGS[name]
    for name in (
        *ADDON_PARAMETERS,
        *("suffix", "hide_upstream", "default", "description", "modextravars", "parameters", "installed"),
        *("lock_packages", "deprecated", "pip_build_requirements", "unverified"),
    )
}
_BASE_CLAUSE = Record(
    {
        "kind": (
            _make_nonempty_list(_NameConstraint(("container", "wheel"), {"wheels": "wheel"})),
            "container (the default) or wheel.",
        ),
        **{axis: _PATCH_CLAUSE[axis] for axis in ("group", "pytorch", "toolchain", "accelerator", "python")},
    }
)
_ADDON = Record(
    {
        "name": (Text("a module's name, such as Lightning", _ADDON_NAME), "Give the name of the add-on's module."),
        "version": (Text("one version, such as 2.6.1", _ADDON_VERSION), "Give the version of the add-on's module."),
        "homepage": (_TEXT, "The module's homepage."),
        "when": (
            _make_nonempty_list(_BASE_CLAUSE),
            "The cells that get this add-on. The default is all container cells.",
        ),
        "unless": (ListOf(_BASE_CLAUSE), "The cells that are exempt."),
        "needs": (
            ListOf(Text("add-ons, as NAME or NAME/VERSION", rf"{_ADDON_NAME}(/{_ADDON_VERSION})?", _parse_addon)),
            "Other add-ons that this one depends on, as NAME or NAME/VERSION.",
        ),
        **ADDON_SETTINGS,
        "without": _LAYER["without"],
    },
    required=["name", "version"],
)
_FORMAT: Fields = {"format": (_TEXT, f"Start the file with 'format: {FORMAT}'.")}

MATRIX = Record(
    {
        **_FORMAT,
        "description": (_TEXT, "Introduces the table of 'ebtorch list --markdown'."),
        "extends": (_TEXTS, "shipped, shipped-rules (the default), or other matrix files."),
        "profiles": (MapOf(_LABEL, _SITE_PROFILE), "Site profiles."),
        "builds": (ListOf(_BUILD), "Entries. Each gives one cell for every combination of its axes."),
        "addons": (ListOf(_ADDON), "Modules on top of PyTorch. Each gives one cell for every base that it selects."),
        "exclude": (ListOf(_CLAUSE), "Cells to omit, including inherited ones."),
        "overrides": (
            ListOf(Record({**_make_rule_fields(_CLAUSE), **_PROFILE, **_LAYER})),
            "Settings for the cells that match.",
        ),
    },
    required=["format"],
)
_PATCH = Record(
    {
        "name": (Text("a file name ending in .patch", r"\w[\w.+=@,~-]{0,200}\.patch"), "Give the patch's file name."),
        "sha256": (_SHA256, "Give the output of sha256sum."),
        **_make_rule_fields(Record(_PATCH_CLAUSE)),
    },
    required=["name", "sha256"],
)
PATCH_RULES = Record(
    {
        **_FORMAT,
        "written_for": (ListOf(_VERSION), "The PyTorch versions whose patch lists are complete."),
        "patches": (ListOf(_PATCH), "In the order in which they are applied."),
    },
    required=["format"],
)


def load_file(path: Path, document_type: Record) -> Section:
    """Read a YAML file, and validate it as MATRIX or PATCH_RULES."""
    node = yamlfile.read_document(path)
    # Checked first, because a later format may have keys that this one lacks.
    for key, value in node.pairs or []:
        if (key.text or "").lower() == "format" and value.text not in (f"{FORMAT}", f"{FORMAT}.0"):
            message = f"this ebtorch reads format {FORMAT}, not {value.text!r}; correct the line or upgrade ebtorch"
            raise InputError(message, key.location)
    return document_type.parse_node(node, path.name)


def format_json_schema() -> str:
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": f"ebtorch matrix, format {FORMAT}"}
    return json.dumps({**header, **MATRIX.to_json_schema()}, separators=(",", ":")) + "\n"
