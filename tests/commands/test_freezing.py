"""freeze-image: one image that needs no module, no site and no home directory."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from support import PRIVATE_MOUNTS, UNPRIVILEGED, get_clean_environment, images, run, stack, wait_until, wheels
from support.sites import Site
from support.stack import NEW

pytestmark = pytest.mark.slow
SECRET = "s3cr3t-t0ken"
SETUP_PY = "import setuptools; setuptools.setup(name='myproject', version='1', py_modules=['myproject'])"
CHECK_PACKAGES = """
import importlib.util, os, sys, torch, numpy, invenv, vendor.blas, vendor.dnn, vendor.fft
print(torch.__version__, numpy.__version__, vendor.blas.VERSION, importlib.util.find_spec("myproject"))
assert os.path.exists(invenv.__path__[0] + "/../../../libx.so")
print(*sorted(os.listdir(sys.prefix + "/share/vendor")))
"""


def exec_in_image(image, *command, options=("--contain", "--no-home", "--pwd", "/"), **run_options):
    """Run `command` with `apptainer exec` as an unprivileged user, without any module. Return its stdout."""
    return run([*UNPRIVILEGED, "apptainer", "--silent", "exec", *options, image, *command], **run_options).stdout


def test_image_contains_all_loaded_packages_and_installs_as_a_module(shared, site, tmp_path):
    user = stack.get_site(shared).create_user(tmp_path / "home")
    home, image = user.home, tmp_path / "study.sif"
    stack.write_vendor_wheel(home / "wheels", "fft")
    stack.write_vendor_wheel(home / "wheels", "blas", "2.0")
    wheels.write_wheel(home / "wheels", "numpy", "2.0")
    wheels.write_wheel(
        home / "wheels", "invenv", "1.0", scripts=["mine"], extra_files={"invenv-1.0.data/data/lib/libx.so": ""}
    )
    (home / "myproject").mkdir()
    (home / "myproject/setup.py").write_text(SETUP_PY)
    (home / "myproject/myproject.py").touch()
    user.sh("""
        umask 077; module load Blas Dnn; pip -q install fft blas==2.0; make-squashfs
        python -m venv --without-pip --system-site-packages v; . v/bin/activate
        pip -q install numpy==2.0 wheels/invenv-*; pip -q install --no-build-isolation -e myproject
    """)
    (direct_url,) = home.glob("v/lib/*/site-packages/invenv-*/direct_url.json")
    direct_url.write_text(json.dumps({"url": f"https://me:{SECRET}@example.org/t/{SECRET}/i.whl?sig={SECRET}"}))
    direct_url.parent.with_name("linked").symlink_to(home / "myproject")
    for name in "v/pip.conf", "v/bin/activate", "v/bin/postactivate", "myproject/.env", ".netrc":
        with (home / name).open("a") as file:
            file.write(f"# {SECRET}\n")
    script = f". v/bin/activate; HF_TOKEN={SECRET} freeze-image --compression lz4 {image}"
    result = user.sh(script, prefix=UNPRIVILEGED)
    assert "[3/5] Packing" in result.stderr
    assert result.stdout.splitlines()[1].startswith("Only you can read it") and image.stat().st_mode & 0o077 == 0
    assert result.stdout.splitlines()[2:] == [
        f"Left out: the editable project myproject in {home}/myproject",
        f"Left out: the linked directory linked in {home}",
        f"Left out: the file {home}/v/bin/postactivate, which no package has installed",
    ]
    assert "exists already" in user.run_expecting_failure(f"freeze-image {image}")
    assert sorted(os.listdir(tmp_path)) == ["home", "site", "study.sif"]
    shutil.rmtree(home)

    script = f"""
        python -c '{CHECK_PACKAGES}'; mine; dnn-tool; torchrun; cat /ebtorch-frozen/contents.txt
        ! grep -rl {SECRET} /ebtorch-frozen /.singularity.d && ! find /ebtorch-frozen ! -perm -444 | grep .
    """
    lines, python = exec_in_image(image, "bash", "-ec", script).splitlines(), "/ebtorch-frozen/bin/python"
    assert lines[:5] == ["2.13.0+cpu 2.0 2.0 None", "blas dnn fft", *[f"1.0 {python}"] * 2, f"2.13.0+cpu {python}"]
    expected_lines = [
        f"# base: PyTorch/{NEW}, revision 1",
        f"# add-on: Dnn/1-PyTorch-{NEW}, revision 1",
        "dnn==1.0  # Dnn",
    ]
    expected_lines += ["blas==2.0  # your packages", "numpy==2.0  # your venv", "torch==2.13.0+cpu  # the base"]
    assert set(expected_lines) <= set(lines) and not any(line.startswith("myproject") for line in lines)

    (site.path / "matrix.yaml").write_text("format: 1\nbuilds:" + run(["ebtorch", "import", image]).stdout)
    assert "Dnn/1" in yaml.safe_load((site.path / "matrix.yaml").read_text())["builds"][0]["description"]
    run(["ebtorch", "generate", "--matrix", "matrix.yaml", "--output", "out"], cwd=site.path)
    site.eb(*site.path.glob("out/**/PyTorch-*-study.eb"))
    assert "invenv" in run(["ebtorch", "find", "--check", "invenv<2"], env=site.env, check=False).stdout.split()
    colleague = site.create_user(tmp_path / "colleague")
    wheels.write_wheel(colleague.home / "wheels", "numpy", "3.0")
    script = f"mine; pip -q install numpy==3.0; python -c '{CHECK_PACKAGES}'"
    assert colleague.get_output_lines(script) == [
        f"1.0 {site.root}/bin/python",
        "2.13.0+cpu 3.0 2.0 None",
        "blas dnn fft",
    ]


def test_full_disk_and_interruption_leave_no_files(user):
    (user.home / "out").mkdir()
    (user.home / "tmp").mkdir()
    message = user.run_expecting_failure(
        "mount -t tmpfs -o size=3m none out; freeze-image out/a.sif", prefix=PRIVATE_MOUNTS
    )
    assert "but only 4 MB are free" in message and "[2/5]" not in message
    env = user.env | {"TMPDIR": str(user.home / "tmp")}
    with subprocess.Popen([user.root / "bin/freeze-image", "out/a.sif"], env=env, cwd=user.home) as process:
        wait_until(lambda: list(user.home.glob("out/.*/system.sqsh")))
        process.terminate()
    assert process.returncode == 143
    assert not list(user.home.glob("out/*")) + list(user.home.glob("tmp/freeze*"))


@pytest.mark.long
@pytest.mark.parametrize("layout", ["conda", "venv", "lumi-venv"])
def test_each_layout_with_a_layer_and_the_sites_settings(site, tmp_path, layout):
    for name, version in ("numpy", "2.0"), ("mine", "1.0"):
        wheels.write_wheel(site.path / "wheels", name, version)
    layer = {"pip_requirements": ["numpy==2.0"], "pip_wheel_dir": str(site.path / "wheels"), "copy_image": False}
    site.install(layout, container_env={"SITE_TOKEN": SECRET}, host_libraries=["libcurl.so*"], **layer)
    user, image = site.create_user(tmp_path / "home", PIP_FIND_LINKS=str(site.path / "wheels")), tmp_path / "a.sif"
    output = user.sh(f"pip -q install mine; freeze-image --compression zstd {image}").stdout
    assert "Left out: this site's settings of SITE_TOKEN" in output and "Left out: the host's library /" in output
    version = site.manifest["facts"]["python_version"].rpartition(".")[0]
    (user.home / f".local/lib/python{version}/site-packages").mkdir(parents=True)
    (user.home / f".local/lib/python{version}/site-packages/torch.py").write_text("raise SystemExit('a stray')")
    code = "import os, mine, numpy, torch; print(numpy.__version__, torch.__version__, os.getenv('SITE_TOKEN'))"
    image_output = exec_in_image(image, "bash", "-c", f'$WITH_CONDA; python -c "{code}"', options=["--home", user.home])
    assert image_output == f"2.0 {images.TORCH[layout]['version']} None\n"


FINE_TUNE = """
import sys, torch, transformers, study
torch.manual_seed(0)
torch.set_num_threads(1)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[1], num_labels=2).train()
if sys.argv[2:]:
    model.save_pretrained(sys.argv[2]), tokenizer.save_pretrained(sys.argv[2]), sys.exit()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
