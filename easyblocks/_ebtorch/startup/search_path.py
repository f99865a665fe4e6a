"""Build sys.path: the venv, the user's packages, the given prefixes, and last the base interpreter's packages.

set_native_path() does the same for native modules, whose prefixes come from the environment.

`site` runs the import lines of a venv's .pth files before it adds the other directories up to Python 3.14, and after
that from 3.15 (PEP 829). So the order is computed here, and applied from the .pth file and again when `site` has ended.

Layers and frozen images hold a copy of this file, and every start imports it. It imports only what `site` has loaded.
"""

import os
import site
import sys

# Such as lib/python3.14t/site-packages for a free-threaded build.
SITE_PACKAGES = f"lib/{os.path.basename(os.path.dirname(os.__file__))}/site-packages"


def sort_entries(entries: "list[str]", site_directories: "list[str]") -> "list[str]":
    """Return `entries` without duplicates, and with `site_directories` in their given order.

    PYTHONPATH and the standard library, which ends with lib-dynload, stay in front. Any other entry was added by a .pth
    file, and moves with the site directory that precedes it.
    """
    directory_ranks = {directory: rank for rank, directory in enumerate(dict.fromkeys(site_directories))}
    ranks: dict[str, int] = {}
    rank, is_past_stdlib = -1, False
    for entry in entries:
        if is_past_stdlib:
            rank = directory_ranks.get(entry, rank)
        ranks.setdefault(entry, rank)
        is_past_stdlib = is_past_stdlib or str(entry).endswith("lib-dynload")
    return sorted(ranks, key=ranks.__getitem__)


def find_site_directories(prefixes: "list[str]") -> "list[str]":
    return list(filter(os.path.isdir, site.getsitepackages(prefixes)))


def is_user_site_enabled() -> bool:
    """Before 3.15, `site` has not decided yet when it reads a venv's .pth files."""
    return site.ENABLE_USER_SITE is not False and bool(site.check_enableusersite())


class SearchPath:
    """Adds `prefixes` to the running venv. `packed_prefix` holds the user's packed packages, if there are any."""

    def __init__(self, prefixes: "list[str]", packed_prefix: str = "") -> None:
        self.prefixes = prefixes
        self.venv_directory = f"{sys.prefix}/{SITE_PACKAGES}"
        self.user_directories, self.packed_directories = [], []
        if is_user_site_enabled():
            self.user_directories = list(filter(os.path.isdir, [site.getusersitepackages()]))
            self.packed_directories = [f"{packed_prefix}/{SITE_PACKAGES}"] if packed_prefix else []
        self.prefix_directories = find_site_directories(prefixes)

    def add_directories(self) -> None:
        """Add the directories, and process their .pth files. Call it from a .pth file of the venv."""
        # An import line may need a package from any of the directories.
        sys.path += self.list_directories()
        self.sort_path()
        for directory in [*self.packed_directories, *self.prefix_directories]:
            # The duplicate entry shows sort_entries() to which directory the following entries belong.
            sys.path.append(directory)
            site.addsitedir(directory, set(sys.path) - {directory})
            self.sort_path()
        # The same, for the venv's remaining .pth files.
        sys.path.append(self.venv_directory)
        sys.meta_path.insert(0, self)

    def sort_path(self) -> None:
        # site.PREFIXES may hold more than the base prefix, such as Fedora's /usr/local.
        base_prefixes = [*site.PREFIXES, sys.base_prefix, sys.base_exec_prefix]
        base_directories = site.getsitepackages([prefix for prefix in base_prefixes if prefix != sys.prefix])
        order = [*site.getsitepackages([sys.prefix]), *self.list_directories(), *base_directories]
        sys.path[:] = sort_entries(sys.path, order)

    def list_directories(self) -> "list[str]":
        """The packed copy precedes the user's directory, whose files are deleted once no older program is left."""
        return [*self.packed_directories, *self.user_directories, *self.prefix_directories]

    def find_spec(self, name: str, *_: object) -> None:
        """`site` imports sitecustomize when it has added all of its directories."""
        if name != "sitecustomize":
            return
        # importlib is iterating over the old list.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        self.sort_path()
        # `site` no longer reads these. Other programs do: pip, to exclude the directories from an isolated build.
        site.PREFIXES[:] = dict.fromkeys([sys.prefix, *self.prefixes, *site.PREFIXES])
        if self.packed_directories:
            site.USER_SITE = self.packed_directories[0]


_extended_prefixes: "set[str]" = set()


def extend_venv(venv_prefix: str, prefixes: "list[str]") -> None:
    """Add `prefixes` after the venv of a layer or a frozen image. Its .pth file calls this, twice before 3.15."""
    if venv_prefix in _extended_prefixes:
        return
    _extended_prefixes.add(venv_prefix)
    directories = find_site_directories(prefixes)
    if sys.prefix == venv_prefix:
        # Some images have their own venv on PYTHONPATH, where it would shadow this one.
        sys.path[:] = [entry for entry in sys.path if entry not in directories]
        SearchPath(prefixes).add_directories()
        return
    # Another venv has this one among its prefixes, and sorts sys.path.
    for directory in directories:
        if directory not in sys.path:
            site.addsitedir(directory)


