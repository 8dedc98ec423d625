"""The image beneath a VM's disk: a read-only copy in the VM's own folder, which nobody can move or replace.

VMs with the same image share one file by hard links, so it goes with the last of them.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from vnpu.libvirt import disks
from vnpu.linux import tools
from vnpu.types import vm_files
from vnpu.types.errors import BadInput, VnpuError

DIGITS = 32


def digest_of(image: Path) -> str:
    digest = hashlib.sha256()
    for layer in disks.chain_of(image):
        with layer.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:DIGITS]


def copy_in(folder: Path) -> Path | None:
    return next(folder.glob(vm_files.BASE + "[0-9a-f]" * DIGITS), None)


def is_in_catalog(image: Path, folder: Path) -> bool:
    return image.parent.parent.resolve() == folder.parent.resolve() and ".image-" in image.parent.name


def keep(image: Path, folder: Path) -> Path:
    """Returns what a disk in that folder may rest on."""
    if is_in_catalog(image, folder):
        return image
    before = image.stat()
    base = folder / f"{vm_files.BASE}{digest_of(image)}"
    for twin in folder.parent.glob(f"vnpu-*/{base.name}"):
        with contextlib.suppress(OSError):
            # One that libvirt has given to QEMU's user could be written by any QEMU.
            if (twin.stat().st_uid, twin.stat().st_gid) == (os.geteuid(), folder.stat().st_gid):
                os.link(twin, base)
    if not base.exists():
        with tempfile.TemporaryDirectory(prefix=vm_files.SCRATCH, dir=folder) as scratch:
            _copy(image, Path(scratch, "base"))
            if (image.stat().st_ino, image.stat().st_mtime_ns) != (before.st_ino, before.st_mtime_ns):
                raise VnpuError(f"{image} changed while it was being copied. Try again once it is complete.")
            os.chown(Path(scratch, "base"), -1, folder.stat().st_gid)
            Path(scratch, "base").chmod(0o440)
            Path(scratch, "base").replace(base)
    return base


def _copy(image: Path, target: Path) -> None:
    found = disks.info(image)
    has_parts = "backing-filename" in found or "data-file" in found.get("format-specific", {}).get("data", {})
    if found["format"] in ("qcow2", "raw") and not has_parts:
        tools.run("cp", "--reflink=auto", "--", image, target)
    else:
        tools.run("qemu-img", "convert", "-f", found["format"], "-O", "qcow2", image, target)
    with target.open("rb") as file:
        os.fsync(file.fileno())


def outside(folder: Path) -> Path | None:
    """The user's own file, where a disk from an earlier release still rests on that."""
    backing = disks.backing_of(folder / vm_files.DISK)
    return None if backing is None or backing.parent == folder.resolve() or is_in_catalog(backing, folder) else backing


def trouble(folder: Path) -> str | None:
    """Why that file cannot be copied as the one that the disk was made on."""
    backing = outside(folder)
    if backing is None or copy_in(folder):
        return None
    if not backing.exists():
        return f"Its disk rests on {backing}, which is gone."
    made = int(tools.run("stat", "--format=%W", "--", folder / vm_files.DISK).stdout)  # 0 if it is not known.
    is_newer = 0 < made < int(backing.stat().st_mtime)
    return f"Its disk rests on {backing}, which has changed since the disk was made." if is_newer else None


def check_could_be(image: Path, folder: Path, has_grown: bool) -> None:
    """Nothing is left of the original to compare with but its size."""
    size, own = (disks.info(path)["virtual-size"] for path in (image, folder / vm_files.DISK))
    if size > own or (size < own and not has_grown):
        raise BadInput(f"{image} is not the image that {folder / vm_files.DISK} was made on: its size differs.")


def rest_on_copy(folder: Path) -> None:
    """Only the header changes."""
    base = copy_in(folder)
    assert base is not None
    options = ("-u", "-f", "qcow2", "-F", disks.info(base)["format"], "-b", base)
    tools.run("qemu-img", "rebase", *options, folder / vm_files.DISK)
