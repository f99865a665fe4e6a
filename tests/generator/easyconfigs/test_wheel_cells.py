"""Native modules from wheels: which cells there are, and what `lock` and `generate` make of them, with the real uv."""

import ast
import collections
import contextlib
import hashlib
import json
import platform
import shutil

import pytest
import yaml
from easybuild.easyblocks.generic._ebtorch.model.urls import LockedFile
from easybuild.framework.easyconfig.easyconfig import resolve_template
from hypothesis import given, settings
from hypothesis import strategies as st

from ebtorch.easyconfigs import wheel_build
from ebtorch.easyconfigs.rendering import literals
from ebtorch.lock import entries
from ebtorch.lock.image_contents import ImageContents
from support import index, native, sources, wheels

TOOLCHAINS = {"2024a": "cp312", "2025a": "cp313", "2025b": "cp313", "2026.1": "cp314"}
BUILDS = {"cpu": "cpu", "cuda/12.8.0": "cu128", "cuda/13.0.2": "cu130", "rocm/7.2": "rocm7.2"}
CELL = "pytorch: 2.13.0, toolchain: foss/2023a, accelerator: cpu, wheels: torch"
NAME = "2.13.0-foss-2023a-whl"
HOST_ARCH = platform.machine()


@pytest.fixture
def serve_index(tmp_path):
    """Return a function that serves a directory as an index and returns its URL."""
    with contextlib.ExitStack() as servers:
        yield lambda name, path: servers.enter_context(index.serve_directory(tmp_path / name)).url + path


def publish_torch(directory, version, requires, pythons=("cp311",), arches=("x86_64", "aarch64")):
    plain = wheels.write_stub_torch(directory, version, requires=requires)
    for tag in (f"{python}-{python}-manylinux_2_28_{arch}" for python in pythons for arch in arches):
        shutil.copy(plain, directory / f"torch-{version}-{tag}.whl")
    plain.unlink()


@pytest.fixture
def write_matrix(maintainer, tmp_path, serve_index):
    """Return a function that writes a matrix whose indexes have torch 2.13.0+cpu and its requirements."""
    publish_torch(tmp_path / "cpu", "2.13.0+cpu", native.write_torch_dependencies(tmp_path / "pypi"))
    torch_url, pypi_url = serve_index("cpu", "/whl/{wheel_index}"), serve_index("pypi", "/simple")
    urls = f"torch_index_url: '{torch_url}', pip_index_url: '{pypi_url}'"

    def write_entry(*extra_settings, cell=CELL):
        text = f"builds: [{{{', '.join((cell, urls, *extra_settings))}}}]\n"
        maintainer.write_matrix(text)
        return text

    return write_entry


def get_statuses(maintainer, text):
    return [cell["status"] for cell in maintainer.list_cells(text).values() if cell["kind"] != "tools"]


def lock_and_generate(maintainer, name=NAME):
    maintainer.run("lock")
    maintainer.run("generate")
    values = maintainer.read_easyconfig(name)
    return values, {name: version for name, version, _ in values["exts_list"]}


def test_recent_releases_fill_the_matrix(maintainer):
    axes = {
        "pytorch": ["2.9.1", "2.10.0", "2.11.0", "2.12.0", "2.13.0", "2.14.0"],
        "toolchain": [f"foss/{version}" for version in TOOLCHAINS],
        "accelerator": list(BUILDS),
    }
    cells = maintainer.list_cells(f"builds: [{json.dumps({**axes, 'wheels': 'torch'})}]")
    assert cells.pop("PyTorch-tools/1.0")["kind"] == "tools"
    assert {cell["kind"] for cell in cells.values()} == {"wheel"}
    assert collections.Counter(cell["status"] for cell in cells.values()) == {"ok": 71, "unverified": 3, "dropped": 22}
    assert cells["2.13.0-foss-2026.1-ROCm-7.2-whl"]["needs_lock"]
    for name, note in {
        "2.13.0-foss-2025b-CUDA-12.8.0-whl": "not for cu128",
        "2.11.0-foss-2026.1-CUDA-12.8.0-whl": "needs GCC <15",
        "2.9.1-foss-2025a-whl": "it would shadow",
    }.items():
        assert cells[name]["status"] == "dropped" and note in cells[name]["notes"][0]