for _ in range(8):
    batch = tokenizer(study.TEXTS, padding=True, return_tensors="pt")
    loss = model(**batch, labels=torch.tensor(study.LABELS)).loss
    loss.backward(), optimizer.step(), optimizer.zero_grad()
    print(loss.item())
"""
STUDY = "TEXTS = ['a fine film', 'a dull film', 'what a joy', 'what a bore']\nLABELS = [1, 0, 1, 0]\n"


@pytest.mark.long
@pytest.mark.timeout(3000)
def test_a_frozen_image_fine_tunes_as_the_deleted_module_did(tmp_path):
    site, work_directory = Site(tmp_path / "site"), tmp_path / "work"
    site.install(None, sources=[images.REAL.name], image_dirs=[str(images.REAL.parent)])
    site.eb(site.write_addon("Transformers", ["transformers==4.57.1"], pip_wheel_dir=None))
    user = site.create_user(tmp_path / "home")
    wheels.write_wheel(user.home / "wheels", "study", "1.0", code=STUDY)
    work_directory.mkdir()
    (work_directory / "fine_tune.py").write_text(FINE_TUNE)
    script = """
        module load Transformers; pip -q install study
        python fine_tune.py sentence-transformers/all-MiniLM-L6-v2 model >&2
        python fine_tune.py model; freeze-image study.sif >&2
    """
    module_losses = [float(line) for line in user.get_output_lines(script, cwd=work_directory)]
    run(["chmod", "-R", "u+w", site.path])
    for directory in site.path, user.home:
        shutil.rmtree(directory)
    options = ["--containall", "--no-home", "--bind", f"{work_directory}:/mnt", "--pwd", "/mnt"]
    frozen_output = exec_in_image(
        work_directory / "study.sif", "python", "fine_tune.py", "model", options=options, env=get_clean_environment()
    )
    print(module_losses, (work_directory / "study.sif").stat().st_size)
    assert len(module_losses) == 8 and module_losses[-1] < module_losses[0]
    assert [float(line) for line in frozen_output.split()] == module_losses
