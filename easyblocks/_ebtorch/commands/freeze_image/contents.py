"""The files that a frozen image adds to the base image: a venv with a copy of each site directory on sys.path.

The directories stay separate and keep their order, so each import resolves as it does under the module.
"""

from __future__ import annotations

import csv
import json
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from ... import command_context
from ...model import loaded
from ...model.distributions import find_distributions
from ...model.layout import LAYER, LIBRARIES, USER_SQUASHFS
from ...model.urls import strip_credentials
from ...startup import running_python
from ...startup.running_python import SITE
from ...startup.torch_compatibility import get_canonical_name

# `ebtorch import` reads this label.
LABEL = "org.ebtorch.frozen"
# These are never copied. Users keep tokens in `activate`.
VENV_PROGRAMS = re.compile(r"(python|pip|𝜋thon)[\d.]*|(de)?activate([._].*)?", re.IGNORECASE)
PYTHON_SHEBANG = re.compile(rb"#!.*python.*\n|#!/bin/sh\n'''exec' .*python.*\n' '''\n")
MAX_LISTED_FILES = 10


@dataclass
class SitePart:
    """A site directory to copy, with the prefix that holds its scripts and data files."""

    title: str
    site: Path
    prefix: Path
    belongs_to_user: bool
    # The files that point outside the image, such as those of editable projects.
    skipped: set[Path] = field(default_factory=set)

    @cached_property
    def files(self) -> dict[Path, Path]:
        """The files that its packages have installed outside the site directory, by path relative to the prefix."""
        files: dict[Path, Path] = {}
        for record_file in self.site.glob("*.dist-info/RECORD"):
            if record_file.parent in self.skipped:
                continue
            lines = record_file.read_text(encoding="utf-8").splitlines()
            for row in csv.reader(line for line in lines if line.lstrip('"').startswith("../")):
                name = Path(os.path.normpath(Path(SITE, row[0])))
                # A user's SquashFS image may hold only `lib`.
                sources = self.site.parents[2] / name, self.prefix / name
                # A user's `etc` may hold Jupyter's passwords.
                if name.parts[0] != ".." and not (self.belongs_to_user and name.parts[0] == "etc"):
                    files.update((name, path) for path in sources if path.is_file())
        return files

    def list_user_files(self) -> set[Path]:
        """Return the files in a user's `bin` and `share`. Personal scripts and kernels there often hold tokens."""
        if not self.belongs_to_user:
            return set()
        paths = (path for name in ("bin", "share") for path in (self.prefix / name).rglob("*"))
        return {
            path
            for path in paths
            if path.is_file() and path.suffix != ".pyc" and not VENV_PROGRAMS.fullmatch(path.name)
        }


