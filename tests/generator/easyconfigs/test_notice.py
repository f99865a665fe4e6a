"""The notice of a module whose file EasyBuild's own easyblocks write."""

import pytest
from easybuild.framework.easyconfig.easyconfig import resolve_template
from easybuild.tools.module_generator import ModuleGeneratorTcl
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ebtorch.easyconfigs import notice
from ebtorch.errors import InputError
from support import WORK, run

WHEELS = {"easyblock": "PythonBundle", "name": "PyTorch", "version": "2.9.1"}


@settings(max_examples=100)
@given(st.lists(st.sampled_from([*"a'\"$;#%`[{\\", "%(name)s", "$env(HOME)"]), max_size=4).map("".join))
@example('It\'s "old"')
def test_a_reason_is_shown_as_it_is_or_refused(reason):
    try:
        message = notice.build_parameters({"deprecated": {"reason": f"{reason}."}}, WHEELS)["modloadmsg"]
    except InputError:
        assert set(reason) & set("[{\\") or set(reason) >= set("'\"")
        return
    code = ModuleGeneratorTcl(None).msg_on_load(resolve_template(message, WHEELS))
    output = run([WORK / "lmod/bin/tclsh"], input=f"proc module-info args {{return 1}}\n{code}\n").output
    assert output == f"PyTorch 2.9.1 is deprecated: {reason}.\n"


def test_quote_check_includes_the_sites_load_message():
    settings_with_both_quotes = {"parameters": {"modloadmsg": 'Read "NEWS".'}, "deprecated": {"reason": "It's old."}}
    with pytest.raises(InputError, match="both single and double quotes"):
        notice.build_parameters(settings_with_both_quotes, WHEELS)
