"""Each installation method of the plugin, from outside the checkout, with plain `eb`."""

import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support import REPO, UNPRIVILEGED, WORK, build_once, get_clean_environment, images, install_tool, pypi, run
from support.sites import ALL_CHECKS

pytestmark = pytest.mark.slow
PINNED = get_clean_environment() | {"PIP_CONSTRAINT": str(pypi.PINS)}
EASYBUILD_4_VENV = WORK / "venv-4.9.4"


@pytest.fixture(scope="session")
def dist_directory(shared):
    """A directory with a git repository of the working tree, and a wheel built from its sdist."""

    def build_wheel(directory):
        names = run(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=REPO).stdout.split(
            "\0"
        )
        for name in filter(lambda name: (REPO / name).is_file(), names):
            (directory / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, directory / "repository" / name)
        commit = "git init -q && git add -A && git -c user.name=test -c user.email=test@localhost commit -qm test"
        run(["bash", "-c", commit], cwd=directory / "repository")
        run([sys.executable, "-m", "build", "--outdir", directory, directory / "repository"], env=PINNED)

    return build_once(shared / "built", build_wheel)


def create_easybuild_venv(site, directory):
    """Create a venv with a copy of EasyBuild, to avoid a slow download, and without the plugin. Return its pip."""
    run([sys.executable, "-m", "venv", "--without-pip", directory])
    packages = sysconfig.get_path("purelib", vars={"base": directory})
    shutil.copytree(
        sysconfig.get_path("purelib"), packages, ignore=shutil.ignore_patterns("*ebtorch*", "mypy*"), dirs_exist_ok=True
    )
    shutil.copytree(Path(sys.prefix, "easybuild/scripts"), directory / "easybuild/scripts")
    for program in "eb", "py-spy":
        shutil.copy(shutil.which(program), directory / "bin")
    site.env["PATH"] = site.env["PATH"].replace(sysconfig.get_path("scripts"), str(directory / "bin"))
    return [directory / "bin/python", "-m", "pip", "-q"]


def install_in_prefix(prefix, dist_directory):
    """Without --ignore-installed, pip would first uninstall the ebtorch that the other tests use."""
    run(
        [
            "pip",
            "-q",
            "install",
            "--no-deps",
            "--ignore-installed",
            "--prefix",
            prefix,
            next(dist_directory.glob("*.whl")),
        ]
    )


def install_and_train(site, tmp_path, *arguments):
    matrix = f"format: 1\nbuilds:\n- {{pytorch: 2.13.0, accelerator: cpu, sources: {images.REAL.name}, "
    (site.path / "matrix.yaml").write_text(matrix + f"image_dirs: [{WORK}], copy_image: false}}\n")
    run(["ebtorch", "generate", "--matrix", "matrix.yaml", "--output", "."], cwd=site.path, env=site.env)
    site.eb("PyTorch-2.13.0-cpu.eb", *arguments)
    lines = site.create_user(tmp_path / "home").get_output_lines("python $CONTAINERROOT/examples/train.py")
    assert float(lines[-1].split()[-1]) < float(lines[1].split()[-1]) / 100


def test_the_wheel_overwrites_nothing_of_easybuilds(dist_directory):
    names = zipfile.ZipFile(next(dist_directory.glob("*.whl"))).namelist()
    assert "easybuild/easyblocks/generic/pytorchcontainer.py" in names
    assert [
        name for name in names if Path(sysconfig.get_path("purelib"), name).is_file() and "dist-info" not in name
    ] == []


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_pip_install_and_uninstall(dist_directory, site, tmp_path, source):
    pip = create_easybuild_venv(site, tmp_path / "venv")
    run(
        [
            *pip,
            "install",
            next(dist_directory.glob("*.whl")) if source == "wheel" else f"git+file://{dist_directory}/repository",
        ]
    )
    assert "no ignored errors" in site.eb("PyTorch-2.2.0-rocm.eb", "-x", cwd="/").output
    install_and_train(site, tmp_path)
    assert "PyTorchContainer" in site.eb("--list-easyblocks").stdout
    run([*pip, "uninstall", "-y", "ebtorch"])
    listing = site.eb("--list-easyblocks").stdout
    assert "PyTorchContainer" not in listing and "ConfigureMake" in listing


