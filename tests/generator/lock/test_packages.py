"""Locking packages with the real uv and fake image contents. test_year.py inspects a real image."""

import hashlib
import json
import sys

import pytest
from easybuild.easyblocks.generic._ebtorch.install import static_files
from packaging import tags

from ebtorch.lock import entries
from ebtorch.lock.image_contents import ImageContents
from ebtorch.planning.versions.packages import get_wheel_versions
from support import run, sources, wheels
from support.publisher import publish_image

pytestmark = pytest.mark.slow
BASE, LIGHTNING = "PyTorch/2.2.0-rocm-5.6", "Lightning/2.2.0-PyTorch-2.2.0-rocm-5.6"
NGC_TORCH = "2.4.0a0+f70bd71a48.nv24.6"


@pytest.fixture
def image(monkeypatch):
    contents = ImageContents("3.10.14", {}, [])
    monkeypatch.setattr(entries, "inspect_image_contents", lambda *_: contents)
    return contents


@pytest.fixture
def write_matrix(maintainer, indexes, image):
    def write_entry(*settings, source="sources: base.sif, image_dirs: /images", addons=""):
        pytorch, pypi = (index.index_url for index in indexes)
        urls = f"torch_index_url: '{pytorch}', pip_index_url: '{pypi}'"
        text = f"builds: [{{pytorch: 2.2.0, accelerator: rocm/5.6, {source}, {urls}, {', '.join(settings)}}}]\n{addons}"
        maintainer.write_matrix(text)
        return text

    return write_entry


def read_locked_wheels(maintainer, module=BASE):
    return json.loads((maintainer.directory / "ebtorch.lock.json").read_text())["modules"][module]["wheels"]


def read_locked_versions(maintainer, module=BASE):
    return get_wheel_versions(read_locked_wheels(maintainer, module)["x86_64"])


def test_each_project_comes_from_the_index_that_the_easyblock_would_use(maintainer, write_matrix, indexes):
    write_matrix("wheels: [torch, torchvision]", "pip_requirements: ['numpy<2']")
    maintainer.run("lock")
    pytorch, pypi = indexes
    files = [pypi.directory / f"{name}-py3-none-any.whl" for name in ("Jinja2-3.1.3", "numpy-1.26.4")]
    files += [next(pytorch.directory.glob(f"{name}-*")) for name in ("pytorch_triton_rocm", "torch", "torchvision")]
    files.append(pypi.directory / "typing_extensions-4.9.0-py3-none-any.whl")
    assert read_locked_wheels(maintainer)["x86_64"] == [
        f"{(pypi if path.parent == pypi.directory else pytorch).url}/files/{path.name.replace('+', '%2B')}"
        f"#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}"
        for path in files
    ]


def test_versions_stay_until_an_upgrade_is_requested(maintainer, write_matrix, indexes):
    addon = "addons: [{name: Lightning, version: 2.2.0, pip_requirements: [lightning]}]"
    write_matrix("wheels: [torch, torchvision]", addons=addon)
    maintainer.run("lock")
    first = read_locked_versions(maintainer)
    assert read_locked_versions(maintainer, LIGHTNING) == {"lightning": "2.2.0"}
    for name in "numpy", "Jinja2", "new":
        wheels.write_wheel(indexes[1].directory, name, "9.0")
    wheels.write_wheel(indexes[1].directory, "lightning", "3.0", requires=["torch>=2.13"])
    assert "is unchanged" in maintainer.run("lock").out

    text = write_matrix("wheels: [torch, torchvision]", "pip_requirements: [new]", addons=addon)
    assert "is out of date, because its pip_requirements changed" in maintainer.generate_expecting_failure(text)
    maintainer.run("lock", BASE)
    assert read_locked_versions(maintainer) == {**first, "new": "9.0"} and maintainer.run("generate").err == ""
    assert "numpy 2.1.0 -> 9.0" in maintainer.run("lock", "--upgrade-package", "NumPy").out
    assert read_locked_versions(maintainer) == {**first, "new": "9.0", "numpy": "9.0"}
    assert "Did you mean 'numpy'?" in maintainer.run("lock", "--upgrade-package", "numpi", status=2).err
    maintainer.run("lock", "--upgrade")
    assert read_locked_versions(maintainer)["jinja2"] == "9.0" and read_locked_versions(maintainer, LIGHTNING) == {
        "lightning": "2.2.0"
    }


