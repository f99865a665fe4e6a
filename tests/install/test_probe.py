"""Inspecting images. Each case binds files over an existing image, which avoids building a new one."""

import json
import subprocess
import sys

import pytest
from easybuild.easyblocks.generic._ebtorch.install import static_files
from easybuild.easyblocks.generic._ebtorch.install.image import probe, runtime
from easybuild.tools.build_log import EasyBuildError

from support import images, run, wheels

RUNSCRIPT = "/.singularity.d/runscript"
SITE = "/usr/local/lib/python3.11/dist-packages"


@pytest.fixture
def inspect_image(tmp_path):
    def inspect_image(image, files, binds=()):
        binds = list(binds)
        for number, (target, text) in enumerate(files.items()):
            path = tmp_path / str(number)
            path.write_text(text)
            path.chmod(0o755)
            binds.append(f"{path}:{target}")
        return probe.probe_image(runtime.Runtime.find_on_path(), images.get_sif(image), binds=binds)

    return inspect_image


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runscript", "expected_entrypoint"),
    [
        ("""OCI_ENTRYPOINT='"env" "A=two\nlines" "B=\\$HOME"'\nOCI_CMD='"bash"'""", ["env", "A=two\nlines", "B=$HOME"]),
        ("""OCI_ENTRYPOINT='"/bin/bash" "-c"'\nOCI_CMD=''""", []),
        ("exec $@", [RUNSCRIPT]),
        ('exec python3 "$@"', []),
        ("read -r; echo Welcome", []),
    ],
    ids=["oci", "oci-shell", "passes-on", "python", "ignores"],
)
def test_an_entrypoint_counts_if_it_runs_a_command(inspect_image, runscript, expected_entrypoint):
    assert inspect_image("system", {RUNSCRIPT: f"#!/bin/bash\n{runscript}\n"}).entrypoint == expected_entrypoint


@pytest.mark.slow
def test_entrypoint_that_never_exits_is_killed(inspect_image, monkeypatch):
    monkeypatch.setattr(probe, "ENTRYPOINT_SECONDS", 1)
    metadata = inspect_image("system", {RUNSCRIPT: "#!/bin/sh\nsleep 987654 & trap '' TERM; exec sleep 987654\n"})
    assert metadata.entrypoint == [] and metadata.has_torch
    assert "sleep 987654" not in run(["ps", "-eo", "args"]).stdout


@pytest.mark.slow
def test_python_that_only_the_entrypoint_puts_on_path(inspect_image, tmp_path):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/python3").symlink_to(f"{images.CONDA}/bin/python3")
    files = {RUNSCRIPT: '#!/bin/sh\nPATH=/srv:$PATH exec "$@"\n', "/opt/miniconda3/bin/activate": ""}
    metadata = inspect_image("lumi-conda", files, [f"{tmp_path}/hidden:/srv"])
    assert metadata.python == "/srv/python3"
    assert "/srv" not in metadata.activated["PATH"] and metadata.entered["PATH"].startswith("/srv:")


@pytest.mark.slow
def test_intel_build_and_directories_under_var(inspect_image):
    torch = wheels.STUB_TORCH_CODE.format(version="2.8.0+xpu", cuda=None, hip=None) + "version.xpu = '20250101'\n"
    metadata = inspect_image("system", {f"{SITE}/torch/__init__.py": torch})
    assert (metadata.accelerator, metadata.accelerator_version) == ("xpu", "20250101")
    assert "/var/cache/debconf" in metadata.folders


@pytest.mark.slow
def test_rocm_version_is_used_if_torch_reports_it(inspect_image):
    torch = wheels.STUB_TORCH_CODE.format(version="2.15.0", cuda=None, hip="7.16.26385") + "version.rocm = '10.1.0'\n"
    metadata = inspect_image("system", {f"{SITE}/torch/__init__.py": torch})
    assert (metadata.accelerator, metadata.accelerator_version) == ("rocm", "10.1.0")
    for version in "10.1", "7.16":
        probe.verify_torch(metadata, torch_version="2.15.0", accelerator="rocm", accelerator_version=version)
    with pytest.raises(EasyBuildError) as error:
        probe.verify_torch(metadata, torch_version="2.15.0", accelerator="rocm", accelerator_version="10.0")
    assert "is built for rocm 10.1.0" in error.value.msg


def test_contents_report_the_glibc_version(tmp_path):
    static_files.copy_probe(tmp_path / "probe")
    run([sys.executable, tmp_path / "probe/contents.py", tmp_path / "contents.json"])
    contents = json.loads((tmp_path / "contents.json").read_text())
    assert f"glibc {contents['glibc']}\n" == run(["getconf", "GNU_LIBC_VERSION"]).stdout


@pytest.mark.slow
def test_torch_that_crashes_python_is_reported(inspect_image):
    metadata = inspect_image("system", {f"{SITE}/torch/__init__.py": "import os; os.kill(os.getpid(), 4)"})
    with pytest.raises(EasyBuildError) as error:
        probe.verify_torch(metadata, torch_version="2.13.0", accelerator="cpu", accelerator_version=None)
    assert "died while importing it" in error.value.msg and "Illegal instruction" in error.value.msg


def test_output_tail_keeps_an_earlier_error_line():
    unpacking = "Parallel unsquashfs: Using 2 processors\n9 inodes (9 blocks) to write\n\ncreated 8961 files\n" * 5
    output = f"compiling\nx.c:1:10: fatal error: Python.h: No such file\n{'noise' * 3}\n" + "more\n" * 20 + unpacking
    lines = runtime.get_output_tail(subprocess.CompletedProcess([], 1, output), 2).splitlines()
    assert lines == ["x.c:1:10: fatal error: Python.h: No such file", "more", "more"]
