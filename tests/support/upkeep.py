"""Fixtures for the tests of locking and site maintenance."""

import os
import re

import pytest
from easybuild.easyblocks.generic._ebtorch import VERSION
from easybuild.easyblocks.generic._ebtorch.model import manifest as manifests
from easybuild.easyblocks.generic._ebtorch.revisions.store import EASYCONFIG, ENTRY
from easybuild.easyblocks.generic.pytorchcontainer import Revisions

from support import index, wheels
from support.registry import serve_registry


@pytest.fixture(autouse=True)
def isolated_site(maintainer, monkeypatch):
    """Ignore the credentials, package indexes and EasyBuild settings of the person who runs the tests."""
    for name in [name for name in os.environ if re.match("(APPTAINER|SINGULARITY|DOCKER|PIP)_", name)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(maintainer.directory / "site"))
    monkeypatch.setenv("EASYBUILD_PREFIX", str(maintainer.directory / "site"))


@pytest.fixture
def port(tmp_path):
    """The port of a real, empty registry."""
    (tmp_path / "storage").mkdir()
    with serve_registry(tmp_path / "storage") as port:
        yield port


@pytest.fixture
def indexes(tmp_path):
    """Two package indexes: one like PyTorch's for ROCm 5.6, and one like PyPI."""
    wheels.fill_indexes(tmp_path / "pytorch", tmp_path / "pypi")
    with index.serve_directory(tmp_path / "pytorch") as pytorch, index.serve_directory(tmp_path / "pypi") as pypi:
        pytorch.index_url, pypi.index_url = f"{pytorch.url}/whl/rocm5.6", f"{pypi.url}/simple"
        yield pytorch, pypi


def make_manifest(module, root, /, torch="1.0", **values):
    """Return an add-on's manifest if `values` has `base`, and otherwise a container module's."""
    kind = manifests.AddonManifest if "base" in values else manifests.ContainerManifest
    empty_fields = {
        name: [] for name in (*kind._fields, *manifests.ImageMetadata._fields) if name not in kind._field_defaults
    }
    metadata_fields = {"packages": {}, "python_version": "3.12.1", "torch_version": torch} | values.pop("facts", {})
    metadata = manifests.build_from_dict(manifests.ImageMetadata, empty_fields | metadata_fields)
    options = manifests.AddonOptions(30) if "base" in values else manifests.Options("cpu")
    defaults = {"module": module, "root": str(root), "built_by": VERSION, "options": options, "facts": metadata}
    defaults |= {"build": f"Python 3.12 and torch {torch}", "packages": {}, "image_paths": [f"{root}/image.sif"]}
    return manifests.build_from_dict(kind, empty_fields | defaults | values)


@pytest.fixture
def fake_install(maintainer):
    """Return a function that adds a revision with the metadata files of a real one, without running eb."""

    def add_revision(module, *, size=0, **manifest_fields):
        root, module_file = (maintainer.directory / "site" / part / module for part in ("software", "modules/all"))
        revisions = Revisions(root)
        directory = revisions.begin_revision(module_file)
        files = {
            manifests.MANIFEST_PATH: manifests.serialize_manifest(make_manifest(module, root, **manifest_fields)),
            ENTRY: "",
            EASYCONFIG: (maintainer.output / f"{module.replace('/', '-')}.eb").read_text(),
            "layer.sqsh": "x" * size,
        }
        for name, text in files.items():
            maintainer.write(directory / name, text.encode())
        revisions.publish_revision(int(directory.name))
        maintainer.write(f"{module_file}.lua", "")
        return root

    return add_revision
