"""A libvirt daemon that can migrate under the private QEMU, unpacked from the same place as that."""

import os

from vnpu.linux.machine import find_layout
from vnpu.tools import images

_SUITES = "trixie", "trixie-backports"
_PACKAGES = ["libvirt-daemon", *(f"libvirt-daemon-driver-{name}" for name in ("qemu", "secret", "storage"))]


def command():
    """For a host with mounts of its own."""

    def build(work, _):
        options = ["--variant=extract", f"--include={','.join(_PACKAGES)}"]
        options.append(f'--aptopt=APT::Default-Release "{_SUITES[1]}"')
        images.unpack(work / "root", options, _SUITES[0], [f"deb {images.mirror()[0]} {own} main" for own in _SUITES])

    usr = images.cached(find_layout().cache, "libvirt", [*_SUITES, *_PACKAGES], build) / "root/usr"
    libraries = usr / f"lib/{os.uname().machine}-linux-gnu"
    folders = {"DRIVER": "connection-driver", "STORAGE_BACKEND": "storage-backend", "STORAGE_FILE": "storage-file"}
    variables = " ".join(f"LIBVIRT_{name}_DIR={libraries}/libvirt/{folder}" for name, folder in folders.items())
    return (
        f"mount --bind {usr}/share/libvirt /usr/share/libvirt && "
        f"{variables} {next(libraries.glob('ld-linux*'))} --library-path {libraries} {usr}/sbin/libvirtd"
    )
