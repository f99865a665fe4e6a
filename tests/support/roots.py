"""A root file system from which a test image is built."""

import platform
import shutil
import sys

from . import REPO, WORK, run, wheels
from .registry import write_oci_layout

BASE = WORK / "base"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SIF_ARCHITECTURES = {"x86_64": 2, "aarch64": 4}
# Large files that no test uses.
UNUSED_PATTERNS = (
    "lib/*.a lib/python3*/config-*/*.a lib/python3*/idlelib lib/tcl* lib/tk* lib/libicu* man share/[dimt]*"
)


def build_sif(root, target):
    run(["apptainer", "build", "--force", "--mksquashfs-args", "-comp lz4", target, root])


class Root:
    """A minimal Debian system. Its files are hard links to BASE's, so they are replaced and never changed."""

    def __init__(self, directory):
        self.directory, self.path, self.config = directory, directory / "root", None
        run(["cp", "-al", f"{BASE}/.", self.path])
        self.remove("usr/lib/*/gconv usr/lib/*/libapt* usr/lib/apt usr/share/zoneinfo/right")

    def write(self, name, text):
        path = self.path / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)

    def create_symlink(self, name, target):
        (self.path / name.lstrip("/")).symlink_to(target)

    def remove(self, patterns, parent_directory="/"):
        for pattern in patterns.split():
            run(["rm", "-rf", *(self.path / parent_directory.lstrip("/")).glob(pattern)])

    def run(self, *command):
        options = ["--userns", "--writable", "--contain", "--no-home", "--cleanenv", "--pwd", "/"]
        binds = ["--bind", f"{self.directory}:/mnt", "--env", "PIP_BREAK_SYSTEM_PACKAGES=1"]
        run(["apptainer", "exec", *options, *binds, self.path, *command])

    def remove_debian_python(self):
        self.remove("usr/bin/python3* usr/bin/pip* usr/lib/python3* usr/local/lib/python3* usr/share/python*")

    def remove_git(self):
        self.remove("usr/bin/git* usr/lib/git-core usr/share/perl* usr/lib/*/perl usr/lib/*/libperl*")

    def install_conda_packages(self, prefix, *packages):
        """Install `packages` from conda-forge, the only source of Python versions other than Debian's."""
        staged = self.directory / "conda"
        run([sys.executable, REPO / "tools/conda_install.py", staged, *packages, "--used-at", prefix])
        (self.path / prefix[1:]).mkdir(parents=True, exist_ok=True)
        self.remove("man", prefix)
        run(["cp", "-alf", f"{staged}/.", self.path / prefix[1:]])
        shutil.rmtree(staged)
        self.remove(UNUSED_PATTERNS, prefix)

    def install_python(self, version, pip="pip"):
        """Install Python `version` in /usr/local, without conda's metadata."""
        self.remove_debian_python()
        self.install_conda_packages("/usr/local", f"python={version}", pip)
        self.remove("conda-meta", "/usr/local")

    def install_torch(self, python, build):
        wheels.write_stub_torch(self.directory / "wheels", **build)
        wheels.write_wheel(self.directory / "wheels", "numpy", "1.0", scripts=["f2py"])
        wheels.write_wheel(self.directory / "wheels", "accelerate", "1.0", scripts=["accelerate"])
        self.run(python, "-m", "pip", "install", "--no-index", "-f", "/mnt/wheels", "torch", "numpy", "accelerate")

    def set_oci_config(self, *, entrypoint=None, cmd=None, **env):
        """Set the equivalents of a Dockerfile's ENV, ENTRYPOINT and CMD."""
        self.config = {"Env": [f"{name}={value}" for name, value in env.items()], "Entrypoint": entrypoint, "Cmd": cmd}

    def write_sif(self, target):
        """Let Apptainer convert the OCI configuration of an empty image, so that it need not copy the whole root."""
        empty, layout, sandbox, packed = (self.directory / name for name in ("empty", "layout", "sandbox", "packed"))
        (empty / "etc").mkdir(parents=True)
        write_oci_layout(empty, layout, self.config)
        run(["apptainer", "build", "--disable-cache", "--sandbox", sandbox, f"oci:{layout}" if self.config else empty])
        for name in "tmp", "var":  # Ours have the right modes.
            shutil.rmtree(sandbox / name)
        run(["cp", "-a", "--remove-destination", f"{sandbox}/.", self.path])
        run(["mksquashfs", self.path, packed, "-all-root", "-no-xattrs", "-comp", "lz4"])
        primary = ["--datatype=4", "--parttype=2", "--partfs=1", f"--partarch={SIF_ARCHITECTURES[platform.machine()]}"]
        run(["apptainer", "sif", "new", target])
        run(["apptainer", "sif", "add", *primary, "--groupid=1", target, packed])

    def write_oci_archive(self, target):
        write_oci_layout(self.path, self.directory / "layout", self.config)
        run(["tar", "-cf", target, "-C", self.directory / "layout", "blobs", "index.json", "oci-layout"])
