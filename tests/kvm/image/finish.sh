#!/bin/sh
# Runs inside the KVM host's new root. Argument: the folder that the copies in /var/cache/vnpu came from.
set -eu
cd /opt/lab
version=$(ls /lib/modules)

useradd --create-home --shell /bin/bash --groups sudo tester
chmod 750 /home/tester
echo '%sudo ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/lab
mkdir -p /etc/systemd/logind.conf.d
printf '[Login]\nKillUserProcesses=yes\nUserStopDelaySec=0\n' > /etc/systemd/logind.conf.d/lab.conf

# What building the guest image and unpacking QEMU would have left, had the host a mirror.
chown -R root:root /var/cache/vnpu
sed -i "s|$1/|/var/cache/vnpu/|g" /var/cache/vnpu/qemu-*/qemu-system-x86_64
mkdir -p /home/tester/.cache/vnpu
cp -a /var/cache/vnpu/images-* /home/tester/.cache/vnpu
chown -R tester: /home/tester

printf '[global]\nno-index = yes\nfind-links = /opt/lab/wheels\ncompile = no\n' > /etc/pip.conf
python3 -m venv /tmp/builder
/tmp/builder/bin/pip wheel --quiet --wheel-dir wheels libvirt-python
rm -r /tmp/builder wheels/*.tar.gz

# A mirror of the packages that set-up has yet to install.
mkdir -p mirror/partial
apt-get install -qq --download-only --no-install-recommends -o APT::Sandbox::User=root -o Dir::Cache::Archives="$PWD/mirror" \
    bubblewrap squashfs-tools xorriso runc slirp4netns passt fuse-overlayfs
(
    cd mirror
    for deb in *.deb; do
        mv "$deb" "${deb%%_*}.deb" && deb=${deb%%_*}.deb
        dpkg-deb --field "$deb"
        printf 'Filename: %s\nSize: %s\nSHA256: %s\n\n' "$deb" "$(stat -c %s "$deb")" "$(sha256sum "$deb" | cut -c-64)"
    done > Packages
)
rm -f /etc/apt/sources.list.d/*
echo 'deb [trusted=yes] file:/opt/lab/mirror ./' > /etc/apt/sources.list

echo kvm-host > /etc/hostname
echo '127.0.0.1 localhost kvm-host' > /etc/hosts
: > /etc/resolv.conf
mkdir -p /share /var/log/journal
echo 'share /share 9p trans=virtio,version=9p2000.L,msize=1048576 0 0' > /etc/fstab
echo kvm_amd > /etc/modules-load.d/lab.conf

# libvirt probes every emulator that it finds, which is slow when it is itself emulated.
rm /usr/bin/qemu-system-i386
systemctl mask apt-daily.timer apt-daily-upgrade.timer e2scrub_reap.service ldconfig.service \
    podman-auto-update.service podman.service getty@tty1.service
mktirfs -o /boot/initrd -m no -M no --include-modules=virtio_pci,virtio_blk,crc32c_generic,ext4 "$version"
mv "/boot/vmlinuz-$version" /boot/kernel
rm -rf /boot/initrd.img-* /var/lib/apt/lists/* /var/cache/apt/*
