"""find, sbom, remove and `status --markdown` on fake installations. test_incident.py uses a real site."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from easybuild.easyblocks.generic.pytorchcontainer import Revisions

from ebtorch.easyconfigs.rendering import fingerprints
from support import wait_until

BASE, ADDON, WHEEL = "PyTorch/2.9.1-cpu", "Low/1.0-PyTorch-2.9.1-cpu", "PyTorch/2.5.1-foss-2023a-CUDA-12.4-whl"
MATRIX = """
builds: [{pytorch: 2.9.1, accelerator: cpu, image_uri: 'docker://127.0.0.1:1/a:1'}]
addons: [{name: Low, version: 1.0, pip_requirements: [low]}]
"""
IMAGE_METADATA = {
    "torch_version": "2.9.1",
    "python_version": "3.12.1",
    "accelerator": "cpu",
    "accelerator_version": None,
}
IMAGE_METADATA |= {"packages": {"torch": "2.9.1"}, "compilers": ["cc", "c++", "git"]}
DIGEST = "sha256:" + "1" * 64
CONTENTS = {
    "system": {"name": "rocky", "version": "9.4"},
    "image": {"file": "a.sif", "uri": "docker://host:5000/team/Torch:1", "digest": DIGEST},
    "gaps": [],
    "packages": [
        {"type": "rpm", "name": "openssl-libs", "version": "1:3.0.7-27.el9", "arch": "x86_64", "source": "openssl"},
        {"type": "conda", "name": "openssl", "version": "3.3", "build": "h_0", "channel": "main", "path": "/opt/a"},
        {"type": "conda", "name": "openssl", "version": "3.3", "build": "h_0", "channel": "main", "path": "/opt/b"},
    ],
}


@pytest.fixture(autouse=True)
def no_slurm(monkeypatch):
    """tests/slurm queries a real Slurm."""
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("MODULEPATH", raising=False)


@pytest.fixture
def write_module_file(maintainer):
    def write_lua_file(path, module, *loads):
        lines = [
            f'local root = "{maintainer.directory}/site/software/{module}"',
            *(f'depends_on("{n}")' for n in loads),
        ]
        return maintainer.write(f"site/modules/all/{path}.lua", "\n".join(lines))

    return write_lua_file


@pytest.fixture
def base(maintainer, fake_install, write_module_file):
    """Revision 1 is from a release that stored no package inventory."""
    maintainer.generate(MATRIX)
    for _ in range(2):
        root = fake_install(BASE, facts=IMAGE_METADATA, root=str(maintainer.directory / "site/software" / BASE))
    maintainer.write(root / "current/libexec/contents.json", json.dumps(CONTENTS))
    write_module_file(BASE, BASE)
    return root


@pytest.fixture
def addon(base, fake_install, write_module_file):
    root = fake_install(ADDON, base=str(base), torch="2.9.1", packages={"low": "1.0", "other": "2"})
    write_module_file(ADDON, ADDON, BASE)
    return root


@pytest.fixture
def wheel(maintainer, write_module_file):
    easyconfig = fingerprints.add_fingerprint(
        "toolchain = {'name': 'foss', 'version': '2023a'}\nmodloadmsg = 'Go <away>'\n"
    )
    maintainer.write(f"site/software/{WHEEL}/easybuild/PyTorch.eb", easyconfig)
    maintainer.write("site/software/PyTorch/2.1.2-foss-2023a/easybuild/PyTorch.eb", "# Upstream's.")
    packages = {WHEEL: "torch-2.5.1+cu124", "PyTorch/2.1.2-foss-2023a": "torch-2.1.2", "SciPy/1": "numpy-1.25.1"}
    for module, name in packages.items():
        maintainer.write(f"site/software/{module}/lib/python3.11/site-packages/{name}.dist-info/METADATA", "")
    root = maintainer.directory / "site/software" / WHEEL
    (root / "lib64").symlink_to("lib")
    write_module_file(WHEEL, WHEEL, "SciPy/1")
    write_module_file("SciPy/1", "SciPy/1", "Python/3")
    return root


def parse_rows(result):
    return [" ".join(line.split()) for line in result.out.splitlines()[1:]]


def test_find_covers_each_kind_and_reports_incomplete_inventories(maintainer, base, addon, wheel):
    result = maintainer.run("find", "openssl<3.1", "--check", status=1)
    assert parse_rows(result) == [f"{BASE} 2 (current) openssl-libs 1:3.0.7-27.el9 rpm"]
    assert f"{BASE}, replaced revision 1, is incomplete" in result.err
    assert f"{ADDON} is incomplete" in result.err and "rebuild the module with `eb --rebuild`" in result.err
    assert parse_rows(maintainer.run("find", "torch")) == [
        f"{WHEEL} current torch 2.5.1+cu124 pypi {wheel}/lib/python3.11/site-packages",
        f"{BASE} 1 (replaced) torch 2.9.1 pypi",
    ]
    assert "3 modules" in (text := maintainer.run("find", "numpy>=2", "--check").out) and "as far as" in text
    dependency_result = maintainer.run("find", "numpy")
    assert (
        parse_rows(dependency_result)[0].endswith("(from SciPy/1)")
        and "no module file is called Python/3" in dependency_result.err
    )

    maintainer.write(base / "current/libexec/contents.json", "{")
    result = maintainer.run("find", "low", "--json", status=2)
    report = json.loads(result.out)
    assert [match["module"] for match in report["matches"]] == [ADDON] and "contents.json cannot be read" in result.err
    assert {"module": BASE, "revision": 2, "current": True, "reason": "it cannot be read"} in report["incomplete"]


def test_find_in_hierarchical_installation_directories(maintainer, base, monkeypatch):
    monkeypatch.setenv("EASYBUILD_MODULE_NAMING_SCHEME", "HierarchicalMNS")
    monkeypatch.setenv("EASYBUILD_DISABLE_FIXED_INSTALLDIR_NAMING_SCHEME", "1")
    os.renames(base, base.parents[1] / "Core" / BASE)
    assert parse_rows(maintainer.run("find", "openssl-libs"))[0].startswith(BASE)


def read_sbom(maintainer, module):
    result = maintainer.run("sbom", module)
    assert JsonStrictValidator(SchemaVersion.V1_5).validate_str(result.out) is None
    document = json.loads(result.out)
    warnings = [item["value"] for item in document["metadata"].get("properties", [])]
    assert all(warning in result.err for warning in warnings)
    return sorted(part["bom-ref"] for part in document["components"]), warnings


def test_sbom_has_package_urls_and_dependency_modules(maintainer, addon, wheel):
    parts, warnings = read_sbom(maintainer, ADDON)
    assert [part.replace("%3A", ":").replace("%2F", "/") for part in parts] == [
        BASE,
        "pkg:conda/openssl@3.3?build=h_0&channel=main",
        f"pkg:oci/torch@{DIGEST}?repository_url=host:5000/team/Torch&tag=1",
        "pkg:pypi/low@1.0",
        "pkg:pypi/other@2",
        "pkg:rpm/rocky/openssl-libs@3.0.7-27.el9?arch=x86_64&distro=rocky-9.4&epoch=1&upstream=openssl",
        "system:rocky",
    ]
    assert [warning.partition(":")[0] for warning in warnings] == [ADDON]
    assert read_sbom(maintainer, wheel) == (
        ["Python/3", "SciPy/1", "pkg:pypi/numpy@1.25.1", "pkg:pypi/torch@2.5.1%2Bcu124"],
        ["Python/3: no module file has that name"],
    )
    assert "has no revision 7. It has: 1, 2" in maintainer.run("sbom", BASE, "--revision", 7, status=2).err


@pytest.mark.parametrize(("answer", "status"), [("n\n", 1), ("\n", 1), ("", 2), (" Y\r\n", 0)])
def test_remove_prompts_for_confirmation(maintainer, base, monkeypatch, answer, status):
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    before = maintainer.read_files()
    assert f"\n  {base}\n" in maintainer.run("remove", "--ignore-jobs", BASE, status=status).out
    assert (maintainer.read_files() == before) == base.exists() == bool(status)


def test_remove_deletes_only_the_installation_its_symlinks_and_defaults(maintainer, base, wheel, write_module_file):
    modules, moved = maintainer.directory / "site/modules", maintainer.directory / "big disk" / base.name
    maintainer.write("site/modules/all/PyTorch/.modulerc.lua", f'module_version("{BASE}", "stable")')
    central = maintainer.write("central/a.sif", "image")
    (modules / "ai/PyTorch").mkdir(parents=True)
    (modules / "ai/PyTorch/default").symlink_to(modules / f"all/{WHEEL}.lua")
    expected_files = {name: text for name, text in maintainer.read_files().items() if BASE not in name}
    maintainer.write("site/modules/all/PyTorch/.version", "#%Module\nset ModulesVersion 2.9.1-cpu\n")
    (modules / "ai/PyTorch/.version").symlink_to(modules / "all/PyTorch/.version")
    (modules / f"ai/{BASE}.lua").symlink_to(modules / f"all/{BASE}.lua")
    (modules / "all/PyTorch/default").symlink_to("2.9.1-cpu.lua")
    (modules / "all/PyTorch/broken.lua").symlink_to(base / "current/modulefile.lua")
    write_module_file(f"Core/{BASE}", BASE)
    (base / "current/images").symlink_to(central.parent)
    os.link(central, base / "current/a.sif")
    os.renames(base, moved)
    base.symlink_to(moved)
    assert ".modulerc.lua names this module" in maintainer.run("remove", "--yes", "--ignore-jobs", BASE).err
    assert maintainer.read_files() == expected_files and not os.path.lexists(base) and not os.listdir(moved.parent)
    assert [path for path in modules.rglob("*") if not path.exists()] == []


def test_remove_refuses(maintainer, base, addon, wheel, write_module_file, fake_install):
    def remove_expecting_failure(name):
        before = maintainer.read_files()
        message = maintainer.run("remove", "--yes", name, status=2).err
        assert maintainer.read_files() == before
        return message

    (maintainer.directory / f"site/modules/all/{ADDON}.lua").unlink()
    assert f"remove them first: {ADDON}\n" in remove_expecting_failure(BASE)
    assert "no module file" in maintainer.run("remove", "--yes", "--ignore-jobs", ADDON).err
    write_module_file("THOP/1", "THOP/1", WHEEL)
    assert "remove them first: THOP/1\n" in remove_expecting_failure(WHEEL)
    for name in "PyTorch/2.1.2-foss-2023a", "PyTorch", "..", "", base / "current", maintainer.directory:
        assert "is not a module that ebtorch has installed" in remove_expecting_failure(name)

    (base.parent / "latest").symlink_to(base.name)
    assert f"only a link to {base};" in remove_expecting_failure("PyTorch/latest")
    (base.parent / "latest").unlink()
    (maintainer.directory / "site/modules/all/THOP/1.lua").unlink()
    maintainer.write(wheel / "datasets/a", "")
    assert "did not install datasets" in remove_expecting_failure(WHEEL)

    image = maintainer.write(base / "central.sif", "")
    assert "did not install central.sif" in remove_expecting_failure(BASE)
    image = image.rename(base / "current/central.sif")
    dependent = fake_install(ADDON, image_paths=[str(image)])
    assert ADDON in remove_expecting_failure(BASE)
    shutil.rmtree(dependent)
    (maintainer.directory / "site/software/.locks" / f"{str(base).replace('/', '_')}.lock").mkdir(parents=True)
    assert "eb is building" in remove_expecting_failure(BASE)


def test_status_and_its_markdown_support_a_module_hierarchy(maintainer, base, addon, wheel, monkeypatch):
    monkeypatch.setenv("EASYBUILD_MODULE_NAMING_SCHEME", "HierarchicalMNS")
    modules = maintainer.directory / "site/modules/all"
    for name in BASE, ADDON:
        os.renames(modules / f"{name}.lua", modules / f"Core/{name}.lua")
    os.renames(modules / f"{WHEEL}.lua", modules / "MPI/GCC/12.3.0/OpenMPI/4.1.5/PyTorch/2.5.1-whl.lua")
    page = maintainer.run("status", "--markdown").out
    assert [line for line in page.splitlines()[3:] if line and not line.startswith(("```", "| Add", "|--"))] == [
        f"## {BASE}",
        f"module load {BASE}",
        "- Versions: PyTorch 2.9.1, Python 3.12.1, CPUs",
        "- Compilers: C, C++",
        "- Main packages: torch 2.9.1",
        f"| `module load {ADDON}` | low 1.0 |",
        f"## {WHEEL}",
        r"> Go \<away\>",
        "module load GCC/12.3.0 OpenMPI/4.1.5 PyTorch/2.5.1-whl",
        "- Versions: PyTorch 2.5.1+cu124, Python 3.11, CUDA 12.4",
        "- Compilers: those of foss/2023a",
        "- Main packages: torch 2.5.1+cu124",
    ]
    assert BASE not in maintainer.run("status", "--markdown", "*-whl").out

    assert maintainer.run("status", "--check").err == ""
    (modules / f"Core/{ADDON}.lua").unlink()
    assert f"{ADDON} missing it has a directory, but no module file" in parse_rows(maintainer.run("status"))
    assert ADDON not in maintainer.run("status", "--markdown").out


def test_wrong_prefix_or_name_is_an_error(maintainer, base, monkeypatch):
    assert "no installed module matches 'typo'" in maintainer.run("status", "--markdown", "typo", status=2).err
    monkeypatch.setenv("EASYBUILD_INSTALLPATH", str(maintainer.directory / "typo"))
    assert "check EASYBUILD_PREFIX" in maintainer.run("find", "--check", "torch", status=2).err


def test_status_reports_the_fallback_to_the_catalogue(maintainer):
    assert "the shipped catalogue is the matrix" in maintainer.run("status").err


def test_switch_in_a_copied_tree_warns_about_the_original(maintainer, base):
    copy = shutil.copytree(base, maintainer.directory / "copy", symlinks=True)
    assert f"{copy} is a copy of {base}" in maintainer.run("revisions", copy, "--switch", 1).err
    (maintainer.directory / "link").symlink_to(base)
    assert maintainer.run("revisions", "link", "--switch", 1).err == ""


def test_a_prune_waits_for_a_switch_that_has_made_its_check(base, monkeypatch):
    code = f"from {Revisions.__module__} import Revisions; print(Revisions({str(base)!r}).prune(0, ignore_jobs=True))"
    original_kept, prunes = Revisions.kept, []

    def list_then_start_prune(self):
        revisions = original_kept(self)
        if not prunes:
            prunes.append(prune := subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True))
            wait_until(lambda: prune.poll() is not None or f" {prune.pid} " in Path("/proc/locks").read_text())
        return revisions

    monkeypatch.setattr(Revisions, "kept", list_then_start_prune)
    Revisions(base).switch(1)
    assert prunes[0].communicate()[0] == "[2]\n" and Revisions(base).load_manifest().module == BASE


def test_a_notice_for_a_module_without_revisions_needs_only_its_module_file(maintainer):
    name, entry = "2.9.1-foss-2025b-ebtorch", "builds: [{pytorch: 2.9.1, accelerator: cpu, toolchain: foss/2025b}]\n"
    maintainer.generate(entry)
    maintainer.write(
        f"site/software/PyTorch/{name}/easybuild/a.eb", (maintainer.output / f"PyTorch-{name}.eb").read_bytes()
    )
    maintainer.write(f"site/modules/all/PyTorch/{name}", "")
    override = "overrides: [{when: {pytorch: '<2.10'}, parameters: {modloadmsg: Hello.}, deprecated: {reason: '%s'}}]"
    assert "cannot write '['" in maintainer.generate_expecting_failure(entry + override % "[exit]")
    assert "'reason' is missing" in maintainer.generate_expecting_failure(
        entry + override.replace("reason: '%s'", "successor: A/1")
    )
    maintainer.generate(entry + override % "It is old!")
    assert maintainer.read_easyconfig(name)["modloadmsg"] == "Hello.\nPyTorch 2.9.1 is deprecated: It is old!"
    maintainer.run("status", "--easystack", "update.yaml")
    assert "module-only: true" in (maintainer.directory / "update.yaml").read_text()