@pytest.mark.slow
@pytest.mark.parametrize("is_exhaustive", [False, pytest.param(True, marks=pytest.mark.long)])
def test_locked_cells_resolve_and_pass_check_contrib(maintainer, tmp_path, serve_index, is_exhaustive):
    requirements, entries = native.write_torch_dependencies(tmp_path / "pypi"), []
    pypi = serve_index("pypi", "/simple")
    for accelerator, label in BUILDS.items() if is_exhaustive else [("cuda/13.0.2", "cu130")]:
        extra = []
        if label.startswith("cu"):
            extra.append(f"nvidia_{label}")
            wheels.write_wheel(tmp_path / "pypi", extra[0], "1")
        arches = ["x86_64"] if "rocm" in label else ["x86_64", "aarch64"]
        publish_torch(tmp_path / label, f"2.11.0+{label}", requirements + extra, set(TOOLCHAINS.values()), arches)
        entry = {"pytorch": "2.11.0", "accelerator": accelerator, "wheels": "torch", "pip_index_url": pypi}
        entry |= {"plain_bundle": True}
        entry |= {"toolchain": [f"foss/{version}" for version in TOOLCHAINS] if is_exhaustive else "foss/2026.1"}
        entries.append(entry | {"torch_index_url": serve_index(label, "/whl/{wheel_index}")})
    maintainer.write_matrix(f"builds: {json.dumps(entries)}")
    maintainer.run("lock")
    maintainer.run("generate")
    paths = list(maintainer.output.glob("*.eb"))
    assert len(paths) == (15 if is_exhaustive else 1)
    resolved = maintainer.run_offline("eb", *paths, "--robot", "--dry-run")
    assert all(f"{path.name} (module" in resolved for path in paths)
    assert maintainer.run_offline("eb", *paths, "--check-contrib").count("[PASS]") == 2 * len(paths)


def test_compatible_modules_are_used_and_other_packages_are_bundled(maintainer, write_matrix, tmp_path):
    for name, version in ("numpy", "2.4.0"), ("networkx", "3.6"), ("filelock", "4.0"), ("pillow", "12.0"):
        wheels.write_wheel(tmp_path / "pypi", name, version)
    assert "not locked yet; run 'ebtorch lock'" in maintainer.generate_expecting_failure(write_matrix())
    assert "run 'ebtorch lock'" in maintainer.run("explain", NAME).out + maintainer.run("status", status=2).err
    values, bundled = lock_and_generate(maintainer)
    assert bundled == {"setuptools": "80.9.0", "sympy": "1.14.0", "typing-extensions": "4.15.0", "torch": "2.13.0+cpu"}
    assert [spec[0] for spec in values["dependencies"]] == [
        "Python",
        "SciPy-bundle",
        "Ninja",
        "networkx",
        "PyTorch-tools",
    ]
    file = tmp_path / f"cpu/torch-2.13.0+cpu-cp311-cp311-manylinux_2_28_{HOST_ARCH}.whl"
    options = values["exts_list"][-1][2]
    assert options["sources"] == [{"filename": file.name, "download_filename": file.name.replace("+", "%2B")}]
    assert options["checksums"] == [hashlib.sha256(file.read_bytes()).hexdigest()]
    explained = " ".join(maintainer.run("explain", NAME).out.split())
    assert "Python-3.11.3-GCCcore-12.3.0 has 67.7.2, which is incompatible setuptools 80.9.0, for torch" in explained
    assert "SciPy-bundle-2023.07-gfbf-2023a mpmath 1.3.0, for sympy" in explained
    assert "is unchanged" in maintainer.run("lock").out and maintainer.run("generate", "--check").err == ""
    assert "because its modules changed" in maintainer.generate_expecting_failure(write_matrix("dependencies: tqdm"))


@pytest.mark.parametrize("is_plain", [False, True])
def test_only_a_plain_bundle_lacks_revisions_and_the_tools(maintainer, write_matrix, tmp_path, is_plain):
    wheels.write_wheel(tmp_path / "pypi", "einops", "1.0")
    text = write_matrix(f"plain_bundle: {is_plain}, pip_requirements: einops, gpu_per_task: true")
    assert maintainer.list_cells(text)[NAME]["unused_settings"] == (["gpu_per_task"] if is_plain else [])
    values, _ = lock_and_generate(maintainer)
    assert values["easyblock"] == ("PythonBundle" if is_plain else "PyTorchBundle")
    assert (values["dependencies"][-1][0] != "PyTorch-tools") == is_plain
    assert values.get("sanity_check_projects") == (None if is_plain else ["einops"])
    assert not values.get("postinstallcmds")


