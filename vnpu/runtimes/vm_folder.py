"""A VM's folder: making its disk, and removing the files that vnpu made there."""

import contextlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from vnpu.host import tools
from vnpu.model import vm_files
from vnpu.model.errors import VnpuError
from vnpu.model.plan import Args
from vnpu.runtimes import base_images, disks

_OWN = (
    *(vm_files.DISK, vm_files.PAYLOAD, vm_files.SEED, vm_files.KERNEL, vm_files.INITRD, vm_files.CONSOLE_LOG),
    *(vm_files.PACKED, vm_files.DEFINITION, vm_files.FORMER_DEFINITION),
    *(f"{vm_files.BASE}{'[0-9a-f]' * base_images.DIGITS}", f"{vm_files.CONSOLE_LOG}.[0-9]"),
)


def check_absent(args: Args) -> None:
    if "inherited" not in args and os.path.lexists(args["folder"]):
        raise VnpuError(f"{args['folder']} exists, and the ledger does not know it. Move it away.")


def make(args: Args) -> None:
    folder = Path(args["folder"])
    folder.parent.mkdir(0o711, parents=True, exist_ok=True)
    # It stays ours, so that QEMU cannot plant a link where we will write.
    folder.mkdir(0o700, exist_ok=True)
    os.chown(folder, -1, args["owner"][1])
    folder.chmod(0o710)
    for name in (vm_files.KERNEL, vm_files.INITRD):
        if args[name] and not (folder / name).exists():
            shutil.copyfile(args[name], folder / name)
            hand_over(folder / name, args["owner"])
    disk = folder / vm_files.DISK
    if args["image"] and not disk.exists():
        base = base_images.keep(Path(args["image"]), folder)
        tools.run("qemu-img", "create", "-f", "qcow2", "-F", disks.info(base)["format"], "-b", base, disk)
        hand_over(disk, args["owner"])
    if "size" in args:  # It never shrinks, not even when a resize is rolled back.
        now = disks.current(args.get("uri"), args.get("uuid"), folder)
        if args["size"] > (found := disks.info(now))["virtual-size"]:
            tools.run("qemu-img", "resize", "-f", found["format"], now, str(args["size"]))


def unmake(args: Args, _: None) -> None:
    if "inherited" not in args:
        remove(Path(args["folder"]))


def own_files(folder: Path) -> list[Path]:
    return [path for pattern in _OWN for path in folder.glob(pattern)]


def remove(folder: Path, but: Collection[Path] = ()) -> None:
    """The folder itself goes only if that leaves it empty."""
    for path in own_files(folder):
        if path.resolve() not in but:
            path.unlink()
    for scratch in folder.glob(f"{vm_files.SCRATCH}*"):  # Of a command that was killed.
        shutil.rmtree(scratch)
    with contextlib.suppress(OSError):
        folder.rmdir()


def hand_over(path: Path, owner: list[int]) -> None:
    path.chmod(0o600)
    os.chown(path, *owner)


def write_private(path: Path, text: str) -> None:
    path.touch(0o600)
    with path.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
