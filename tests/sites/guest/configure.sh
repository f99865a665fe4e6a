#!/bin/bash
# Configure the freshly booted node as a site: users, NFS with root_squash, and Slurm with cgroups.
set -euo pipefail
cd "${0%/*}"
# The node has no udev, which would do this.
modprobe loop
chmod 666 /dev/fuse
ln -s /usr/bin/apptainer /usr/local/bin/singularity
cp /etc/apptainer/apptainer.conf{,.default}

ip link add hsn0 type dummy
ip address add 10.77.0.1/24 dev hsn0
ip link set hsn0 up
printf '127.0.0.1 localhost\n10.77.0.1 node\n' >/etc/hosts

# The installer owns the software. Alice and Bob are a team.
mkdir -p /srv/{appl,project,users} /{appl,project,users}
groupadd team
useradd --create-home --base-dir /srv/users installer
for user in alice bob; do
    useradd --create-home --base-dir /srv/users --groups team "$user"
done
sed -i 's|:/srv/users/\([a-z]*\):.*|:/users/\1:/bin/bash|' /etc/passwd
chown installer: /srv/appl
install -d -g team -m 2770 /srv/project/team
echo '/srv 10.77.0.1(rw,root_squash,no_subtree_check,async)' >/etc/exports

install -m 644 slurm.conf cgroup.conf /etc/slurm
install -d -o slurm /var/spool/slurmctld
systemctl start nfs-server munge systemd-logind systemd-user-sessions
systemctl start slurmctld slurmd
for directory in appl project users; do
    mount -t nfs "node:/srv/$directory" "/$directory"
done
# Otherwise each login would start the user's systemd anew.
loginctl enable-linger installer alice bob
