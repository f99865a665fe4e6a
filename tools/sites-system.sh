#!/bin/bash
# Usage: sites-system.sh DIRECTORY PYTHON_PACKAGES    Run as root.
# Makes the emulated node's disk, kernel and initrd in DIRECTORY. tests/sites/guest configures the node once it is up.
set -euo pipefail
directory=$1 python_packages=$2 root=$1/root
mirror=${DEBIAN_MIRROR:-http://deb.debian.org/debian}
packages=(
    linux-image-amd64 tiny-initramfs kmod systemd-sysv dbus dbus-user-session libpam-systemd openssh-server
    nfs-kernel-server nfs-common slurmctld slurmd slurm-client munge apptainer squashfuse fuse3 fuse-overlayfs
    apparmor lmod python3 python3-jinja2 python3-packaging python3-yaml file git iproute2 login patch procps rsync
)

rm -rf --one-file-system "$root"
mkdir -p "$root/etc/tiny-initramfs"
echo 'AUTO_MODULES=no MICROCODE=no INCLUDE_MODULES=virtio_blk,crc32c_generic,ext4' >"$root/etc/tiny-initramfs/tiny-initramfs.conf"
# Only sid has Apptainer. The default release keeps every other package to trixie.
mmdebstrap --skip=check/empty --variant=apt --include="${packages[*]}" --aptopt='APT::Default-Release "trixie";' \
    --aptopt="$(apt-config dump Acquire::Check-Valid-Until Acquire::Check-Date Acquire::http)" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    trixie "$root" "deb $mirror trixie main" "deb $mirror sid main"

# Compiling bytecode under emulation would take longer than the tests. eb runs Python with -O.
site=$(chroot "$root" python3 -c 'import site; print(site.getsitepackages()[0])')
mkdir -p "$root$site"
cp -R "$python_packages/easybuild" "$root$site"
cp "$python_packages/bin/eb" "$root/usr/local/bin"
chroot "$root" python3 -m compileall -qq -j0 -o 0 -o 1 "$site" /usr/lib/python3{,.13}

# The node has no network. Its one login is root's, with no password, over a serial port whose other end is the tests.
echo node >"$root/etc/hostname"
chroot "$root" passwd --quiet --delete root
cat >"$root/etc/systemd/system/serial-ssh.service" <<'UNIT'
[Service]
ExecStart=/usr/sbin/sshd -i -f /dev/null -o PermitRootLogin=yes -o PermitEmptyPasswords=yes
RuntimeDirectory=sshd
StandardInput=file:/dev/vport0p1
StandardOutput=file:/dev/vport0p1
StandardError=journal
UNIT

# Start only what the tests need: each service takes seconds.
rm "$root"/usr/lib/systemd/system-generators/systemd-*
find "$root"/{etc,usr/lib}/systemd -path '*.target.wants/*' -type l \
    ! -name '*journald*' ! -name '*tmpfiles-setup*' ! -name 'kmod*' ! -name 'dbus*' ! -name tmp.mount -delete

install -m 644 "$root"/boot/vmlinuz-* "$directory/kernel"
install -m 644 "$root"/boot/initrd.img-* "$directory/initrd"
rm -f "$directory/disk"
mke2fs -q -t ext4 -O ^has_journal -d "$root" "$directory/disk" 16G
rm -rf --one-file-system "$root"
