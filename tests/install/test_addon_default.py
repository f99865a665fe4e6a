"""An add-on's short name takes its build for the loaded base, and follows a change of base."""

import pytest

from support import build_once, stack
from support.sites import ENVIRONMENT_MODULES, LMOD, SHOW_ENVIRONMENT, Site
from support.stack import NEW, OLD, PRINT_IMPORTABLE

pytestmark = pytest.mark.slow
LIST_LOADED = 'echo $(tr : "\\n" <<<$LOADEDMODULES | sort)'
SCHEMES = {
    "hierarchical": (LMOD, "--module-naming-scheme=HierarchicalMNS"),
    "without-depends-on": (LMOD, "--disable-module-depends-on"),
    "tcl": (ENVIRONMENT_MODULES, "--module-syntax=Tcl", "--modules-tool=EnvironmentModules"),
}


def create_user_for_scheme(scheme, shared, home):
    """Return a user of the shared installations, with module files written for `scheme`."""
    site = stack.get_site(shared)
    if scheme == "flat":
        return site.create_user(home)
    init, *options = SCHEMES[scheme]

    def write_modules(directory):
        (directory / "software").symlink_to(site.path / "software")
        files = sorted(site.path.glob("*-*.eb"), key=lambda path: not path.name.startswith("PyTorch"))
        # eb would stop at the lock of another worker's eb.
        lock_prefix = ["flock", site.path / "eb.lock"]
        Site(directory, init=init).eb(
            *files, *options, "--module-only", "--force", f"--robot-paths={site.path}", prefix=lock_prefix
        )

    return stack.Stack(build_once(shared / f"site-stack-{scheme}", write_modules), init=init).create_user(home)


def format_loaded_modules(version, *names):
    return " ".join([*(f"{name}/1-PyTorch-{version}" for name in names), f"PyTorch/{version}"])


@pytest.mark.parametrize("scheme", ["flat", "hierarchical", pytest.param("without-depends-on", marks=pytest.mark.long)])
def test_lmod_takes_the_build_and_follows_the_base(scheme, shared, tmp_path):
    script = f"""
        {SHOW_ENVIRONMENT}; show >before
        module load PyTorch/{OLD} Blas; {LIST_LOADED}; blas-tool
        module save mine; module purge; show | diff before -; module restore mine; {LIST_LOADED}
        module load PyTorch/{NEW}; module load Dnn; {LIST_LOADED}; python -c '{PRINT_IMPORTABLE}'
        module load PyTorch/{OLD}; {LIST_LOADED}; python -c '{PRINT_IMPORTABLE}'
        module unload Blas; {LIST_LOADED}; module load Blas; {LIST_LOADED}
        module purge; module load Blas/1-PyTorch-{OLD}; module swap PyTorch PyTorch/{NEW}; {LIST_LOADED}
        module unload Blas; {LIST_LOADED}; module purge; show | diff before -
    """
    user = create_user_for_scheme(scheme, shared, tmp_path)
    result = user.sh(script, load=False)
    assert [
        line.replace(str(user.site.path), "").rpartition("/software")[2] for line in result.stdout.splitlines()
    ] == [
        *[format_loaded_modules(OLD, "Blas"), f"/PyTorch/{OLD}/bin/python", format_loaded_modules(OLD, "Blas")],
        *[format_loaded_modules(NEW, "Blas", "Dnn"), "blas dnn.", format_loaded_modules(OLD, "Blas"), "blas."],
        *[
            format_loaded_modules(OLD),
            format_loaded_modules(OLD, "Blas"),
            format_loaded_modules(NEW, "Blas"),
            format_loaded_modules(NEW),
        ],
    ]
    assert f"Dnn does not exist for PyTorch/{OLD}, and has been unloaded." in result.stderr
    assert "warning" not in result.stderr.lower()


def test_environment_modules_takes_the_build(shared, tmp_path):
    script = f"""
        module load PyTorch/{OLD} Blas; {LIST_LOADED}; python -c '{PRINT_IMPORTABLE}'; module purge
        module load PyTorch/{NEW}; module load Blas; {LIST_LOADED}; module purge; module load Blas; {LIST_LOADED}
    """
    lines = create_user_for_scheme("tcl", shared, tmp_path).get_output_lines(script, load=False)
    assert lines == [
        format_loaded_modules(OLD, "Blas"),
        "blas.",
        format_loaded_modules(NEW, "Blas"),
        format_loaded_modules(NEW, "Blas"),
    ]


@pytest.mark.parametrize("scheme", ["flat", "tcl"])
@pytest.mark.parametrize("name", ["Dnn", f"Blas/1-PyTorch-{NEW}"])
def test_a_full_name_or_a_missing_build_is_never_replaced(scheme, name, shared, tmp_path):
    message = create_user_for_scheme(scheme, shared, tmp_path).run_expecting_failure(
        f"module load PyTorch/{OLD}; module load {name}", load=False
    )
    assert f"goes on top of PyTorch/{NEW}, but another container module is loaded" in message
