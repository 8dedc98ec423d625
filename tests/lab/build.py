"""The lab's image. It is built once."""

import shlex
from pathlib import Path

from vnpu.linux.machine import find_layout
from vnpu.tools import images

FILES = Path(__file__).with_name("image")
PACKAGES = (
    "systemd-sysv,udev,dbus,kmod,mount,login,procps,iproute2,pciutils,busybox-static,tiny-initramfs,xz-utils,apt,make,"
    "linux-image-amd64,linux-headers-amd64,libvirt-daemon-system,libvirt-daemon-driver-qemu,libvirt-clients,"
    "qemu-system-x86,qemu-utils,qemu-guest-agent,podman,crun,"
    "python3-libvirt,python3-lxml,python3-pyroute2,python3-pyudev,python3-pytest,python3-pytest-random-order"
)


def image():
    def build(work, _):
        print("Building the lab's image (once only)", flush=True)
        hooks = [f"sync-in {shlex.quote(str(FILES))} /opt/lab", 'chroot "$1" sh /opt/lab/finish.sh']
        options = [f"--customize-hook={hook}" for hook in ('mkdir "$1/opt/lab"', *hooks)]
        images.bootstrap(work / "tree", PACKAGES, *options)
        images.make_disk(work / "tree", work)

    recipe = [PACKAGES, *(file.read_text() for file in sorted(FILES.iterdir()))]
    return images.cached(find_layout().cache, "lab", recipe, build)
