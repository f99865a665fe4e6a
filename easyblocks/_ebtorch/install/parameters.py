"""Read an easyconfig's parameters, and validate them against their declarations in model/parameters.py."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterable
from typing import Any

from easybuild.framework.easyconfig.default import CUSTOM, MANDATORY
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.config import build_option

from ..model.parameters import (
    ADDON_PARAMETER_NAMES,
    COMPUTE_CAPABILITY,
    CREDENTIAL_PARAMETER_NAMES,
    PARAMETERS,
    TOOLS_PARAMETER_NAMES,
    VARIABLE_NAME_PATTERN,
    ValueFormat,
)
from ..model.urls import find_secrets

_MANDATORY_NAMES = ("accelerator",)
_TYPE_DESCRIPTIONS = {
    int: "a whole number",
    str: "a quoted string",
    list: "a list of quoted strings",
    dict: "a dict",
    bool: "True or False",
}


def build_extra_options(names: Iterable[str] = PARAMETERS) -> dict[str, list[Any]]:
    """Return the declarations of `names` in the format of EasyBlock.extra_options."""
    options = {}
    for name in names:
        parameter = PARAMETERS[name]
        description = parameter.description
        if parameter.choices:
            description += f" One of: {', '.join(parameter.choices)}."
        options[name] = [parameter.default, description, MANDATORY if name in _MANDATORY_NAMES else CUSTOM]
    return options


def read_addon_parameters(cfg: Any) -> dict[str, Any]:
    """Return the validated parameters that every easyblock which runs pip has, for this CPU architecture."""
    values = {name: _parse_value(name, cfg.get(name)) for name in ADDON_PARAMETER_NAMES}
    if values["pip_wheels"] and not has_pip_layer(values):
        raise EasyBuildError("pip_wheels holds the files for pip_requirements, and there are none. Add them")
    # EasyBuild declares this parameter.
    capabilities = cfg.get("cuda_compute_capabilities") or []
    values["cuda_compute_capabilities"] = [capabilities] if isinstance(capabilities, str) else list(capabilities)
    _check_format("cuda_compute_capabilities", values["cuda_compute_capabilities"], COMPUTE_CAPABILITY)
    if values["keep_revisions_days"] < 0:
        raise EasyBuildError("keep_revisions_days is %d. Use 0 or more", values["keep_revisions_days"])
    return values


def read_container_parameters(cfg: Any) -> dict[str, Any]:
    """Return the validated parameters of a container module, for this CPU architecture."""
    values = {name: _parse_value(name, cfg[name]) for name in PARAMETERS} | read_addon_parameters(cfg)
    if not values["copy_image"] and not values["image_dirs"]:
        raise EasyBuildError("copy_image is False, so the image must be in a central directory. Name it in image_dirs")
    values["gpu_targets"] = get_gpu_targets(values, values["accelerator"])
    values["torch_version"] = values["torch_version"] or cfg["version"]
    _reject_credentials(values)
    return values


def read_tools_parameters(cfg: Any) -> dict[str, Any]:
    """Return the validated parameters of PyTorch-tools."""
    values = {name: _parse_value(name, cfg[name]) for name in TOOLS_PARAMETER_NAMES}
    _reject_credentials(values)
    return values


def get_gpu_targets(values: dict[str, Any], accelerator: str) -> list[str]:
    """Return the GPU architectures to compile for. As elsewhere in EasyBuild, its option overrides the easyconfig."""
    if accelerator == "cuda":
        return list(build_option("cuda_compute_capabilities") or values["cuda_compute_capabilities"])
    return values["gfx_targets"] if accelerator == "rocm" else []


def has_pip_layer(values: dict[str, Any]) -> bool:
    return bool(values["pip_requirements"] or values["pip_requirements_file"])


def has_layer(values: dict[str, Any]) -> bool:
    return has_pip_layer(values) or bool(values["conda_env"] or values["conda_tools"])


def _parse_value(name: str, value: Any) -> Any:
    """Validate and normalize the easyconfig's value for parameter `name`."""
    parameter = PARAMETERS[name]
    if parameter.per_architecture and isinstance(value, dict):
        value = _select_architecture(name, value)
    value = parameter.default if value is None else _convert_type(name, value, parameter.value_type)
    if parameter.choices and (value or name in _MANDATORY_NAMES):
        if not value or value.lower() not in parameter.choices:
            raise EasyBuildError("%s is %r. Use one of: %s", name, value, ", ".join(parameter.choices))
        return value.lower()
    if parameter.value_format and value:
        _check_format(name, value, parameter.value_format)
    return value


def _select_architecture(name: str, values: dict[Any, Any]) -> Any:
    by_architecture = {str(key).lower(): value for key, value in values.items()}
    if platform.machine() not in by_architecture and name in ("image_uri", "pip_wheels"):
        raise EasyBuildError("%s has no entry for %s, only for %s", name, platform.machine(), ", ".join(values))
    return by_architecture.get(platform.machine())


def _convert_type(name: str, value: Any, value_type: type) -> Any:
    if value_type is list and isinstance(value, tuple):
        value = list(value)
    # An unquoted 3.10 has already become 3.1, so numbers are rejected, never converted.
    has_invalid_items = isinstance(value, list) and not all(isinstance(item, str) for item in value)
    if not isinstance(value, value_type) or has_invalid_items or (value_type is int and isinstance(value, bool)):
        raise EasyBuildError("%s must be %s, not %r", name, _TYPE_DESCRIPTIONS[value_type], value)
    if isinstance(value, dict):
        for key, item in value.items():
            if not re.fullmatch(VARIABLE_NAME_PATTERN, str(key), re.ASCII) or type(item) not in (str, int):
                raise EasyBuildError("%s has %r: %r. Use a variable's name and a quoted string", name, key, item)
        return {key: str(item) for key, item in value.items()}
    return value


def _check_format(name: str, value: str | list[Any], value_format: ValueFormat) -> None:
    verb, items = ("has", value) if isinstance(value, list) else ("is", [value])
    for item in items:
        if not isinstance(item, str) or not re.fullmatch(value_format.pattern, item, re.ASCII):
            # Credentials in a malformed URL cannot be recognized and redacted.
            is_private = name in CREDENTIAL_PARAMETER_NAMES
            problem = "is invalid" if is_private else f"{verb} {item!r}"
            raise EasyBuildError("%s %s. %s", name, problem, value_format.hint)


def _reject_credentials(values: dict[str, Any]) -> None:
    for name in "container_env", "multinode_env":
        for variable, value in values[name].items():
            if find_secrets(value):
                raise EasyBuildError(
                    "%s has credentials in %s, and every user can read an installation. "
                    "Take them out, or use modextravars if all may know them",
                    name,
                    variable,
                )
