"""PyTorchLayer: modules on top of a container module."""

import json

import pytest

from support import build_once, wheels
from support.sites import ENVIRONMENT_MODULES, LMOD, SHOW_ENVIRONMENT, Site

pytestmark = pytest.mark.slow
PRINT_IMPORTABLE = (
    """python -c 'import importlib.util as u; print(*filter(u.find_spec, ["low", "high", "side"]), end=".\\n")'"""
)
PRINT_COMMON_VERSION = "python -c 'import common; print(common.__version__)'"
PATCH = "--- a/high/late.py\n+++ b/high/late.py\n@@ -1 +1 @@\n-VALUE = 'late'\n+VALUE = 'patched'\n"
TOOLS = {
    "lmod": (LMOD, {}),
    "tcl": (ENVIRONMENT_MODULES, {"MODULE_SYNTAX": "Tcl", "MODULES_TOOL": "EnvironmentModules"}),
}


def make_site(directory, tool="lmod"):
    site = Site(directory, init=TOOLS[tool][0])
    site.env |= {f"EASYBUILD_{name}": value for name, value in TOOLS[tool][1].items()}
    return site


def build_stack(site):
    """High depends on Low. Side is independent, and has another version of a package that Low has."""
    directory = site.path / "wheels"
    for version in "1.0", "2.0":
        wheels.write_wheel(directory, "common", version)
    wheels.write_wheel(directory, "low", "1.0", requires=["torch", "numpy", "common==1.0"], scripts=["low-tool"])
    wheels.write_wheel(
        directory, "high", "1.0", requires=["low"], code="import low\n__version__ = 'high'\n", scripts=["high-tool"]
    )
    wheels.write_wheel(directory, "side", "1.0", requires=["common==2.0"])
    (site.path / "fix.patch").write_text(PATCH)
    site.write_easyconfig(copy_image=False).rename(site.path / "PyTorch-2.13.0.eb")
    site.write_addon("Low", ["low"])
    site.eb(
        site.write_addon("High", ["high"], on=[("Low", "1")], patches=["fix.patch"]),
        site.write_addon("Side", ["side"]),
        "--robot=.",
    )


@pytest.fixture(params=["lmod", pytest.param("tcl", marks=pytest.mark.long)])
def user(request, shared, tmp_path):
    def install_modules(directory):
        site = make_site(directory, request.param)
        build_stack(site)
        site.install("conda", name="Other", copy_image=False)

    return make_site(build_once(shared / f"site-addons-{request.param}", install_modules), request.param).create_user(
        tmp_path
    )


def test_python_sees_exactly_the_loaded_ones(user):
    script = f"""
        {SHOW_ENVIRONMENT}; show >before
        module load Side; {PRINT_IMPORTABLE}; python -m venv --without-pip --system-site-packages v
        module load High; {PRINT_IMPORTABLE}; v/bin/{PRINT_IMPORTABLE}
        conda-python-simple {PRINT_IMPORTABLE[7:]}; singularity_exec $SIF {PRINT_IMPORTABLE}
        python -c 'import high.late; print(high.late.VALUE)'
        module unload Side; {PRINT_IMPORTABLE}; singularity_exec $SIF {PRINT_IMPORTABLE}
        module purge; show >after; diff before after
    """
    assert user.get_output_lines(script, load=False) == [
        "side.",
        *["low high side."] * 4,
        "patched",
        *["low high."] * 2,
    ]


def test_commands_work_by_name_and_by_path(user):
    root, python = user.site.path / "software/High/1", user.root / "bin/python"
    script = f"{root}/bin/high-tool a; module load High; high-tool b; start-shell -c 'low-tool c'"
    assert user.get_output_lines(script, load=False) == [f"high {python} a", f"high {python} b", f"1.0 {python} c"]
    assert json.loads((root / "libexec/record.json").read_text())["packages"] == {"high": "1.0"}


