"""Find what EasyBuild has installed, by reading files alone."""

from __future__ import annotations

import os
from functools import cache, cached_property
from pathlib import Path

from easybuild.easyblocks.generic.pytorchcontainer import MANIFEST_PATH, list_python_packages

from ..planning.upstream import configuration
from .module_files import ModuleFiles


class Site:
    """The installation, module and lock directories of EasyBuild's configuration."""

    def __init__(self) -> None:
        options = configuration.read_options(with_paths=True)
        self.software = Path(options.installpath_software or Path(options.installpath, options.subdir_software))
        # Beside `modules`, the tree has a directory of symlinks for each module class.
        self.module_tree = Path(options.installpath_modules or Path(options.installpath, options.subdir_modules))
        self.modules = self.module_tree / options.suffix_modules_path
        self.locks = Path(options.locks_dir or self.software / ".locks")
        self._has_plain_names = options.module_naming_scheme == "EasyBuildMNS"
        self._has_plain_directories = self._has_plain_names or options.fixed_installdir_naming_scheme
        # Cached, because many modules share dependencies.
        self.list_python_packages = cache(list_python_packages)
        self.build_path = Path(options.buildpath)
        self.source_path = options.sourcepath if isinstance(options.sourcepath, str) else ":".join(options.sourcepath)

    def find_installations(self) -> dict[str, Path]:
        """Return the directory of each module that one of ebtorch's easyblocks has installed."""
        directories = (
            directory
            for directory in self.list_installation_directories()
            if os.path.lexists(directory / MANIFEST_PATH)
        )
        return {f"{directory.parent.name}/{directory.name}": directory for directory in directories}

    def list_installation_directories(self) -> list[Path]:
        """Return the directories of all of EasyBuild's installations."""
        if self._has_plain_directories:
            return sorted(self.software.glob("[!.]*/*"))
        directories = []
        for parent, names, _ in os.walk(self.software):
            if "easybuild" in names or "libexec" in names:
                directories.append(Path(parent))
                names.clear()
            names[:] = [name for name in names if not name.startswith(".")]
        return sorted(directories)

    @cached_property
    def module_files(self) -> ModuleFiles:
        return ModuleFiles([self.modules])

    @cached_property
    def loadable_module_files(self) -> ModuleFiles:
        """The site's module files, and those of the other trees on $MODULEPATH, such as EESSI's."""
        other_trees = [Path(path) for path in os.environ.get("MODULEPATH", "").split(":") if os.path.isdir(path)]
        other_trees = [path for path in other_trees if not path.resolve().is_relative_to(self.modules.resolve())]
        return ModuleFiles([self.modules, *other_trees]) if other_trees else self.module_files

    def lacks_module_file(self, module: str) -> bool:
        if not self._has_plain_names:
            return not any(file.is_module for file in self.module_files.find_by_installation(self.software / module))
        name, version = module.split("/")
        paths = (f"{self.modules}/{name}/{prefix}{version}{suffix}" for prefix in ("", ".") for suffix in (".lua", ""))
        return not any(map(os.path.isfile, paths))
