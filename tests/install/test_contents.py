"""A revision's package inventory, compared with the package managers' databases."""

import hashlib
import json

import pytest
from easybuild.easyblocks.generic._ebtorch.install.contents import inventory
from easybuild.easyblocks.generic._ebtorch.install.contents.package_scan import PackageScan
from easybuild.easyblocks.generic.pytorchcontainer import Revisions

from support import images, install_tool, run

SPEC = """
Name: openssl
Epoch: 1
Version: 3.0.7
Release: 27.el9
Summary: A test
License: none
BuildArch: noarch
%description
%package libs
Summary: A test
%description libs
%files libs
"""


@pytest.mark.slow
def test_an_image_with_dpkg_conda_and_two_pythons(installed):
    contents = Revisions(installed("conda").root).read_inventory()

    def list_packages(kind, *keys):
        return {tuple(map(package.get, keys)) for package in contents["packages"] if package["type"] == kind}

    query = ["dpkg-query", f"--admindir={images.BASE}/var/lib/dpkg", "-Wf", "${Package} ${Version}\n"]
    assert list_packages("deb", "name", "version") == {tuple(line.split()) for line in run(query).stdout.splitlines()}
    assert ("libssl3", "openssl") in list_packages("deb", "name", "source") and contents["system"]["name"] == "debian"
    assert ("openssl", "conda-forge", images.CONDA) in list_packages("conda", "name", "channel", "path")
    pips = {path for name, path in list_packages("pypi", "name", "path") if name == "pip"}
    assert pips == {"/usr/lib/python3/dist-packages", f"{images.CONDA}/lib/python3.8/site-packages"}
    assert ("torch", "2.2.0+rocm5.6") in list_packages("pypi", "name", "version") and contents["gaps"] == []
    assert contents["image"] == {"file": "conda.sif", "sha256": run(["sha256sum", images.get_sif("conda")]).stdout[:64]}


@pytest.mark.slow
def test_a_database_of_rpm(tmp_path, monkeypatch):
    install_tool("need_debian_packages rpm")
    (tmp_path / "a.spec").write_text(SPEC)
    run(["rpmbuild", "-bb", f"--define=_topdir {tmp_path}", tmp_path / "a.spec"])
    root = tmp_path / "root"
    run(["rpm", "--dbpath", root / "var/lib/rpm", "--install", "--justdb", "--nodeps", *tmp_path.glob("RPMS/*/*")])
    (root / "etc").mkdir()
    (root / "etc/os-release").write_text('NAME="Rocky Linux"\nID="rocky"\nID_LIKE="rhel"\nVERSION_ID="9.4"\n')
    scan = PackageScan()
    scan.add_system_packages(root)
    source = {"source": "openssl", "source_file": "openssl-3.0.7-27.el9.src.rpm"}
    package = {"type": "rpm", "name": "openssl-libs", "version": "1:3.0.7-27.el9", "arch": "noarch", **source}
    assert vars(scan) == {"system": {"name": "rocky", "version": "9.4"}, "packages": [package], "gaps": []}

    for path in root.glob("var/lib/rpm/*"):
        path.write_text("damaged")
    scan.add_system_packages(root)
    monkeypatch.setenv("PATH", "")
    scan.add_system_packages(root)
    scan.add_system_packages(tmp_path)
    expected = "rpm cannot read", "no rpm to read it", "no database of dpkg or rpm"
    assert [expected_message in warning for expected_message, warning in zip(expected, scan.gaps, strict=True)] == [
        True
    ] * 3


def test_removed_vendored_and_damaged_packages(tmp_path):
    files = {
        "var/lib/dpkg/status": "Package: gone\nStatus: deinstall ok config-files\nVersion: 1\n\n"
        "Package: lib\nStatus: install ok unpacked\nArchitecture: all\nSource: all (2)\nVersion: 2+b1\n"
        "Description: x\n Version: 9\n",
        "opt/a/Tool_Kit-1.dist-info/METADATA": "Name: Tool_Kit\r\nVersion: 1\r\n\r\nVersion: 9\n",
        "opt/a/tool/_vendor/inner-2.egg-info": "Name: inner\nVersion: 2\n",
        "opt/a/left-1.dist-info/RECORD": "",
        "opt/a/empty-1.dist-info/METADATA": "",
        "opt/c/conda-meta/z.json": json.dumps(
            {"name": "z", "version": "3", "channel": "https://me:pw@host/t/secret/mine"}
        ),
        "opt/c/conda-meta/cut.json": "{",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "opt/again").symlink_to("a")
    scan = PackageScan()
    scan.add_system_packages(tmp_path)
    scan.add_environments(tmp_path, "/")
    assert [" ".join(filter(None, package.values())) for package in scan.packages] == [
        "deb lib 2+b1 all all 2",
        "pypi tool-kit 1 /opt/a",
        "pypi inner 2 /opt/a/tool/_vendor",
        "conda z 3 mine /opt/c",
    ]
    assert scan.gaps == ["/opt/a/empty-1.dist-info cannot be read", "/opt/c/conda-meta/cut.json cannot be read"]


@pytest.mark.parametrize(
    ("checksum", "ignored", "is_checksum_reused"),
    [
        ("1" * 64, False, True),
        ({"a.sif": "1" * 64}, False, True),
        ("1" * 64, True, False),
        (("1" * 64, "2" * 64), False, False),
    ],
)
def test_an_image_is_hashed_unless_easybuild_has_verified_it(
    tmp_path, monkeypatch, checksum, ignored, is_checksum_reused
):
    monkeypatch.setattr(inventory, "build_option", {"ignore_checksums": ignored}.get)
    image = tmp_path / "a.sif"
    image.write_bytes(b"image")
    identity = inventory.identify_image(image, None, [{"path": str(image), "checksum": checksum}])
    assert identity["sha256"] == ("1" * 64 if is_checksum_reused else hashlib.sha256(b"image").hexdigest())
    pulled = inventory.identify_image(image, f"docker://host/a:1@sha256:{'3' * 64}", [])
    assert pulled == {"file": "a.sif", "uri": "docker://host/a:1", "digest": f"sha256:{'3' * 64}"}
