"""An image laid out like Debian's genericcloud, built once from Debian's packages. It holds nothing of vnpu."""

import os
import shutil
import struct
import subprocess
from pathlib import Path

from vnpu.linux import tools
from vnpu.linux.machine import find_layout
from vnpu.tools import images

# Debian's image has no numpy. This one does, since its guests cannot reach a mirror.
PACKAGES = (
    "linux-image-cloud-amd64,grub-pc-bin,initramfs-tools,zstd,systemd-sysv,systemd-resolved,udev,dbus,kmod,mount,login,"
    "e2fsprogs,fdisk,apt,sudo,netplan.io,openssh-server,cloud-init,cloud-guest-utils,python3-numpy"
)
SIZE = 2 << 30
_SECTOR, _GRUB_AT, _ROOT_AT = 512, 2048, 8192
_ROOT_SECTORS = SIZE // _SECTOR - _ROOT_AT - 2048
_TABLE = f"""label: gpt
disk1: start={_ROOT_AT}, size={_ROOT_SECTORS}, type=linux
disk14: start={_GRUB_AT}, size={_ROOT_AT - _GRUB_AT}, type=21686148-6449-6E6F-744E-656564454649
"""
_SPEED = images.KERNEL_OPTIONS.partition("loglevel=3 ")[2]
_FINISH = f"""
set -eu
cd "$1"
echo localhost > etc/hostname
echo '127.0.0.1 localhost' > etc/hosts
echo LANG=C.UTF-8 > etc/default/locale
echo 'LABEL=root / ext4 rw 0 1' > etc/fstab
echo 'datasource_list: [NoCloud]' > etc/cloud/cloud.cfg.d/99_nocloud.cfg
ln -sf ../run/systemd/resolve/stub-resolv.conf etc/resolv.conf
: > etc/machine-id
rm -rf etc/ssh/ssh_host_* var/lib/apt/lists var/cache/apt
chroot . systemctl enable systemd-networkd
mkdir -p boot/grub
cat > boot/grub/grub.cfg <<END
linux /vmlinuz root=LABEL=root ro console=ttyS0,115200 quiet {_SPEED}
initrd /initrd.img
boot
END
chroot . grub-mkimage -O i386-pc -o /boot/grub/core.img -p '(hd0,gpt1)/boot/grub' biosdisk part_gpt ext2 normal linux
"""


def ensure():
    assert os.uname().machine == "x86_64", "The cloud image boots by BIOS, so it needs an x86-64 machine."
    return images.cached(find_layout().cache, "cloud", [Path(__file__).read_text()], _build) / "cloud.qcow2"


def _build(work, _):
    print("Building the cloud image (once only; about two minutes)", flush=True)
    tree, disk = work / "tree", work / "disk"
    images.bootstrap(tree, PACKAGES, f"--customize-hook={_FINISH}")
    with disk.open("wb") as file:
        file.truncate(SIZE)
    subprocess.run([tools.require("sfdisk"), "--quiet", disk], input=_TABLE, text=True, check=True)
    placed = ("-E", f"offset={_ROOT_AT * _SECTOR}", disk, f"{_ROOT_SECTORS // 2}k")
    tools.run("mkfs.ext4", "-q", "-F", "-L", "root", "-d", tree, *placed)
    _install_grub(tree, disk)
    tools.run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", disk, work / "cloud.qcow2")
    (work / "cloud.qcow2").chmod(0o644)
    disk.unlink()
    shutil.rmtree(tree)


def _install_grub(tree, disk):
    """By hand, since grub-install wants a block device. Each stage is told the sector at which the next begins."""
    boot = bytearray((tree / "usr/lib/grub/i386-pc/boot.img").read_bytes()[:440])
    core = bytearray((tree / "boot/grub/core.img").read_bytes())
    struct.pack_into("<Q", boot, 0x5C, _GRUB_AT)
    struct.pack_into("<Q", core, 0x1F4, _GRUB_AT + 1)
    with disk.open("r+b") as file:
        file.write(boot)
        file.seek(_GRUB_AT * _SECTOR)
        file.write(core)
