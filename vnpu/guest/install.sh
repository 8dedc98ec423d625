#!/bin/sh
# Installs vnpu's guest side from the folder that holds this script. It needs no network.
# Usage: install.sh [ROOT]    ROOT is a mounted image; without it, this system.
set -eu

here=$(cd "$(dirname "$0")" && pwd)
root=${1:-}
home=$root/opt/vnpu

if [ ! -e "$root/usr/bin/python3" ] && [ ! -L "$root/usr/bin/python3" ]; then
    echo "The guest has no /usr/bin/python3. Install Python 3.11 or later in its image." >&2
    exit 5
fi
if [ -z "$root" ] && ! /usr/bin/python3 -S -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "The guest's /usr/bin/python3 is too old. Install Python 3.11 or later in its image." >&2
    exit 5
fi
if [ -f "$home/digest" ] && [ "$(cat "$here/digest")" = "$(cat "$home/digest")" ]; then
    exit 0
fi

mkdir -p "$home" "$root/usr/local/bin"
rm -rf "$home/digest" "${home:?}/lib"
cp -R "$here/lib" "$home/lib"

cat > "$root/usr/local/bin/vnpu" <<'END'
#!/usr/bin/python3 -IS
import sys

sys.path.insert(0, "/opt/vnpu/lib")
from vnpu.cli.main import main

main()
END
chmod 755 "$root/usr/local/bin/vnpu"

# Programs get `import vnpu.runtime`, and not the libraries that are bundled for the command.
for site in "$root"/usr/lib/python3/dist-packages "$root"/usr/lib/python3.*/site-packages; do
    if [ -d "$site" ] && { [ -L "$site/vnpu" ] || [ ! -e "$site/vnpu" ]; }; then
        ln -sfn /opt/vnpu/lib/vnpu "$site/vnpu"
    fi
done

if [ -d "$root/etc/systemd/system" ]; then
    cat > "$root/etc/systemd/system/vnpu-agent.service" <<'END'
[Unit]
Description=vnpu guest agent

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/usr/local/bin/vnpu agent-start

[Install]
WantedBy=multi-user.target
END
    cat > "$root/etc/systemd/system/vnpu-channel.service" <<'END'
[Unit]
Description=vnpu's stand-in for qemu-guest-agent
ConditionPathExists=!/usr/sbin/qemu-ga
ConditionPathExists=!/usr/bin/qemu-ga

[Service]
# Only in a VM that vnpu sets up. udev's link to that disk may not be there yet.
ExecCondition=/bin/sh -c 'grep -qx vnpu-payload /sys/block/*/serial'
ExecStart=/usr/local/bin/vnpu agent-channel
KillMode=process
Restart=on-failure
RestartSec=2

[Install]
WantedBy=multi-user.target
END
    mkdir -p "$root/etc/systemd/system/multi-user.target.wants"
    ln -sf ../vnpu-agent.service ../vnpu-channel.service "$root/etc/systemd/system/multi-user.target.wants/"
fi

cp "$here/digest" "$home/digest"
