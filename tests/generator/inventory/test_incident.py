"""From a vulnerability (CVE) announcement to the module's removal, with the real eb, Lmod, uv, pip and syft."""

import json
import shutil
import signal
import sys

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from support import OFFLINE, WORK, images, index, install_tool, native, releases, run, wheels
from support.sites import Site

pytestmark = pytest.mark.slow
BASE, ADDON = "PyTorch/2.13.0-cpu", "Viewer/1.0-PyTorch-2.13.0-cpu"
REASON = 'It holds "leaky" [CVE-0000-0000]; $HOME ]==] 100%(name)s'
# Performs one irreversible step, and is killed before the next.
INTERRUPTED_REMOVE = """
import os, sys, tempfile
from ebtorch.cli import main

steps = []

def on_event(event, arguments):
    if event in ("os.remove", "os.rename"):
        steps.append(event)
        if len(steps) > 1:
            os.kill(os.getpid(), 9)

# Python tests the temporary directory by writing a file there.
tempfile.gettempdir()
sys.addaudithook(on_event)
main(["remove", "--yes", "--ignore-jobs", sys.argv[1]])
"""


def test_vulnerability_is_found_patched_and_removed(maintainer, monkeypatch, tmp_path):
    site, directory, image = Site(tmp_path / "site"), tmp_path / "wheels", images.get_sif("system")
    for name, value in site.env.items():
        monkeypatch.setenv(name, value)
    # Like matplotlib_inline under ipython, a dependency need not import by itself.
    wheels.write_wheel(directory, "inline", "1.0", code="import matplotlib\n")
    wheels.write_wheel(directory, "leaky", "1.0")
    wheels.write_wheel(directory, "viewer", "1.0", requires=["torch", "inline", "leaky"])

    def update_site(notice, *options):
        maintainer.write_matrix(f"""
            builds:
              - {{pytorch: 2.13.0, accelerator: cpu, sources: {image.name}, image_dirs: {image.parent}, default: true,
                 copy_image: false}}
            addons:
              - {{name: Viewer, version: 1.0, pip_requirements: [viewer], pip_index_url: '{pypi.url}/simple', {notice}}}
        """)
        maintainer.run("lock", *options)
        maintainer.run("generate")
        maintainer.run("status", "--easystack", "update.yaml")
        site.eb("--easystack", tmp_path / "update.yaml", "--read-only-installdir")
        maintainer.run("status", "--check")

    def find_matches(requirement):
        with monkeypatch.context() as without_runtime:
            without_runtime.setenv("PATH", "")
            report = json.loads(maintainer.run("find", requirement, "--json").out)
        assert report["incomplete"] == []
        return [(match["module"], match["revision"], match["current"]) for match in report["matches"]]

    with index.serve_directory(directory) as pypi:
        update_site("")
        assert find_matches("leaky<1.1") == [(ADDON, 1, True)] and find_matches("torch<2.6") == []
        assert find_matches("libssl3") == find_matches("torch>=2.6") == [(BASE, 1, True)]
        assert json.loads((site.path / "software" / ADDON / "libexec/record.json").read_text())["imports"] == ["viewer"]
        check_sbom(maintainer, image)
        wheels.write_wheel(directory, "leaky", "1.1")
        update_site(f"deprecated: {{reason: '{REASON}', successor: Viewer/2.0}}", "--upgrade-package", "leaky")

    # An idle shared container would keep the files in use, so each command gets a per-command container.
    user = site.create_user(tmp_path / "home", EBTORCH_MOUNT="runtime")
    (user.packages / "mine").mkdir(parents=True)
    assert user.sh(f"module load {ADDON}").stderr == f"Viewer 1.0 is deprecated: {REASON}. Use Viewer/2.0 instead.\n"
    page = maintainer.run("status", "--markdown").out
    assert f"```sh\nmodule load {BASE}\n```\n\n- Versions: PyTorch 2.13.0+cpu, Python 3." in page
    assert "- Compilers: none\n- Main packages: torch 2.13.0+cpu, numpy 1.0, accelerate 1.0\n" in page
    assert f"| `module load {ADDON}` | viewer 1.0. Viewer 1.0 is deprecated: It holds" in page
    assert find_matches("leaky<1.1") == [(ADDON, 1, False)] and find_matches("leaky>=1.1") == [(ADDON, 2, True)]
    assert "pkg:pypi/leaky@1.0" in maintainer.run("sbom", ADDON, "--revision", 1).out
    maintainer.run("revisions", "--prune", "--days", 0, "--ignore-jobs")
    assert find_matches("leaky<1.1") == []

    assert f"remove them first: {ADDON}" in maintainer.run("remove", "--yes", BASE, status=2).err
    maintainer.run("remove", "--yes", "--ignore-jobs", ADDON)
    listing = f"module use {site.path}/modules/ai; module -t avail 2>&1 | grep -E 'PyTorch|Viewer' | grep -v /$ || :"
    loadable = []
    while site.path.joinpath("software", BASE).exists():
        assert (
            run([sys.executable, "-c", INTERRUPTED_REMOVE, BASE], env=site.env, check=False).returncode
            == -signal.SIGKILL
        )
        listed = {line.partition("(")[0] for line in user.get_output_lines(listing, load=False)}
        assert listed <= {BASE} and not [path for path in site.path.glob("modules/*/*/*") if not path.exists()]
        loadable += user.get_output_lines("python -c 'import torch; print(1)'") if listed else []
    assert loadable == ["1"] * 3
    assert "what an earlier run had left" in maintainer.run("remove", "--ignore-jobs", BASE).out
    assert [path.name for part in ("software", "modules/*/*") for path in site.path.glob(f"{part}/*")] == [".locks"]
    assert image.exists() and (user.packages / "mine").exists()