def test_the_images_packages_are_used_and_its_torch_stays(maintainer, write_matrix, indexes, image):
    pypi = indexes[1].directory
    image.packages = {
        "torch": {"version": NGC_TORCH, "requires": ["fsspec", "only-in-the-image", "not a requirement!"]},
        "only-in-the-image": {"version": "0.1", "requires": []},
        "fsspec": {"version": "1.0", "requires": ["aiohttp; extra == 'http'", "absent; extra == 's3'"]},
        "numpy": {"version": "1.24.4", "requires": []},
        "jinja2": {"version": "2.0", "requires": []},
        "odd": {"version": "not a version", "requires": []},
    }
    image.constraints = ["aiohttp<4"]
    for version in "3.0", "4.0":
        wheels.write_wheel(pypi, "aiohttp", version)
    wheels.write_wheel(pypi, "trainer", "1.0", requires=["torch>=2", "numpy", "fsspec[http]", "jinja2>=3"])
    wheels.write_wheel(pypi, "greedy", "1.0", requires=["torch>=2.13"])
    write_matrix("pip_requirements: [trainer]")
    maintainer.run("lock")
    assert read_locked_versions(maintainer) == {"aiohttp": "3.0", "jinja2": "3.1.3", "trainer": "1.0"}

    write_matrix("pip_requirements: [trainer, greedy]")
    message = maintainer.run("lock", status=2).err
    assert "greedy" in message and f"torch {NGC_TORCH} is never replaced" in message
    assert "greedy" not in read_locked_versions(maintainer)


def test_each_architecture_gets_its_own_wheels(maintainer, write_matrix, indexes, port):
    pypi = indexes[1].directory
    compatible_tags = {arch: f"cp310-cp310-manylinux2014_{arch}" for arch in ("aarch64", "x86_64")}
    for tag in *compatible_tags.values(), "cp311-cp311-manylinux2014_x86_64", "cp310-cp310-manylinux_2_39_x86_64":
        requirements = ["numpy; platform_machine == 'aarch64'", "absent; python_version >= '3.11'"]
        wheels.write_wheel(pypi, "fast", "1.0", requires=requirements).rename(pypi / f"fast-1.0-{tag}.whl")
    wheels.write_wheel(pypi, "narrow", "1.0").rename(pypi / f"narrow-1.0-{compatible_tags['x86_64']}.whl")
    publish_image(port, "python:3.10", arches=["amd64", "arm64", "ppc64le"])
    source = f"image_uri: 'docker://127.0.0.1:{port}/python:3.10'"
    write_matrix("pip_requirements: [fast]", source=source)
    assert "for ppc64le, run this on such a machine" in maintainer.run("lock").err
    locked_wheels = read_locked_wheels(maintainer)
    assert {arch: len(locked_wheels[arch]) for arch in locked_wheels} == {"aarch64": 2, "x86_64": 1}
    assert all(compatible_tags[arch] in locked_wheels[arch][0] for arch in compatible_tags)
    maintainer.run("generate")
    assert maintainer.read_easyconfig("2.2.0-rocm-5.6")["pip_wheels"] == locked_wheels

    # A locked architecture is never dropped silently.
    write_matrix("pip_requirements: [narrow]", source=source)
    assert "on aarch64" in maintainer.run("lock", status=2).err
    (maintainer.directory / "ebtorch.lock.json").unlink()
    assert "left out aarch64" in maintainer.run("lock").err and list(read_locked_wheels(maintainer)) == ["x86_64"]
    write_matrix("pip_requirements: [narrow]", "arch: [x86_64, aarch64]", source=source)
    assert "on aarch64" in maintainer.run("lock", status=2).err


def test_private_index_credentials_are_never_written_or_printed(maintainer, write_matrix, indexes):
    pypi = indexes[1]
    (pypi.directory / "login").write_text("ada:correct-horse")
    pypi.index_url = pypi.index_url.replace("//", "//ada:correct-horse@")
    write_matrix("pip_requirements: [numpy]")
    results = [maintainer.run("lock")]
    pypi.index_url = pypi.index_url.replace("correct", "wrong")
    write_matrix("pip_requirements: [numpy]")
    results += [maintainer.run("generate"), maintainer.run("lock", "--upgrade", status=2)]
    assert "horse" not in repr(results) + (maintainer.directory / "ebtorch.lock.json").read_text()


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("pip_requirements: ['a @ git+file:///a']", "is a URL"),
        ("pip_requirements: [--pre, numpy]", "'--pre' is an option"),
        ("pip_requirements: [a-1-py3-none-any.whl]", "'a-1-py3-none-any.whl' is a file"),
        ("pip_requirements: [numpy], conda_env: a.yml", "it has 'conda_env'"),
        ("pip_requirements: [numpy], lock_packages: false", "it has 'lock_packages: false'"),
    ],
)
def test_unlockable_settings_are_reported_and_still_generated(maintainer, write_matrix, setting, reason):
    write_matrix(setting, addons="addons: [{name: Top, version: 1, pip_requirements: [top]}]")
    maintainer.run("generate")
    notes = maintainer.run("lock").err
    assert reason in notes and f"because those of {BASE} are not" in notes
    assert maintainer.run("generate", "--check").err == ""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{\n<<<<<<< HEAD", "ebtorch.lock.json:2: not valid JSON"),
        ("[]", "not a lock of ebtorch"),
        (b"\xff", "not a lock of ebtorch"),
        ('{"format": 2}', "upgrade ebtorch"),
        ('{"format": 1, "modules": {"A/1": {"images": {"a": "sha256:12"}}}}', "the entry for A/1 is damaged"),
    ],
)
def test_a_damaged_lock_is_refused(maintainer, content, message):
    maintainer.write("ebtorch.lock.json", content)
    assert message in maintainer.generate_expecting_failure("builds: []")