def test_requirements_get_their_extras_but_never_a_second_numpy(maintainer, write_matrix, tmp_path):
    pypi = tmp_path / "pypi"
    wheels.write_wheel(pypi, "numpy", "2.4.0")
    wheels.write_wheel(pypi, "aiohttp", "3.0")
    wheels.write_wheel(pypi, "tqdm", "9.0")
    wheels.write_wheel(pypi, "fsspec", "2023.6.0", requires=["aiohttp; extra == 'http'"])
    wheels.write_wheel(pypi, "trainer", "1.0", requires=["numpy", "fsspec[http]", "tqdm"])
    wheels.write_wheel(pypi, "trainer", "2.0", requires=["numpy>=2"])
    write_matrix("pip_requirements: trainer", "dependencies: tqdm", "arch: x86_64")
    values, bundled = lock_and_generate(maintainer)
    assert bundled["trainer"] == "1.0" and "aiohttp" in bundled and not bundled.keys() & {"numpy", "fsspec", "tqdm"}
    assert ("tqdm", "4.66.1") in values["dependencies"]
    write_matrix("pip_requirements: trainer>=2")
    assert "SciPy-bundle's NumPy 1.25.1 is never replaced" in maintainer.run("lock", status=2).err


def test_unknown_release_takes_its_torchvision_from_the_index(maintainer, write_matrix, tmp_path):
    publish_torch(tmp_path / "cpu", "2.99.0+cpu", [])
    wheels.write_wheel(tmp_path / "cpu", "torchvision", "0.98.0+cpu", requires=["torch==2.99.0", "pillow"])
    wheels.write_wheel(tmp_path / "cpu", "torchvision", "0.99.0+cpu", requires=["torch==3.0.0"])
    text = write_matrix(cell="pytorch: 2.99.0, toolchain: foss/2023a, accelerator: cpu, wheels: [torchvision]")
    assert get_statuses(maintainer, text) == ["unverified"]
    values, bundled = lock_and_generate(maintainer, "2.99.0-foss-2023a-whl")
    assert bundled == {"torch": "2.99.0+cpu", "torchvision": "0.98.0+cpu"}
    assert ("Pillow", "10.0.0") in values["dependencies"]


def test_an_index_with_another_build_is_refused(maintainer, write_matrix):
    write_matrix(cell=CELL.replace("cpu", "rocm/7.2"))
    assert "is 2.13.0+cpu, and not 2.13.0 for rocm7.2" in maintainer.run("lock", status=2).err
    assert not (maintainer.directory / "ebtorch.lock.json").exists()


@pytest.mark.parametrize(("glibc", "version"), [("", "1.0"), ("2.30", "1.0"), ("2.31", "2.0"), ("2.99", "2.0")])
@pytest.mark.parametrize("kind", ["wheel", "container"])
def test_wheel_selection_respects_the_glibc_version(
    maintainer, write_matrix, tmp_path, monkeypatch, kind, glibc, version
):
    for release, minor in ("1.0", 17), ("2.0", 31):
        path = wheels.write_wheel(tmp_path / "pypi", "fast", release)
        path.rename(path.with_name(f"fast-{release}-cp311-cp311-manylinux_2_{minor}_{HOST_ARCH}.whl"))
    monkeypatch.setattr(entries, "inspect_image_contents", lambda *_: ImageContents("3.11.2", {}, [], glibc))
    if kind == "wheel":
        glibc_settings = [f"glibc: {glibc}"] if glibc else []
        write_matrix(f"arch: {HOST_ARCH}, pip_requirements: fast", *glibc_settings)
    else:
        write_matrix("pip_requirements: fast", cell="pytorch: 2.13.0, accelerator: cpu, sources: a.sif")
    assert f"fast {version}" in maintainer.run("lock").out


