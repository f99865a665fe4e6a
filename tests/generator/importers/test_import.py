import re

import pytest
import yaml

from ebtorch.planning.upstream import robot
from support import REPO, images, run

EASYCONFIG = """\
# A comment that must not be copied
name = 'PyTorch'
version = '2.1.2'
versionsuffix = '-site'
homepage = 'https://example.org'
description = 'Prose that must not be copied'
toolchain = {'name': 'foss', 'version': '2023a'}
source_urls = [GITHUB_RELEASE]
sources = ['%(namelower)s-v%(version)s.tar.gz']
patches = ['%(name)s-site.patch', 'PyTorch-1.7.0_disable-dev-shm-test.patch']
checksums = ['85effbcce037bffa290aea775c9a4bad5f769cb229583450c40055501ee1acd7']
builddependencies = [('CMake', '3.26.3')]
dependencies = [('Python', '3.11.3'), ('Ninja', '1.11.1')]
excluded_tests = {'': ['test_a'], 'POWER': ['test_b']}
custom_opts = ['MAX_JOBS=%(parallel)s']
configopts = '007'
moduleclass = 'ai'
"""


@pytest.fixture
def site_easyconfig(maintainer):
    maintainer.write("old/PyTorch-site.patch", "--- a/setup.py\n+++ b/setup.py\n@@ -1 +1 @@\n-a\n+b\n")
    return maintainer.write("old/mine.eb", EASYCONFIG)


def test_sites_easyconfig_survives_the_round_trip(maintainer, site_easyconfig):
    site_easyconfig.write_bytes(EASYCONFIG.replace("\n", "\r\n").encode("utf-8-sig"))
    maintainer.run("import", site_easyconfig)
    assert not any(
        b"must not be copied" in content
        for content in maintainer.read_files(maintainer.directory / "imported").values()
    )
    assert maintainer.generate("extends: imported/builds.yaml").err == ""
    old, new = robot.parse_easyconfig(site_easyconfig), maintainer.read_easyconfig("2.1.2-foss-2023a-site-ebtorch")
    for key in ("builddependencies", "dependencies", "excluded_tests", "custom_opts", "configopts"):
        assert new[key] == old[key]
    assert sorted(new["patches"]) == ["PyTorch-1.7.0_disable-dev-shm-test.patch", "PyTorch-site.patch"]
    assert (maintainer.output / "PyTorch-site.patch").is_file()


def test_edited_rules_are_not_replaced(maintainer, site_easyconfig):
    maintainer.run("import", site_easyconfig)
    rules = maintainer.directory / "imported/rules.yaml"
    rules.write_text(rules.read_text() + "# mine\n")
    assert "by hand" in maintainer.run("import", site_easyconfig, status=2).err
    assert rules.read_text().endswith("# mine\n")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("name = 'PyTorch'", "name = 'Other'", "does not use EasyBuild's PyTorch easyblock"),
        ("name = 'PyTorch'", "name = = 1", "EasyBuild cannot read this easyconfig"),
        ("version = '2.1.2'\n", "", "not provided in pyheader: version"),
        ("'%(name)s-site.patch'", "('%(name)s-site.patch', 2)", "is not plain text"),
        ("site.patch", "gone.patch", "PyTorch-gone.patch is neither beside it nor on the robot path"),
        ("acd7']", f"acd7', '{'0' * 64}']", "its checksum for PyTorch-site.patch is not that of"),
        ("'1.11.1')", "'1.11.1'), ('cuDNN', '8', '-CUDA-11.1.1')", "takes CUDA from its toolchain"),
        ("'007'", "{'a set'}", "a form that a matrix cannot hold"),
        ("{'': ['test_a'], 'POWER': ['test_b']}", "['test_a']", "excluded_tests is not a dict"),
        ("'POWER'", "'SPARC'", "unknown architecture"),
    ],
)
def test_unsupported_easyconfig_is_rejected(maintainer, site_easyconfig, old, new, message):
    site_easyconfig.write_text(EASYCONFIG.replace(old, new))
    assert message in maintainer.run("import", site_easyconfig, status=2).err
    assert not (maintainer.directory / "imported").exists()


@pytest.mark.slow
def test_shipped_rules_match_an_import_of_upstream(maintainer):
    messages = maintainer.run("import").err
    assert messages.count("the easyconfigs disagree") == 2
    assert maintainer.read_files(maintainer.directory / "imported") == {
        **maintainer.read_files(REPO / "generator/data/upstream"),
        "patches/rules.yaml": (REPO / "patches/rules.yaml").read_bytes(),
    }


def test_shipped_patch_rules_have_few_exceptions():
    patches = yaml.safe_load((REPO / "patches/rules.yaml").read_text())["patches"]
    exceptional = [patch for patch in patches if "unless" in patch or isinstance(patch["when"], list)]
    assert len(patches) == 271
    assert len(exceptional) <= 20
    assert not list((REPO / "patches").rglob("*.patch"))


@pytest.mark.slow
def test_image_becomes_an_entry(maintainer):
    sif = images.get_sif("venv")
    (entry,) = yaml.safe_load(maintainer.run("import", sif).out)
    assert re.fullmatch(r"3\.\d+", entry.pop("python"))
    assert entry == {
        "pytorch": "2.4.0",
        "accelerator": "cuda/12.5",
        "sources": "venv.sif",
        "checksums": run(["sha256sum", sif]).stdout.split()[0],
        "image_dirs": [str(sif.parent)],
    }


@pytest.mark.slow
def test_unusable_images(maintainer):
    assert "has no torch" in maintainer.run("import", images.get_sif("bare"), status=2).err
    result = maintainer.run("import", maintainer.write("notes.sif", "text"), status=2)
    assert "notes.sif" in result.err and result.out == ""
