"""A QEMU node with its own kernel. It has no network: ssh reaches it through a serial port.

Usage: node.py is-up | boot | halt | shell [USER]
"""

import os
import shlex
import shutil
import subprocess
import sys

from support import REPO, WORK, run

SYSTEM_DIRECTORY = WORK / "sites"
STATE_DIRECTORY = WORK / "node"
# The node mounts this directory, read-only, as /mnt.
SHARED_DIRECTORY = STATE_DIRECTORY / "share"
SSH = ["ssh", "-F", "/dev/null", "-o", "ProxyCommand=false", "-S", str(STATE_DIRECTORY / "ssh"), "root@node"]
KERNEL_OPTIONS = (
    "root=/dev/vda rw console=ttyS0 quiet tsc=reliable systemd.unit=serial-ssh.service "
    # These cost much time under emulation, and no test depends on them.
    "mitigations=off lsm=apparmor audit=0 init_on_alloc=0 cryptomgr.notests"
)
QEMU = [
    *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "4G"),
    *(
        "-nodefaults",
        "-no-reboot",
        "-display",
        "none",
        "-nic",
        "none",
        "-serial",
        f"file:{STATE_DIRECTORY}/console.log",
    ),
    *("-kernel", f"{SYSTEM_DIRECTORY}/kernel", "-initrd", f"{SYSTEM_DIRECTORY}/initrd", "-append", KERNEL_OPTIONS),
    *("-device", "virtio-serial", "-chardev", "stdio,id=ssh", "-device", "virtserialport,chardev=ssh"),
    *(
        "-drive",
        f"file={SYSTEM_DIRECTORY}/disk,format=raw,if=none,id=disk,snapshot=on",
        "-device",
        "virtio-blk,drive=disk",
    ),
    *(
        "-device",
        "virtio-rng",
        "-virtfs",
        f"local,path={SHARED_DIRECTORY},mount_tag=share,security_model=none,readonly=on",
    ),
]


def is_up():
    return run([*SSH, "-O", "check"], check=False).returncode == 0


def boot_node():
    """QEMU is the proxy command of ssh's master process, so it lives as long as that does."""
    assert not is_up(), "The node is already running."
    shutil.rmtree(STATE_DIRECTORY, ignore_errors=True)
    shutil.copytree(REPO / "tests/sites/guest", SHARED_DIRECTORY / "guest")
    options = [f"ProxyCommand={shlex.join(QEMU)}", "ConnectTimeout=900", "BatchMode=yes"]
    # With BatchMode, Debian's ssh sends a keepalive every 300 s. A shorter interval ends a serial port stall sooner.
    options += ["ServerAliveInterval=5", "ServerAliveCountMax=1000"]
    options += ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"]
    with open(STATE_DIRECTORY / "ssh.log", "w") as log:
        master = ["ssh", *(f"-o{option}" for option in options), *SSH[1:], "-MNf"]
        status = subprocess.call(master, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    assert status == 0, f"The node did not boot. See the logs in {STATE_DIRECTORY}."
    sh("modprobe 9pnet_virtio; mount -t 9p -o ro,msize=512000 share /mnt; /mnt/guest/configure.sh")


def halt_node():
    run([*SSH, "-O", "exit"], check=False)


def sh(script, user=None, **options):
    """Run a Bash script as root, or in a new login session of a user. It stops at the first failure."""
    command = f"set -eo pipefail\n{script}"
    if user:
        command = shlex.join(["runuser", "--login", user, "--command", command])
    return run([*SSH, command], **options)


def share_file(path):
    """Copy a host file to the shared directory, and return its path on the node."""
    run(["cp", "--sparse=always", path, SHARED_DIRECTORY])
    return f"/mnt/{path.name}"


def open_shell(user="root"):
    os.execvp("ssh", [*SSH, "-t", shlex.join(["runuser", "--login", user])])


if __name__ == "__main__":
    actions = {"is-up": lambda: not is_up(), "boot": boot_node, "halt": halt_node, "shell": open_shell}
    sys.exit(actions[sys.argv[1]](*sys.argv[2:]))
