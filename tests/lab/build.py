"""The lab's image, and a private QEMU that is new enough to emulate a NIC with VFs. Both are built once."""

import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from vnpu.host.machine import find_layout
from vnpu.provision import images

FILES = Path(__file__).with_name("image")
PACKAGES = (
    "systemd-sysv,udev,dbus,kmod,mount,login,procps,iproute2,pciutils,busybox-static,tiny-initramfs,xz-utils,apt,make,"
    "linux-image-amd64,linux-headers-amd64,libvirt-daemon-system,libvirt-daemon-driver-qemu,libvirt-clients,"
    "qemu-system-x86,qemu-utils,qemu-guest-agent,podman,crun,"
    "python3-libvirt,python3-lxml,python3-pyroute2,python3-pyudev,python3-pytest"
)


def cached(name, recipe, build):
    folder = find_layout().cache / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    if not folder.exists():
        print(f"Building {folder} (once only)", flush=True)
        work = folder.with_suffix(".unfinished")
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir(parents=True)
        build(work)
        work.rename(folder)
    return folder


def image():
    def build(work):
        hooks = [f"sync-in {shlex.quote(str(FILES))} /opt/lab", 'chroot "$1" sh /opt/lab/finish.sh']
        options = [f"--customize-hook={hook}" for hook in ('mkdir "$1/opt/lab"', *hooks)]
        images.bootstrap(work / "tree", PACKAGES, *options)
        images.make_disk(work / "tree", work)

    return cached("lab", PACKAGES + "".join(file.read_text() for file in sorted(FILES.iterdir())), build)


def qemu():
    """The command that runs it, through its own loader and libraries."""

    def build(work):
        command = ["mmdebstrap", "--quiet", "--variant=extract", "--include=qemu-system-x86", "trixie"]
        subprocess.run([*command, work / "root.tar", *images.mirror()], check=True)
        subprocess.run(["tar", "-x", "--exclude=./dev/*", "-f", work / "root.tar", "-C", work], check=True)
        (work / "root.tar").unlink()

    usr = cached("qemu", "trixie", build) / "usr"
    libraries = usr / "lib" / f"{os.uname().machine}-linux-gnu"
    loader = [next(libraries.glob("ld-linux*")), "--library-path", libraries]
    firmware = ["-L", usr / "share/qemu", "-L", usr / "share/seabios"]
    return ["env", f"QEMU_MODULE_DIR={libraries}/qemu", *loader, usr / "bin/qemu-system-x86_64", *firmware]
