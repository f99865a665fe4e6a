"""Installing a SIF with the real eb, in each of eb's modes."""

import hashlib
import os
import shutil

import pytest

from support import OFFLINE, UNPRIVILEGED, WORK, images, run
from support.sites import ENVIRONMENT_MODULES, LMOD, SHOW_ENVIRONMENT, Site

pytestmark = pytest.mark.slow
TORCH = "python -c 'import torch; print(torch.__version__)'"


def write_local_image_easyconfig(site, layout="system"):
    """An easyconfig whose image is an ordinary source, beside it."""
    shutil.copyfile(images.get_sif(layout), site.path / "image.sif")
    return site.write_easyconfig(layout, sources=["image.sif"], image_dirs=None)


def test_real_torch_trains(installed, tmp_path):
    lines = installed("real").create_user(tmp_path).get_output_lines("python $CONTAINERROOT/examples/train.py")
    losses = [float(line.split()[-1]) for line in lines[1:]]
    assert lines[0] == "torch 2.13.0+cpu on cpu"
    assert losses[-1] < losses[0] / 100


@pytest.mark.parametrize(
    ("layout", "python", "accelerator"),
    [
        ("system", "/usr/bin/python3", "cpu"),
        ("conda", f"{images.CONDA}/bin/python3", "rocm"),
        ("venv", "/opt/venv/bin/python", "cuda"),
    ],
)
def test_python_is_found_in_each_layout(installed, layout, python, accelerator):
    site = installed(layout)
    metadata = site.manifest["facts"]
    assert (metadata["python"], metadata["accelerator"]) == (python, accelerator)
    assert site.manifest["commands"] == ["torchrun", "accelerate"]
    assert list(site.revision.glob("libexec/python/_ebtorch/__pycache__/__init__.*.pyc"))
    assert not site.root.stat().st_mode & 0o222


@pytest.mark.parametrize(
    ("layout", "parameters", "expected_message"),
    [
        ("system", {"version": "2.2.0"}, "has PyTorch 2.13.0+cpu, but the easyconfig asks for 2.2.0"),
        ("system", {"accelerator": "rocm"}, "is a cpu build, but the easyconfig asks for rocm"),
        (
            "conda",
            {"accelerator_version": "6.1"},
            "built for rocm 5.6.31061-8c743ae5d, but the easyconfig asks for 6.1",
        ),
        ("venv", {"image_python": "/usr/bin/python3"}, "(/usr/bin/python3) has no torch"),
        ("system", {"image_python": "/opt/python"}, "no Python 3.8 or later at /opt/python"),
        ("system", {"host_commands": ["torchrn"]}, "host_commands names 'torchrn'"),
        ("system", {"binds": ["/scrach"]}, "binds has /scrach, which this node lacks"),
        ("system", {"patches": ["fix.patch"]}, "patches apply to a layer, and there is none"),
        ("system", {"image_uri": "docker://localhost/a"}, "Give one image"),
    ],
)
def test_mismatch_error_names_the_actual_and_expected_values(site, layout, parameters, expected_message):
    assert expected_message in site.eb_expecting_failure(site.write_easyconfig(layout, **parameters), prefix=OFFLINE)
    assert not list(site.path.glob("modules/**/*.lua")) and not list(site.path.glob("software/*/*/*"))


def test_each_mode_of_eb(site, tmp_path):
    easyconfig = write_local_image_easyconfig(site)
    output = site.eb(easyconfig, "-x").output
    assert "no ignored errors during dry run" in output
    site.eb(easyconfig, "--fetch")
    assert not list(site.path.glob("software/*/*/*"))
    assert "holds no installation" in site.eb_expecting_failure(easyconfig, "--module-only", "--force")
    site.eb(easyconfig, "--inject-checksums")
    assert hashlib.sha256(images.get_sif("system").read_bytes()).hexdigest() in easyconfig.read_text()

    site.eb(easyconfig, "--read-only-installdir")
    assert (site.path / "image.sif").stat().st_mode & 0o200
    assert sum(len(files) for _, _, files in os.walk(site.revision)) < 1000
    module = site.path / "modules/all/PyTorch/2.13.0.lua"
    text = module.read_text()
    module.unlink()
    site.eb(easyconfig, "--module-only")
    assert module.read_text() == text
    site.eb(easyconfig, "--sanity-check-only")
    # Without root's right to ignore the read-only bits.
    site.eb(easyconfig, "--rebuild", "--read-only-installdir", prefix=UNPRIVILEGED)
    # Its container is still running when the image is overwritten.
    user = site.create_user(tmp_path / "home", EBTORCH_IDLE_SECONDS="30")
    assert user.get_output_lines(TORCH) == ["2.13.0+cpu"]

    run(["chmod", "-R", "u+w", site.root])
    shutil.copyfile(images.get_sif("bare"), site.root / "image.sif")
    assert "Sanity check failed" in site.eb_expecting_failure(easyconfig, "--sanity-check-only")
    assert "is not the image that PyTorch/2.13.0 was installed with" in user.run_expecting_failure(TORCH)


