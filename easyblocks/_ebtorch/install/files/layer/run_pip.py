"""In the image: run its pip to fill a layer. Usage: run_pip.py PIP_ARGUMENT...

pip has no plugin interface, so this wraps a few of its internals. The tests try an old and the newest release.
With EBTORCH_TORCH_INDEX set, the files that came from that index are listed in from-torch-index.json, beside this.
"""

from __future__ import annotations

import json
import os
import runpy
from importlib import import_module
from pathlib import Path
from typing import Any

from _ebtorch.model.index_selection import TORCH_PROJECTS, IndexFile, is_distinct_project
from _ebtorch.model.names import canonicalize_name


def _import_pip_module(module: str) -> Any:
    return import_module(f"pip._internal.{module}")


def avoid_separate_metadata() -> None:
    """Old releases of pip reject a PEP 658 file that spells its project's name differently from the requirement."""
    if "22.3" <= import_module("pip").__version__ < "24":
        _import_pip_module("models.link").Link.metadata_link = lambda _: None


def ignore_configured_destination() -> None:
    """The maintainer's PIP_TARGET, or the same option in a pip.conf, would leave the layer empty."""
    command_class = _import_pip_module("cli.base_command").Command
    parse_args = command_class.parse_args

    def parse_for_layer(command: Any, args: list[str]) -> Any:
        options, arguments = parse_args(command, args)
        options.target_dir = options.prefix_path = options.root_path = None
        options.dry_run = False
        return options, arguments

    command_class.parse_args = parse_for_layer


def get_index_file(candidate: Any) -> IndexFile:
    return IndexFile(candidate.link.filename, candidate.link.hash_name, candidate.link.hash)


def choose_candidates(default_candidates: list[Any], torch_candidates: list[Any]) -> list[Any]:
    """Return the candidates for a project that either index may have."""
    if is_distinct_project(map(get_index_file, torch_candidates), map(get_index_file, default_candidates)):
        return torch_candidates
    versions = {candidate.version for candidate in default_candidates}
    return default_candidates + [candidate for candidate in torch_candidates if candidate.version not in versions]


def use_torch_index(url: str) -> None:
    """Choose the index project by project. With --extra-index-url, pip would take the highest version of any index."""
    finder_class, install = (
        _import_pip_module("index.package_finder").PackageFinder,
        _import_pip_module("req").install_given_reqs,
    )
    find_default_candidates = finder_class.find_all_candidates
    candidates_by_project: dict[str, list[Any]] = {}
    from_torch_index: set[str] = set()

    def find_all_candidates(finder: Any, name: str) -> list[Any]:
        project = canonicalize_name(name)
        if project not in candidates_by_project:
            page = _import_pip_module("models.link").Link(f"{url.rstrip('/')}/{project}/")
            torch_candidates = finder.process_project_url(page, finder.make_link_evaluator(name))
            default_candidates = [] if project in TORCH_PROJECTS else find_default_candidates(finder, name)
            candidates_by_project[project] = choose_candidates(default_candidates, torch_candidates)
            from_torch_index.update(
                {item.link.url for item in torch_candidates} - {item.link.url for item in default_candidates}
            )
        return candidates_by_project[project]

    def install_and_record(requirements: list[Any], *args: Any, **options: Any) -> Any:
        links = {
            canonicalize_name(item.name): item.link.url for item in requirements if item.link.url in from_torch_index
        }
        Path(__file__).with_name("from-torch-index.json").write_text(json.dumps(links))
        return install(requirements, *args, **options)

    finder_class.find_all_candidates = find_all_candidates
    _import_pip_module("req").install_given_reqs = install_and_record


if __name__ == "__main__":
    ignore_configured_destination()
    avoid_separate_metadata()
    if "EBTORCH_TORCH_INDEX" in os.environ:
        use_torch_index(os.environ["EBTORCH_TORCH_INDEX"])
    runpy.run_module("pip", run_name="__main__", alter_sys=True)
