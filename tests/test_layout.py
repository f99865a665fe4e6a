"""The import rules of docs/architecture.md."""

import ast
import graphlib
import sys

import pytest
from easybuild.easyblocks.generic._ebtorch.model import command_table

from support import REPO, WORK, launcher, run

PACKAGE = REPO / "easyblocks/_ebtorch"
# For each package or top-level module: the others that it may import.
ALLOWED_IMPORTS = {
    "__init__.py": set(),
    "model": set(),
    "distributed": {"model"},
    "startup": {"model", "distributed"},
    "launcher": {"model", "distributed"},
    "command_context.py": {"model", "startup"},
    "diagnostics": {"model", "startup", "launcher"},
    "user_packages": {"model", "startup", "launcher", "command_context.py"},
    "commands": {"model", "distributed", "startup", "launcher", "diagnostics", "user_packages", "command_context.py"},
    # These two also import commands by name, through load_command().
    "main.py": {"model", "launcher"},
    "command_runner.py": {"model", "command_context.py", "main.py"},
    "revisions": {"model", "launcher", "install"},
    "install": {"model", "launcher", "revisions", "__init__.py"},
}
# An installation has no copy of these, so they may import EasyBuild and its dependencies.
EASYBUILD_PARTS = {"install", "revisions"}


def list_modules(part):
    return [PACKAGE / part] if part.endswith(".py") else list((PACKAGE / part).rglob("*.py"))


def list_nodes(path):
    """Return all syntax nodes of the file, including those inside functions and `if TYPE_CHECKING` blocks."""
    return list(ast.walk(ast.parse(path.read_text())))


def find_relative_imports(path):
    """Yield each file that `path` imports with a relative import."""
    for node in list_nodes(path):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                candidates = base / f"{alias.name}.py", base / alias.name / "__init__.py", base.with_suffix(".py")
                yield next((candidate for candidate in candidates if candidate.exists()), base / "__init__.py")


def find_absolute_imports(path):
    """Yield the top-level package of each absolute import in `path`."""
    for node in list_nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


@pytest.mark.parametrize("directory", [PACKAGE, REPO / "generator"], ids=["node", "generator"])
def test_imports_form_no_cycle(directory):
    graph = {path: set(find_relative_imports(path)) - {path} for path in directory.rglob("*.py")}
    assert sum(map(len, graph.values())) > 100
    graphlib.TopologicalSorter(graph).prepare()


def test_rules_cover_all_parts_and_allow_no_cycle_among_the_installed_ones():
    assert {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")} == set(ALLOWED_IMPORTS)
    installed = {part: imports for part, imports in ALLOWED_IMPORTS.items() if part not in EASYBUILD_PARTS}
    assert not EASYBUILD_PARTS & set().union(*installed.values())
    graphlib.TopologicalSorter(installed).prepare()


@pytest.mark.parametrize("part", ALLOWED_IMPORTS)
def test_each_part_has_only_allowed_imports(part):
    for path in list_modules(part):
        imported_parts = {imported.relative_to(PACKAGE).parts[0] for imported in find_relative_imports(path)}
        assert imported_parts <= {part, *ALLOWED_IMPORTS[part]}, path
        if part not in EASYBUILD_PARTS:
            assert set(find_absolute_imports(path)) <= {*sys.stdlib_module_names, "torch"}, path


@pytest.mark.parametrize("part", ["model", "distributed", "launcher"])
def test_the_launcher_has_no_dynamic_imports(part):
    for path in list_modules(part):
        names = {node.id for node in list_nodes(path) if isinstance(node, ast.Name)}
        assert not names & {"__import__", "import_module"}, path


def test_commands_has_one_module_or_package_for_each_command():
    names = {path.relative_to(PACKAGE / "commands").parts[0].removesuffix(".py") for path in list_modules("commands")}
    assert names - {"__init__"} == {name.replace("-", "_") for name in command_table.COMMANDS}


@pytest.mark.slow
def test_host_modules_import_in_python_3_6():
    paths = [path for part in ("main.py", "model", "distributed", "launcher") for path in list_modules(part)]
    names = [".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in paths]
    # These import the modules of diagnostics/ and user_packages/ that run on the host.
    names += [
        f"_ebtorch.{command_table.get_module_name(name)}"
        for name in command_table.COMMANDS
        if command_table.get_execution_context(name) != command_table.IN_PYTHON
    ]
    code = "import importlib, sys; sys.path.insert(0, sys.argv[1]); list(map(importlib.import_module, sys.argv[2:]))"
    run([WORK / "python-3.6/bin/python", "-Bc", code, f"{launcher.get_code_root()}/libexec/python", *names])
