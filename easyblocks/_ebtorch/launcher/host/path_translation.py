"""Translate a host program's paths from the container to the host, for binds whose target differs from the source."""

import os

from ...distributed import schedulers
from ...model.errors import CommandError
from ...model.files import is_within
from ...model.invocation import Invocation
from ...model.layout import HOST, RUNTIMES
from . import binds

# Their arguments refer to another machine.
_REMOTE_COMMANDS = ("ssh", "pdsh")
# These start commands that may enter a container again, where the same binds apply.
_LAUNCH_COMMANDS = (*RUNTIMES, *(name for scheduler in schedulers.SCHEDULERS for name in scheduler.commands))


def translate_invocation(invocation: Invocation, remapped_binds: "list[str]") -> Invocation:
    """Translate the paths in the environment and the arguments. Raise CommandError for an argument that cannot be."""
    env = dict(invocation.env)
    directory_binds = _filter_directory_binds(remapped_binds)
    for name, value in invocation.env.items():
        if value.startswith("/") and ":" not in value and not name.startswith(("APPTAINER", "SINGULARITY", "EBTORCH")):
            env[name] = binds.translate_to_host_path(value, directory_binds)
    if invocation.name in _REMOTE_COMMANDS:
        return invocation.replace(env=env)
    arguments = [_translate_argument(invocation, argument, remapped_binds) for argument in invocation.arguments]
    return invocation.replace(env=env, arguments=arguments)


def _filter_directory_binds(remapped_binds: "list[str]") -> "list[str]":
    return [bind for bind in remapped_binds if not binds.is_image_bind(bind)]


def _translate_argument(invocation: Invocation, argument: str, remapped_binds: "list[str]") -> str:
    prefix, path = _split_argument(argument)
    host_path = _translate_path(path, invocation.working_directory, _filter_directory_binds(remapped_binds))
    is_translated = host_path != path and " " not in path
    if not is_translated and invocation.name not in _LAUNCH_COMMANDS:
        # The argument may have a container path embedded in it, as the script of `sh -c` does.
        for bind in remapped_binds:
            target = binds.get_target(bind)
            if _contains_path(argument, target):
                hint = "Copy it out first" if binds.is_image_bind(bind) else f"Write {binds.get_source(bind)} instead"
                raise CommandError(f"'{argument}' names {target}, which only the container has there. {hint}.", 126)
    return prefix + host_path


def _split_argument(argument: str) -> "tuple[str, str]":
    """Split `argument` into a prefix, such as --output=, -o or file://, and a possible path."""
    name, equals_sign, value = argument.partition("=")
    if equals_sign and "/" not in name and " " not in name:
        return name + equals_sign, value
    short_option = argument[:2] if argument.startswith("-") else ""
    for prefix in "file://", "@", short_option:
        if argument.startswith(f"{prefix}/"):
            return prefix, argument[len(prefix) :]
    return "", argument


def _translate_path(path: str, working_directory: str, directory_binds: "list[str]") -> str:
    """Return the host's path for the file that `path` names in the container. That is `path` itself if it is valid."""
    if not path or path.startswith("-"):
        return path
    container_path = os.path.normpath(os.path.join(working_directory, path))
    host_path = binds.translate_to_host_path(container_path, directory_binds)
    if host_path == container_path and any(binds.get_target(bind) != HOST for bind in directory_binds):
        # A symlink may lead into a bind's target.
        real_path = os.path.realpath(container_path)
        if any(is_within(real_path, binds.get_target(bind)) for bind in directory_binds):
            host_path = binds.translate_to_host_path(real_path, directory_binds)
    host_directory = binds.translate_to_host_path(working_directory, directory_binds)
    if host_path == os.path.normpath(os.path.join(host_directory, path)):
        return path
    return host_path + "/" if path.endswith("/") and host_path != "/" else host_path


def _contains_path(text: str, directory: str) -> bool:
    """Return whether `text` has `directory` or a path below it. A path after a colon is on another machine."""
    parts = text.split(directory)
    return any(
        not _is_name_character(before[-1:], "/:~") and not _is_name_character(after[:1], "")
        for before, after in zip(parts, parts[1:])
    )


def _is_name_character(character: str, extra_characters: str) -> bool:
    return bool(character) and (character.isalnum() or character in "._-" + extra_characters)
