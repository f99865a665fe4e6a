"""Sdists in add-ons, with a stub torch. test_compilers.py compiles against the real one."""

import os
import shutil
import struct
from importlib import metadata

import pytest
from easybuild.easyblocks.generic._ebtorch.diagnostics import shared_libraries
from easybuild.easyblocks.generic._ebtorch.install.packages import compiling, layer, module_environment
from easybuild.easyblocks.generic._ebtorch.model import gpu_support
from easybuild.easyblocks.generic._ebtorch.startup import torch_compatibility

from support import OFFLINE, images, index, native, native_stack, run, sources, wheels
from support.sites import Site

PRINT_BUILD_INFO = "module load Built; python -c 'import built; print(built.torch, *built.seen.values(), built.token)'"


def make_fatbin(*entries):
    """Return a fatbin, NVIDIA's container of device code. A long test compares the parser with cuobjdump."""
    body = b"".join(struct.pack("<H2xIQ12xI32x", kind, 64, 8, target) + b"codecode" for kind, target in entries)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def build_library(path, *, undefined_symbol="", data=b""):
    """Build a shared library that is linked to a libc10.so in the same directory."""
    gcc = ["gcc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-o"]
    run([*gcc, path.with_name("libc10.so")], input="")
    code = f"const char data[] = {{{', '.join(map(str, data or [0]))}}};"
    code += f"extern int {undefined_symbol}; int *use = &{undefined_symbol};" if undefined_symbol else ""
    run([*gcc, path, f"-L{path.parent}", "-lc10"], input=code)
    return path


def test_device_code_is_read(tmp_path):
    data = make_fatbin((2, 80), (1, 90)) + make_fatbin((2, 80)) + b"hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-"
    assert shared_libraries.list_gpu_targets(str(build_library(tmp_path / "a.so", data=data))) == [
        "compute_90",
        "gfx90a",
        "sm_80",
    ]
    supported = [
        gpu for gpu in ("7.5", "8.6", "9.0a", "12.0+PTX") if gpu_support.supports_gpu(["sm_80", "compute_90"], gpu)
    ]
    assert supported == ["8.6", "9.0a", "12.0+PTX"]


@pytest.mark.parametrize(
    ("parallel", "megabytes", "on_gpu", "jobs"),
    [(4, 512000, True, 4), (128, 64000, True, 8), (128, 64000, False, 21), (2, 1000, False, 1)],
)
def test_jobs_respect_cores_and_memory(parallel, megabytes, on_gpu, jobs):
    assert compiling.compute_job_count(parallel, megabytes, on_gpu=on_gpu) == jobs


@pytest.mark.parametrize("damage", ["altered", "truncated", "no checksum", "empty checksum", None])
def test_a_cached_wheel_must_match_its_checksum(tmp_path, damage):
    wheel = wheels.write_wheel(tmp_path, "built", "1.0")
    compiling.store_wheel(wheel, tmp_path / "cache")
    cached, checksum = sorted((tmp_path / "cache").iterdir())
    match damage:
        case "altered":
            wheels.write_wheel(cached.parent, "built", "1.0", code="altered = True")
        case "truncated":
            cached.write_bytes(wheel.read_bytes()[:-1])
        case "no checksum":
            checksum.unlink()
        case "empty checksum":
            checksum.write_text("")
    copy = tmp_path / "copy.whl"
    assert compiling.copy_verified_wheel(cached, copy) == copy.exists() == (damage is None)


def test_a_native_build_gets_only_the_variables_of_its_modules():
    def select_for_tree(tree, run_directory):
        shell = {"TORCH_CUDA_ARCH_LIST": "7.0", "CC": "gcc", "PATH": "/home/me/bin:/usr/bin", "CPATH": "/home/me"}
        current = shell | {"EBROOTGCC": f"{tree}/GCC", "EBVERSIONGCC": "12", "SET_BY_MODULE": "1", "_LMFILES_": tree}
        current["PATH"] = f"{run_directory}/tmp{len(tree)}/wrappers:{tree}/GCC/bin:{shell['PATH']}"
        return module_environment.select_variables(current, shell, set_by_eb=["CC"])

    selected = select_for_tree("/apps", "/tmp/eb-1")
    assert selected == {
        "CC": "gcc",
        "EBROOTGCC": "/apps/GCC",
        "EBVERSIONGCC": "12",
        "SET_BY_MODULE": "1",
        "PATH": "/tmp/eb-1/tmp5/wrappers:/apps/GCC/bin:/usr/local/bin:/usr/bin:/bin",
    }
    key = module_environment.replace_locations(selected, "/tmp/eb-1")
    assert key == module_environment.replace_locations(select_for_tree("/other/apps", "/tmp/eb-2"), "/tmp/eb-2")
    assert key != module_environment.replace_locations(selected | {"SET_BY_MODULE": "2"}, "/tmp/eb-1")


