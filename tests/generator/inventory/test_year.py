"""A year of site maintenance, with the real eb, Apptainer, registry, uv and pip."""

import json

import pytest

from support import OFFLINE, images, run, wheels
from support.publisher import publish_image
from support.registry import write_oci_layout
from support.sites import Site

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
BASE, ADDON = "PyTorch/2.2.0-rocm-5.6", "Lightning/2.2.0-PyTorch-2.2.0-rocm-5.6"


@pytest.mark.long
def test_install_outdated_and_upgrade_cycle(maintainer, port, indexes, monkeypatch, tmp_path):
    site, (pytorch, pypi) = Site(tmp_path / "site"), indexes
    for name, value in site.env.items():
        monkeypatch.setenv(name, value)
    write_oci_layout(images.BASE, tmp_path / "oci")
    options = ["--insecure-policy", "--dest-tls-verify=false", "--preserve-digests"]
    run(["skopeo", "copy", *options, f"oci:{tmp_path / 'oci'}", f"docker://127.0.0.1:{port}/python:layers"])
    publish_image(port, "python:3.11-slim", like="layers", EDITION="january")
    (pypi.directory / "login").write_text("ada:correct-horse")
    maintainer.write_matrix(f"""
        builds:
          - pytorch: 2.2.0
            accelerator: rocm/5.6
            image_uri: docker://127.0.0.1:{port}/python:3.11-slim
            wheels: [torch, torchvision]
            pip_requirements: [setuptools]
            torch_index_url: {pytorch.index_url}
            pip_index_url: {pypi.index_url.replace("//", "//ada:correct-horse@")}
        addons:
          - {{name: Lightning, version: 2.2.0, pip_requirements: [lightning]}}
    """)

    def get_states():
        modules = json.loads(maintainer.run("status", "--json", "--easystack", "update.yaml").out)["modules"]
        return [module["state"] for module in modules]

    def read_edition_and_packages():
        code = "import os, lightning; print(os.environ['EDITION'])"
        return site.create_user(tmp_path / "home").get_output_lines(
            f'module load {ADDON}; python -c "{code}"; pip freeze'
        )

    # The image's setuptools is used, though no index has one.
    maintainer.run("lock")
    maintainer.run("generate")
    assert get_states() == ["missing", "missing"]
    easyconfigs = sorted(maintainer.output.glob("*.eb"))
    site.eb("--fetch", "--debug", *easyconfigs)
    site.eb("--easystack", tmp_path / "update.yaml", prefix=OFFLINE)
    edition, *packages = read_edition_and_packages()
    assert edition == "january" and {"lightning==2.2.0", "numpy==2.1.0", "torch==2.2.0+rocm5.6"} <= set(packages)
    assert get_states() == ["installed", "installed"] and "Found nothing newer." in maintainer.run("outdated").out
    site.eb("--easystack", tmp_path / "update.yaml")

    publish_image(port, "python:3.11-slim", like="layers", EDITION="june")
    publish_image(port, "python:3.12-slim", like="layers")
    wheels.write_stub_torch(pytorch.directory, "2.2.2+rocm5.6")
    for name in "numpy", "Jinja2", "lightning":
        wheels.write_wheel(pypi.directory, name, "9.0")
    updates = maintainer.run("outdated", "--check", status=1).out
    assert all(text in updates for text in ("3.11-slim has moved", "Newer tags: 3.12-slim", "Newer torch: 2.2.2"))

    # A second installation from the same lock, which must download the wheels anew. Other files are refused.
    cached = sorted(site.path.glob("sources/*/*/*.whl"))
    cached[0].write_bytes(b"damaged")
    assert f"{cached[0]} has the SHA-256" in site.eb_expecting_failure("--fetch", easyconfigs[0])
    for path in cached:
        path.unlink()
    wheel = pypi.directory / "lightning-2.2.0-py3-none-any.whl"
    original = wheel.read_bytes()
    wheel.write_bytes(original + b"more")
    assert f"/files/{wheel.name} has the SHA-256" in site.eb_expecting_failure("--fetch", easyconfigs[0])
    assert not list(cached[0].parent.iterdir())
    wheel.write_bytes(original)
    site.eb("--rebuild", easyconfigs[1])
    assert read_edition_and_packages() == ["january", *packages]

    maintainer.run("lock", "--upgrade-images", "--upgrade-package", "numpy")
    assert "packages: numpy 2.1.0 -> 9.0" in maintainer.run("status", "--check", status=1).out
    maintainer.run("generate")
    assert get_states() == ["stale", "installed"]
    site.eb("--easystack", tmp_path / "update.yaml")
    assert read_edition_and_packages() == ["june", *(line.replace("numpy==2.1.0", "numpy==9.0") for line in packages)]
    assert "2 installed. Old revisions take" in maintainer.run("status", "--check").out

    stored_files = [
        tmp_path / "ebtorch.lock.json",
        *site.path.glob("software/*/*/easybuild/**/*"),
        *site.path.glob("logs/easybuild-Lightning-*"),
    ]
    # The second is the credentials as HTTP Basic authentication encodes them.
    for secret in b"correct-horse", b"YWRhOmNvcnJlY3QtaG9yc2U":
        assert [path for path in stored_files if path.is_file() and secret in path.read_bytes()] == []


def test_lock_fails_if_the_image_cannot_be_inspected(maintainer, site, monkeypatch):
    for name, value in site.env.items():
        monkeypatch.setenv(name, value)
    maintainer.write("easyconfigs/junk.sif", "not an image")
    maintainer.write_matrix(
        "builds: [{pytorch: 2.9.1, accelerator: cpu, sources: junk.sif, pip_requirements: [numpy]}]"
    )
    message = maintainer.run("lock", status=2).err
    assert "ebtorch.yaml:2: PyTorch/2.9.1-cpu: eb could not inspect its image" in message and "junk.sif is" in message
    assert not (maintainer.directory / "ebtorch.lock.json").exists() and not list(site.path.glob("build/*"))
