"""A small Debian guest and container root for the demo and the tests, built once and cached.

Neither holds vnpu: the guest gets it from the payload disk, and the container through CDI.
"""

import hashlib
import os
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vnpu.linux import files, machine, tools
from vnpu.types.errors import NotReady

_SUITE = "bookworm"
_ARCHITECTURES = {"x86_64": ("amd64", "ttyS0"), "aarch64": ("arm64", "ttyAMA0")}
_SCRIPTS = Path(__file__).with_name("guest_image")
_CONTAINER_PACKAGES = "python3,python3-numpy"
_GUEST_PACKAGES = "busybox,crun,iptables,kmod,mount,netavark,pciutils,podman,qemu-guest-agent,tiny-initramfs"
_LEFT_OUT = ("/usr/share/doc/*", "/usr/share/man/*", "/usr/share/locale/*")
_AS_ROOT = ("--unshare-user", "--uid", "0", "--gid", "0", "--dev-bind", "/", "/", "--die-with-parent")
# These trade hardening for a quick and steady boot without KVM. They suit a test guest only.
KERNEL_OPTIONS = (
    "root=/dev/vda rootfstype=ext4 quiet loglevel=3 mitigations=off nokaslr cryptomgr.notests init_on_alloc=0 "
    "numa_balancing=disable tsc=reliable no_timer_check"
)


class Images(NamedTuple):
    image: Path
    kernel: Path
    initrd: Path
    cmdline: str
    container_root: Path


def ensure(cache: Path, tell: Callable[[str], None]) -> Images:
    if os.uname().machine not in _ARCHITECTURES:
        raise NotReady(f"There is no guest image for {os.uname().machine}. Use an x86-64 or aarch64 host.")
    architecture, console = _ARCHITECTURES[os.uname().machine]
    recipe = [_SUITE, architecture, _CONTAINER_PACKAGES, _GUEST_PACKAGES, *_LEFT_OUT]
    recipe += [script.read_text() for script in sorted(_SCRIPTS.glob("*.sh"))]
    folder = cached(cache, "images", recipe, lambda work, _: _build(work, architecture, tell))
    cmdline = f"console={console} {KERNEL_OPTIONS}"
    return Images(folder / "guest.qcow2", folder / "kernel", folder / "initrd", cmdline, folder / "container")


def cached(cache: Path, name: str, recipe: list[str], build: Callable[[Path, Path], None]) -> Path:
    """A folder that is built once, and appears whole. `build` gets where to work, and where that will end up."""
    folder = cache / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    if folder.exists():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    cache.chmod(0o755)  # QEMU's user reads it where it lies.
    work = cache / "unfinished"
    with files.locked(cache / "images.lock"):
        shutil.rmtree(work, ignore_errors=True)
        try:
            if not folder.exists():
                work.mkdir()
                build(work, folder)
                work.chmod(0o755)
                work.rename(folder)
        finally:
            shutil.rmtree(work, ignore_errors=True)
    return folder


def _build(work: Path, architecture: str, tell: Callable[[str], None]) -> None:
    tell("Building the container root (1 of 2, once only; about half a minute)")
    bootstrap(work / "container", _CONTAINER_PACKAGES)
    tell("Building the guest image (2 of 2, once only; about a minute)")
    upload = f"--customize-hook=upload {shlex.quote(str(_SCRIPTS / 'init.sh'))} /etc/init.sh"
    finish = f"--customize-hook={(_SCRIPTS / 'finish.sh').read_text()}"
    bootstrap(work / "guest", f"{_CONTAINER_PACKAGES},{_GUEST_PACKAGES},linux-image-{architecture}", upload, finish)
    make_disk(work / "guest", work)


def make_disk(tree: Path, folder: Path, size: str = "8G") -> None:
    """Turn a tree into guest.qcow2, with its kernel and initrd beside it."""
    for name in ("kernel", "initrd"):
        (tree / "boot" / name).rename(folder / name)
    # Without root, a user namespace makes the user's files go onto the disk as root's.
    command = [] if machine.is_root() else ["bwrap", *_AS_ROOT]
    command += [tools.require("mkfs.ext4"), "-q", "-d", str(tree), str(folder / "guest.raw"), size]
    tools.run(*command)
    tools.run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", folder / "guest.raw", folder / "guest.qcow2")
    (folder / "guest.raw").unlink()
    shutil.rmtree(tree)
    (folder / "guest.qcow2").chmod(0o644)


def bootstrap(tree: Path, packages: str, *hooks: str) -> None:
    unpack(tree, ["--variant=essential", f"--include={packages}", *hooks], _SUITE, mirror())


def unpack(tree: Path, options: list[str], suite: str, sources: list[str]) -> None:
    archive = tree.with_suffix(".tar")
    options = [f"--mode={'root' if machine.is_root() else 'unshare'}", *options]
    options += [f"--dpkgopt=path-exclude={pattern}" for pattern in _LEFT_OUT]
    built = tools.run("mmdebstrap", *options, suite, archive, *sources, check=False)
    if built.returncode != 0:
        log = tree.parent.with_name("mmdebstrap.log")
        log.write_text(built.stdout + built.stderr)
        raise NotReady(
            f"mmdebstrap failed; see {log}. It needs a Debian mirror and, without root, a range in /etc/subuid. "
            + " ".join(line[:200] for line in built.stderr.splitlines() if line.startswith("E: "))
        )
    tree.mkdir()
    tools.run("tar", "--extract", "--preserve-permissions", "--exclude=./dev/*", "-f", archive, "-C", tree)
    archive.unlink()


def mirror() -> list[str]:
    """This machine's own Debian mirror, if it has one. Otherwise mmdebstrap chooses."""
    if tools.find("apt-get") is None:
        return []
    query = ("indextargets", "--format=$(REPO_URI)", "Label: Debian", "Component: main", "Identifier: Packages")
    uris = tools.run("apt-get", *query, check=False).stdout.split()
    return [uri for uri in uris if uri.startswith(("http:", "https:"))][:1]
