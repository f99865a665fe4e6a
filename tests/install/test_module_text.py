"""An easyconfig's text reaches the user's environment and `module help` unchanged."""

import json
import random
import sys

import pytest

from support import run
from support.sites import ENVIRONMENT_MODULES, LMOD, Site

pytestmark = pytest.mark.slow
PIECES = [r"\d+", "a\tb", r"a\tb", "\n", "nid[001-004]", "$HOME", "${X}", "$(id)", "`id`", "]==]", "]]", "]===]"]
PIECES += ["{", "}", '"', "'", "\\", ";", "#", " .. ", "é", "%", "%s", "!", "*", " ", "\\n", "[exit]"]


@pytest.mark.parametrize(
    ("init", "options"),
    [
        (LMOD, []),
        (LMOD, ["--module-syntax=Tcl"]),
        (ENVIRONMENT_MODULES, ["--module-syntax=Tcl", "--modules-tool=EnvironmentModules"]),
    ],
    ids=["lua", "tcl under lmod", "tcl"],
)
def test_special_characters_are_preserved(tmp_path, init, options):
    random_generator = random.Random(0)
    texts = [f"<{piece}>" for piece in PIECES] + ["".join(random_generator.choices(PIECES, k=6)) for _ in range(40)]
    variables = {f"TEXT_{number}": text for number, text in enumerate(texts)}
    description = "".join(texts[: len(PIECES)])
    site = Site(tmp_path / "site", init=init)
    site.install(
        "system", *options, modextravars=variables, description=description, modloadmsg=description, copy_image=False
    )
    user = site.create_user(tmp_path / "home", LC_ALL="C.UTF-8")
    environment = json.loads(
        user.sh(f"{sys.executable} -c 'import json, os; print(json.dumps(dict(os.environ)))'").stdout
    )
    assert {name: environment.get(name) for name in variables} == variables
    assert user.sh(":").stderr.rstrip("\n") == description
    assert description in run(user.build_command("module help PyTorch", load=False), env=user.env).output
