"""pip layers and conda layers."""

import hashlib
import io
import json
import os
import shutil
import tarfile
import zipfile

import pytest

from support import OFFLINE, UNPRIVILEGED, WORK, images, run, sources, wheels

pytestmark = pytest.mark.slow
REAL_TORCH = "python -c 'import torch; print(torch.__version__, torch.arange(5).sum(), torch.__file__.split(\"/\")[1])'"
PATCH = """--- a/extra/late.py
+++ b/extra/late.py
@@ -1 +1 @@
-VALUE = 'late'
+VALUE = 'patched'
"""
# A build backend that needs nothing from an index, and takes its version from a build variable.
BACKEND = """
import os, pathlib
from wheels import write_wheel

def build_wheel(directory, *_, **__):
    return write_wheel(pathlib.Path(directory), "fromgit", os.environ["FROMGIT_VERSION"]).name
"""


def count_files(root):
    return sum(len(files) for _, _, files in os.walk(root))


@pytest.fixture
def wheel_directory(tmp_path):
    return tmp_path / "wheels"


@pytest.mark.long
def test_real_torch_on_a_base_image(site, tmp_path):
    site.install(
        "bare", pip_requirements=["torch==2.13.0", "numpy"], pip_wheel_dir=str(WORK / "wheels"), copy_image=False
    )
    user = site.create_user(tmp_path / "home")
    wheels.write_wheel(user.home / "wheels", "extra", "1.0", requires=["numpy"])
    script = f"""
        {REAL_TORCH}; singularity_exec $SIF {REAL_TORCH}; EBTORCH_MOUNT=shared {REAL_TORCH}
        python -m venv --system-site-packages v; . v/bin/activate; pip -q install extra; {REAL_TORCH}
        start-shell -c 'ls /ebtorch-layer/env/lib/*/site-packages/torch/__pycache__/version.*[0-9].pyc | wc -l'
    """
    assert user.get_output_lines(script) == ["2.13.0+cpu tensor(10) ebtorch-layer"] * 4 + ["1"]
    assert {"torchrun", "f2py"} <= set(site.manifest["commands"])
    assert count_files(site.revision) < 1000


def test_a_patched_layer_on_a_venv_that_is_not_on_path(site, wheel_directory, tmp_path):
    layout = "venv"
    wheels.write_wheel(wheel_directory, "extra", "1.0", requires=["torch", "numpy>=2"], scripts=["extra-tool"])
    wheels.write_wheel(wheel_directory, "numpy", "2.0")
    (site.path / "fix.patch").write_text(PATCH)
    requirements = ["extra", "absent; python_version < '3'"]
    site.install(
        layout,
        pip_requirements=requirements,
        pip_wheel_dir=str(wheel_directory),
        patches=["fix.patch"],
        copy_image=False,
    )
    code = "import extra.late, numpy, torch; print(extra.late.VALUE, numpy.__version__, torch.__version__)"
    assert site.create_user(tmp_path / "home").get_output_lines(f"python -c '{code}'; extra-tool; torchrun") == [
        f"patched 2.0 {images.TORCH[layout]['version']}",
        f"1.0 {site.root}/bin/python",
        f"{images.TORCH[layout]['version']} {site.root}/bin/python",
    ]
    assert (site.root / "requirements.txt").read_text().split() == ["extra==1.0", "numpy==2.0"]
    # The runtime has no warning for a user who may not write to the layer.
    (site.root / "layer.sqsh").chmod(0o444)
    result = site.create_user(tmp_path / "home").sh("singularity exec $SIF extra-tool", prefix=UNPRIVILEGED)
    assert result.stdout.startswith("1.0 ") and "WARNING" not in result.stderr


def test_replacing_the_images_torch_names_the_requiring_package(site, wheel_directory):
    wheels.write_stub_torch(wheel_directory, "2.9.0", cuda="12.8")
    wheels.write_wheel(wheel_directory, "modest", "1.0", requires=["torch", "greedy"])
    wheels.write_wheel(wheel_directory, "greedy", "1.0", requires=["torch>=2.9"])
    message = site.eb_expecting_failure(
        site.write_easyconfig("conda", pip_requirements=["modest"], pip_wheel_dir=str(wheel_directory))
    )
    assert "depends on torch>=2.9" in message


