"""Python's documented environment variables behave as they do without a container."""

import json
import re
import resource
import sys

import pytest
from easybuild.easyblocks.generic._ebtorch.install.image.environment import ISOLATED_VARIABLES
from easybuild.easyblocks.generic._ebtorch.launcher import processes
from easybuild.easyblocks.generic._ebtorch.launcher.container import environment

from support import launcher, run, wheels

REJECTED_VARIABLES = ["PYTHONHOME", "PYTHONEXECUTABLE"]
FIND_EXTRA = 'python -c \'import importlib.util as u; print(getattr(u.find_spec("extra"), "origin", None))\''


def test_only_the_rejected_variables_are_dropped():
    assert [name for name in ISOLATED_VARIABLES if name.startswith("PYTHON")] == REJECTED_VARIABLES


def test_an_image_cannot_disable_the_users_packages():
    image_env = {"PYTHONNOUSERSITE": "1", "LANG": "C"}
    assert environment.apply_site_variables(launcher.make_settings(), image_env, several_nodes=False) == {"LANG": "C"}


def test_an_unlimited_resource_passes_between_pythons():
    limits = processes.get_limits()
    assert resource.RLIM_INFINITY == 2**64 - 1 and processes.UNLIMITED in limits[resource.RLIMIT_FSIZE]
    code = f"import resource; [resource.setrlimit(*item) for item in {limits}.items()]"
    run(["/usr/bin/python3", "-c", code])


@pytest.mark.slow
def test_every_other_documented_variable_arrives_unchanged(each_launch_mode):
    names = set(re.findall(r"(?m)^PYTHON\w+", run([sys.executable, "--help-env"]).stdout)) - {*REJECTED_VARIABLES}
    assert len(names) > 30
    values = {name: f"/{name}" for name in names}
    script = "python -Ec 'import json, os; print(json.dumps(dict(os.environ)))'"
    container_env = json.loads(
        each_launch_mode.sh(f"env {' '.join(f'{name}={value}' for name, value in values.items())} {script}").stdout
    )
    assert container_env.items() >= values.items()


@pytest.mark.slow
@pytest.mark.parametrize("name", REJECTED_VARIABLES)
@pytest.mark.parametrize("prefix", ["", "singularity_exec $SIF"])
def test_a_variable_that_names_another_python_stops_the_command(user, name, prefix):
    assert f"{name} is /opt/other" in user.run_expecting_failure(f"{name}=/opt/other {prefix} python -c pass")


@pytest.mark.slow
def test_pythonuserbase_and_pythonnousersite_are_honored(user, tmp_path):
    user_base = tmp_path / "project"
    for version in "1.0", "2.0", "3.0":
        wheels.write_wheel(user.home / "wheels", "extra", version)
    user.sh("pip -q install extra==1.0")
    no_user_site = f"PYTHONNOUSERSITE=1 {FIND_EXTRA}"
    assert user.get_output_lines(f"{no_user_site}; make-squashfs >&2; {no_user_site}") == ["None", "None"]
    script = f"{FIND_EXTRA}; pip -q install --user extra==2.0; pip -q install extra==3.0; {FIND_EXTRA}"
    before, after = user.get_output_lines(script, env={"PYTHONUSERBASE": str(user_base)})
    assert before == "None" and after.startswith(f"{user_base}/lib/")
    assert [path.name for path in user_base.rglob("*.dist-info")] == ["extra-3.0.dist-info"]
    assert user.get_output_lines("python -c 'import extra; print(extra.__version__)'") == ["1.0"]
