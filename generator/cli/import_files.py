"""ebtorch import: make entries from images and Python packages, or rules from source builds."""

from __future__ import annotations

import argparse
import sys
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from ..easyconfigs.rendering import fingerprints
from ..easyconfigs.writing import transaction
from ..errors import InputError
from ..importers import easyconfig, image, python_package, wheel_bundle
from ..importers.rules import Importer
from ..importers.yaml_output import dump_yaml
from ..matrix import loader
from ..planning.upstream.robot import parse_easyconfig
from .common import add_command, add_robot_option, build_robot_path, lock_output_directory, log_messages

T = TypeVar("T")


def add_parser(subparsers: Any) -> None:
    parser = add_command(subparsers, "import", run, "make entries, add-ons or rules from existing files")
    add_robot_option(parser)
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        type=Path,
        help="SIFs or easyconfigs of wheels and Python packages, whose entries are printed, "
        "or PyTorch's from-source easyconfigs (default: those on the robot path)",
    )
    parser.add_argument(
        "--output",
        metavar="DIR",
        type=Path,
        default=Path("imported"),
        help="the output directory (default: %(default)s)",
    )
    parser.add_argument(
        "--patches", metavar="DIR", type=Path, help="the directory for the patch rules (default: patches in --output)"
    )


def run(arguments: argparse.Namespace) -> int:
    """Return 1 if some files were imported and others could not be."""
    # The robot path has other kinds of PyTorch too, but a source build named on the command line is never skipped.
    batch = _Batch(python_package.NotAnAddonError if arguments.files else easyconfig.NotASourceBuildError)
    images = [path for path in arguments.files if path.suffix.lower() != ".eb"]
    if images and len(images) < len(arguments.files):
        raise InputError("import images and easyconfigs (.eb) in separate commands")
    if images:
        entries = batch.read_each(images, image.create_entry)
        # The blank line keeps the entry apart when it is appended to a file that lacks its last newline.
        print("\n" + textwrap.indent(dump_yaml(list(entries.values())), "  ") if entries else "", end="")
        return batch.report_failures(len(entries))

    robot, parsed = build_robot_path(arguments), batch.read_each(arguments.files, parse_easyconfig)
    has_pytorch = any(values.get("name") == "PyTorch" for values in parsed.values())
    if not has_pytorch and any(values.get("easyblock") for values in parsed.values()):
        addons = batch.read_each(
            parsed, lambda path: _format_entry_with_notes(path, *python_package.create_entry(path, robot))
        )
        print("format: 1\naddons:\n" + "\n".join(addons.values()) if addons else "", end="")
        return batch.report_failures(len(addons))

    bundles = [path for path, values in parsed.items() if wheel_bundle.is_wheel_build(values)]
    texts = batch.read_each(
        bundles, lambda path: "\n" + _format_entry_with_notes(path, *wheel_bundle.create_entry(path, robot))
    )
    print("".join(texts.values()), end="")
    sources = [path for path in parsed if path not in bundles]
    if not arguments.files:
        sources = list(
            filter(None, (robot.find_easyconfig("PyTorch", name) for name in robot.list_versions("PyTorch")))
        )
    recipes: list[easyconfig.Recipe] = []
    batch.read_each(sources, lambda path: _add_recipe(easyconfig.read_recipe(path, robot), recipes))
    if recipes:
        written = _write_rules(Importer(recipes, robot), arguments)
        # Standard output may be redirected into a matrix.
        print(f"Imported {len(recipes)} easyconfigs into {written}.", file=sys.stderr if texts else sys.stdout)
    return batch.report_failures(len(texts) + len(recipes))


class _Batch:
    """Collects errors, so that one file that cannot be imported does not stop the others."""

    def __init__(self, skipped: type[InputError]) -> None:
        self._skipped = skipped
        self._failed: list[str] = []

    def read_each(self, paths: Iterable[Path], read: Callable[[Path], T]) -> dict[Path, T]:
        """Return the result of `read` for each path for which it succeeds."""
        results = {}
        for path in paths:
            try:
                results[path] = read(path)
            except self._skipped as reason:
                log_messages("skipped", [str(reason)])
            except InputError as error:
                self._failed.append(str(error))
            except OSError as error:
                self._failed.append(f"{path}: {error.strerror}")
        return results

    def report_failures(self, imported_count: int) -> int:
        """Print the errors, and return the exit status."""
        log_messages("not imported" if imported_count else "error", self._failed)
        if not (imported_count or self._failed):
            raise InputError("there is no from-source PyTorch easyconfig to import, and none that can be an add-on")
        return int(bool(self._failed)) if imported_count else 2


def _format_entry_with_notes(path: Path, entry: dict[str, Any], notes: list[str]) -> str:
    log_messages("warning", [f"{path.name}: {note}" for note in notes])
    comments = "".join(f"# {' '.join(line.split())}\n" for line in (f"From {path.name}.", *notes))
    return textwrap.indent(comments + dump_yaml([entry]), "  ")


def _add_recipe(recipe: easyconfig.Recipe, recipes: list[easyconfig.Recipe]) -> None:
    """Append `recipe`. Raise InputError if it conflicts with one of `recipes`."""
    for other in recipes:
        if other.cell == recipe.cell:
            raise InputError(
                f"{other.path} has the same PyTorch, toolchain and CUDA; import the two apart", recipe.path
            )
        for name in recipe.patches.keys() & other.patches.keys():
            if recipe.patches[name].read_bytes() != other.patches[name].read_bytes():
                raise InputError(f"{other.path} has another patch that is also called {name}; rename one", recipe.path)
    recipes.append(recipe)


def _write_rules(importer: Importer, arguments: argparse.Namespace) -> str:
    patches = arguments.patches or arguments.output / loader.PATCH_RULES.parent
    documents = {
        arguments.output / "builds.yaml": importer.create_builds_document(),
        arguments.output / "rules.yaml": importer.create_rules_document(),
        patches / loader.PATCH_RULES.name: importer.create_patch_rules_document(),
    }
    log_messages("warning", importer.warnings)
    files = {path: fingerprints.add_fingerprint(dump_yaml(document)) for path, document in documents.items()}
    files.update({patches / path.name: path.read_bytes() for path in importer.find_local_patches()})
    with lock_output_directory(arguments.output):
        transaction.apply_changes(list(transaction.compare_files(files)))
    return ", ".join(map(str, documents))