def test_precedence_is_user_then_last_addon_with_a_warning(user):
    wheels.write_wheel(user.home / "wheels", "common", "3.0")
    script = f"""
        module load Low Side; {PRINT_COMMON_VERSION}; pytorch-doctor >report; module purge
        module load Side Low; {PRINT_COMMON_VERSION}; pip -q install common==3.0 2>/dev/null; {PRINT_COMMON_VERSION}
    """
    result = user.sh(script, load=False)
    assert result.stdout.split() == ["2.0", "1.0", "3.0"]
    assert "common 2.0 of Side/1 shadows 1.0 of Low/1" in result.stderr
    assert "common 1.0 of Low/1 shadows 2.0 of Side/1" in result.stderr
    report = (user.home / "report").read_text()
    assert "Add-on        Side/1" in report and "its common 1.0 is shadowed by 2.0 of Side/1" in report


@pytest.mark.parametrize(
    ("first", "second", "expected_message"),
    [
        ("PyTorch", "Other", "cannot be loaded beside another container module"),
        ("Other", "Low", "Low/1 goes on top of PyTorch/2.13.0, but another container module is loaded"),
    ],
)
def test_incompatible_modules_conflict(user, first, second, expected_message):
    assert expected_message in user.run_expecting_failure(f"module load {first}; module load {second}", load=False)


def test_packages_can_be_found(user):
    assert "high-1.0" in user.sh("module help High", load=False).output
    assert "Loaded add-ons: High/1 Low/1\n" in user.sh("module load High; module help PyTorch").output
    if user.site.init == LMOD:
        assert "Side/1" in user.sh("module spider common/2.0", load=False).output
        assert "PyTorch/2.13.0" in user.sh("module spider numpy/1.0", load=False).output


def test_refusals_and_rebuilds(site, tmp_path):
    directory = site.path / "wheels"
    wheels.write_stub_torch(directory, "9.0")
    wheels.write_wheel(directory, "greedy", "1.0", requires=["torch>=9"])
    wheels.write_wheel(directory, "low", "1.0", scripts=["low-tool"])
    wheels.write_wheel(directory, "extra", "1.0")
    base = {"pip_requirements": ["extra"], "pip_wheel_dir": str(directory), "copy_image": False}
    site.install(**base)
    assert "must hold a PyTorchContainer module" in site.eb_expecting_failure(site.write_addon("Low", ["low"], on=[]))
    assert "greedy 1.0 depends on torch>=9" in site.eb_expecting_failure(site.write_addon("Low", ["greedy"]))
    site.eb(site.write_addon("Low", ["low", "extra"]))
    low = site.path / "software/Low/1"
    assert (low / "requirements.txt").read_text() == "low==1.0\n"
    user = site.create_user(tmp_path / "home")

    assert "Run `module purge` first" in user.run_expecting_failure(
        f"module load Low; eb {site.write_addon('More', ['low'])}", env=site.env
    )

    wheels.write_wheel(directory, "low", "2.0", scripts=["low-tool"])
    easyconfigs = site.write_easyconfig(**base), site.write_addon("Low", ["low"])
    rebuilds = f"env -i {site.format_eb_script(*easyconfigs, '--rebuild')} >&2"
    script = f"module load Low; {rebuilds}; low-tool; module unload Low; module load Low; low-tool"
    assert [line.split()[0] for line in user.get_output_lines(script)] == ["1.0", "2.0"]

    site.install("venv", "--rebuild", version="2.13.0", torch_version="2.4.0", copy_image=False)
    assert "Ask your site to rebuild it. To go on without it, unload it." in user.run_expecting_failure(
        f"module load Low; {PRINT_IMPORTABLE}"
    )


def test_a_python_package_is_pointed_to_this_easyblock(installed, site):
    source = wheels.write_wheel(site.path, "extra", "1.0")
    values = {"easyblock": "PythonPackage", "name": "extra", "version": "1.0", "sources": [source.name]}
    values |= {"dependencies": [("PyTorch", "2.13.0")], "accelerator": None, "use_pip": True}
    # Otherwise EasyBuild would require a Python as new as its own.
    values |= {"req_py_majver": 3, "req_py_minver": 11}
    modules = {"MODULEPATH": str(installed("system").path / "modules/all")}
    site.eb_expecting_failure(site.write_easyconfig(None, **values), env=modules)
    assert "easyblock = 'PyTorchLayer'" in "".join(path.read_text() for path in site.path.glob("logs/*.log"))
