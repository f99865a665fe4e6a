#!/bin/bash
# Usage: use-runtime lumi|setuid|unprivileged|apparmor    Set Apptainer and the kernel up as that kind of site does.
set -euo pipefail
starter=$(echo /usr/lib/*/apptainer/bin/starter)
settings=/etc/apptainer/apptainer.conf

cp "$settings.default" "$settings"
rm -f "$starter-suid"
[[ $1 == unprivileged || $1 == apparmor ]] || install -m 4755 "$starter" "$starter-suid"
# As in Apptainer's own packages for Debian and Ubuntu, the profile gives the runtime a name and confines nothing.
mountpoint --quiet /sys/kernel/security || mount -t securityfs none /sys/kernel/security
profile="profile apptainer $starter flags=(unconfined) {}"
if [[ $1 == apparmor ]]; then
    apparmor_parser --replace <<<"$profile"
elif grep -q '^apptainer ' /sys/kernel/security/apparmor/profiles; then
    apparmor_parser --remove <<<"$profile"
fi
namespaces=10000
if [[ $1 == lumi ]]; then
    echo 'allow setuid-mount squashfs = yes' >>"$settings"
    namespaces=0
fi
sysctl --quiet "user.max_user_namespaces=$namespaces"