BUILD_SYSTEM = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.mark.parametrize("kind", ["wheel", "container"])
def test_rocm_sdist_is_locked_without_running_it(maintainer, tmp_path, monkeypatch, kind):
    amd, pypi = tmp_path / "served/rocm7.14", tmp_path / "served/simple"
    publish_torch(amd / "torch", "2.14.0+rocm7.14", ["rocm[libraries]==7.14.*"], arches=[HOST_ARCH])
    wheels.write_wheel(amd / "rocm-sdk-libraries", "rocm_sdk_libraries", "7.14.0")
    wheels.write_wheel(pypi / "setuptools", "setuptools", "80.9.0")
    files = {"pyproject.toml": BUILD_SYSTEM, "backend.py": f"open({str(tmp_path / 'ran')!r}, 'w')"}
    sources.write_sdist(
        amd / "rocm", "rocm", "7.14.0", files, requires=["rocm-sdk-libraries==7.14.0; extra == 'libraries'"]
    )
    for name, version in ("rocm", "7.14.9"), ("stranger", "1.0"):
        sources.write_sdist(pypi / name, name, version, files)
    image = ImageContents("3.11.2", {"setuptools": {"version": "80.9.0", "requires": []}}, [])
    monkeypatch.setattr(entries, "inspect_image_contents", lambda *_: image)
    with native.serve_directory_listings(amd.parent) as url:
        entry = {"pytorch": "2.14.0", "accelerator": "rocm/7.14", "wheels": "torch", "arch": HOST_ARCH}
        entry |= {"toolchain": "foss/2023a"} if kind == "wheel" else {"sources": "a.sif"}
        entry |= {"torch_index_url": f"{url}/{{wheel_index}}", "pip_index_url": f"{url}/simple"}
        maintainer.write_matrix(f"builds: [{json.dumps(entry)}]")
        builder = "setuptools 80.9.0, " if kind == "wheel" else ""
        assert f"rocm 7.14.0, rocm-sdk-libraries 7.14.0, {builder}torch 2.14.0+rocm7.14" in maintainer.run("lock").out
        maintainer.run("generate")
        maintainer.write_matrix(f"builds: [{json.dumps(entry | {'pip_requirements': 'stranger'})}]")
        if kind == "wheel":
            assert "make it an add-on" in maintainer.run("lock", status=2).err
    sha256 = hashlib.sha256((amd / "rocm/rocm-7.14.0.tar.gz").read_bytes()).hexdigest()
    assert sha256 in next(maintainer.output.glob("PyTorch-2*.eb")).read_text() and not (tmp_path / "ran").exists()


def test_status_outdated_and_easystacks_support_wheel_cells(maintainer, write_matrix, tmp_path, monkeypatch):
    monkeypatch.setenv("EASYBUILD_PREFIX", str(tmp_path / "site"))
    write_matrix("suffix: ''", "dependencies: tqdm", f"arch: {HOST_ARCH}")
    lock_and_generate(maintainer, "2.13.0-foss-2023a")
    (easyconfig,) = maintainer.output.glob("PyTorch-2*.eb")

    def get_status(*arguments):
        _tools, module = json.loads(maintainer.run("status", "--json", *arguments).out)["modules"]
        return module["state"], module["differences"]

    assert get_status("--easystack", "stack.yaml") == ("missing", [])
    assert list(yaml.safe_load((tmp_path / "stack.yaml").read_text())["easyconfigs"][1]) == [
        f"easyconfigs/{easyconfig.name}"
    ]
    maintainer.write(f"site/software/PyTorch/2.13.0-foss-2023a/easybuild/{easyconfig.name}", easyconfig.read_bytes())
    maintainer.write("site/modules/all/PyTorch/2.13.0-foss-2023a.lua", "")
    assert get_status() == ("installed", [])
    wheels.write_wheel(tmp_path / "pypi", "sympy", "1.15.0")
    maintainer.run("lock", "--upgrade-package", "sympy")
    assert get_status() == ("stale", ["packages: sympy 1.14.0 -> 1.15.0"])

    publish_torch(tmp_path / "cpu", "2.14.0+cpu", [])
    publish_torch(tmp_path / "cpu", "2.15.0+cpu", [], pythons=["cp312"])
    (update,) = json.loads(maintainer.run("outdated", "--json").out)["modules"]
    assert update["newer_torch"] == ["2.14.0"] and update["entries"][0]["dependencies"] == ["tqdm"]
    assert list(maintainer.list_cells(f"builds: {json.dumps(update['entries'])}")) == [
        "PyTorch-tools/1.0",
        "2.14.0-foss-2023a",
    ]