def test_hashes_index_and_no_deps_in_a_file_saved_on_windows(site, tmp_path, unbound_directory):
    index = unbound_directory
    wheel = wheels.write_wheel(
        index / "extra", "extra", "1.0", requires=["absent"], scripts=[f"tool{n}" for n in range(800)]
    )
    (index / "extra/index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    values = {"pip_requirements_file": "requirements.txt", "pip_index_url": f"file://{index}", "pip_no_deps": True}
    site.env["PIP_EXTRA_INDEX_URL"] = ""

    def write_hashed_requirement(digest):
        text = f"\ufeff# pinned\r\n\r\nExtra==1.0 \\\r\n    --hash=sha256:{digest}\r\n"
        (site.path / "requirements.txt").write_bytes(text.encode())
        return site.write_easyconfig(**values)

    assert "DO NOT MATCH THE HASHES" in site.eb_expecting_failure(write_hashed_requirement("0" * 64))
    assert (
        "through start-shell only"
        in site.eb(write_hashed_requirement(run(["sha256sum", wheel]).stdout.split()[0])).output
    )
    assert len(site.manifest["commands"]) == 600
    assert count_files(site.revision) < 1000
    assert site.create_user(tmp_path / "home").get_output_lines("start-shell -c tool99")[0].startswith("1.0 ")


def test_a_git_requirement_is_built_and_recorded_for_another_install(site, unbound_directory, tmp_path):
    shutil.copy(wheels.__file__, unbound_directory)
    (unbound_directory / "backend.py").write_text(BACKEND)
    (unbound_directory / "pyproject.toml").write_text(
        '[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]\n'
    )
    commit = (
        "git init -q && git add -A && git -c user.name=t -c user.email=t@localhost commit -qm t && git rev-parse HEAD"
    )
    revision = run(["bash", "-c", commit], cwd=unbound_directory).stdout.strip()
    common = {"pip_env": {"FROMGIT_VERSION": "4.2"}, "pip_wheel_dir": str(tmp_path), "copy_image": False}
    site.install(pip_requirements=[f"fromgit @ git+file://localhost{unbound_directory}"], **common)
    recorded = shutil.copy(site.root / "requirements.txt", site.path)
    assert (
        site.path / "requirements.txt"
    ).read_text() == f"fromgit @ git+file://localhost{unbound_directory}@{revision}\n"
    site.install("system", "--rebuild", pip_requirements_file=os.path.basename(recorded), **common)
    assert site.create_user(tmp_path / "home").get_output_lines(
        "python -c 'import fromgit; print(fromgit.__version__)'"
    ) == ["4.2"]


def get_image_python_version():
    return os.readlink(images.BASE / "usr/bin/python3").removeprefix("python")


def install_with_conda(site, wheel_directory):
    text = f"""\ufeffname: mine
channels:
  - conda-forge
dependencies:
  - python={get_image_python_version()}
  - pip=26.2.1
  - libstdcxx=16.2.0
  - pip:
    - torch==2.13.0
    - numpy
variables:
  FROM_THE_FILE: $(id) 3.10
"""
    (site.path / "environment.yml").write_bytes(text.replace("\n", "\r\n").encode())
    site.install("bare", conda_env="environment.yml", pip_wheel_dir=str(wheel_directory), copy_image=False)


@pytest.mark.long
def test_real_torch_in_a_conda_layer(site, tmp_path):
    install_with_conda(site, WORK / "wheels")
    user = site.create_user(tmp_path / "home")
    assert user.get_output_lines(REAL_TORCH) == ["2.13.0+cpu tensor(10) ebtorch-layer"]
    # torch would load the image's older C++ library, which conda's packages and compilers cannot work with.
    maps = user.python("import torch; print(open('/proc/self/maps').read())").stdout
    assert {path.split("/")[1] for path in maps.split() if "libstdc++" in path} == {"ebtorch-layer"}


def test_a_conda_layer(site, wheel_directory, tmp_path):
    wheels.write_stub_torch(wheel_directory, "2.13.0+cpu")
    wheels.write_wheel(wheel_directory, "numpy", "2.0")
    install_with_conda(site, wheel_directory)
    print_torch_prefix = "python -c 'import torch; print(torch.__file__.split(\"/\")[1])'"
    script = f"""
        {print_torch_prefix}; python -m venv --without-pip --system-site-packages v; v/bin/{print_torch_prefix}
        start-shell -c 'echo $CONDA_PREFIX'
    """
    assert site.create_user(tmp_path / "home").get_output_lines(script) == [
        "ebtorch-layer",
        "ebtorch-layer",
        "/ebtorch-layer/env",
    ]
    recorded = (site.root / "environment.yml").read_text()
    assert site.create_user(tmp_path / "home").get_output_lines("start-shell -c 'echo $FROM_THE_FILE'") == [
        "$(id) 3.10"
    ]
    assert "FROM_THE_FILE" in recorded
    assert "/ebtorch-layer" not in recorded and "name:" not in recorded
    assert f"- python={get_image_python_version()}." in recorded and "torch==2.13.0+cpu" in recorded
    assert "torchrun" in site.manifest["commands"] and count_files(site.revision) < 1000
    user = site.create_user(tmp_path / "home")
    with user.start_python("import os; print(os.getpid()); input()") as program:
        assert "<module> (<string>:1)" in user.sh(f"py-spy dump --pid {program.stdout.readline()}").stdout
        program.stdin.write("\n")


def test_the_pip_section_builds_against_condas_torch(site, wheel_directory, tmp_path):
    """A local channel has the stub for torch, with an activation script. pip's directory has a newer torch."""
    python = get_image_python_version()
    with zipfile.ZipFile(wheels.write_stub_torch(tmp_path, "2.13.0+cpu")) as wheel:
        files = {f"lib/python{python}/site-packages/{name}": wheel.read(name) for name in wheel.namelist()}
    files["etc/conda/activate.d/torch.sh"] = b"export SET_BY_ACTIVATION=yes\n"
    channel = write_conda_channel(site.path / "channel", "stub-torch", files)
    wheels.write_stub_torch(wheel_directory, "2.16.0")
    for version, torch in ("0.28.0", "2.13.0"), ("0.31.0", "2.16.0"):
        wheels.write_wheel(wheel_directory, "torchvision", version, requires=[f"torch=={torch}"])
    code = f"import os; assert os.environ['SET_BY_ACTIVATION'] == 'yes'\n{sources.RECORD_TORCH}"
    sources.write_backend_sdist(wheel_directory, "built", build_requires=["torch"], code=code)
    dependencies = f"  - python={python}\n  - stub-torch\n  - pip: [built, torchvision]\n"
    (site.path / "environment.yml").write_text(f"channels: [{channel}, conda-forge]\ndependencies:\n{dependencies}")
    site.install("bare", conda_env="environment.yml", pip_wheel_dir=str(wheel_directory), copy_image=False)
    show = "python -c 'import built, torch, torchvision; print(torch.__version__, torchvision.__version__)'"
    assert site.create_user(tmp_path / "home").get_output_lines(show) == ["2.13.0+cpu", "2.13.0+cpu 0.28.0"]


def write_conda_channel(directory, name, files):
    """Write a channel with one package, and return its URL."""
    package_record = {"name": name, "version": "1", "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
    paths = [{"_path": path, "path_type": "hardlink", "size_in_bytes": len(data)} for path, data in files.items()]
    info = {"index.json": json.dumps(package_record), "paths.json": json.dumps({"paths": paths, "paths_version": 1})}
    package = directory / f"noarch/{name}-1-0.tar.bz2"
    package.parent.mkdir(parents=True)
    with tarfile.open(package, "w:bz2") as archive:
        for path, data in (files | {f"info/{file}": text.encode() for file, text in info.items()}).items():
            entry = tarfile.TarInfo(path)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    package_record |= {"size": package.stat().st_size, "sha256": hashlib.sha256(package.read_bytes()).hexdigest()}
    package.with_name("repodata.json").write_text(json.dumps({"packages": {package.name: package_record}}))
    return directory.as_uri()


def test_layer_builds_no_sdist_against_a_second_torch(site, wheel_directory):
    """Only the pip that fills the build environment learns that `helper` requires torch."""
    wheels.write_stub_torch(wheel_directory, "2.13.0+cpu")
    wheels.write_wheel(wheel_directory, "helper", "1.0", requires=["torch"])
    sources.write_backend_sdist(wheel_directory, "built", build_requires=["helper"])
    easyconfig = site.write_easyconfig("bare", pip_requirements=["torch", "built"], pip_wheel_dir=str(wheel_directory))
    assert "would be built against another torch" in site.eb_expecting_failure(easyconfig)


def test_a_conda_environment_that_cannot_be_read_or_solved(site):
    (site.path / "environment.yml").write_text("dependencies: [python]\n", encoding="utf-16")
    assert "Save it as UTF-8" in site.eb_expecting_failure(site.write_easyconfig("bare", conda_env="environment.yml"))
    (site.path / "environment.yml").write_text("channels: [conda-forge]\ndependencies: [python=1.0]\n")
    assert "micromamba failed while building the layer" in site.eb_expecting_failure(
        site.write_easyconfig("bare", conda_env="environment.yml")
    )


def test_the_default_compression_is_one_that_mounts(site, wheel_directory, tmp_path):
    """No kernel without lz4 is available here, so lz4 files get an invalid compression ID."""
    fake_mksquashfs = tmp_path / "bin/mksquashfs"
    fake_mksquashfs.parent.mkdir()
    fake_mksquashfs.write_text(f"""#!/bin/bash
        {shutil.which("mksquashfs")} "$@" || exit
        [[ $* != *lz4 ]] || printf X | dd of="$2" bs=1 seek=20 conv=notrunc
    """)
    fake_mksquashfs.chmod(0o755)
    site.env["PATH"] = f"{fake_mksquashfs.parent}:{site.env['PATH']}"
    wheels.write_wheel(wheel_directory, "extra", "1.0")
    layer = {"pip_requirements": ["extra"], "pip_wheel_dir": str(wheel_directory), "copy_image": False}
    assert "cannot pack or mount lz4" in site.eb_expecting_failure(site.write_easyconfig(compression="LZ4", **layer))
    site.install(**layer)
    assert "Compression zstd" in run(["unsquashfs", "-s", site.root / "layer.sqsh"]).stdout


def test_an_older_conda(site):
    """It has no `env create --yes`. An empty environment shows that it ran, and needs no download."""
    site.env["PATH"] = f"{WORK}/conda-23.1/condabin:{site.env['PATH']}"
    site.env["PATH"] = ":".join(
        directory for directory in site.env["PATH"].split(":") if not shutil.which("micromamba", path=directory)
    )
    site.env["CONDA_OFFLINE"] = "true"
    (site.path / "environment.yml").write_text("channels: [nodefaults]\ndependencies: []\n")
    assert "installs no Python" in site.eb_expecting_failure(
        site.write_easyconfig("bare", conda_env="environment.yml"), prefix=OFFLINE
    )