def test_the_wheel_works_on_the_oldest_python_that_easybuild_may_have(dist_directory, site, tmp_path):
    install_tool("need_conda_package python=3.9")
    venv = tmp_path / "venv"
    run([WORK / "python-3.9/bin/python", "-m", "venv", venv])
    install = [venv / "bin/pip", "-q", "install", "--no-compile", next(dist_directory.glob("*.whl"))]
    run([*install, "easybuild-framework==5.4.1", "easybuild-easyblocks==5.4.1"], env=PINNED)
    site.env["PATH"] = site.env["PATH"].replace(sysconfig.get_path("scripts"), str(venv / "bin"))
    site.env |= ALL_CHECKS
    assert "version: 3.9." in site.eb("--show-system-info").stdout
    install_and_train(site, tmp_path)
    code = "import ebtorch, importlib, pkgutil\n"
    code += "for module in pkgutil.walk_packages(ebtorch.__path__, 'ebtorch.'): importlib.import_module(module.name)"
    run([venv / "bin/python", "-c", code], cwd=tmp_path)


def test_the_images_wheels_are_pinned_for_the_images_python():
    """The pins have another NumPy for the Python that runs the tests."""
    (pin,) = re.findall(r"(?m)^numpy==(\S+) ; python_full_version == '3.11.\*'", pypi.PINS.read_text())
    assert list((WORK / "wheels").glob(f"numpy-{pin}-cp311-*.whl"))


def test_prefix_install_beside_easybuild_4(dist_directory, site, tmp_path):
    prefix = tmp_path / "prefix"
    install_in_prefix(prefix, dist_directory)
    run(["chmod", "-R", "a-w", prefix])
    site.env |= {
        "PATH": f"{EASYBUILD_4_VENV}/bin:{site.env['PATH']}",
        "PYTHONPATH": str(next(prefix.glob("lib/*/site-packages"))),
    }
    assert "EasyBuild 4.9.4" in site.eb("--version").stdout
    assert "no ignored errors" in site.eb("PyTorch-2.2.0-rocm.eb", "-x", cwd="/").output
    site.install("conda", modextrapaths={"EXTRA": "examples"})
    site.eb(site.write_easyconfig("conda", modextrapaths={"EXTRA": "examples"}), "--rebuild", prefix=UNPRIVILEGED)
    user = site.create_user(tmp_path / "home")
    assert user.get_output_lines("torchrun; echo $EXTRA ${LD_LIBRARY_PATH:-no}", env={"LD_LIBRARY_PATH": ""}) == [
        f"2.2.0+rocm5.6 {site.root}/bin/python",
        f"{site.root}/examples no",
    ]


def test_the_first_easybuild_5(dist_directory, site, tmp_path):
    venv, prefix = WORK / "venv-5.0.0", tmp_path / "prefix"
    install_in_prefix(prefix, dist_directory)
    site.env |= {"PATH": f"{venv}/bin:{site.env['PATH']}", "PYTHONPATH": str(next(prefix.glob("lib/*/site-packages")))}
    assert "EasyBuild 5.0.0" in site.eb("--version").stdout
    site.install(copy_image=False, modextrapaths={"EXTRA": "examples"})
    assert site.create_user(tmp_path / "home").get_output_lines("torchrun; echo $EXTRA") == [
        f"2.13.0+cpu {site.root}/bin/python",
        f"{site.root}/examples",
    ]


def test_include_easyblocks_from_a_checkout(site, tmp_path):
    create_easybuild_venv(site, tmp_path / "venv")
    site.install("system", f"--include-easyblocks={REPO}/easyblocks/*.py", copy_image=False)
    assert site.create_user(tmp_path / "home").get_output_lines("torchrun") == [f"2.13.0+cpu {site.root}/bin/python"]
