"""Give a container the file systems that are unresponsive now. The runtime would block forever while binding one.

An overlay has a symlink to each, through HOST. A program that follows it blocks, as it would without a container.
"""

import os

from ...model import files
from ...model.errors import suppress
from ...model.invocation import Invocation
from ...model.layout import HOST
from ...model.settings import Settings
from .. import processes
from ..container import caches
from . import binds, runtime


def create_overlay(
    settings: Settings, invocation: Invocation, command: runtime.RuntimeCommand, unresponsive_paths: "list[str]"
) -> str:
    """Return the path of a SquashFS overlay for `unresponsive_paths`, or '' if this node's runtime cannot use one."""
    sources = {
        path: path for path in unresponsive_paths if binds.get_bind_root(path, settings.image_directories) == path
    }
    for bind in settings.optional_binds:
        if binds.get_source(bind) in unresponsive_paths:
            sources[binds.get_target(bind)] = binds.get_source(bind)
    directory = caches.ensure_private_directory(caches.get_node_directory(invocation), invocation.node)
    if not (sources and directory and settings.automatic_binds):
        return ""
    overlay = f"{directory}/stalled-{processes.compute_digest([sources, command.program, command.options])}.sqsh"
    if not os.path.exists(overlay):
        with suppress(OSError), files.atomic_replace(overlay) as temporary_path:
            _write_overlay(settings, sources, temporary_path)
            options = [*command.options, "--overlay", f"{temporary_path}:ro"]
            test_argv = [command.program, "--silent", "exec", *options, command.image, "/bin/echo", "works"]
            if "works" not in processes.capture_output(test_argv, command.env):
                os.unlink(temporary_path)
    return overlay if os.path.exists(overlay) else ""


def _write_overlay(settings: Settings, sources: "dict[str, str]", output_path: str) -> None:
    """`sources` maps paths in the container to paths on the host."""
    import tempfile

    with tempfile.TemporaryDirectory(dir=os.path.dirname(output_path)) as root:
        for path, source in sources.items():
            os.makedirs(os.path.dirname(root + path), exist_ok=True)
            os.symlink(HOST + source, root + path)
        for directory, _, _ in os.walk(root):
            os.chmod(directory, 0o755)
        program = files.find_executable("mksquashfs", f"{settings.tool_path}:/usr/bin:/usr/sbin")
        processes.capture_output([program, root, output_path, "-all-root", "-no-xattrs"], {})
