"""The modules that a matrix generates, and the dependencies between them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .build import GENERATED_STATUSES, Build
from .plan import Plan

# The parameters that determine a module's Python and packages.
CONTENT_PARAMETER_PREFIXES = (
    "image_",
    "sources",
    "patches",
    "checksums",
    "pip_",
    "conda_",
    "torch_index_url",
    "dependencies",
    "exts_list",
)


@dataclass
class Module:
    build: Build
    dependencies: list[Module] = field(default_factory=list)  # for an add-on: its base, then other add-ons

    @property
    def name(self) -> str:
        return self.build.module

    @property
    def parameters(self) -> dict[str, Any]:
        """The easyconfig parameters, plus a wheel cell's `Bundle.request`."""
        request = self.build.bundle.request if self.build.bundle else {}
        return {key: value for group in (*self.build.parameters, request) for key, value in group.items()}

    @property
    def base(self) -> Module:
        return self.dependencies[0] if self.dependencies else self

    def supports_arch(self, arch: str) -> bool:
        images = self.base.parameters.get("image_uri")
        return arch in (self.build.cell.arches or [arch]) and (not isinstance(images, dict) or arch in images)


def get_planned_modules(plan: Plan) -> list[Module]:
    """Return a Module for each generated build, in dependency order."""
    modules: dict[str, Module] = {}
    for build in plan.builds:
        if build.status in GENERATED_STATUSES:
            direct_names = [dependency.module for dependency in (build.base, *build.needs) if dependency]
            direct = [modules[name] for name in direct_names if name in modules]
            transitive = {module.name: module for parent in direct for module in (*parent.dependencies, parent)}
            modules[build.module] = Module(build, list(transitive.values()))
    return list(modules.values())
