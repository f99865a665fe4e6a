"""The node's software: this checkout's easyblock, two installations made with it, and their users."""

import functools
import hashlib
import os
import re
import shlex
import shutil
import tarfile
import uuid
from dataclasses import dataclass
from importlib import metadata

from sites import node
from support import REPO, build_once, images, wheels
from support.sites import Site

# The path of tests/sites/jobs on the node.
JOBS_DIRECTORY = "/appl/jobs"
SOURCE_DIRECTORY = "/var/tmp/sources"
PYTORCH_INDEX, PYPI = "http://127.0.0.1:8001/whl/rocm5.6", "http://127.0.0.1:8002/simple"


def use_runtime(name):
    current = node.STATE_DIRECTORY / "runtime"
    if not current.exists() or current.read_text() != name:
        end_sessions()
        node.sh(f"/mnt/guest/use-runtime.sh {name}")
        current.write_text(name)


def use_process_tracker(name):
    """Make Slurm track a step's processes with proctrack/NAME."""
    node.sh(f"""
        grep -qx ProctrackType=proctrack/{name} /etc/slurm/slurm.conf && exit
        sed -i 's|^ProctrackType=.*|ProctrackType=proctrack/{name}|' /etc/slurm/slurm.conf
        systemctl restart slurmctld slurmd
    """)


def end_sessions():
    """End the jobs and the idle containers that earlier tests left on the node."""
    node.sh("scancel --partition=all; systemctl kill --signal=KILL 'session-*.scope' || true")


def find_leaked_resources():
    """Return Alice's processes, except those of her systemd, and the loop devices that are still attached."""
    lines = node.sh("ps --no-headers --user alice -o uunit,args; losetup --all").stdout.splitlines()
    return [line for line in lines if not line.startswith(("init.scope", "dbus.service"))]


@functools.cache
def deploy_checkout():
    """Copy this checkout's easyblocks and jobs to the node. Return a checksum of the easyblocks."""
    site = "usr/local/lib/python3.13/dist-packages/easybuild"
    digest = hashlib.sha256()
    with tarfile.open(node.SHARED_DIRECTORY / "checkout.tar", "w") as archive:
        for source, target in (
            (REPO / "easyblocks", f"{site}/easyblocks/generic"),
            (REPO / "tests/sites/jobs", "srv" + JOBS_DIRECTORY),
        ):
            for path in sorted(source.rglob("*")):
                if path.is_file() and path.suffix != ".pyc":
                    archive.add(path, f"{target}/{path.relative_to(source)}")
                    digest.update(path.read_bytes() if source.name == "easyblocks" else b"")
        # ebtorch depends on it.
        spy = metadata.distribution("py-spy")
        for file in spy.files:
            archive.add(file.locate(), "usr/local/" + os.path.normpath(f"lib/python3.13/dist-packages/{file}"))
    node.sh(f"""
        rm -rf /{site}/easyblocks/generic/_ebtorch
        tar -xf /mnt/checkout.tar -C / --no-same-owner
        python3 -O -m compileall -q -x /files/ /{site}/easyblocks/generic/{{_ebtorch,pytorch*.py}}
    """)
    return digest.hexdigest()


@functools.cache
def serve_indexes():
    directory = node.SHARED_DIRECTORY / "indexes"
    if directory.exists():
        return
    wheels.fill_indexes(directory / "8001", directory / "8002")
    shutil.copy(REPO / "tests/support/index.py", directory)
    node.sh("for port in 8001 8002; do systemd-run python3 /mnt/indexes/index.py /mnt/indexes/$port $port; done")


def upload_image(image, directory):
    """Copy `image` to `directory` on the node, and make the user `installer` its owner."""
    if not (node.SHARED_DIRECTORY / image.name).exists():
        node.sh(f"install -Dt {directory} {node.share_file(image)}; chown -R installer: {directory}")


