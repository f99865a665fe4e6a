"""Importing easyconfigs that follow the conventions of site-written ones."""

import platform
import runpy

import pytest
import yaml

CHECKSUMS = [digit * 64 for digit in "123"]
HEAD = """
name = 'PyTorch'
version = '2.9.1'
homepage = 'https://example.org'
description = 'A test'
"""
BUNDLE = f"""{HEAD}
easyblock = 'PythonBundle'
versionsuffix = '-site'
toolchain = {{'name': 'foss', 'version': '2025a'}}
dependencies = [('Python', '3.13.1')]
"""
TORCH = """('torch', version, {
    'source_urls': ['https://example.org/whl/cpu'],
    'source_tmpl': '%%(name)s-%%(version)s-cp313-cp313-manylinux_2_28_%%(arch)s.whl',
    'checksums': [%s],
})"""
SOURCE = f"""{HEAD}
sources = ['%(namelower)s-v%(version)s.tar.gz']
checksums = ['{CHECKSUMS[0]}']
"""


def import_wheel_entry(maintainer, text):
    result = maintainer.run("import", maintainer.write("site.eb", text))
    (entry,) = yaml.safe_load(result.out)
    assert [cell["kind"] for cell in maintainer.list_cells("builds:" + result.out).values()] == ["tools", "wheel"]
    return entry


def format_wheel_url(arch, checksum):
    return f"https://example.org/whl/cpu/torch-2.9.1-cp313-cp313-manylinux_2_28_{arch}.whl#sha256={checksum}"


def test_the_architecture_in_a_file_name(maintainer):
    host_arch = platform.machine()
    entry = import_wheel_entry(maintainer, f"{BUNDLE}exts_list = [{TORCH % repr(CHECKSUMS[0])}]")
    assert entry["pip_wheels"] == {host_arch: [format_wheel_url(host_arch, CHECKSUMS[0])]}

    choice = f"local_sum = '{CHECKSUMS[0]}' if ARCH == 'x86_64' else '{CHECKSUMS[1]}'\n"
    entry = import_wheel_entry(maintainer, f"{BUNDLE}{choice}exts_list = [{TORCH % 'local_sum'}]")
    assert entry["pip_wheels"] == {
        "x86_64": [format_wheel_url("x86_64", CHECKSUMS[0])],
        "aarch64": [format_wheel_url("aarch64", CHECKSUMS[1])],
    }
    maintainer.run("generate")


@pytest.mark.parametrize(
    "extension", ["('mpmath', '1.3.0')", f"('mpmath', '1.3.0', {{'checksums': ['{CHECKSUMS[2]}']}})"]
)
def test_short_forms_of_extensions(maintainer, extension):
    entry = import_wheel_entry(maintainer, f"{BUNDLE}exts_list = ['json', {extension}, {TORCH % repr(CHECKSUMS[0])}]")
    assert entry["pip_requirements"] == ["mpmath==1.3.0"] and "pip_wheels" not in entry


@pytest.fixture
def site_toolchain(maintainer, monkeypatch):
    """A toolchain whose version is made of the versions of its components."""
    head = HEAD.replace("PyTorch", "gcccoreflexiblas").replace("2.9.1", "12.3.0-3.3.1")
    parts = "toolchain = SYSTEM\ndependencies = [('GCCcore', '12.3.0')]\n"
    maintainer.write("robot/gcccoreflexiblas-12.3.0-3.3.1.eb", head + parts)
    monkeypatch.setenv("EASYBUILD_ROBOT_PATHS", f"{maintainer.directory / 'robot'}:")
    return "toolchain = {'name': 'gcccoreflexiblas', 'version': '12.3.0-3.3.1'}\n"


def import_and_generate(maintainer, text):
    maintainer.run("import", maintainer.write("site.eb", text.replace("2.9.1", "2.1.2")))
    maintainer.generate("extends: imported/builds.yaml")
    (path,) = maintainer.output.glob("PyTorch-*.eb")
    return runpy.run_path(str(path), {"EXTERNAL_MODULE": "external", "SYSTEM": None, "GITHUB_RELEASE": ""})