class ImageContents:
    """Decides what to add to the base image that is mounted at `image`. `omitted` describes what is left out."""

    def __init__(self, image: Path) -> None:
        self.image, self.manifest = image, command_context.get_manifest()
        self.modules = loaded.read_from_environment().describe_modules()
        # The base may be a frozen image itself.
        names = ["ebtorch-frozen", *(f"ebtorch-frozen-{number}" for number in range(2, 100))]
        self.prefix = "/" + next(name for name in names if not (image / name).exists())
        # A conda environment is not relocatable.
        self.keeps_layer = self.manifest.has_layer and any(Path(LAYER).glob("*/conda-meta"))
        self.parts = self._find_parts()
        self.omitted = self._exclude_external_paths()
        self.omitted += [*self._describe_unowned_files(), *self._describe_site_settings()]

    def _find_parts(self) -> list[SitePart]:
        """Return the site directories to copy, in the order of sys.path."""
        user_base = Path(running_python.PACKAGES)
        parts = [SitePart("your packages", Path(root, SITE), user_base, True) for root in (user_base, USER_SQUASHFS)]
        if running_python.in_user_venv():
            parts.append(SitePart("your venv", Path(sys.prefix, SITE), Path(sys.prefix), True))
        titles = {f"{addon}/env": os.path.basename(addon) for addon in running_python.ADDONS}
        if self.manifest.has_layer and not Path(LAYER, "env/conda-meta").exists():
            titles[f"{LAYER}/env"] = "the base's layer"
        parts += [SitePart(title, Path(prefix, SITE), Path(prefix), False) for prefix, title in titles.items()]
        by_site = {str(part.site): part for part in parts if part.site.is_dir()}
        return [by_site[entry] for entry in dict.fromkeys(sys.path) if entry in by_site]

    def _exclude_external_paths(self) -> list[str]:
        """Mark editable projects and symlinks to outside directories as skipped. Returns a note for each."""
        notes = []
        for part in self.parts:
            part.skipped.add(part.site / "ebtorch.pth")
            for package in find_distributions(path=[str(part.site)]):
                origin = json.loads(package.read_text("direct_url.json") or "{}")
                if origin.get("dir_info", {}).get("editable"):
                    name = get_canonical_name(package)
                    notes.append(f"the editable project {name} in {urlsplit(origin['url']).path}")
                    files = [Path(os.path.normpath(part.site / file)) for file in package.files or []]
                    part.skipped.update(files, (path.parent for path in files if path.parent.suffix == ".dist-info"))
            for link in part.site.glob("*.egg-link"):
                notes.append(f"the editable project {link.stem} in {link.read_text().splitlines()[0]}")
                part.skipped.add(link)
            if not part.belongs_to_user:
                continue
            for parent, subdirectories, _ in os.walk(part.site):
                for link in (Path(parent, name) for name in subdirectories):
                    if link.is_symlink() and part.site.resolve() not in link.resolve().parents:
                        notes.append(f"the linked directory {link.name} in {link.resolve().parent}")
                        part.skipped.add(link)
        handled_prefixes = (running_python.ROOT + "/", LAYER, *(str(part.site) for part in self.parts))
        for entry in sys.path:
            is_reported = any(note.endswith(f" in {entry}") for note in notes)
            is_included = entry.startswith(handled_prefixes) or os.path.lexists(self.image / entry[1:])
            if os.path.exists(entry) and not (is_reported or is_included):
                notes.append(f"the directory {entry} on Python's search path")
        return notes

    def _describe_unowned_files(self) -> list[str]:
        # The user's SquashFS image and directory share one prefix.
        installed = {path for part in self.parts for path in (*part.files.values(), *part.skipped)}
        paths = sorted({path for part in self.parts for path in part.list_user_files()} - installed)
        notes = [f"the file {path}, which no package has installed" for path in paths[:MAX_LISTED_FILES]]
        if len(paths) > MAX_LISTED_FILES:
            notes.append(f"{len(paths) - MAX_LISTED_FILES} more such files")
        return notes

    def _describe_site_settings(self) -> list[str]:
        options = self.manifest.options
        notes = [f"the host's library {bind.split(':')[0]}" for bind in self.manifest.library_binds]
        notes += [f"the host's directory {bind.split(':')[0]}" for bind in options.binds + options.optional_binds]
        names = sorted({*options.container_env, *options.container_paths, *options.multinode_env})
        if names:
            notes.append(f"this site's settings of {', '.join(names)}")
        return notes

    def write_to(self, root: Path) -> None:
        """Fill `root` with the files to add at the image's root."""
        venv, metadata = root / self.prefix[1:], self.manifest.facts
        for name in "bin", SITE:
            (venv / name).mkdir(parents=True)
        prefixes = [f"{self.prefix}/parts/{index}" for index in range(len(self.parts))]
        uses_image_packages = any(entry in sys.path for entry in metadata.sys_path if entry.endswith("-packages"))
        # The image's own scripts would start a Python outside the new venv.
        if uses_image_packages:
            for name, path in metadata.scripts.items():
                self._add_program(Path(path), venv / "bin" / name)
        commands = set(self.manifest.commands)
        for part, prefix in reversed(list(zip(self.parts, prefixes))):
            commands.update(self._add_part(part, venv, root / prefix[1:] / SITE))
        prefixes += [prefix for prefix in self.manifest.prefixes if self._is_kept_in_image(f"{prefix}/{SITE}")]
        if uses_image_packages:
            prefixes.append(sys.base_prefix)
        self._add_python(venv, prefixes)
        (venv / "contents.txt").write_text(self._format_inventory(), encoding="utf-8")
        self._add_settings(root / ".singularity.d", sorted(commands))
        _make_world_readable(root)

    def _is_kept_in_image(self, site: str) -> bool:
        """Return whether the site directory `site` is in use, and keeps its path instead of being copied."""
        return site in sys.path and all(site != str(part.site) for part in self.parts)

    def _add_part(self, part: SitePart, venv: Path, site: Path) -> list[str]:
        """Copy `part` to `site`, and its scripts to `venv`. Returns the names of the scripts."""

        def list_ignored(directory: str, names: list[str]) -> list[str]:
            paths = (Path(directory, name) for name in names)
            return [path.name for path in paths if path in part.skipped or not (path.is_dir() or path.is_file())]

        shutil.copytree(part.site, site, ignore=list_ignored)
        _make_world_readable(site)
        for path in site.glob("*.dist-info/direct_url.json"):
            origin = json.loads(path.read_bytes())
            path.write_text(json.dumps({**origin, "url": strip_credentials(origin["url"])}))
        commands = []
        for name, source in part.files.items():
            if name.parent == Path("bin"):
                if not VENV_PROGRAMS.fullmatch(name.name):
                    self._add_program(source, venv / name)
                    commands.append(name.name)
                continue
            # Packages locate data files relative to their own directory, or under sys.prefix.
            for target in site.parents[2] / name, venv / name:
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
            shutil.copy(source, site.parents[2] / name)
            os.link(site.parents[2] / name, venv / name)
        return commands

    def _add_program(self, source: Path, target: Path) -> None:
        content = source.read_bytes()
        if shebang := PYTHON_SHEBANG.match(content):
            content = f"#!{self.prefix}/bin/python\n".encode() + content[shebang.end() :]
        target.write_bytes(content)
        target.chmod(0o755 if os.access(source, os.X_OK) else 0o644)

    def _add_python(self, venv: Path, prefixes: list[str]) -> None:
        python = Path(self.manifest.facts.base_python)
        for name in "python", "python3", f"python{self.manifest.facts.python_abi}":
            (venv / "bin" / name).symlink_to(python)
        # `false` also excludes ~/.local, whose packages are for another Python.
        (venv / "pyvenv.cfg").write_text(f"home = {python.parent}\ninclude-system-site-packages = false\n")
        for name in "search_path", "split_packages":
            shutil.copyfile(Path(running_python.__file__).with_name(f"{name}.py"), venv / SITE / f"_ebtorch_{name}.py")
        (venv / SITE / "frozen.pth").write_text(
            f"import _ebtorch_search_path; _ebtorch_search_path.extend_venv({self.prefix!a}, {prefixes!a})\n"
            "import _ebtorch_split_packages; _ebtorch_split_packages.install_finder()\n"
        )

    def _add_settings(self, directory: Path, commands: list[str]) -> None:
        """Copy the base's .singularity.d to `directory`, and add our label and the launcher's environment variables."""
        shutil.copytree(self.image / directory.name, directory, symlinks=True)
        _make_world_readable(directory)
        metadata, path_prefixes = self.manifest.facts, self.manifest.search_path_prefixes
        labels = json.loads(metadata.labels or "{}")
        labels[LABEL] = json.dumps({"modules": self.modules, "commands": commands})
        (directory / "labels.json").write_text(json.dumps(labels, indent=1))
        variables = {**metadata.tool_defaults, **metadata.activation}
        if metadata.environment.get("WITH_CONDA"):
            variables["WITH_CONDA"] = "true"
        lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
        paths = {**path_prefixes, "PATH": f"{self.prefix}/bin:{path_prefixes['PATH']}"}
        absent_mounts = (LIBRARIES,) if self.keeps_layer else (LIBRARIES, LAYER)
        for name, value in paths.items():
            prepended = ":".join(entry for entry in value.split(":") if entry and not entry.startswith(absent_mounts))
            if prepended:
                lines.append(f'export {name}={shlex.quote(prepended)}"${{{name}:+:${name}}}"')
        # The runtime sources these files in lexical order.
        number = self.prefix.partition("frozen-")[2].zfill(2)
        (directory / f"env/93-frozen-{number}.sh").write_text("\n".join(lines) + "\n", encoding="utf-8")

    def _format_inventory(self) -> str:
        """Return the text of contents.txt: the modules, what is left out, and each package with its origin."""
        titles = {str(part.site): part.title for part in self.parts}
        editable = {path.parent.name.partition("-")[0] for part in self.parts for path in part.skipped}
        lines: dict[str, str] = {}
        for package in find_distributions():
            site, name = str(package.locate_file("")), get_canonical_name(package)
            is_included = site in titles or site.startswith(LAYER) or (self.image / site[1:]).exists()
            if is_included and not (name.replace("-", "_") in editable and package.read_text("direct_url.json")):
                lines.setdefault(name, f"{name}=={package.version}  # {titles.get(site, 'the base')}")
        notes = [*self.modules, self.manifest.build, *(f"left out: {note}" for note in self.omitted)]
        header = [f"# {note}" for note in notes]
        return "".join(f"{line}\n" for line in header + sorted(lines.values()))


def _make_world_readable(directory: Path) -> None:
    """In the image, root owns every file, so the user's umask must not apply. The owner also needs write access."""
    for parent, _, files in os.walk(directory):
        os.chmod(parent, 0o755)
        for path in (Path(parent, name) for name in files):
            if not path.is_symlink():
                path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
