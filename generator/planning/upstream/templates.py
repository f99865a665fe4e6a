"""Resolve an easyconfig's templates and the short forms of its extensions, as EasyBuild does."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from easybuild.framework.easyconfig.constants import EXTERNAL_MODULE_MARKER
from easybuild.framework.easyconfig.templates import template_constant_dict
from easybuild.tools import config


def is_external(dependency: tuple[Any, ...]) -> bool:
    return bool(dependency[-1] == EXTERNAL_MODULE_MARKER)


def _init_build_options() -> None:
    """Initialize EasyBuild's default build options, unless the calling program has configured it.

    BuildOptions is a singleton. An earlier call of build_option() may have created it empty, and then
    init_build_options() would have no effect.
    """
    if not config.BuildOptions():
        del config.Singleton._instances[config.BuildOptions]
        config.init_build_options()


class TemplateResolver:
    """Resolves the templates of an easyconfig or an extension. EasyBuild's EasyConfig would need a modules tool.

    For an extension, `parent_values` are the easyconfig's template values.
    """

    def __init__(self, values: dict[str, Any], parent_values: dict[str, str] | None = None) -> None:
        _init_build_options()
        specs = [*values.get("builddependencies", []), *values.get("dependencies", [])]
        keys = ["name", "version", "versionsuffix", "toolchain"]
        inputs = {key: values[key] for key in keys if key in values}
        inputs["dependencies"] = [spec for spec in specs if isinstance(spec, tuple) and not is_external(spec)]
        self.template_values = {"github_account": values["name"].lower(), **template_constant_dict(inputs)}
        if parent_values:
            self.template_values = {**parent_values, **self.template_values, "arch": parent_values["arch"]}
        if values.get("github_account"):
            self.template_values["github_account"] = values["github_account"]

    def resolve_templates(self, value: Any) -> Any:
        """Substitute templates recursively, except those that are known only at build time, such as %(installdir)s.

        EasyBuild would leave all templates in such a string unresolved.
        """
        if isinstance(value, str):
            return re.sub(r"%\((\w+)\)s", self._resolve_match, value)
        if isinstance(value, dict):
            return {self.resolve_templates(key): self.resolve_templates(item) for key, item in value.items()}
        return type(value)(map(self.resolve_templates, value)) if isinstance(value, (list, tuple)) else value

    def _resolve_match(self, match: re.Match[str]) -> str:
        # A value can contain templates too, as `versionsuffix` does.
        value = self.template_values.get(match[1])
        return match[0] if value is None or match[0] in value else str(self.resolve_templates(value))

    def iter_extensions(self, values: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield each extension's options with `name` and `version`. Skip unversioned ones, which are part of Python."""
        for item in values.get("exts_list", []):
            if not isinstance(item, str) and len(item) > 1:
                options = {"github_account": values.get("github_account"), **values.get("exts_default_options", {})}
                options.update(*item[2:3])
                options.update(name=self.resolve_templates(item[0]), version=self.resolve_templates(item[1]))
                yield TemplateResolver(options, self.template_values).resolve_templates(options)
