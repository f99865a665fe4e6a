"""`uv run` and `uv sync` with the module's Python and torch."""

import pytest
from easybuild.easyblocks.generic._ebtorch.commands import prepare_uv

from support import index, stack, wheels

PROJECT = '[project]\nname = "study"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["torch>=2", "needy"]\n'
ENTRIES = {"constraint-dependencies": ["torch @ file:///a"], "cache-dir": '/a "cache"'}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "uv_section", ["", "[tool.uv]", "[tool.uv] # ours\npackage = false\n", '[tool.uv.sources]\nx = {path = "x"}\n']
)
def test_lines_are_added_and_later_replaced(uv_section, newline):
    text = (PROJECT + uv_section).replace("\n", newline)
    edited = prepare_uv.add_uv_settings(prepare_uv.add_uv_settings(text, {"override-dependencies": ["old"]}), ENTRIES)
    assert edited == prepare_uv.add_uv_settings(text, ENTRIES)
    assert [line for line in edited.splitlines() if line in text.splitlines() and line] == text.splitlines()
    assert prepare_uv._parse_toml(edited)["tool"]["uv"].items() >= ENTRIES.items()


def test_the_projects_own_settings_are_never_changed():
    assert not prepare_uv.add_uv_settings(PROJECT + '[tool.uv]\nconstraint-dependencies = ["a"]\n', ENTRIES)
    manual_settings = PROJECT + '[tool.uv]\nconstraint-dependencies = ["a", "torch @ file:///a"]\ncache-dir = "/own"\n'
    assert prepare_uv.add_uv_settings(manual_settings, ENTRIES) == manual_settings


@pytest.mark.slow
def test_uv_uses_the_modules_python_and_downloads_no_torch(shared, tmp_path):
    user, index_directory = stack.get_site(shared).create_user(tmp_path), tmp_path / "index"
    wheels.write_stub_torch(index_directory, "2.14.0", cuda="13.0", requires=["nvidia"])
    wheels.write_wheel(index_directory, "nvidia", "1.0")
    wheels.write_wheel(index_directory, "needy", "1.0", requires=["torch"])
    wheels.write_wheel(index_directory, "later", "1.0", requires=["torch>=2"])
    assert "Run 'uv init' first" in user.run_expecting_failure("prepare-uv")
    (tmp_path / "pyproject.toml").write_text(PROJECT.replace(">=2", "==2.4"))
    assert "asks for torch==2.4, but the module has 2.13.0+cpu" in user.run_expecting_failure("prepare-uv")
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    (tmp_path / ".python-version").write_text("3.9\n")
    code = "import os, sys, blas, needy, torch; print(torch.__version__, sys.prefix, os.path.isdir('/.singularity.d'))"
    script = f"""
        module load Blas; prepare-uv >&2; uv sync; uv run python -c "{code}"; uv add later; uv run torchrun
        module purge; uv run python -c "import later; {code}"
    """
    user.env = {name: value for name, value in user.env.items() if not name.startswith("UV_")}
    with index.serve_directory(index_directory) as server:
        env = {"UV_DEFAULT_INDEX": f"{server.url}/simple", "UV_PYTHON_DOWNLOADS": "never", "NO_PROXY": "127.0.0.1"}
        lines = user.get_output_lines(script, env=env)
    expected = f"2.13.0+cpu {tmp_path}/.venv True"
    assert lines == [expected, f"2.13.0+cpu {tmp_path}/.venv/bin/python", expected]
    assert {name.split("-")[0] for name in server.downloads} == {"needy", "later"}


@pytest.mark.slow
def test_a_workspace_is_prepared_at_its_root(user):
    (user.home / "parts/one").mkdir(parents=True)
    root, member = user.home / "pyproject.toml", user.home / "parts/one/pyproject.toml"
    root.write_text('[tool.uv.workspace]\nmembers = ["parts/*"]\n')
    for text, message in (PROJECT.replace(">=2", "==2.4"), "asks for torch==2.4"), ("project = 5", "has a value of"):
        member.write_text(text)
        assert f"{member} {message}" in user.run_expecting_failure("prepare-uv")
    member.write_text(PROJECT + '[tool.uv.sources]\ntorch = {index = "theirs"}\n')
    assert "takes torch from elsewhere" in user.run_expecting_failure("prepare-uv")
    member.write_text(PROJECT)
    user.sh("cd parts/one; prepare-uv")
    assert "torch @ file:" in root.read_text() and member.read_text() == PROJECT and (user.home / ".venv").is_dir()
