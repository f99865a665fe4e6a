"""The key `kind` of a stored manifest."""

import json

import pytest
from easybuild.easyblocks.generic._ebtorch.model import manifest
from easybuild.easyblocks.generic._ebtorch.model.errors import CommandError
from easybuild.easyblocks.generic._ebtorch.model.manifest import AddonManifest, AddonOptions, NativeManifest

from support.upkeep import make_manifest

MANIFESTS = {
    "container": make_manifest("PyTorch/2.9.1", "/root"),
    "addon": AddonManifest(
        "A/1", "/a", "0.5.0", "/a/1", "/base", "PyTorch/2.9.1", "", [], {}, [], [], "", AddonOptions(30)
    ),
    "native": NativeManifest("A/1", "/a", "0.5.0", "/a/1", AddonOptions(30), base="/base"),
}


def write_manifest(directory, stored):
    (directory / "libexec").mkdir(exist_ok=True)
    (directory / "libexec/record.json").write_text(json.dumps(stored))


@pytest.mark.parametrize("kind", MANIFESTS)
def test_manifest_loads_with_and_without_its_kind(tmp_path, kind):
    stored = json.loads(manifest.serialize_manifest(MANIFESTS[kind]))
    write_manifest(tmp_path, stored)
    assert manifest.load_manifest(tmp_path) == MANIFESTS[kind]
    # Earlier releases wrote and read the remaining keys.
    assert stored.pop("kind") == kind
    write_manifest(tmp_path, stored)
    assert manifest.load_manifest(tmp_path) == MANIFESTS[kind]


def test_unknown_kind_is_reported_as_a_newer_release(tmp_path):
    write_manifest(tmp_path, json.loads(manifest.serialize_manifest(MANIFESTS["native"])) | {"kind": "future"})
    with pytest.raises(CommandError, match="newer ebtorch"):
        manifest.load_manifest(tmp_path)