@dataclass
class Installation:
    """A software tree on NFS that holds one module."""

    name: str
    runtime: str
    easyconfig: str
    torch_version: str

    def build(self, build_count=1):
        """Run eb as an ordinary user. For several builds, an easystack avoids restarting eb under emulation."""
        stack = "easyconfigs:\n" + f"  - /mnt/{self.name}/PyTorch.eb\n" * build_count
        (node.SHARED_DIRECTORY / self.name / "stack.yaml").write_text(stack)
        targets = f"/mnt/{self.name}/PyTorch.eb" if build_count == 1 else f"--easystack /mnt/{self.name}/stack.yaml"
        path_options = f"--prefix /appl/{self.name} --buildpath /var/tmp/build --sourcepath {SOURCE_DIRECTORY}"
        # A rebuild under emulation is slow enough without the checks, which the first installation has run.
        skipped = "all" if build_count > 1 else ""
        node.sh(
            f"EBTORCH_SKIP_CHECKS={skipped} PIP_INDEX_URL={PYPI} eb --rebuild {path_options} {targets}", "installer"
        )

    @property
    def load_command(self):
        return f"module use /appl/{self.name}/modules/all; module load PyTorch"

    def install(self):
        """Install, unless an earlier run on this node has, with the same easyblock."""
        directory, state = node.SHARED_DIRECTORY / self.name, deploy_checkout() + self.easyconfig
        directory.mkdir(exist_ok=True)
        if not (directory / "done").exists() or (directory / "done").read_text() != state:
            (directory / "PyTorch.eb").write_text(self.easyconfig)
            use_runtime(self.runtime)
            self.build()
            (directory / "done").write_text(state)
        return self


def install_from_sif(name, runtime, sif, torch_version, **parameters):
    """Install a module for the image at the node's path `sif`, without copying it."""
    directory, _, file = sif.rpartition("/")
    parameters = {"easyblock": "PyTorchContainer", "name": "PyTorch", "homepage": "https://pytorch.org/"} | parameters
    parameters |= {"description": "A test.", "sources": [file], "image_dirs": [directory], "copy_image": False}
    text = "toolchain = SYSTEM\n" + "".join(f"{key} = {value!r}\n" for key, value in parameters.items())
    return Installation(name, runtime, text, torch_version).install()


@functools.cache
def install_shipped_module():
    """Install PyTorch-2.2.0-rocm.eb on a node like LUMI's, with only its base image and indexes redirected."""
    base = images.get_oci_archive("python").resolve()
    text = (REPO / "easyconfigs/PyTorch-2.2.0-rocm.eb").read_text()
    for name, value in ("image_uri", f"oci-archive:{base}"), ("torch_index_url", PYTORCH_INDEX):
        text, count = re.subn(rf"(?m)^{name} = .*", f"{name} = {value!r}", text)
        assert count == 1

    def fetch(directory):
        """Unpacking and packing an image would take the emulator longer than all the tests."""
        (directory / "PyTorch.eb").write_text(text)
        Site(directory).eb("--fetch", "PyTorch.eb")

    fetched = build_once(node.SYSTEM_DIRECTORY / "fetched" / hashlib.sha256(text.encode()).hexdigest()[:12], fetch)
    (sif,) = fetched.glob("sources/p/PyTorch/*.sif")
    upload_image(sif, f"{SOURCE_DIRECTORY}/p/PyTorch")
    serve_indexes()
    return Installation("shipped", "lumi", text, "2.2.0+rocm5.6").install()


@functools.cache
def install_lumi_module():
    """Install an image like LUMI's older ones, which has no git, with an unprivileged runtime."""
    sif, torch_version = images.get_sif("lumi-conda"), images.TORCH["lumi-conda"]["version"]
    upload_image(sif, "/srv/appl/images")
    return install_from_sif(
        "lumi-image", "unprivileged", f"/appl/images/{sif.name}", torch_version, **images.FAMILIES["lumi-conda"]
    )


class User:
    """A user who loads an installation's module, and works in a new subdirectory of their home."""

    def __init__(self, name, installation):
        self.name, self.installation = name, installation
        self.directory = f"/users/{name}/{uuid.uuid4().hex[:8]}"

    def sh(self, script, *, env=None, **options):
        defaults = {
            "EBTORCH_USER_DIR": f"{self.directory}/packages",
            "EBTORCH_IDLE_SECONDS": "60",
            # Under emulation the checks of pytorch-doctor take minutes, and each installation has run them.
            "EBTORCH_SKIP_CHECKS": "all",
            "JOBS": JOBS_DIRECTORY,
        }
        assignments = shlex.join(f"{name}={value}" for name, value in (defaults | (env or {})).items())
        preamble = [
            f"mkdir -p {self.directory}",
            f"cd {self.directory}",
            f"export {assignments}",
            f". {JOBS_DIRECTORY}/functions.sh",
        ]
        return node.sh("\n".join([*preamble, self.installation.load_command, script]), self.name, **options)

    def get_output_lines(self, script, **options):
        return self.sh(script, **options).stdout.splitlines()
