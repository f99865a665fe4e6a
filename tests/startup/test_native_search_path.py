"""The order of sys.path under native modules, and the user's directory."""

import os
import sys

import pytest
from easybuild.easyblocks.generic._ebtorch.model import native_metadata
from easybuild.easyblocks.generic._ebtorch.startup import search_path

from support import REPO, get_clean_environment, run

ROOTS = {f"EBROOT{name.upper()}": f"/{name}" for name in ("addon", "cell", "dependency", "other")}
DEPENDENCIES = {"/cell": ["EBROOTDEPENDENCY"], "/addon": ["EBROOTCELL", "EBROOTDEPENDENCY"]}


@pytest.mark.parametrize(
    ("initial", "expected"),
    [
        ("addon cell dependency venv user shared", "venv user addon cell dependency shared"),
        ("dependency cell addon own venv shared user", "own venv user addon cell dependency shared"),
        ("venv shared addon cell dependency", "venv addon cell shared dependency"),
        ("other dependency addon cell", "other addon cell dependency"),
        ("addon cell other dependency", "addon cell other dependency"),
        ("shared editable addon cell dependency user", "user addon cell shared editable dependency"),
    ],
)
def test_a_module_precedes_its_dependencies_and_follows_the_users_directories(initial, expected):
    path = [f"/{name}/site" for name in initial.split()]
    sites = {"user_site": "/user/site", "shared_site": "/shared/site"}
    ordered = search_path.compute_native_path(path, roots=ROOTS, dependencies=DEPENDENCIES, **sites)
    assert " ".join(entry.split("/")[1] for entry in ordered) == expected


def test_the_standard_library_of_the_python_module_precedes_every_package():
    stdlib = [entry for entry in sys.path if entry.startswith(sys.base_prefix) and "-packages" not in entry]
    roots = ROOTS | {"EBROOTDEPENDENCY": sys.base_prefix}
    path = ["/cell/site", *stdlib, f"{sys.base_prefix}/site-packages", "/user/site"]
    sites = {"user_site": "/user/site", "shared_site": ""}
    ordered = search_path.compute_native_path(path, roots=roots, dependencies=DEPENDENCIES, **sites)
    assert len(stdlib) == 3 and ordered == [*stdlib, "/user/site", "/cell/site", f"{sys.base_prefix}/site-packages"]


@pytest.fixture
def get_path(tmp_path):
    """Runs set_native_path() in a new Python. Returns its entries in `tmp_path`, as prefixes, and its stderr."""

    def get_path(addon_build_id="cpu", **extra_env):
        for name, build_id, dependencies in ("cell", "cpu", []), ("addon", addon_build_id, ["EBROOTPYTORCH"]):
            metadata = native_metadata.NativeMetadata(build_id=build_id, dependency_variables=dependencies)
            (tmp_path / name / "libexec").mkdir(parents=True)
            (tmp_path / name / native_metadata.PATH).write_text(metadata.serialize())
        for prefix in "cell", "addon", "own", ".local", ".local/share/ebtorch/native/cpu", "team/native/cpu":
            os.makedirs(search_path.get_site_directory(str(tmp_path / prefix)))
        env = get_clean_environment() | {"HOME": str(tmp_path), "PYTHONPATH": str(REPO / "easyblocks")}
        env |= {"EBROOTPYTORCH": f"{tmp_path}/cell", "EBROOTADDON": f"{tmp_path}/addon"}
        env |= {"EBPYTHONPREFIXES": f"{tmp_path}/cell:{tmp_path}/addon"}
        env |= {name: value.replace("~", str(tmp_path)) for name, value in extra_env.items()}
        code = "import sys; from _ebtorch.startup.search_path import set_native_path; "
        code += "set_native_path(use_user_directory=True, is_isolated_venv=False); print(*sys.path)"
        result = run([sys._base_executable, "-Bc", code], env=env)
        entries = [entry for entry in result.stdout.split() if entry.startswith(f"{tmp_path}/")]
        return [entry.removeprefix(f"{tmp_path}/").partition("/lib/")[0] for entry in entries], result.stderr

    return get_path


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, [".local/share/ebtorch/native/cpu", "addon", "cell", ".local"]),
        ({"EBTORCH_USER_DIR": "~/team"}, ["team/native/cpu", "addon", "cell", ".local"]),
        ({"PYTHONUSERBASE": "~/own"}, ["own", "addon", "cell"]),
        ({"PYTHONNOUSERSITE": "1"}, ["addon", "cell"]),
    ],
)
def test_user_environment_variables_are_honored(get_path, env, expected):
    assert get_path(**env) == (expected, "")


def test_an_addon_for_another_build_of_torch_is_not_imported(get_path):
    prefixes, message = get_path(addon_build_id="cu130", PYTHONNOUSERSITE="1")
    assert prefixes == ["cell"] and "it was built for cu130, not cpu" in message