def test_a_lock_saved_on_windows_is_the_same(maintainer, write_matrix):
    write_matrix("pip_requirements: [numpy]")
    maintainer.run("lock")
    maintainer.run("generate")
    path = maintainer.directory / "ebtorch.lock.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    maintainer.run("generate", "--check")


def test_sdists_are_locked_with_build_requirements_without_running_their_code(
    maintainer, write_matrix, indexes, image, tmp_path
):
    pypi, tripwire_files = indexes[1].directory, {"setup.py": f"open({str(tmp_path / 'ran')!r}, 'w')"}
    image.packages = {"torch": {"version": "2.2.0+rocm5.6", "requires": []}}
    for name in "setuptools", "wheel", "psutil", "cmake", "either":
        wheels.write_wheel(pypi, name, "80.0")
    # As DeepSpeed has.
    wheels.write_wheel(pypi, "speed", "0.3.dev1")
    sources.write_sdist(
        pypi, "speed", "1.0", tripwire_files | {"speed.egg-info/requires.txt": "flash-attn\n\n[test]\nabsent\n"}
    )
    sources.write_sdist(pypi, "speed", "2.0", tripwire_files, requires=["torch>=2.13"])
    build_system = '[build-system]\nrequires = ["torch==2.13", "cmake"]\nbuild-backend = "cmake"\n'
    sources.write_sdist(
        pypi, "flash-attn", "2.5.0", tripwire_files | {"pyproject.toml": build_system, "a.cu": ""}, requires=["numpy<2"]
    )
    sources.write_sdist(pypi, "either", "79.0", tripwire_files)
    addon = "addons: [{name: Speed, version: 1, pip_requirements: [speed, either], pip_build_requirements: [psutil]}]"
    module = "Speed/1-PyTorch-2.2.0-rocm-5.6"
    write_matrix("gfx_targets: [gfx90a]", addons=addon)
    maintainer.run("lock")
    assert read_locked_versions(maintainer, module) == {
        "either": "80.0",
        "flash-attn": "2.5.0",
        "numpy": "1.26.4",
        "speed": "1.0",
    }
    maintainer.run("generate")
    easyconfig = maintainer.read_addon(module.replace("/", "-"))
    assert set(get_wheel_versions(easyconfig["pip_build_wheels"]["x86_64"])) == {
        "cmake",
        "ninja",
        "psutil",
        "setuptools",
        "wheel",
    }
    assert easyconfig["gfx_targets"] == maintainer.read_easyconfig("2.2.0-rocm-5.6")["gfx_targets"] == ["gfx90a"]
    assert "compiles flash-attn, speed" in maintainer.run("list").out
    assert "against its torch, for gfx90a\n      flash-attn\n" in maintainer.run("explain", module).out

    write_matrix(addons=addon.replace("pip_build", "pip_compile: [Either], pip_build"))
    assert "its pip_compile changed" in maintainer.run("lock", "--check", status=1).out
    maintainer.run("lock")
    assert read_locked_versions(maintainer, module)["either"] == "79.0" and not (tmp_path / "ran").exists()
    for name, cause in ("numpy", "no index has its sdist"), ("either", "nothing in 'pip_requirements' needs"):
        write_matrix(addons=f"addons: [{{name: Speed, version: 1, pip_requirements: [numpy], pip_compile: [{name}]}}]")
        assert cause in maintainer.run("lock", status=2).err