def test_toolchain_version_need_not_follow_pep_440(maintainer, site_toolchain):
    values = import_and_generate(
        maintainer, f"{SOURCE}{site_toolchain}dependencies = [('Python', '3.11.3'), ('Ninja', '1.11.1')]"
    )
    assert values["toolchain"] == {"name": "gcccoreflexiblas", "version": "12.3.0-3.3.1"}
    assert values["dependencies"] == [("Python", "3.11.3"), ("Ninja", "1.11.1")]


def test_python_can_be_an_external_module(maintainer):
    external = "dependencies = [('cray-python', EXTERNAL_MODULE)]\n"
    values = import_and_generate(maintainer, f"{SOURCE}toolchain = {{'name': 'foss', 'version': '2023a'}}\n{external}")
    assert values["dependencies"] == [("cray-python", "external")]
    entry = import_wheel_entry(maintainer, f"{BUNDLE}{external}exts_list = [{TORCH % repr(CHECKSUMS[0])}]")
    assert (entry["external_modules"], entry["python"]) == (["cray-python"], "3.13")


def test_import_reports_every_change(maintainer, upstream):
    name = "PyTorch-1.7.0_disable-dev-shm-test.patch"
    edited = maintainer.write(name, b"Changed here.\n" + (upstream / "p/PyTorch" / name).read_bytes())
    text = f"""{SOURCE}
toolchain = {{'name': 'foss', 'version': '2023a'}}
sources = [{{'filename': sources[0], 'source_urls': ['https://example.org/mirror']}}]
patches = ['{name}']
group = ('staff', 'Ask us.')
custom_opts = ['USE_X=1', 'BUILD_TEST=0', 'USE_X=0']
builddependencies = [('z-compiler', EXTERNAL_MODULE)]
dependencies = [('Python', '3.11.3'), ('zlib', '1.2.13', '', SYSTEM), ('b', EXTERNAL_MODULE), ('a', EXTERNAL_MODULE)]
"""
    values = import_and_generate(maintainer, text)
    assert (maintainer.output / name).read_bytes() == edited.read_bytes()
    assert (values["group"], values["source_urls"]) == (("staff", "Ask us."), ["https://example.org/mirror"])
    assert values["custom_opts"] == ["USE_X=1", "BUILD_TEST=0", "USE_X=0"]
    assert [spec[0] for spec in values["dependencies"][-3:]] == ["z-compiler", "b", "a"]

    other = maintainer.write("other/a.eb", text)
    from_git = maintainer.write("other/b.eb", text.replace("'source_urls': [", "'git_config': ["))
    maintainer.write("site.eb", text.replace("2.9.1", "2.1.2").replace(CHECKSUMS[0], "0" * 32))
    messages = maintainer.run("import", "site.eb", other, from_git, status=1).err
    assert f"another patch that is also called {name}" in messages and "b.eb: its first source is not" in messages
    for part in "z-compiler will be loaded after", "replaces the system toolchain's", "has no single SHA-256":
        assert part in messages


def test_one_bad_file_does_not_stop_the_others(maintainer):
    rest = (
        "toolchain = {'name': 'foss', 'version': '2023a'}\ndependencies = [('Python', '3.11.3'), ('Ninja', '1.11.1')]\n"
    )
    paths = [maintainer.write(f"{n}.eb", SOURCE.replace("2.9.1", f"2.1.{n}") + rest) for n in range(11)]
    paths[4].write_text(paths[4].read_text() + "patches = ['lost.patch']\n")
    result = maintainer.run("import", *paths, status=1)
    assert "Imported 10 easyconfigs" in result.out and f"{paths[4]}: its patch lost.patch" in result.err
    cells = maintainer.list_cells("extends: imported/builds.yaml")
    assert cells.keys() == {f"2.1.{n}-foss-2023a-ebtorch" for n in range(11) if n != 4}


def test_pip_wheels_can_be_one_list(maintainer):
    url = format_wheel_url("x86_64", CHECKSUMS[0])
    cell = f"pytorch: 2.9.1, accelerator: cpu, arch: x86_64, pip_wheels: ['{url}']"
    kinds = "image_uri: 'docker://example.org/a:1'", "toolchain: foss/2025b, wheels: torch"
    maintainer.generate("builds:\n" + "".join(f"  - {{{cell}, {kind}}}\n" for kind in kinds))
    assert maintainer.read_easyconfig("2.9.1-cpu")["pip_wheels"] == [url]
    assert CHECKSUMS[0] in (maintainer.output / "PyTorch-2.9.1-foss-2025b-whl.eb").read_text()
