"""Only loaded modules take effect, although `module restore` leaves environment variables set before Lmod 8.7.48."""

import pytest

from support import build_once, stack
from support.sites import Site
from support.stack import NEW, OLD, PRINT_IMPORTABLE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("syntax", ["Lua", "Tcl"])
def test_after_a_restore(shared, tmp_path, syntax):
    def install_tcl_stack(directory):
        site = Site(directory)
        site.env["EASYBUILD_MODULE_SYNTAX"] = syntax
        stack.install_stack(site)

    site = (
        stack.get_site(shared)
        if syntax == "Lua"
        else stack.Stack(build_once(shared / "site-tcl-under-lmod", install_tcl_stack))
    )
    script = f"""
        module --force save none; module load PyTorch/{NEW}; module save base
        module load Blas; module restore base; python -c '{PRINT_IMPORTABLE}'
        module load Dnn; python -c '{PRINT_IMPORTABLE}'; module unload Dnn; python -c '{PRINT_IMPORTABLE}'
        module purge; module load PyTorch/{OLD}; python -c '{PRINT_IMPORTABLE}'; module purge
        module load Dnn; module restore none; [[ ! $LOADEDMODULES ]] || exit
        module load PyTorch/{OLD}; singularity_exec $SIF python -c '{PRINT_IMPORTABLE}'
        module purge; echo "$APPTAINER_BIND,$EBTORCH_ADDONS"
    """
    lines = site.create_user(tmp_path / "home", APPTAINER_BIND="/usr/share/misc:/mnt").get_output_lines(
        "set +e" + script, load=False
    )
    assert lines == [".", "dnn.", ".", ".", ".", "/usr/share/misc:/mnt,"]
