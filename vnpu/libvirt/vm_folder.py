"""A VM's folder: making its disk, and removing the files that vnpu made there."""

import contextlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from vnpu.libvirt import base_images, data_disks, disks
from vnpu.linux import tools
from vnpu.types import vm_files
from vnpu.types.errors import VnpuError
from vnpu.types.frozen import frozen
from vnpu.types.plan import Step
from vnpu.types.spec import DiskSpec

_OWN = (
    *(vm_files.DISK, vm_files.PAYLOAD, vm_files.SEED, vm_files.KERNEL, vm_files.INITRD, vm_files.CONSOLE_LOG),
    *(vm_files.PACKED, vm_files.DEFINITION, vm_files.FORMER_DEFINITION),
    *(vm_files.POOLS, vm_files.NVRAM, vm_files.data_disk("*")),
    *(f"{vm_files.BASE}{'[0-9a-f]' * base_images.DIGITS}", f"{vm_files.CONSOLE_LOG}.[0-9]"),
)


def check_absent(folder: Path) -> None:
    if os.path.lexists(folder):
        raise VnpuError(f"{folder} exists, and the ledger does not know it. Move it away.")


def make(folder: Path, owner: tuple[int, int]) -> None:
    folder.parent.mkdir(0o711, parents=True, exist_ok=True)
    # It stays ours, so that QEMU cannot plant a link where we will write.
    folder.mkdir(0o700, exist_ok=True)
    os.chown(folder, -1, owner[1])
    folder.chmod(0o710)


@frozen
class Original:
    uuid: str
    folder: Path


class MakeDisk(Step, action="vm.disk", summary="making its disk"):
    uri: str
    uuid: str
    folder: Path
    owner: tuple[int, int]  # QEMU's user and group.
    image: str | None
    kernel: str | None
    initrd: str | None
    size: int | None = None
    inherited: bool = False  # From a VM that was removed or renamed.
    more: tuple[DiskSpec, ...] = ()
    copy_of: Original | None = None

    def observe(self) -> None:
        if not self.inherited:
            check_absent(self.folder)

    def do(self) -> None:
        folder = self.folder
        is_new = not folder.exists()
        make(folder, self.owner)
        if self.copy_of is not None and is_new:
            from vnpu.libvirt import copying

            copying.copy(self.uri, self.copy_of, self.uuid, folder, self.owner)
        for name, source in ((vm_files.KERNEL, self.kernel), (vm_files.INITRD, self.initrd)):
            if source and not (folder / name).exists():
                shutil.copyfile(source, folder / name)
                hand_over(folder / name, self.owner)
        disk = folder / vm_files.DISK
        if self.image and not disk.exists():
            base = base_images.keep(Path(self.image), folder)
            tools.run("qemu-img", "create", "-f", "qcow2", "-F", disks.info(base)["format"], "-b", base, disk)
            hand_over(disk, self.owner)
        if self.size:  # It never shrinks, not even when a resize is rolled back.
            now = disks.current(self.uri, self.uuid, folder)
            if self.size > (found := disks.info(now))["virtual-size"]:
                tools.run("qemu-img", "resize", "-f", found["format"], now, str(self.size))
        for wanted in self.more:
            if new := data_disks.make(self.uri, folder, wanted):
                hand_over(new, self.owner)

    def undo(self, _: None) -> None:
        if not self.inherited:
            data_disks.remove_volumes(self.uri, self.folder, set())
            remove(self.folder)

    def delete(self, _: None) -> None:
        """Its storage has taken the files over."""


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


def hand_over(path: Path, owner: tuple[int, int]) -> None:
    path.chmod(0o600)
    os.chown(path, *owner)


def write_private(path: Path, text: str) -> None:
    path.touch(0o600)
    with path.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
