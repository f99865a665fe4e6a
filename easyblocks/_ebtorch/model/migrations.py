"""Convert the manifests and package inventories of earlier releases to the current format."""

import os
from typing import Any

INCOMPLETE_INVENTORY_WARNING = (
    "an older ebtorch installed it, and recorded only the packages that its Python imports. "
    "To complete the list, rebuild the module with `eb --rebuild`"
)


def migrate_manifest(stored: "dict[str, Any]", inventory_path: str) -> "dict[str, Any]":
    """Return the JSON of a manifest, with the keys that its release did not write.

    `inventory_path` is where the same revision would have its package inventory.
    """
    migrated = dict(stored)
    if "kind" not in stored:
        migrated["kind"] = _infer_kind(stored)
    if "built_by" not in stored:
        migrated["built_by"] = _infer_release(stored["format"], inventory_path)
    return migrated


def reconstruct_inventory(versions: "dict[str, str]") -> "dict[str, Any]":
    """Before 0.3.0 a revision had no inventory. `versions` are the packages in its manifest."""
    packages = [{"type": "pypi", "name": name, "version": version} for name, version in versions.items() if name]
    return {"system": {}, "packages": packages, "gaps": [INCOMPLETE_INVENTORY_WARNING]}


def reconstruct_image_identity(image_path: str, image_uri: "str | None") -> "dict[str, str]":
    """Return the key `image` of such an inventory."""
    location, _, digest = (image_uri or "").partition("@")
    identity = {"file": os.path.basename(image_path), "uri": location, "digest": digest.lower()}
    return {key: value for key, value in identity.items() if value}


def _infer_kind(stored: "dict[str, Any]") -> str:
    """Before 0.5.0, only the keys of a manifest showed its kind."""
    if "has_launcher" in stored:
        return "native"
    return "addon" if "base" in stored else "container"


def _infer_release(stored_format: int, inventory_path: str) -> str:
    """Before 0.4.0, a manifest did not name the release that wrote it."""
    if stored_format == 1:
        return "0.1.0"
    return "0.3.0" if os.path.exists(inventory_path) else "0.2.0"