def test_devices_and_pipes_are_not_bound(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    paths = ["/dev/null", "/dev/stdin", "/proc/self/environ", f"{tmp_path}/pipe", f"{tmp_path}/absent", str(tmp_path)]
    assert list(filter(layer.is_bindable, paths)) == [str(tmp_path)]


@pytest.mark.parametrize(
    ("version", "torch", "expected"),
    [
        ("2.8.3+cu12torch2.11cxx11abiTRUE", "2.13.0+cu128", "torch 2.11"),
        ("2.8.3+cu12torch2.1cxx11abiTRUE", "2.13.0", "torch 2.1"),
        ("2.8.3+cu12torch2.13cxx11abiTRUE", "2.13.1+cu128", None),
        ("2.8.3+cu12torch2.13cxx11abiTRUE", "2.13.0+cu130", "cu12"),
        ("2.8.3+torch2.11.0.cu128", "2.13.0+cu128", "torch 2.11"),
        ("2.8.3+torch2.13.0cu128", "2.13.0+rocm7.0", "cu128"),
        ("2.8.3+cu125torch2.4", "2.4.0a0+f70bd71a48.nv24.6", None),
        ("2.1.2+pt21cpu", "2.13.0+cpu", "torch 2.1"),
        ("2.1.2+pt213cu128", "2.13.0+cu126", None),
        ("2.1.2+git1a2b3c", "2.13.0+cpu", None),
    ],
)
def test_a_version_label_names_the_torch_build(tmp_path, version, torch, expected):
    paths = wheels.write_wheel(tmp_path, "extension", version), wheels.write_wheel(tmp_path, "torch", torch)
    reason = torch_compatibility.describe_build_mismatch(
        *(next(metadata.distributions(path=[str(path)])) for path in paths)
    )
    assert f"is built for {expected}," in reason if expected else not reason


@pytest.mark.slow
def test_locked_sdist_is_built_once_per_torch_gpus_and_environment(site, tmp_path):
    directory = tmp_path / "index"
    sources.add_build_tools(directory)
    wheels.write_stub_torch(directory, "2.16.0", cuda="13.2")
    isolation_check = "assert 'STRAY' not in os.environ and not os.path.exists(os.path.expanduser('~/ebtorch.yaml'))"
    sources.write_recording_sdist(directory, "built", build_requires=["torch"], extra_code=isolation_check)
    image = images.get_sif("venv")
    base = f"pytorch: 2.4.0, accelerator: cuda/12.5, versionsuffix: '', sources: venv.sif, image_dirs: {image.parent}"
    base += ", copy_image: false, cuda_compute_capabilities: [8.0, 9.0]"
    with index.serve_directory(directory) as server:
        addon = f"name: Built, version: 1, pip_requirements: [built], pip_index_url: '{server.url}/simple'"
        (path,) = site.generate_from_matrix(
            f"builds: [{{{base}}}]", f"addons: [{{{addon}, pip_env: {{FLAVOUR: one}}}}]"
        )
        site.eb("--fetch", path)
    unrelated_env = {"STRAY": "1", "PYTORCH_ROCM_ARCH": "gfx90a", "PIP_TARGET": str(tmp_path / "stray")}
    site.eb(path, "--robot=easyconfigs", "--parallel=1", prefix=OFFLINE, env=unrelated_env)
    first = site.create_user(tmp_path / "home").get_output_lines(PRINT_BUILD_INFO)[0].split()
    assert first[:-1] == [images.TORCH["venv"]["version"], "8.0;9.0", "None", "1", "one"]

    second = Site(tmp_path / "second")
    options = [f"--robot={path.parent}", f"--sourcepath={site.path}/sources"]
    assert "as it was compiled before" in second.eb(path, *options, prefix=OFFLINE).output
    assert second.create_user(tmp_path / "home").get_output_lines(PRINT_BUILD_INFO)[0].split() == first
    (cached,) = site.path.glob("sources/b/Built/built/*/*.whl")
    cached.write_bytes(cached.read_bytes()[:100])
    output = second.eb(path, *options, "--rebuild", prefix=OFFLINE).output
    assert "does not match the SHA-256" in output and "compiling built" in output
    assert compiling.copy_verified_wheel(cached, tmp_path / "copy.whl")
    second.eb(path, *options, "--rebuild", "--cuda-compute-capabilities=10.0", prefix=OFFLINE)
    assert second.create_user(tmp_path / "home").get_output_lines(PRINT_BUILD_INFO)[0].split()[1] == "10.0"


@pytest.mark.slow
@pytest.mark.long
def test_a_native_build_ignores_the_maintainers_shell_and_is_reused(tmp_path):
    site = native.NativeSite(tmp_path / "site")
    site.env |= {"TORCH_CUDA_ARCH_LIST": "7.0", "FLAVOUR": "stray"}
    native_stack.install_stack(site, container=False)
    build_info = site.create_user(tmp_path / "home").get_output_lines(PRINT_BUILD_INFO, load=False)[0].split()
    assert build_info[:3] == ["2.13.0+cpu", "None", "None"] and build_info[4] == "None"
    (easyconfig,) = site.path.glob("easyconfigs/Built-*.eb")
    env = {"FLAVOUR": "another", "PATH": f"{tmp_path}/stray:{site.env['PATH']}"}
    result = site.eb(easyconfig, "--rebuild", "--robot-paths=easyconfigs:", prefix=OFFLINE, env=env)
    assert "as it was compiled before" in result.output


@pytest.mark.slow
def test_unlocked_addon_is_compatible_with_torch_and_its_libraries_are_checked(site, tmp_path):
    site.install("conda", gfx_targets=["gfx90a", "gfx942"], copy_image=False)
    directory, dependencies = site.path / "wheels", [("PyTorch", "2.2.0")]
    wheels.write_stub_torch(directory, "2.16.0")
    for version, torch in ("0.17.0", "2.2.0"), ("0.31.0", "2.16.0"):
        wheels.write_wheel(directory, "torchvision", version, requires=[f"torch=={torch}"])
    # The newest is not for this image's Python 3.8.
    native.download_files(directory, {"setuptools": "setuptools-75.3.2-py3-none-any.whl"})
    sources.write_recording_sdist(
        directory, "built", build_requires=["setuptools", "torch"], extra_code="open(os.devnull, 'w').write('x')"
    )
    wheels.write_wheel(directory, "built", "1.0")
    site.eb(
        site.write_addon("Built", ["built", "torchvision"], dependencies, pip_compile=["built"]),
        env={"PIP_CONFIG_FILE": "/dev/null"},
    )
    user = site.create_user(tmp_path / "home")
    assert user.get_output_lines(PRINT_BUILD_INFO)[0].startswith("2.2.0+rocm5.6 None gfx90a;gfx942 ")
    assert user.get_output_lines("module load Built; python -c 'import torchvision as it; print(it.__version__)'") == [
        "0.17.0"
    ]

    old = build_library(tmp_path / "old.so", undefined_symbol="_ZN3c104goneE", data=b"hip-amdgcn-amd-amdhsa--gfx90a ")
    extra_files = {f"incompatible/{path.name}": path.read_bytes() for path in (old, old.with_name("libc10.so"))}
    extra_files["incompatible-1.0.dist-info/WHEEL"] = (
        "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-linux_x86_64\n"
    )
    wheel = wheels.write_wheel(directory, "incompatible", "1.0", extra_files=extra_files)
    message = site.eb_expecting_failure(site.write_addon("Incompatible", ["incompatible"], dependencies))
    assert "does not load against this torch" in message and "undefined symbol: _ZN3c104goneE" in message
    assert "old.so of incompatible has no code for gfx942, only for gfx90a" in message
    shutil.copy(wheel, user.home)
    message = user.run_expecting_failure(f"pip -q install {wheel.name}; pytorch-doctor")
    assert (
        "incompatible 1.0 was compiled for another torch" in message
        and "--no-binary incompatible PATH-OF-ITS-SOURCE'" in message
    )
