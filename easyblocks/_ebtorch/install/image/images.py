"""Pull a SIF, or build one from a definition file."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import platform
import re
import shutil
import socket
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from easybuild.tools.build_log import EasyBuildError, print_warning

from ...launcher.host.runtime import is_restricted_root
from ...model import locks
from . import squashfs
from .registry_credentials import RegistrySession
from .runtime import Argv, Runtime, get_output_tail, run_command

RETRY_DELAYS = (2, 8)
# A pull that another node started longer ago is assumed to have been killed.
MAX_PULL_SECONDS = 2 * 86400
PRIVILEGE_ERROR_PATTERN = r"fakeroot|namespace|subuid|not permitted|must be (the )?root"
# The runtime's errors that a retry cannot fix, each with a hint.
PERMANENT_ERROR_HINTS = {
    r"no space left|disk quota": "Free some space in the source path and the build path",
    r"manifest.unknown|name.unknown|not found|no such file|digest|reference": "Check the name and digest in image_uri",
}


def split_digest(uri: str) -> tuple[str, str | None]:
    """Validate image_uri, and return its location and its digest, if any."""
    if not re.match(r"[a-z][a-z-]*:", uri):
        raise EasyBuildError("image_uri is %r. Start it with docker://, oras:// or oci-archive:", uri)
    if re.match(r"[a-z]+://[^/]*:[^/]*@[^/]*/", uri):
        raise EasyBuildError("image_uri holds a password. Remove it, and log in with `apptainer registry login`")
    location, separator, digest = uri.partition("@sha256:")
    if separator and not re.fullmatch("[0-9a-fA-F]{64}", digest):
        raise EasyBuildError("The digest in image_uri must be 64 hexadecimal digits, not %r", digest)
    return location, f"sha256:{digest.lower()}" if separator else None


def get_image_file_name(uri: str) -> str:
    """Return a file name that is unique to `uri` and to this CPU architecture."""
    readable = re.sub(r"[^\w.]+", "-", split_digest(uri)[0].rsplit("/", 1)[-1], flags=re.ASCII)[:100]
    return f"{readable}-{platform.machine()}-{hashlib.sha256(uri.encode()).hexdigest()[:12]}.sif"


def pull_image(
    runtime: Runtime, uri: str, target: Path, *, work_directory: Path, compression: str, force: bool
) -> None:
    """Pull `uri` to `target` atomically, with scratch files in `work_directory`. `force` replaces an existing file."""
    source = _resolve_pinned_uri(uri)
    with _lock_image(target) as is_locked, contextlib.ExitStack() as stack:
        if target.exists() and not force:
            return
        scratch = stack.enter_context(_create_scratch_directory(work_directory, target, is_locked))
        partial = stack.enter_context(_create_scratch_directory(target.parent, target, is_locked, "partial"))
        output = partial / "image.sif"
        # `pull` cannot choose a compression, and `build` would repack a SIF and lose its signatures.
        needs_conversion = source.startswith(("docker", "oci"))
        subcommand = ["build", *_get_compression_options(runtime, compression)] if needs_conversion else ["pull"]
        env = runtime.build_environment(TMPDIR=scratch, CACHEDIR=scratch / "cache") | {"TMPDIR": str(scratch)}
        _pull_with_retries([runtime.path, *subcommand, "--force", output, source], env, uri, source)
        squashfs.check_sif(runtime, output)
        with output.open("rb") as file:
            os.fsync(file.fileno())
        output.replace(target)


def _pull_with_retries(command: Argv, env: dict[str, str], uri: str, source: str) -> None:
    """Run `command`, which pulls `source`, until it succeeds or fails permanently. `uri` is for messages."""
    session = RegistrySession([source])
    print(f"== pulling {uri}...", flush=True)
    for delay in (*RETRY_DELAYS, None):
        result = session.run(command, env=env)
        if not result.returncode:
            return
        reason = get_output_tail(result, 2)
        hints = (text for pattern, text in PERMANENT_ERROR_HINTS.items() if re.search(pattern, reason, re.I))
        hint = session.get_authentication_hint(result) or next(hints, None)
        if "://" not in source:
            hint = hint or "Check the archive"
        if hint or delay is None:
            hint = hint or "Check that the registry can be reached, or run `eb --fetch` on a node that can"
            raise EasyBuildError("Pulling %s failed: %s\n%s", uri, reason, hint)
        print_warning(f"The pull failed; trying again in {delay} s")
        time.sleep(delay)


def build_image(runtime: Runtime, definition: Path, target: Path, *, compression: str) -> None:
    """Build `target` from `definition`, in the directory that contains its %files and any base image."""
    # In a user namespace of its own, restricted root has every capability again.
    prefix = ["unshare", "--user", "--map-root-user", "--mount"] if is_restricted_root() else []
    # Apptainer enables fakeroot automatically. SingularityCE needs the option, or falls back to the weaker proot.
    option_sets: list[list[str]] = [[]]
    if os.geteuid() and "apptainer" not in run_command([runtime.path, "--version"]).stdout:
        option_sets = [["--fakeroot"], []] if shutil.which("proot") else [["--fakeroot"]]
    session = RegistrySession(_parse_base_image_uris(definition))
    target.parent.mkdir(exist_ok=True)
    for options in option_sets:
        with _create_scratch_directory(definition.parent, target, False) as scratch:
            command = [*prefix, runtime.path, "build", *options, *_get_compression_options(runtime, compression)]
            env = runtime.build_environment(TMPDIR=scratch, CACHEDIR=scratch / "cache")
            result = session.run([*command, target, definition], env=env, cwd=definition.parent)
        if not result.returncode:
            return
        if hint := session.get_authentication_hint(result):
            raise EasyBuildError("Building %s failed: %s\n%s", definition.name, get_output_tail(result), hint)
        lacks_privileges = re.search(PRIVILEGE_ERROR_PATTERN, get_output_tail(result, 3), re.I)
        if "Running post scriptlet" in result.stdout or not lacks_privileges:
            raise EasyBuildError("Building %s failed: %s", definition.name, get_output_tail(result))
    raise EasyBuildError(
        "This site does not let you build images (%s). Build %s elsewhere, and list the SIF in sources. "
        "SingularityCE 3.11 and later can also build with proot on PATH",
        get_output_tail(result, 1),
        definition.name,
    )


def _parse_base_image_uris(definition: Path) -> list[str]:
    """Return the URI of each stage's base image."""
    uris = []
    for stage in re.split(r"(?im)^(?=\s*bootstrap:)", definition.read_text("utf-8-sig", "replace")):
        header = re.split(r"(?m)^\s*%", stage)[0]
        fields = {key.lower(): value for key, value in re.findall(r"(?m)^\s*(\w+):[ \t]*([^\s#]+)", header)}
        if "bootstrap" in fields:
            parts = (fields.get(key) for key in ("registry", "namespace", "from"))
            uris.append(f"{fields['bootstrap']}://{'/'.join(filter(None, parts)).lstrip('/')}")
    return uris


