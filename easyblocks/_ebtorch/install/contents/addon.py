"""Write an add-on's revision and render its module text, from its manifest."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from easybuild.tools.modules import get_software_root_env_var_name

from ...model import addon_settings
from ...model.distributions import find_distributions
from ...model.manifest import MANIFEST_PATH, AddonManifest, serialize_manifest
from ...model.names import canonicalize_name
from ...revisions.store import ENTRY
from ..render import render_template
from .installation import make_executable, write_files


def describe_packages(site_packages: Path, projects: Collection[str] | None = None) -> tuple[dict[str, str], list[str]]:
    """Return each package's version, and the import names of `projects`, by default of the requested packages."""
    versions: dict[str, str] = {}
    import_names = []
    for distribution in find_distributions(path=[str(site_packages)]):
        name = canonicalize_name(distribution.metadata["Name"])
        versions[name] = distribution.version
        if projects is None:
            is_selected = distribution.read_text("REQUESTED") is not None
        else:
            is_selected = name in map(canonicalize_name, projects)
        if is_selected:
            matches = [re.fullmatch(r"([A-Za-z]\w*)(/__init__)?\.py", str(file)) for file in distribution.files or []]
            modules = sorted({match[1] for match in matches if match} - {"docs", "examples", "setup", "test", "tests"})
            import_names += [module for module in modules if canonicalize_name(module) == name] or modules
    return dict(sorted(versions.items())), import_names


def write_revision(addon: AddonManifest) -> None:
    target = Path(addon.revision)
    files = {
        ENTRY: render_template("addon-entry", addon=addon),
        addon_settings.PATH: render_template("addon.sh", addon=addon),
        MANIFEST_PATH: serialize_manifest(addon),
    }
    write_files(target, files)
    make_executable(target / ENTRY)
    (target / "bin").mkdir()
    for name in addon.commands:
        (target / "bin" / name).symlink_to(target / ENTRY)


def render_help(addon: AddonManifest) -> str:
    return render_template("addon-help.txt", addon=addon)


def render_base_check(addon: AddonManifest, syntax: str) -> str:
    return render_base_check_for(addon.module, addon.base, addon.base_module, syntax)


def render_base_check_for(module: str, base: str, base_module: str, syntax: str) -> str:
    """Render the check that no base other than `base` is loaded.

    It must precede the dependencies, because loading them would replace that base.
    """
    return render_template(
        f"addon-guard.{syntax}",
        base=base,
        message_start=f"{module} goes on top of {base_module}, but another ",
        message_end=" module is loaded. Unload that one, or choose the version of this add-on that was built for it.",
    )


def render_footer(addon: AddonManifest, syntax: str, *, installation: str, revision: Path) -> str:
    values = _get_template_values(addon.module, addon.base, addon.packages)
    return render_template(
        f"addon-footer.{syntax}", **values, root=addon.root, installation=installation, revision=revision
    )


def render_native_footer(module: str, base: str, packages: dict[str, str], syntax: str) -> str:
    """Render the environment variables by which a base of either kind finds its add-ons."""
    return render_template(f"addon-variables.{syntax}", **_get_template_values(module, base, packages))


def _get_template_values(module: str, base: str, packages: dict[str, str]) -> dict[str, str]:
    return {
        "module": module,
        "base": base,
        "key": get_software_root_env_var_name(module.partition("/")[0]).removeprefix("EBROOT"),
        "packages": " ".join([module, *(f"{name}={version}" for name, version in packages.items())]),
    }
