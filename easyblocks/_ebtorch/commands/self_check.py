"""self-check: run a module's commands as a new user would. `eb` and pytorch-doctor run it."""

import os
import shutil
import signal
import subprocess
import tempfile

from ..launcher import processes, syscalls
from ..launcher.host import addons
from ..model import files
from ..model.errors import CommandError, suppress
from ..model.invocation import Invocation
from ..model.layout import USER_SQUASHFS
from ..model.settings import Settings
from ..model.stub_wheel import write_stub_wheel

SKIP_VARIABLE = "EBTORCH_SKIP_CHECKS"
TIMEOUT_SECONDS = 300
PACKAGE = "ebtorch_self_check"
# The caller's own packages and settings for Python and pip are not under test.
IGNORED_VARIABLES = ("PYTHON", "PIP_", "VIRTUAL_ENV", "EBTORCH_DEBUG", "EBTORCH_CACHE_ARCHIVE", "EB_SCRIPT_PATH")
PIP_VARIABLES = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}


class CheckError(Exception):
    """The cause of a failed check."""


def run(settings: Settings, invocation: Invocation) -> None:
    """Run the checks that the arguments name, or all. The first failure ends the command."""
    skipped = invocation.getenv(SKIP_VARIABLE).lower().replace(",", " ").split()
    unknown = set(skipped) - {"all", *CHECKS}
    if unknown:
        raise CommandError(
            f"{SKIP_VARIABLE} has {', '.join(sorted(unknown))}. Expected all, or any of {', '.join(CHECKS)}."
        )
    if not settings.can_mount_squashfs:
        skipped.append("pack")
    requested = invocation.arguments or list(CHECKS)
    names = [name for name in requested if name not in skipped and "all" not in skipped]
    if names:
        _run_checks(settings, invocation, names)
    report = f"passed: {', '.join(names) or 'none'}"
    if names != requested:
        report += f"; skipped: {', '.join(name for name in requested if name not in names)}"
    os.write(1, f"{report}\n".encode())


def _run_checks(settings: Settings, invocation: Invocation, names: "list[str]") -> None:
    syscalls.set_child_subreaper()
    parent = invocation.getenv("TMPDIR") if os.path.isdir(invocation.getenv("TMPDIR")) else "/tmp"
    directory = os.path.realpath(tempfile.mkdtemp(prefix="ebtorch-check-", dir=parent))
    try:
        user = TemporaryUser(settings, invocation, directory)
        for name in names:
            try:
                CHECKS[name](user)
            except CheckError as error:
                raise CommandError(f"the check '{name}' failed on {invocation.node}: {error}") from None
    finally:
        _kill_descendants()
        shutil.rmtree(directory, ignore_errors=True)


def _kill_descendants() -> None:
    """End the temporary user's containers. A process that is blocked in a FUSE request ends only with the server."""
    pending = processes.Process(os.getpid()).list_children()
    while pending:
        process = pending.pop()
        pending += process.list_children()
        if process.state:
            with suppress(OSError):
                os.kill(process.pid, signal.SIGKILL)


class TemporaryUser:
    """A user with an empty package directory below `directory`, who therefore shares no container with the caller."""

    def __init__(self, settings: Settings, invocation: Invocation, directory: str) -> None:
        self.settings, self.directory = settings, directory
        self.env = {name: value for name, value in invocation.env.items() if not name.startswith(IGNORED_VARIABLES)}
        # A runtime without FUSE unpacks the image in TMPDIR, and cannot delete it once it has been killed.
        self.env.update(PIP_VARIABLES, EBTORCH_USER_DIR=f"{directory}/packages", TMPDIR=directory)
        # An empty value overrides the site's container_env.
        self.env["PYTHONNOUSERSITE"] = ""
        self.invocation = invocation.replace(env=self.env)
        self.package_directory = self.invocation.get_user_directory(settings).path
        self.python = f"{settings.revision}/bin/python"

    def run_command(self, *command: str, venv: str = "") -> None:
        """Run `command` with `venv` activated. The output goes to a file, since a hung process keeps a pipe open."""
        env = {**self.env, "VIRTUAL_ENV": venv} if venv else self.env
        with tempfile.TemporaryFile(dir=self.directory) as output:
            process = subprocess.Popen(
                command, env=env, cwd=self.directory, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            try:
                status = process.wait(TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                raise CheckError(f"'{' '.join(command)}' did not end in {TIMEOUT_SECONDS} s.") from None
            if status:
                output.seek(0)
                last_lines = os.fsdecode(output.read()).strip().splitlines()[-3:]
                raise CheckError(" ".join(last_lines) or f"'{' '.join(command)}' exited with status {status}.")

    def check_inside(self, *arguments: str, venv: str = "") -> None:
        self.run_command(self.python, f"{self.settings.root}/libexec/check_inside.py", *arguments, venv=venv)

    def install_wheel(self, version: str, venv: str = "") -> None:
        path = write_stub_wheel(self.directory, PACKAGE, version, extra_files={f"{PACKAGE}.py": ""})
        self.run_command(self.python, "-m", "pip", "install", "--quiet", "--no-index", path, venv=venv)

    def shadow_torch(self) -> None:
        """Add an empty module `torch`, which must come before the layer's or the image's."""
        site_packages = f"{self.package_directory}/{self.settings.site_packages}"
        os.makedirs(site_packages, exist_ok=True)
        files.write_text_atomically(f"{site_packages}/torch.py", "")


def check_statx(user: TemporaryUser) -> None:
    user.check_inside("check_statx")


def check_layers(user: TemporaryUser) -> None:
    mounts = addons.resolve_addons(user.settings, user.invocation)[0]
    directories = [f"{mount}/env/{user.settings.site_packages}" for mount in mounts]
    user.check_inside("check_order", *directories, *user.settings.venv_sites)


def check_host_program(user: TemporaryUser) -> None:
    user.check_inside("check_host_program", processes.get_namespace_id("mnt"))


def check_pip(user: TemporaryUser) -> None:
    user.install_wheel("1")
    user.check_inside("check_origin", PACKAGE, user.package_directory)


def check_venv(user: TemporaryUser) -> None:
    venv = f"{user.directory}/venv"
    user.run_command(user.python, "-m", "venv", "--system-site-packages", "--without-pip", venv)
    user.install_wheel("2", venv)
    user.check_inside("check_origin", PACKAGE, venv, venv=venv)


def check_user_packages(user: TemporaryUser) -> None:
    user.shadow_torch()
    user.check_inside("check_origin", "torch", user.package_directory)


def check_child_process(user: TemporaryUser) -> None:
    user.shadow_torch()
    user.check_inside("check_child", "check_origin", "torch", user.package_directory)


def check_pack(user: TemporaryUser) -> None:
    user.shadow_torch()
    user.run_command(f"{user.settings.revision}/bin/make-squashfs")
    user.check_inside("check_origin", "torch", USER_SQUASHFS)


CHECKS = {
    "statx": check_statx,
    "layers": check_layers,
    "host-program": check_host_program,
    "pip": check_pip,
    "venv": check_venv,
    "user-packages": check_user_packages,
    "child-process": check_child_process,
    "pack": check_pack,
}