@pytest.mark.long
def test_a_failed_rebuild_leaves_the_old_module_working(site, tmp_path):
    easyconfig = write_local_image_easyconfig(site)
    site.eb(easyconfig)
    user, image = site.create_user(tmp_path / "home"), site.path / "image.sif"
    faults = {
        "is truncated": lambda: os.truncate(image, image.stat().st_size - 100_000),
        "is not a SIF image": lambda: image.write_text("<html>Not found</html>"),
        "has no torch": lambda: shutil.copyfile(images.get_sif("bare"), image),
        "Couldn't find file image.sif": image.unlink,
    }
    for expected_message, fault in faults.items():
        fault()
        assert expected_message in site.eb_expecting_failure(easyconfig, "--rebuild", prefix=OFFLINE)
        assert user.get_output_lines(TORCH) == ["2.13.0+cpu"]


def test_a_full_disk_leaves_the_old_module_working(site):
    easyconfig = write_local_image_easyconfig(site)
    capacity_bytes = images.get_sif("system").stat().st_size * 3 // 2
    script = f"""
        mkdir software; mount -t tmpfs -o size={capacity_bytes} none software; source {site.init}
        eb {easyconfig} >/dev/null; echo changed >>image.sif; ! eb {easyconfig} --rebuild
        module use modules/all; module load PyTorch; {TORCH}; ls software/PyTorch/*/revisions
    """
    result = run(["unshare", "-Urm", "bash", "-ec", script], env=site.env, cwd=site.path)
    assert "No space left on device" in result.output and "Traceback" not in result.output
    assert result.stdout.splitlines()[-2:] == ["2.13.0+cpu", "1"]


def test_central_image_is_used_if_the_copy_is_missing(site, tmp_path):
    central = tmp_path / "central/system.sif"
    central.parent.mkdir()
    shutil.copyfile(images.get_sif("system"), central)
    site.install(image_dirs=[str(central.parent)], image_python="/usr/bin/python3", host_commands=["f2*", "git"])
    user = site.create_user(tmp_path / "home")
    assert user.get_output_lines("echo $SIF; f2py; type -P git; type -P torchrun || :") == [
        str(site.revision / "system.sif"),
        f"1.0 {site.root}/bin/python",
        f"{site.root}/bin/git",
    ]
    assert user.get_output_lines(f"rm $SIF; {TORCH}; module load PyTorch; echo $SIF") == ["2.13.0+cpu", str(central)]
    assert "the image is gone" in user.run_expecting_failure(
        f'rm $SIF; {TORCH} || module unload PyTorch; test -n "$SIF"'
    )
    assert f"is gone; looked for {site.revision}/system.sif {central}" in user.run_expecting_failure("true")


def test_a_central_image_is_not_copied(installed):
    assert not list(installed("system").root.glob("*.sif"))


def test_the_runtime_can_be_a_dependency(site, tmp_path):
    runtime = os.path.dirname(shutil.which("apptainer"))
    module = site.path / "modules/all/Apptainer/1.lua"
    module.parent.mkdir(parents=True)
    module.write_text(f'prepend_path("PATH", "{runtime}")\n')
    site.env["PATH"] = ":".join(directory for directory in site.env["PATH"].split(":") if directory != runtime)
    assert "list it in dependencies" in site.eb_expecting_failure(site.write_easyconfig())
    site.install(dependencies=[("Apptainer", "1")], copy_image=False)
    assert site.create_user(tmp_path / "home", PATH=site.env["PATH"]).get_output_lines(TORCH) == ["2.13.0+cpu"]


def test_singularity_ce(site, tmp_path):
    apptainer = os.path.dirname(shutil.which("apptainer"))
    site.env["PATH"] = site.env["PATH"].replace(apptainer, str(WORK / "singularityce/bin"))
    site.eb(site.write_easyconfig(copy_image=False), prefix=UNPRIVILEGED)
    assert site.manifest["runtime"] == str(WORK / "singularityce/bin/singularity")
    user = site.create_user(tmp_path / "home", PATH=site.env["PATH"])
    assert user.get_output_lines(TORCH, prefix=UNPRIVILEGED) == ["2.13.0+cpu"]


@pytest.mark.parametrize(
    ("init", "option"),
    [(LMOD, "--module-naming-scheme=HierarchicalMNS"), (ENVIRONMENT_MODULES, "--modules-tool=EnvironmentModules")],
    ids=["lmod-hierarchical", "environment-modules"],
)
def test_tcl_modules(tmp_path, init, option):
    site = Site(tmp_path / "site", init=init).install("conda", "--module-syntax=Tcl", option)
    user = site.create_user(tmp_path / "home", SINGULARITY_BIND="/var/log/:/mine")
    script = f"""
        {SHOW_ENVIRONMENT}; show >before; module load PyTorch/2.2.0
        {TORCH}; singularity_exec $SIF bash -c '$WITH_CONDA; ls -d /mine; type -P python'
        EBTORCH_USER_DIR=/moved module unload PyTorch; show >after; diff before after
    """
    assert user.get_output_lines(script, load=False) == ["2.2.0+rocm5.6", "/mine", f"{site.root}/bin/python"]
    (site.revision / "conda.sif").unlink()
    assert user.get_output_lines("module load PyTorch/2.2.0; echo $SIF", load=False) == [str(images.get_sif("conda"))]
