#!/bin/sh
# Runs inside the lab's new root: builds the modules and the probe, and makes the tree bootable.
set -eu
cd /opt/lab
version=$(ls /lib/modules)

# Debian builds neither the kernel's sample mdev driver nor its FPGA drivers.
apt-get -o APT::Sandbox::User=root download "linux-source-$(echo "$version" | cut -d. -f1-2)"
dpkg-deb --fsys-tarfile linux-source-*.deb | tar -xO --wildcards './usr/src/linux-source-*.tar.xz' |
    tar -xJ --strip-components=3 --wildcards '*/samples/vfio-mdev/mtty.c' '*/drivers/fpga/*'
rm linux-source-*.deb
echo 'obj-m += mtty.o' >> Makefile
fpga=$(printf 'CONFIG_FPGA%s=m ' '' _BRIDGE _REGION _DFL _DFL_PCI _DFL_AFU _DFL_FME _DFL_FME_MGR _DFL_FME_BRIDGE _DFL_FME_REGION)
# shellcheck disable=SC2086
make -C "/lib/modules/$version/build" M="$PWD" $fpga modules
install -D -t "/lib/modules/$version/extra" ./*.ko
echo mtty > /etc/modules-load.d/lab.conf

gcc-12 -m32 -O -ffreestanding -fno-pic -fno-stack-protector -fno-toplevel-reorder -c probe.c
ld -m elf_i386 -N -Ttext=0x100000 -e start -o probe probe.o

echo lab > /etc/hostname
echo '127.0.0.1 localhost lab' > /etc/hosts
: > /etc/resolv.conf
echo 'share /share 9p trans=virtio,version=9p2000.L,msize=1048576 0 0' > /etc/fstab
mkdir -p /share /etc/systemd/system/serial-getty@ttyS0.service.d
printf '[Service]\nExecStart=\nExecStart=-/sbin/agetty --autologin root ttyS0\n' \
    > /etc/systemd/system/serial-getty@ttyS0.service.d/login.conf
printf '[storage]\ndriver = "overlay"\nrunroot = "/run/containers/storage"\ngraphroot = "/var/lib/containers/storage"\n' \
    > /etc/containers/storage.conf
printf '#!/usr/bin/python3\nfrom vnpu.cli.main import main\n\nmain()\n' > /usr/local/bin/vnpu
chmod 755 /usr/local/bin/vnpu
echo 'import sys; sys.path.insert(0, "/opt/vnpu/lib")' > /usr/lib/python3/dist-packages/lab.pth
install -D /usr/bin/busybox /opt/lab/container/bin/busybox

# libvirt probes every emulator that it finds, which is slow when it is itself emulated.
rm /usr/bin/qemu-system-i386
systemctl mask apt-daily.timer apt-daily-upgrade.timer e2scrub_reap.service ldconfig.service libvirt-guests.service \
    podman-auto-update.service podman-restart.service podman.service getty@tty1.service
depmod "$version"
mktirfs -o /boot/initrd -m no -M no --include-modules=virtio_pci,virtio_blk,crc32c_generic,ext4 "$version"
mv "/boot/vmlinuz-$version" /boot/kernel
rm -rf /boot/initrd.img-* /usr/src/* /var/lib/apt/lists /var/cache/apt
