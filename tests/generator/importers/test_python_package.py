"""Importing the easyconfigs of Python packages as add-ons."""

import re

import pytest
import yaml

from support import REPO

BUNDLE = """\
easyblock = 'PythonBundle'
name = 'My-Tool'
version = '1.10'
homepage = 'https://example.org/%(namelower)s'
description = 'Prose that must not be copied'
toolchain = {'name': 'foss', 'version': '2023a'}
builddependencies = [('poetry', '1.5.1')]
dependencies = [
    ('Python', '3.11.3'),
    ('PyTorch', '2.1.2'),
    ('SciPy-bundle', '2023.07'),
    ('torchvision', '0.16.0'),
    ('tqdm', '4.66.1'),
    ('BeautifulSoup', '4.12.2'),
    ('FFmpeg', '6.0'),
    ('Absent', '1'),
]
exts_list = [
    'os',
    ('tqdm', '4.60.0'),
    ('fork', '2', {'source_urls': ['https://example.org/%(name)s/archive']}),
    ('cloned', '3', {'sources': [{'filename': 'a.tar', 'git_config': {'url': 'https://example.org/git'}}]}),
    ('alias', '4', {'source_urls': ['https://pypi.python.org/packages/source/r/real_name']}),
    ('my_tool', '%(version)s', {'patches': [('%(name)s.patch', 1)], 'use_pip_extras': 'b,a', 'preinstallopts': 'x'}),
]
"""


def test_bundle_becomes_an_addon_that_lists_its_omissions(maintainer):
    path = maintainer.write("My-Tool.eb", BUNDLE.replace("\n", "\r\n").encode("utf-8-sig"))
    result = maintainer.run("import", path)
    maintainer.write("addons.yaml", result.out)
    maintainer.generate("""
        extends: addons.yaml
        builds: [{pytorch: [2.0.1, 2.9.1], accelerator: cpu, image_uri: "docker://a"}]
    """)
    assert [path.name for path in maintainer.output.glob("My*")] == ["My-Tool-1.10-PyTorch-2.9.1-cpu.eb"]
    values = maintainer.read_addon("My-Tool-1.10-PyTorch-2.9.1-cpu")
    assert values["homepage"] == "https://example.org/my-tool" and "Prose" not in result.out
    assert values["pip_requirements"] == [
        *("tqdm==4.60.0", "real-name==4", "my-tool[a,b]==1.10"),
        *("numpy<2", "torchvision", "beautifulsoup4==4.12.2"),
    ]
    for omission in (
        "fork 2 does not come from PyPI but from https://example.org/fork/archive",
        "cloned 3 does not come from PyPI but from https://example.org/git",
        "the patch my_tool.patch",
        "preinstallopts of my-tool",
        "FFmpeg 6.0, which is not a plain Python package",
        "Absent 1, which is not on the robot path",
    ):
        assert omission in result.out and omission in result.err
    assert len(result.err.splitlines()) == 6


def test_single_package(maintainer, upstream):
    printed = maintainer.run("import", upstream / "l/Lightning/Lightning-2.6.1-foss-2025a-CUDA-12.8.0.eb").out
    (entry,) = yaml.safe_load(printed)["addons"]
    assert (entry["name"], entry["pip_requirements"][0]) == ("Lightning", "lightning==2.6.1")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("'PythonBundle'", "'CMakeMake'", "neither a PythonBundle nor a PythonPackage"),
        ("'preinstallopts': 'x'", "'source_urls': ['https://example.org']", "my-tool 1.10 does not come from PyPI"),
        ("'my_tool'", "'torchvision'", "put it under 'wheels'"),
        ("exts_list", "local_list", "no Python package of its own"),
        ("('tqdm', '4.60.0')", "('tqdm', 4.6)", "a form that a matrix cannot hold"),
    ],
)
def test_unsupported_package_is_rejected(maintainer, old, new, message):
    result = maintainer.run("import", maintainer.write("a.eb", BUNDLE.replace(old, new)), status=2)
    assert message in result.err and result.out == ""


@pytest.mark.slow
def test_documented_count_of_upstreams_packages(maintainer, upstream):
    page = (REPO / "docs/matrix.md").read_text()
    script = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1]
    maintainer.run_offline("eval", f"set -eo pipefail\n{script}", EASYCONFIGS=str(upstream))
    tried_count = len((maintainer.directory / "newest.txt").read_text().splitlines())
    entries = (maintainer.directory / "addons.yaml").read_text().split("  # From ")[1:]
    converted_count, complete_count = len(entries), sum("  # " not in entry for entry in entries)
    assert re.search(rf"{converted_count} of the {tried_count} packages.* and {complete_count} of those", page)
    maintainer.generate("extends: addons.yaml\nbuilds: [{pytorch: 2.13.0, accelerator: cpu, image_uri: 'docker://a'}]")
    assert len(maintainer.read_files(maintainer.output)) == converted_count + 1
