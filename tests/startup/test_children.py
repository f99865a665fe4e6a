"""A Python that is started in the container bypasses the launcher, and has the same state as its parent."""

import json

import pytest

from support import run

pytestmark = pytest.mark.slow
PRINT_STATE = """
import json, os, subprocess, sys
state = [sys.executable, sys.prefix, sys.path, sys.argv, sys._xoptions, getattr(sys, "orig_argv", 0), dict(os.environ)]
print(json.dumps(state), flush=True)
if not os.path.exists("started"):
    open("started", "w")
    subprocess.run([sys.executable, "-X", "utf8", *sys.argv])
"""


@pytest.mark.parametrize("python", ["python", "v/bin/python"])
def test_child_has_the_same_state_as_its_parent(any_user, python):
    any_user.sh("python -m venv --without-pip --system-site-packages v; v/bin/python -V")
    (any_user.home / "probe.py").write_text(PRINT_STATE)
    parent, child = map(json.loads, any_user.get_output_lines(f"{python} -X utf8 probe.py 'a b'"))
    assert child == parent


def test_a_child_needs_neither_bash_nor_the_launcher(user):
    """The child can start only if it does not use /bin/bash, which the test replaces."""
    code = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import torch; print(1)'], check=True)"
    env_without_bash = {"APPTAINER_BIND": "/bin/false:/bin/bash"}
    user.sh("python -m venv --without-pip --system-site-packages v; v/bin/python -V")
    assert user.get_output_lines(f'python -c "{code}"; v/bin/python -c "{code}"', env=env_without_bash) == ["1", "1"]


def test_child_with_a_changed_environment_runs_the_launcher(any_user):
    code = """if True:
        import os, subprocess, sys
        command = [sys.executable, "-c", "import os, sys, torch; print(sys.prefix, os.environ['PYTHONUSERBASE'])"]
        cwd, inherited = os.getcwd(), dict(os.environ)
        for env in {"HOME": cwd}, dict(inherited, VIRTUAL_ENV=cwd + "/v"), dict(inherited, EBTORCH_USER_DIR=cwd):
            subprocess.run(command, env=env, check=True)
    """
    user = any_user
    user.sh("python -m venv --without-pip --system-site-packages v")
    other_user_base = user.home / user.site.manifest["module"]
    assert user.python(code).stdout.split() == list(
        map(str, [user.root, user.packages, user.home / "v", user.packages, user.root, other_user_base])
    )


def test_venv_with_copies_works_on_the_host_and_in_the_container(user):
    code = "import sys, torch; print(sys.prefix)"
    user.sh("python -m venv --copies --without-pip --system-site-packages v")
    assert run([user.home / "v/bin/python", "-c", code], env=user.env).output == f"{user.home}/v\n"
    assert user.get_output_lines(f"""start-shell -c '$PWD/v/bin/python -c "{code}"'""") == [f"{user.home}/v"]
