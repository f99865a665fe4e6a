"""Every use of EasyBuild's private or undocumented interfaces. A new release may change any of them.

tests/install/test_easybuild_internals.py runs each function in a real eb, and reports those that no longer work.
It also lists the methods of EasyBlock that the easyblocks override.
"""

from __future__ import annotations

import contextlib
import glob
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from easybuild.base import fancylogger
from easybuild.framework.easyblock import EasyBlock
from easybuild.framework.easyconfig import easyconfig
from easybuild.tools.config import build_option, get_repositorypath, install_path, update_build_option
from easybuild.tools.module_naming_scheme.utilities import det_full_ec_version


@contextlib.contextmanager
def _override_attribute(target: object, name: str, value: Any) -> Iterator[None]:
    previous = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, previous)


# Steps


def append_step_method(step_methods: Sequence[Any], method: Callable[[], None]) -> list[Any]:
    """Return the `step_methods` argument of run_step with `method` appended."""
    return [*step_methods, lambda _: method]


def override_installdir(block: EasyBlock, directory: str | Path) -> contextlib.AbstractContextManager[None]:
    """Temporarily set `block.installdir`, and so %(installdir)s, to `directory`."""
    return _override_attribute(block, "installdir", str(directory))


def is_optional_file(options: Mapping[str, Any]) -> bool:
    """Return whether obtain_file, called with the keyword arguments `options`, tolerates a missing file."""
    return bool(options.get("warning_only"))


def mark_as_unpacked(source: dict[str, Any], directory: str) -> None:
    """Set the location of `source`, an item of `src`. The prepare step starts in that of the first item."""
    source["finalpath"] = directory


def get_parallel_job_count(block: EasyBlock) -> int:
    """Return the number of cores that a build may use, which the ready step has determined."""
    return int(getattr(block.cfg, "parallel", None) or block.cfg["parallel"])


def skip_compiler_wrappers(block: EasyBlock) -> None:
    """Disable the RPATH compiler wrappers. Call this before the prepare step."""
    block.toolchain.options["rpath"] = False


@contextlib.contextmanager
def override_build_option(name: str, value: Any) -> Iterator[None]:
    previous = build_option(name)
    update_build_option(name, value)
    try:
        yield
    finally:
        update_build_option(name, previous)


def get_parameter_values_in_run(parameter: str) -> list[Any]:
    """Return the values of `parameter` in all easyconfigs that this eb has parsed, with templates unresolved."""
    parsed = [entry["ec"] for entries in easyconfig._easyconfigs_cache.values() for entry in entries]
    return [cfg.get_ref(parameter) for cfg in parsed if parameter in cfg]


# EasyBuild's own files


def get_lock_path(block: EasyBlock) -> Path:
    """Return the lock directory that exists during run_all_steps. Its stem is the lock's name."""
    directory = build_option("locks_dir") or os.path.join(install_path("software"), ".locks")
    return Path(directory, f"{str(block.installdir).replace('/', '_')}.lock")


def find_temporary_files(block: EasyBlock) -> Iterator[Path]:
    """Yield the files that a failed run leaves: logs, test report, easyconfig and the commands' environments."""
    for handler in fancylogger.getLogger(fname=False, clsname=False).handlers:
        if isinstance(handler, logging.FileHandler):
            yield Path(handler.baseFilename)
    log = Path(block.logfile)
    yield from log.parent.glob(f"{glob.escape(log.stem)}*")
    yield from log.parent.glob(f"reprod*/{glob.escape(block.cfg.filename())}")
    yield from Path(tempfile.gettempdir()).glob("run-shell-cmd-output/*/*")


def find_archived_easyconfigs(block: EasyBlock) -> list[Path]:
    """Return the copies in the easyconfig repository, which exist by the time that close_log is called."""
    return list(Path(get_repositorypath()[0]).glob(f"**/{block.name}-{det_full_ec_version(block.cfg)}.eb"))


# The module file


@contextlib.contextmanager
def override_parameters(block: EasyBlock, **values: Any) -> Iterator[None]:
    """Temporarily set easyconfig parameters, for EasyBuild's methods that read them and take no arguments."""
    with block.cfg.disable_templating():
        previous = {name: block.cfg[name] for name in values}
    try:
        for name, value in values.items():
            block.cfg[name] = value
        yield
    finally:
        for name, value in previous.items():
            block.cfg[name] = value


def generate_help_text(block: EasyBlock, usage: str) -> str:
    """Return the unquoted text of `module help`. EasyBuild would expand escapes and templates in `usage`."""
    with override_parameters(block, usage="@USAGE@"):
        return usage.join(block.module_generator._generate_help_text().rsplit("@USAGE@", 1))


def generate_whatis_lines(block: EasyBlock) -> list[str]:
    """Return the unquoted lines of `module whatis`."""
    return list(block.module_generator._generate_whatis_lines())


def get_statements_after_help(block: EasyBlock, make_description: Callable[[], str]) -> str:
    """Return the output of `make_description` from the definition of `root` on, which includes the conflicts."""
    with override_parameters(block, description="-", usage=None, examples=None, citing=None, whatis=[]):
        return re.split(r"(?m)^(?=(?:local|set) root\b)", make_description(), maxsplit=1)[1]


def drop_search_paths(block: EasyBlock) -> bool:
    """Limit make_module_req to modextrapaths. Return False on EasyBuild 4, where the caller must skip that method."""
    if not hasattr(block, "module_load_environment"):
        return False
    block.module_load_environment.replace({})
    return True


@contextlib.contextmanager
def redirect_module_file(block: EasyBlock, temporary_path: Path) -> Iterator[None]:
    """Redirect make_module_step to `temporary_path`.

    It would otherwise write the module file in place, and remove and recreate each symlink to it.
    """
    generator = block.module_generator
    create_links = generator.create_symlinks

    def create_missing_links(classes: list[str], fake: bool = False) -> None:
        paths = {name: generator.get_module_filepath(fake=fake, mod_path_suffix=name) for name in classes}
        create_links([name for name, path in paths.items() if not os.path.islink(path)], fake=fake)

    with (
        _override_attribute(block, "mod_filepath", str(temporary_path)),
        _override_attribute(generator, "create_symlinks", create_missing_links),
    ):
        yield