def test_overrides_reach_wheel_cells_but_the_rules_of_source_builds_do_not(maintainer, write_matrix, tmp_path):
    # The shipped rules give this very version and toolchain dependencies, patches and parameters.
    publish_torch(tmp_path / "cpu", "2.3.0+cu124", [])
    cell = "pytorch: 2.3.0, toolchain: foss/2023b, accelerator: cuda/12.4.0, wheels: torch, allow: {wheel_index: test}"
    text = write_matrix("suffix: ''", "hide_upstream: true", cell=cell)
    text += "overrides: [{when: {kind: wheel}, parameters: {sanity_check_commands: [mine]}, binds: /a}]"
    maintainer.write_matrix(text)
    values, _ = lock_and_generate(maintainer, "2.3.0-foss-2023b-CUDA-12.4.0")
    assert [spec[0] for spec in values["dependencies"]] == ["CUDA", "Python", "SciPy-bundle", "Ninja", "PyTorch-tools"]
    assert values["sanity_check_commands"][-2:] == ["torchrun --help", "mine"] and "patches" not in values


SHA = f"#sha256={'0' * 64}"
TORCH = f"https://example.org/torch-2.13.0-py3-none-any.whl{SHA}"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("binds: /a", "'binds' is only for containers"),
        ("excluded_tests: a", "'excluded_tests' is only for source builds"),
        ("pip_requirements: 'a @ https://example.org/a.whl'", "a.whl' is a URL"),
        ("pip_requirements: --pre", "'--pre' is an option"),
        ("pip_index_url: /wheels", "needs an http or https URL in 'pip_index_url'"),
        ("dependencies: tqmd", "Did you mean 'tqdm'?"),
        ("pins: {sympy: 0.1}", "has no sympy 0.1"),
        ("parameters: {easyblock: PythonBundle}", "set 'plain_bundle: true'"),
        ("glibc: new", "takes a version such as 2.34"),
        ("pip_wheels: {x86_64: [torch.whl]}", "must be https://HOST/PATH.whl#sha256=HASH"),
        (f"pip_wheels: {{x86_64: ['https://a/b%3Brm-1-py3-none-any.whl{SHA}']}}", "must be https://HOST"),
        (f"pip_wheels: {{x86_64: ['{TORCH.replace('2.13', '2.12')}']}}", "is 2.12.0, and not 2.13.0"),
        (f"pip_wheels: {{x86_64: ['{TORCH.replace('//', '//me:secret@')}']}}", "remove the credentials"),
        (f"pip_wheels: {{x86_64: ['{TORCH}', '{TORCH.replace('torch', 'numpy')}']}}", "NumPy comes from SciPy-bundle"),
        (f"pip_wheels: {{x86_64: ['{TORCH}']}}, pip_requirements: einops", "'pip_wheels' has no einops for x86_64"),
    ],
)
def test_invalid_setting_is_rejected_with_its_location(maintainer, setting, message):
    error = maintainer.generate_expecting_failure(f"extends: []\nbuilds: [{{{CELL}, {setting}}}]")
    assert message in error and "ebtorch.yaml:3" in error


@settings(max_examples=50)
@given(st.text(st.sampled_from("a%(name)s'\"\\$`{}é/,@"), max_size=150))
def test_url_survives_quoting_and_templating(path):
    file = LockedFile.from_url(f"https://example.org/{path}/a-1%2Bcpu-py3-none-any.whl?at={path}{SHA}")
    written = ast.literal_eval(literals.format_literal([wheel_build.create_extension(file)]))
    ((_, _, options),) = resolve_template(written, {"name": "expanded"})
    assert "/".join((*options["source_urls"], options["sources"][0]["download_filename"])).startswith(
        f"https://example.org/{path}/a-1%2Bcpu-py3-none-any.whl?at={path}"
    )


def test_index_takes_precedence_over_the_tables(maintainer, write_matrix, tmp_path, serve_index):
    cells = maintainer.list_cells("""
        builds:
          - {pytorch: [2.9.1, 2.10.0, 2.13.0], toolchain: foss/2025b, accelerator: cuda/12.9.1, wheels: torch}
          - {pytorch: [2.12.0, 2.12.1], toolchain: foss/2025b, accelerator: xpu, wheels: torch}
          - {pytorch: [2.12.0, 2.12.1], accelerator: cuda/13.2, wheels: [torch, torchaudio], image_uri: "docker://a"}
    """)
    assert [cell["status"] for cell in cells.values()] == ["ok"] * 4 + ["dropped"] * 4
    assert "their own mpirun" in cells["2.12.0-foss-2025b-XPU-whl"]["notes"][0]
    assert "torchaudio 2.11.0, which cu132 lacks" in cells["2.12.0-cuda-13.2"]["notes"][0]

    # The tables list ROCm 7.2 for this release, and not 7.0. This index has only 7.0.
    publish_torch(tmp_path / "cpu", "2.12.0+rocm7.0", [])
    axes = "pytorch: [2.12.0, 2.12.1], toolchain: foss/2023a, accelerator: rocm/7.0, wheels: torch"
    text = write_matrix(cell=axes) + "addons: [{name: Top, version: 1, pip_requirements: sympy, when: {kind: wheel}}]"
    assert {cell["status"] for cell in maintainer.list_cells(text).values()} == {"dropped"}
    assert "has no wheel of torch==2.12.1" in maintainer.run("lock").err
    assert get_statuses(maintainer, text) == ["ok", "dropped", "ok", "dropped"]
    text = write_matrix(cell=CELL.replace("2.13.0", "[2.12.0, 2.13.0]"))
    (tmp_path / "cpu/torch-2.12.0+rocm7.0-cp311-cp311-manylinux_2_28_x86_64.whl").unlink()
    (tmp_path / "cpu/torch-2.12.0+rocm7.0-cp311-cp311-manylinux_2_28_aarch64.whl").unlink()
    assert get_statuses(maintainer, text) == ["ok", "ok"]
    maintainer.run("lock")
    assert "its index has no wheel of torch==2.12.0" in maintainer.run("generate").err
    maintainer.run("lock", "--check")


