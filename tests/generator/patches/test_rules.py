import hashlib
import subprocess

import pytest

pytestmark = pytest.mark.slow

PATCH = "--- a/setup.py\n+++ b/setup.py\n@@ -1 +1 @@\n-old\n+new\n"
SHA256 = hashlib.sha256(PATCH.encode()).hexdigest()
CELLS = "builds: [{pytorch: 2.1.2, toolchain: [foss/2023a, foss/2023b], accelerator: cpu}]"
SHIPPED_PATCH = "PyTorch-1.7.0_disable-dev-shm-test.patch"


@pytest.fixture
def site_patch(maintainer):
    maintainer.write(
        "patches/rules.yaml",
        f"format: 1\npatches: [{{name: site.patch, sha256: {SHA256}, when: {{toolchain: '>=2023b'}}}}]",
    )
    return maintainer.write("patches/site.patch", PATCH)


def test_site_patch_comes_last_and_is_copied_to_the_output_directory(maintainer, site_patch):
    maintainer.generate(CELLS)
    assert "site.patch" not in maintainer.read_easyconfig("2.1.2-foss-2023a-ebtorch")["patches"]
    values = maintainer.read_easyconfig("2.1.2-foss-2023b-ebtorch")
    assert (values["patches"][-1], values["checksums"][-1]) == ("site.patch", {"site.patch": SHA256})
    assert (maintainer.output / "site.patch").read_text() == PATCH
    patch_list = maintainer.directory / "patches/lists/PyTorch-2.1.2-foss-2023b-ebtorch.txt"
    assert [line.split()[1] for line in patch_list.read_text().splitlines()[1:]] == values["patches"]
    subprocess.run(
        ["sha256sum", "--check", "--strict", "--ignore-missing", patch_list], cwd=maintainer.output, check=True
    )

    assert "the rule for site.patch matches no cell" in maintainer.generate(CELLS.replace(", foss/2023b", "")).err
    assert list(maintainer.read_files(maintainer.output)) == ["PyTorch-2.1.2-foss-2023a-ebtorch.eb"]
    assert site_patch.exists() and not patch_list.exists()


def test_edited_copy_of_a_patch_is_kept(maintainer, site_patch):
    maintainer.generate(CELLS)
    copy = maintainer.write("easyconfigs/site.patch", "edited")
    assert "site.patch" in maintainer.generate_expecting_failure(CELLS)
    maintainer.generate(CELLS.replace(", foss/2023b", ""))
    assert copy.read_text() == "edited"


def test_changed_and_missing_files_are_reported(maintainer, site_patch):
    site_patch.write_text("other")
    assert (
        f"has changed; review it, then set its sha256 to {hashlib.sha256(b'other').hexdigest()}"
        in maintainer.generate_expecting_failure(CELLS)
    )
    site_patch.unlink()
    assert (
        "patches/rules.yaml:2: site.patch is neither in patches nor on the robot path"
        in maintainer.generate_expecting_failure(CELLS)
    )


def test_changed_upstream_patch_is_reported(maintainer):
    maintainer.write(f"mine/{SHIPPED_PATCH}", PATCH)
    assert f"{SHIPPED_PATCH} has changed" in maintainer.generate_expecting_failure(CELLS, "--robot-paths=mine:")


def test_container_takes_only_patches_meant_for_one(maintainer, site_patch):
    container = "builds: [{pytorch: 2.1.2, accelerator: cpu, image_uri: docker://a, wheels: torch}]"
    rules = f"format: 1\npatches: {{name: site.patch, sha256: {SHA256}, %s}}"
    for condition in ("", "when: [{kind: source, pytorch: 2.3}, {pytorch: 2.1}]", "unless: {kind: source, pytorch: 2}"):
        maintainer.write("patches/rules.yaml", rules % condition)
        maintainer.generate(container)
        assert "patches" not in maintainer.read_easyconfig("2.1.2-cpu")
    maintainer.write("patches/rules.yaml", rules % "when: {kind: container}")
    assert maintainer.generate(container).err == ""
    assert maintainer.read_easyconfig("2.1.2-cpu")["checksums"] == [{"site.patch": SHA256}]


@pytest.mark.parametrize(("version", "nearest"), [("2.10.0", "2.9.1"), ("2.4.0", "2.3.0")])
def test_version_without_rules_is_flagged(maintainer, version, nearest):
    message = maintainer.generate_expecting_failure(
        f"builds: [{{pytorch: [{version}, 2.6.0], toolchain: foss/2024a, accelerator: cpu}}]"
    )
    assert f"no patch rule was written for PyTorch {version}" in message
    assert f"'like: {nearest}'" in message


def test_new_version_starts_from_an_older_one(maintainer):
    entry = "builds: [{pytorch: [2.9.1, 2.10.0], like: 2.9.1, toolchain: foss/2025b, accelerator: cpu}]\n"
    assert "pytorch-v2.10.0.tar.gz needs a checksum" in maintainer.generate_expecting_failure(entry)
    maintainer.generate(
        entry + f"overrides: [{{when: {{pytorch: 2.10}}, checksums: {SHA256}, without: {{patches: {SHIPPED_PATCH}}}}}]"
    )
    old, new = (maintainer.read_easyconfig(f"{version}-foss-2025b-ebtorch") for version in ("2.9.1", "2.10.0"))
    old["patches"].remove(SHIPPED_PATCH)
    assert (new["patches"], new["dependencies"]) == (old["patches"], old["dependencies"])
    assert new["checksums"][0] == {"pytorch-v2.10.0.tar.gz": SHA256}


def test_rule_of_a_dropped_cell_is_not_reported_as_unused(maintainer, site_patch):
    messages = maintainer.generate(CELLS.replace("cpu", "rocm")).err
    assert "dropped" in messages and "matches no cell" not in messages