# Native modules


def set_native_path(*, use_user_directory: bool, is_isolated_venv: bool) -> bool:
    """Order the directories of the loaded modules. Returns whether the user site belongs to a wheel cell's torch.

    The order is PYTHONPATH and the venv, the user's directory, add-ons, the wheel cell, ~/.local, and the modules that
    the cell depends on. Unrelated modules keep their positions, so the one that was loaded last comes first.
    """
    from ..model import layout, native_metadata

    prefixes = list(filter(None, os.environ.get("EBPYTHONPREFIXES", "").split(":")))
    found = {prefix: native_metadata.read_metadata(prefix) for prefix in prefixes}
    modules = {prefix: metadata for prefix, metadata in found.items() if metadata}
    if not modules:
        return False
    torch_root = os.environ.get("EBROOTPYTORCH", "")
    build_id = modules[torch_root].build_id if torch_root in modules else ""
    incompatible = [prefix for prefix in modules if build_id and modules[prefix].build_id not in ("", build_id)]
    for prefix in incompatible:
        message = f"ignoring the add-on in {prefix}: it was built for {modules.pop(prefix).build_id}, not {build_id}"
        print(f"PyTorch-tools: {message}. Ask your site to rebuild it.", file=sys.stderr)

    default_user_site = site.getusersitepackages()
    has_user_directory = bool(use_user_directory and build_id and not os.environ.get("PYTHONUSERBASE"))
    if has_user_directory:
        base = os.environ.get("EBTORCH_USER_DIR") or os.path.expanduser(f"~/{layout.DEFAULT_USER_DIRECTORY}")
        site.USER_BASE = os.path.abspath(f"{base}/{native_metadata.USER_SUBDIRECTORY}/{build_id}")
        site.USER_SITE = get_site_directory(site.USER_BASE)
        if not is_isolated_venv and is_user_site_enabled() and os.path.isdir(site.USER_SITE):
            site.addsitedir(site.USER_SITE)

    # EasyBuild's sitecustomize adds these one by one, and may not have reached all of them. An isolated venv has none.
    module_sites = [] if is_isolated_venv else list(map(get_site_directory, prefixes))
    path = [*sys.path, *(entry for entry in module_sites if entry not in sys.path and os.path.isdir(entry))]
    excluded = list(map(get_site_directory, incompatible))
    sys.path[:] = compute_native_path(
        [entry for entry in path if entry not in excluded],
        roots={name: root for name, root in os.environ.items() if name.startswith("EBROOT") and root},
        dependencies={prefix: metadata.dependency_variables for prefix, metadata in modules.items()},
        user_site=site.getusersitepackages() if build_id else "",
        shared_site=default_user_site if has_user_directory or not build_id else "",
    )
    return has_user_directory


def compute_native_path(
    path: "list[str]",
    *,
    roots: "dict[str, str]",
    dependencies: "dict[str, list[str]]",
    user_site: str,
    shared_site: str,
) -> "list[str]":
    """`roots` maps EBROOT variables to their values. `dependencies` maps a root to the variables that it precedes."""
    longest_first = sorted(set(roots.values()), key=len, reverse=True)
    owners = {entry: next((root for root in longest_first if entry.startswith(f"{root}/")), "") for entry in path}
    # The standard library is in the Python module's root, and must precede every package.
    owners.update(dict.fromkeys(filter(_is_standard_library, path), ""))
    shared_entries = _list_entries_of(shared_site, [entry for entry in path if not owners[entry]], user_site)
    user_sites = [entry for entry in path if entry == user_site]
    others = [entry for entry in path if entry != user_site]
    ordered = [entry for entry in others if owners[entry] or entry in shared_entries]
    first = [entry for entry in others if entry not in ordered]
    # A dependent has all the dependencies of its dependencies, so this handles it before them.
    for root in sorted(dependencies, key=lambda root: -len(dependencies[root])):
        indexes = [index for index, entry in enumerate(ordered) if owners[entry] == root]
        if indexes:
            dependency_roots = {roots[name] for name in dependencies[root] if name in roots} - {root}
            before, after = ordered[: indexes[0] + 1], ordered[indexes[0] + 1 :]
            moved = [entry for entry in before if owners[entry] in dependency_roots or entry in shared_entries]
            ordered = [*(entry for entry in before if entry not in moved), *moved, *after]
    return [*first, *user_sites, *ordered]


def _is_standard_library(entry: str) -> bool:
    directory = os.path.dirname(os.__file__)
    is_archive = entry.startswith(f"{os.path.dirname(directory)}/python") and entry.endswith(".zip")
    return is_archive or entry in (directory, f"{directory}/lib-dynload")


def _list_entries_of(site_directory: str, path: "list[str]", user_site: str) -> "list[str]":
    """Return `site_directory`, and the entries after it that its .pth files have added."""
    if site_directory not in path:
        return []
    entries = [site_directory]
    for entry in path[path.index(site_directory) + 1 :]:
        if entry == user_site or entry.endswith("-packages"):
            break
        entries.append(entry)
    return entries


def get_site_directory(prefix: str) -> str:
    return f"{prefix}/{SITE_PACKAGES}"