def test_tools_module_omits_settings_that_the_cell_does_not_use(maintainer):
    cells = maintainer.list_cells("""
        profiles: {ours: {modextravars: {A: b}, network_plugin: ofi/1, keep_revisions_days: 90}}
        builds:
          - {pytorch: 2.13.0, toolchain: foss/2023a, accelerator: cpu, wheels: torch, profile: ours}
          - {pytorch: 2.1.2, toolchain: foss/2023a, accelerator: cpu, profile: ours, without: {modextravars: [A]}}
    """)
    tools_module = "PyTorch-tools/1.0-ours-PyTorch-2.1.2-foss-2023a-ebtorch"
    assert {"PyTorch-tools/1.0-ours-noplugin", tools_module} < cells.keys() and not cells[NAME]["unused_settings"]
    maintainer.run("generate", "2.1.2*")
    tools = maintainer.read_addon(tools_module.replace("/", "-"))
    assert tools["keep_revisions_days"] == 90 and not tools.get("modextravars") and not tools.get("network_plugin")


def test_profile_adds_the_tools_and_unused_settings_are_reported(maintainer):
    cells = maintainer.list_cells("""
        profiles: {ours: {multinode_env: {A: b}, binds: [/scratch]}}
        builds:
          - {pytorch: [2.12.0, 2.13.0], toolchain: foss/2023a, accelerator: cpu, wheels: torch, profile: ours}
          - {pytorch: 2.1.2, toolchain: foss/2023a, accelerator: cpu, profile: ours, gpu_per_task: true}
          - {pytorch: 2.11.0, toolchain: foss/2023a, accelerator: cpu, wheels: torch, plain_bundle: true}
        overrides: [{when: {pytorch: 2.11.0}, multinode_env: {A: b}}]
        addons: [{name: ForContainers, version: 1, pip_requirements: a}]
    """)
    tools_module = "PyTorch-tools/1.0-ours-PyTorch-2.1.2-foss-2023a-ebtorch"
    assert [name for name, cell in cells.items() if cell["kind"] in ("tools", "addon")] == [
        "PyTorch-tools/1.0-ours",
        tools_module,
    ]
    assert cells[NAME]["unused_settings"] == ["binds"] and "has no use for binds" in maintainer.run("list").out
    assert "a source build that has no profile\n      multinode_env" in maintainer.run("explain", "2.11.0*").out
    maintainer.run("generate", "2.1.2*")
    assert maintainer.read_addon(tools_module.replace("/", "-"))["gpu_per_task"] is True
    assert maintainer.read_easyconfig("2.1.2-foss-2023a-ebtorch")["dependencies"][-1][:3] == (
        "PyTorch-tools",
        "1.0",
        tools_module[17:],
    )
    on_gpu = CELL.replace("cpu", "rocm/7.2") + ", profile: slingshot"
    assert "Set 'network_plugin'" in maintainer.generate_expecting_failure(f"builds: [{{{on_gpu}}}]")
    assert len(maintainer.list_cells(f"builds: [{{{on_gpu}, network_plugin: /opt/ofi}}]")) == 2
    assert "add 'profile: generic'" in maintainer.generate_expecting_failure(
        "builds: [{pytorch: 2.1.2, toolchain: foss/2023a, accelerator: cpu, gpu_per_task: true}]"
    )
