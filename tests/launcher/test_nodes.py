"""Nodes with an old Python, with none, and with a newer C library than the image's."""

import re
from pathlib import Path

import pytest

from support import LAUNCH_MODES, WORK, helpers, run

pytestmark = pytest.mark.slow
PYTHON_3_6 = WORK / "python-3.6/bin/python"


def test_python_3_6_on_the_host(each_launch_mode):
    """Python 3.6 decodes file names as ASCII. TEST_HOST_PYTHON runs all launcher tests with such an interpreter."""
    user = helpers.track_processes(each_launch_mode, PYTHON_3_6)
    assert run([PYTHON_3_6, "-V"]).stdout.startswith("Python 3.6.")
    (user.home / "été").mkdir()
    code = "import os, subprocess, sys; print(os.getcwd()[-3:], sys.argv[1], os.environ['A'], flush=True)"
    code += "; subprocess.run(['tclsh'], input=b'puts [string length $env(A)]; exit 3', env={**os.environ, 'A': 'abc'})"
    env = {"A": "ü", "LANG": "C.UTF-8"}
    assert user.python(code, "€", cwd=user.home / "été", env=env).output == "été € ü\n3\n"
    report = user.sh("pytorch-doctor; singularity_exec $SIF python -V").stdout
    assert ("joined through" in report) == (user.env["EBTORCH_MOUNT"] == "")


@pytest.mark.parametrize("python_state", ["absent", "broken"])
def test_missing_or_broken_host_python_is_reported(user, python_state):
    python = user.home / "python"
    if python_state == "broken":
        # Simulates a Python from which the site has removed standard modules.
        setup_code = "import sys; sys.modules['select'] = None; del sys.argv[:4]; __file__ = sys.argv[0]"
        python.write_text(f'#!/bin/sh\nexec /usr/bin/python3 -c "{setup_code}; exec(open(__file__).read())" "$@"\n')
        python.chmod(0o755)
    message = user.run_expecting_failure("python -c pass", env={"EBTORCH_HOST_PYTHON": str(python)})
    cause = f"has none in {python}" if python_state == "absent" else "import of select halted"
    assert "Python 3.6 or later" in message and cause in message and "EBTORCH_HOST_PYTHON" in message


@pytest.mark.parametrize("launch_mode", LAUNCH_MODES)
def test_driver_library_that_needs_a_newer_glibc_is_not_loaded(user, launch_mode):
    """The runtime binds these libraries as --nv binds libGLX. The image has both, and can load only one host copy."""
    for name in "libbz2.so.1.0", "liblzma.so.5":
        host_path = re.search(rf"{name} .*=> (.*)", run(["/sbin/ldconfig", "-p"]).stdout)[1]
        (user.home / name).write_bytes(Path(host_path).read_bytes())
    library = user.home / "libbz2.so.1.0"
    library.write_bytes(library.read_bytes().replace(b"GLIBC_2.4\0", b"GLIBC_9.9\0"))
    env = LAUNCH_MODES[launch_mode] | {"APPTAINER_CONTAINLIBS": f"{library},{user.home}/liblzma.so.5"}
    loader_error = user.run_expecting_failure(
        "singularity_exec $SIF /usr/bin/python3 -c 'import bz2'  2>&1 | tail -n 1", env=env
    )
    assert "`GLIBC_9.9' not found (required by /.singularity.d/libs/libbz2.so.1.0)" in loader_error
    maps = user.python("import bz2, lzma; print(open('/proc/self/maps').read())", env=env).stdout
    assert "/.singularity.d/libs/liblzma.so.5" in maps and "/.singularity.d/libs/libbz2" not in maps