@pytest.mark.parametrize(
    ("cuda", "has_nvcc", "expected"), [("13.0", False, "13.0.2"), ("13.0", True, None), ("12.6", False, None)]
)
def test_an_image_without_nvcc_gets_the_one_of_its_torch(maintainer, indexes, image, cuda, has_nvcc, expected):
    pypi = indexes[1]
    image.python, image.has_nvcc = "3.12.1", has_nvcc
    for name, version in ("cuda_toolkit", "13.0.2"), ("cuda_toolkit", "13.2.0"), ("setuptools", "80"), ("wheel", "1"):
        wheels.write_wheel(pypi.directory, name, version)
    sources.write_sdist(pypi.directory, "kernels", "1.0", {"a.cu": ""})
    base = (
        f"pytorch: 2.13.0, accelerator: cuda/{cuda}, sources: a.sif, image_dirs: /a, pip_index_url: '{pypi.index_url}'"
    )
    maintainer.write_matrix(f"builds: [{{{base}}}]\naddons: [{{name: K, version: 1, pip_requirements: [kernels]}}]")
    maintainer.run("lock")
    maintainer.run("generate")
    build_wheels = maintainer.read_addon(f"K-1-PyTorch-2.13.0-cuda-{cuda}")["pip_build_wheels"]["x86_64"]
    assert get_wheel_versions(build_wheels).get("cuda-toolkit") == expected


def test_torch_pins_are_kept_and_sdists_are_in_build_order(maintainer, write_matrix, indexes, image):
    pypi = indexes[1].directory
    image.packages = {
        "torch": {"version": "2.2.0", "requires": ["blas==13.1"]},
        "blas": {"version": "13.1", "requires": []},
    }
    for name, version, requirements in ("blas", "14.0", []), ("cupy", "1.0", ["blas"]), ("cupy", "2.0", ["blas>=14"]):
        wheels.write_wheel(pypi, name, version, requires=requirements)
    build_system = '[build-system]\nrequires = [{}]\nbuild-backend = "own"\n'
    sources.write_sdist(pypi, "alpha", "1.0", {"pyproject.toml": build_system.format('"zeta"')}, requires=["zeta"])
    sources.write_sdist(pypi, "zeta", "1.0", {"pyproject.toml": build_system.format("")})
    sources.write_sdist(pypi, "young", "0.1b0", {})
    wheels.write_wheel(pypi, "young", "0.5b0")
    write_matrix("pip_requirements: [cupy, alpha, young]")
    maintainer.run("lock")
    assert list(read_locked_versions(maintainer).items()) == [
        ("cupy", "1.0"),
        ("young", "0.5b0"),
        ("zeta", "1.0"),
        ("alpha", "1.0"),
    ]


@pytest.mark.parametrize(
    ("abi", "expected"),
    [
        ("cp314t", ["both-1.0-cp314-cp314t", "newer-1.0-cp314-cp314t"]),
        ("cp314", ["both-1.0-cp314-cp314", "newer-3.0-cp39-abi3"]),
    ],
)
def test_wheels_match_the_interpreters_abi(maintainer, write_matrix, indexes, image, abi, expected):
    image.python, image.abi = "3.14.1", abi
    for file in (
        *(f"both-1.0-{tag}" for tag in ("cp314-cp314", "cp314-cp314t", "cp39-abi3")),
        *("newer-1.0-cp314-cp314t", "newer-2.0-cp314-cp314", "newer-3.0-cp39-abi3"),
    ):
        wheel = wheels.write_wheel(indexes[1].directory, *file.split("-")[:2])
        wheel.rename(wheel.with_name(f"{file}-manylinux_2_28_x86_64.whl"))
    write_matrix("pip_requirements: [both, newer]")
    maintainer.run("lock")
    assert [
        url.rpartition("/")[2].partition("-manylinux")[0] for url in read_locked_wheels(maintainer)["x86_64"]
    ] == expected


def test_the_probe_reports_the_interpreters_abi(tmp_path):
    static_files.copy_probe(tmp_path)
    run([sys.executable, tmp_path / "contents.py", tmp_path / "contents.json"])
    assert ImageContents(**json.loads((tmp_path / "contents.json").read_text())).abi == next(tags.sys_tags()).abi


def test_a_name_that_pips_extra_index_also_has_is_not_locked(maintainer, indexes, image, monkeypatch):
    private, public = indexes
    wheels.write_wheel(private.directory, "internal", "1.0")
    wheels.write_wheel(public.directory, "internal", "99.0")
    monkeypatch.setenv("PIP_INDEX_URL", public.index_url)
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", private.index_url)
    cell = "pytorch: 2.2.0, accelerator: rocm/5.6, sources: base.sif, image_dirs: /images"
    maintainer.write_matrix(f"builds: [{{{cell}, pip_requirements: [internal]}}]")
    assert "has another internal than its index-url" in maintainer.run("lock", status=2).err
    maintainer.write_matrix(f"builds: [{{{cell}, pip_requirements: [numpy]}}]")
    maintainer.run("lock")
    assert read_locked_versions(maintainer) == {"numpy": "2.1.0"}