def _get_compression_options(runtime: Runtime, compression: str) -> list[str]:
    if compression == "gzip" or not runtime.has_option("build", "--mksquashfs-args"):
        return []
    return ["--mksquashfs-args", " ".join(squashfs.get_mksquashfs_options(compression))]


def _resolve_pinned_uri(uri: str) -> str:
    """Return `uri` in the form that the runtime accepts. It verifies a registry's digest, but not an archive's."""
    location, digest = split_digest(uri)
    if not digest:
        return location
    if location.startswith(("docker://", "oras://")):
        return re.sub(r":[\w.-]+$", "", location) + "@" + digest
    if not location.startswith("oci-archive:"):
        raise EasyBuildError("A digest works with docker://, oras:// and oci-archive: only. Remove it from %s", uri)
    path = location.split(":")[1]
    try:
        with tarfile.open(path) as archive:
            index = next(
                archive.extractfile(entry) for entry in archive if os.path.normpath(entry.name) == "index.json"
            )
            digests = [manifest["digest"] for manifest in json.loads(index.read() if index else "")["manifests"]]
    except (OSError, tarfile.TarError, StopIteration, ValueError, KeyError) as error:
        raise EasyBuildError("%s is not a readable OCI archive (%r). Check image_uri", path, error) from error
    if digests != [digest]:
        raise EasyBuildError("%s holds %s, but image_uri asks for %s", path, ", ".join(digests), digest)
    return location


@contextlib.contextmanager
def _lock_image(target: Path) -> Iterator[bool]:
    """Lock `target`, and yield whether the file system supports locks.

    Unlike EasyBuild's locks, this one is released when the process is killed.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    message = f"== waiting for another pull of {target.name}..."
    with target.with_name(f".{target.name}.lock").open("a") as file:
        yield locks.acquire_lock(file.fileno(), before_waiting=lambda: print(message, flush=True))


@contextlib.contextmanager
def _create_scratch_directory(parent: Path, target: Path, is_locked: bool, purpose: str = "work") -> Iterator[Path]:
    """Create a private directory in `parent`, after removing those that killed runs left for `target`.

    `is_locked` means that no other pull runs on this node. The lock may not apply across nodes.
    """
    prefix = f".{target.name}.{purpose}-{hashlib.sha256(bytes(target)).hexdigest()[:8]}-"
    node_prefix = f"{prefix}{hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:8]}-"
    parent.mkdir(parents=True, exist_ok=True)
    for other in parent.glob(prefix + "*"):
        with contextlib.suppress(FileNotFoundError):
            is_abandoned = is_locked and other.name.startswith(node_prefix)
            if is_abandoned or time.time() - other.stat().st_mtime > MAX_PULL_SECONDS:
                run_command(["chmod", "-R", "u+rwX", other])
                shutil.rmtree(other, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=node_prefix, dir=parent) as directory:
        yield Path(directory)
