"""Write a container module's revision and render its help and footer, from its manifest."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from ...launcher.host.runtime import PREFIXES
from ...model import command_table, layout, user_directory
from ...model.manifest import MANIFEST_PATH, ContainerManifest, serialize_manifest
from ...revisions.store import ENTRY
from .. import static_files
from ..render import render_template
from . import host_commands, launcher_files

MAIN_PACKAGES = """
    torch torchvision torchaudio triton numpy transformers accelerate deepspeed lightning flash-attn xformers vllm
    horovod mpi4py poptorch
"""
ADDON_CONFLICT_MESSAGE = (
    "cannot be loaded under add-ons that were built for another container module. Unload those first."
)
CONTAINER_CONFLICT_MESSAGE = (
    "cannot be loaded beside another container module. Unload that one first. "
    "To use both modules' packages together, the site can build one of them as a PyTorchLayer."
)


def write_files(target: Path, files: dict[str, str]) -> None:
    """Write `files`, which maps paths relative to `target` to their text."""
    for name, text in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_text(text, encoding="utf-8")


def make_executable(path: Path) -> None:
    path.chmod(path.stat().st_mode | (path.stat().st_mode & 0o444) >> 2)


def write_revision(manifest: ContainerManifest) -> None:
    metadata, target = manifest.facts, Path(manifest.revision)
    for directory in "libexec", "examples":
        static_files.copy_static_directory(directory, target / directory)
    launcher_files.install_launcher(manifest, target / "libexec")
    prefixes = manifest.prefixes if metadata.has_pip else [*manifest.prefixes, f"{manifest.root}/{layout.PIP_PREFIX}"]
    files = {
        ENTRY: render_template("entry", manifest=manifest),
        MANIFEST_PATH: serialize_manifest(manifest),
        # The installation is a venv of the image's Python, which makes sys.executable a host command.
        "pyvenv.cfg": f"home = {Path(metadata.base_python).parent}\ninclude-system-site-packages = true\n",
        f"{metadata.site_packages}/ebtorch.pth": render_template("ebtorch.pth", manifest=manifest, prefixes=prefixes),
        # LUMI's job scripts source this.
        "runscripts/init-conda-venv": f"source {shlex.quote(manifest.root)}/libexec/activate.sh\n",
        # A container has this directory bound over interpreter/; see startup/child.py.
        "libexec/interpreter/python": launcher_files.format_child_script(manifest),
    }
    write_files(target, files)
    make_executable(target / "libexec/interpreter/python")
    (target / "libexec" / layout.INTERPRETER).symlink_to(metadata.base_python)
    # Tools on the host, such as uv, would otherwise install packages into this venv.
    (target / metadata.site_packages).chmod(0o555)
    make_executable(target / ENTRY)
    runtimes = [name for name in layout.RUNTIMES if os.path.exists(Path(manifest.runtime).with_name(name))]
    links = {
        "bin": [*host_commands.get_builtin_commands(metadata), *runtimes, *manifest.commands],
        "runscripts": host_commands.RUNSCRIPTS,
        "libexec": ["module", *command_table.list_commands_in("libexec")],
        "interpreter": ["python", "python3"],
    }
    for directory, names in links.items():
        (target / directory).mkdir(exist_ok=True)
        for name in names:
            is_python = directory == "bin" and name.startswith("python")
            # Absolute, because runscripts is also mounted at /runscripts.
            (target / directory / name).symlink_to(target / ("interpreter/python" if is_python else ENTRY))
    # Packages read their data under sys.prefix, and Jupyter reads its settings there too.
    (target / "share").symlink_to(f"{layout.SCRATCH}/share")
    if metadata.jupyter_prefix:
        (target / "etc").symlink_to(f"{metadata.jupyter_prefix}/etc")


def render_help(manifest: ContainerManifest) -> str:
    versions = manifest.facts.packages
    packages = [f"{name} {versions[name]}" for name in MAIN_PACKAGES.split() if name in versions]
    return render_template("help.txt", manifest=manifest, packages=packages, warnings=manifest.facts.missing_compilers)


def render_footer(manifest: ContainerManifest, syntax: str, *, installation: str, revision: Path) -> str:
    """`installation` contains the commands, and `revision` is the path by which the module refers to the revision."""
    revision_path = str(revision) if manifest.revision else manifest.root
    return render_template(
        f"footer.{syntax}",
        manifest=manifest,
        installation=installation,
        revision=revision_path,
        images=[path.replace(manifest.revision or manifest.root, revision_path, 1) for path in manifest.image_paths],
        site_binds=[*manifest.options.binds, *manifest.optional_binds],
        squashfs_path=f"/{user_directory.LINK}",
        squashfs_bind_suffix=f":{layout.USER_SQUASHFS}:{layout.SQUASHFS_BIND_OPTIONS}",
        venv_activators=[f"{prefix}ENV_{name}" for name in layout.ACTIVATORS[1:] for prefix in PREFIXES],
        inner_path=f"{manifest.root}/bin:/runscripts",
        activate=f"source {manifest.root}/libexec/activate.sh",
        has_conda=bool(manifest.facts.environment.get("WITH_CONDA")),
        container_conflict_message=CONTAINER_CONFLICT_MESSAGE,
        addon_conflict_message=ADDON_CONFLICT_MESSAGE,
    )
