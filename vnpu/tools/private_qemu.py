"""A newer QEMU than the system's, unpacked from Debian into a folder of its own. Nothing is installed."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path

from vnpu.libvirt import emulators
from vnpu.tools import images
from vnpu.types.errors import NotReady

_RELEASE, _BACKPORTS = "trixie", "trixie-backports"
_PACKAGES = {"x86_64": "qemu-system-x86", "aarch64": "qemu-system-arm"}
_SYSTEM_LIBRARIES = b"/usr/lib/%s-linux-gnu/qemu\0"


def ensure(cache: Path, tell: Callable[[str], None], arch: str | None = None) -> Path:
    """The program to name as a VM's emulator."""
    arch = arch or os.uname().machine
    name = f"qemu-system-{arch}"

    def build(work: Path, folder: Path) -> None:
        tell(f"Unpacking QEMU from Debian's {_BACKPORTS} (once only; about half a minute)")
        if not (mirror := images.mirror()):
            raise NotReady("This takes an apt source for Debian, and there is none. Install QEMU 10.1.1 or later.")
        sources = [f"deb {mirror[0]} {suite} main" for suite in (_RELEASE, _BACKPORTS)]
        options = ["--variant=extract", f"--include={_PACKAGES[arch]}", f'--aptopt=APT::Default-Release "{_BACKPORTS}"']
        images.unpack(work / "root", options, _RELEASE, sources)
        _forget_system_modules(work / "root/usr/bin" / name)
        (work / name).write_text(_wrapper(folder / "root/usr", work / "root/usr", name))
        (work / name).chmod(0o755)

    return images.cached(cache, f"qemu-{arch}", [_BACKPORTS], build) / name


def unless_system_will_do(cache: Path, tell: Callable[[str], None]) -> Path | None:
    system = emulators.default_for(os.uname().machine)
    return None if system and emulators.probe(system).has_vfio_user else ensure(cache, tell)


def _forget_system_modules(program: Path) -> None:
    """For a module that it lacks, QEMU looks in the system's folder, and aborts on what it finds there."""
    path = _SYSTEM_LIBRARIES % os.uname().machine.encode()
    program.write_bytes(program.read_bytes().replace(path, path[:-5] + b"none\0"))


def _wrapper(usr: Path, unpacked: Path, name: str) -> str:
    """It runs through its own loader, as the system's C library may be too old."""
    libraries = Path("lib", f"{os.uname().machine}-linux-gnu")
    loader = usr / libraries / next((unpacked / libraries).glob("ld-linux*")).name
    firmware = ["-L", usr / "share/qemu", "-L", usr / "share/seabios"]
    command = [loader, "--library-path", usr / libraries, usr / "bin" / name, *firmware]
    modules = shlex.quote(str(usr / libraries / "qemu"))
    return f'#!/bin/sh\nQEMU_MODULE_DIR={modules} exec {shlex.join(map(str, command))} "$@"\n'
