"""What other code may import from the generator, and what the generator imports from the easyblock."""

import ast
import configparser
import json
import sys

import pytest
from easybuild.easyblocks.generic import _ebtorch, pytorchcontainer

from ebtorch import cli
from ebtorch.matrix import schema
from support import REPO, run


def test_schema_is_the_one_that_init_writes(maintainer):
    maintainer.run("init")
    assert maintainer.run("schema").out == (maintainer.directory / "ebtorch.schema.json").read_text()


def test_bash_completes_commands_options_and_paths(maintainer):
    script = maintainer.write("completion.sh", maintainer.run("completion", "bash").out)
    maintainer.write("some directory/a", "")
    maintainer.write("site.yaml", "")
    completion_script = """source "$1"; COMP_WORDS=(ebtorch "${@:2}") COMP_CWORD=$(($# - 1))
        $(complete -p ebtorch | grep -oP '(?<=-F )\\S+'); printf '%s\\n' "${COMPREPLY[@]}" | sort"""

    def get_completions(*arguments):
        return run(["bash", "-c", completion_script, "-", script, *arguments]).stdout.splitlines()

    assert get_completions("s") == ["sbom", "schema", "status"] and get_completions("remove", "--y") == ["--yes"]
    assert get_completions("list", "--matrix", "si") == ["site.yaml"] and get_completions(
        "generate", "--output", "s"
    ) == ["some directory"]
    assert "Did you mean 'zsh'?" in maintainer.run("completion", "zhs", status=2).err
    assert all("sbom" in maintainer.run("completion", shell).out for shell in ("zsh", "tcsh"))


def test_schema_module_still_runs():
    result = run([sys.executable, "-W", "error::RuntimeWarning", "-m", "ebtorch.schema"])
    assert json.loads(result.stdout) == json.loads(schema.format_json_schema())


def test_generator_imports_only_the_model_and_the_easyblocks_public_names():
    imported = set()
    for path in (REPO / "generator").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    easyblock_imports = {
        name for name in imported if name.startswith("easybuild.easyblocks") and "._ebtorch.model" not in name
    }
    easyblock_imports.remove("easybuild.easyblocks.generic._ebtorch.VERSION")
    assert easyblock_imports <= {f"{pytorchcontainer.__name__}.{name}" for name in pytorchcontainer.__all__}


def test_the_version_has_one_value(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    setup = configparser.ConfigParser()
    setup.read(REPO / "setup.cfg")
    assert capsys.readouterr().out.split() == ["ebtorch", _ebtorch.VERSION]
    assert setup["metadata"]["version"] == _ebtorch.VERSION


RUN_WITHOUT_LIBRARIES = """
import sys
from importlib import metadata

absent, real = sys.argv[1].split(), metadata.distributions
sys.modules.update(dict.fromkeys(absent))
metadata.distributions = lambda name: [] if name in absent else real(name=name)
from ebtorch import cli

print([cli.main(command.split()) for command in sys.argv[2:]])
"""


def test_a_missing_library_gives_a_message(maintainer):
    maintainer.write_matrix("builds: []")
    unused = "requests urllib3 uv oras shtab pypi_simple cyclonedx packageurl"
    result = run(
        [
            sys.executable,
            "-c",
            RUN_WITHOUT_LIBRARIES,
            unused,
            "generate",
            "lock",
            "outdated",
            "sbom A/1",
            "completion bash",
        ]
    )
    assert result.stdout.endswith("[0, 2, 2, 2, 2]\n") and "Traceback" not in result.stderr
    assert result.stderr.count("lacks a library") >= 3 and "'uv>=0.8'" in result.stderr
    assert "pip install 'jinja2>=3.0'" in run([sys.executable, "-c", RUN_WITHOUT_LIBRARIES, "jinja2", "list"]).stderr


def test_templates_resolve_after_easybuild_has_created_empty_build_options():
    code = """if True:
        from easybuild.tools import config
        from ebtorch.planning.upstream.templates import TemplateResolver

        config.ConfigurationVariables()
        config.build_option("rpath", default=None)
        resolver = TemplateResolver({"name": "PyTorch", "version": "2.1.2"})
        print(resolver.resolve_templates("%(namelower)s-%(version_major)s"))
    """
    assert run([sys.executable, "-c", code]).stdout == "pytorch-2\n"
