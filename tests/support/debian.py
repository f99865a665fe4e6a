"""PyTorch's real source, as Debian has it: without submodules."""

import functools
import hashlib
import re
from pathlib import Path

from . import WORK, build_once, run

RELEASES = {
    "1.13.1": ("bookworm", "d0355588b8528566d477e6ebf1b4d9d036a6fd75711339f66b27472ce5879dc7"),
    "2.6.0": ("trixie", "099a9601bc40d67656e75735c44abedb0fbe92d08817852ab7472eebb7e6ddff"),
}


def unpack_pytorch_source(version, directory):
    """Unpack the source of `version` in `directory`, and return the source tree."""
    name = f"pytorch_{version}+dfsg.orig.tar.xz"
    cache = build_once(
        WORK / f"debian-pytorch-{version}", functools.partial(_download_tarball, name, *RELEASES[version])
    )
    run(["tar", "-xf", cache / name], cwd=directory)
    (tree,) = directory.glob(f"pytorch-*{version}")
    return tree


def _download_tarball(name, suite, sha256, directory):
    """Download the tarball with apt, using a private configuration and package lists."""
    (directory / "lists/partial").mkdir(parents=True)
    # Other distributions lack Debian's signing key, so the tarball is verified by its checksum instead.
    mirror = re.search(r'^DEF_MIRROR="(.*)"', Path("/usr/sbin/debootstrap").read_text(), re.MULTILINE)[1]
    (directory / "sources.list").write_text(f"deb-src [trusted=yes] {mirror} {suite} main\n")
    apt = ["apt-get", f"-oDir::Etc::SourceList={directory}/sources.list", "-oDir::Etc::SourceParts=-"]
    apt += [f"-oDir::State::Lists={directory}/lists", f"-oDir::Cache={directory}"]
    run([*apt, "update"])
    run([*apt, "source", "--download-only", "--tar-only", "pytorch"], cwd=directory)
    assert hashlib.sha256((directory / name).read_bytes()).hexdigest() == sha256