def check_sbom(maintainer, image):
    result = maintainer.run("sbom", ADDON)
    assert JsonStrictValidator(SchemaVersion.V1_5).validate_str(result.out) is None and result.err == ""
    sbom = json.loads(result.out)
    (container,) = (part for part in sbom["components"] if part["type"] == "container")
    assert container["hashes"] == [{"alg": "SHA-256", "content": run(["sha256sum", image]).stdout[:64]}]
    dependencies = {item["ref"]: item.get("dependsOn") for item in sbom["dependencies"]}
    assert dependencies[ADDON] == [BASE, "pkg:pypi/inline@1.0", "pkg:pypi/leaky@1.0", "pkg:pypi/viewer@1.0"]

    install_tool("need_conda_package syft=1.44.0")
    convert = [
        *OFFLINE,
        WORK / "syft-1.44.0/bin/syft",
        "convert",
        maintainer.write("sbom.json", result.out),
        "-o",
        "syft-json",
    ]
    converted = json.loads(
        run(convert, env={"SYFT_CHECK_FOR_APP_UPDATE": "false", "HOME": str(maintainer.directory)}).stdout
    )
    kinds = {item["name"]: item["type"] for item in converted["artifacts"]}
    assert (kinds["leaky"], kinds["torch"], kinds["libssl3"], converted["distro"]["id"]) == (
        "python",
        "python",
        "deb",
        "debian",
    )


@pytest.mark.long
@pytest.mark.parametrize("release", [releases.FIRST, releases.SECOND])
def test_an_installation_of_an_earlier_release(maintainer, tmp_path, release):
    site, module = Site(tmp_path / "site"), "PyTorch/2.13.0"
    easyblocks_option = releases.get_easyblocks_option(release)
    # That EasyBuild has no ebtorch of its own.
    site.eb(site.write_easyconfig(), easyblocks_option, env={"PATH": f"{WORK}/venv-4.9.4/bin:{site.env['PATH']}"})
    result = maintainer.run("find", "torch")
    assert "2.13.0+cpu" in result.out and "To complete the list" in result.err
    assert JsonStrictValidator(SchemaVersion.V1_5).validate_str(maintainer.run("sbom", module).out) is None
    assert f"module load {module}" in maintainer.run("status", "--markdown").out
    shutil.copytree(site.path, tmp_path / "before", symlinks=True)
    maintainer.run("remove", "--yes", "--ignore-jobs", module)
    assert not [*site.path.glob("software/PyTorch"), *site.path.glob("modules/*/*")]

    shutil.rmtree(site.path)
    (tmp_path / "before").rename(site.path)
    site.install("system", "--rebuild")
    result = maintainer.run("find", "libssl3")
    assert "(current)" in result.out and "replaced revision" in result.err and "To complete" not in result.err
    maintainer.run("remove", "--yes", "--ignore-jobs", module)
    assert not [*site.path.glob("software/PyTorch"), *site.path.glob("modules/*/*")]


@pytest.mark.long
@pytest.mark.parametrize("syntax", ["Lua", "Tcl"])
def test_a_wheel_module(maintainer, tmp_path, syntax):
    site, module = native.NativeSite(tmp_path / "site"), "PyTorch/2.13.0-foss-2023a-whl"
    site.env["EASYBUILD_MODULE_SYNTAX"] = syntax
    code = wheels.STUB_TORCH_CODE.format(version="2.13.0", cuda=None, hip=None) + "from_numpy = lambda array: array\n"
    wheels.write_wheel(tmp_path / "wheels", "torch", "2.13.0", code=code, scripts=["torchrun"])
    reason = 'It is "old"; $HOME 100%(name)s'

    with index.serve_directory(tmp_path / "wheels") as pypi:
        entry = (
            "pytorch: 2.13.0, toolchain: foss/2023a, accelerator: cpu, wheels: torch, arch: x86_64, plain_bundle: true"
        )
        for notice in "", f"deprecated: {{reason: {json.dumps(reason)}}}":
            maintainer.write_matrix(f"builds: [{{{entry}, pip_index_url: '{pypi.url}/simple', {notice}}}]")
            maintainer.run("lock")
            maintainer.run("generate")
            maintainer.run("status", "--easystack", "update.yaml")
            assert ("module-only" in (tmp_path / "update.yaml").read_text()) == bool(notice)
            site.eb("--easystack", tmp_path / "update.yaml")
    maintainer.run("status", "--check")
    assert site.sh(f"module load {module}").stderr.strip() == f"PyTorch 2.13.0 is deprecated: {reason}."
    assert f"{module}  current" in maintainer.run("find", "torch<2.14").out
    assert "SciPy-bundle/2023.07-gfbf-2023a" in maintainer.run("sbom", module).out
    assert f"module load {module}" in maintainer.run("status", "--markdown").out
    maintainer.run("remove", "--yes", "--ignore-jobs", module)
    assert not [*site.path.glob("software/PyTorch"), *site.path.glob("modules/*/*")]
