"""vnpu's own copies of disk images, which nobody can change beneath the overlays that rest on them."""

import contextlib
import os
import shutil
from pathlib import Path

from vnpu.libvirt import disks, vm_folder
from vnpu.linux import tools
from vnpu.types.errors import BadInput
from vnpu.types.plan import Step

IMAGE = "image.qcow2"
_FORMATS = ("qcow2", "raw", "vmdk", "vdi", "vhdx", "vpc")


def inspect(source: Path) -> tuple[str, int]:
    """Its format, and the size of its disk.

    A downloaded image could name a file of this host as a part of itself, and so carry that into a guest.
    """
    if not source.is_file():
        raise BadInput(f"{source} is not a file. Name a qcow2 or raw disk image.")
    found = disks.info(source)
    details = found.get("format-specific", {}).get("data", {})
    others = {found.get("backing-filename"), details.get("data-file")}
    others |= {extent["filename"] for extent in details.get("extents", ())}
    if other := min(filter(None, others - {str(source)}), default=None):
        raise BadInput(f"{source} rests on {other}. If you trust it, flatten it with `qemu-img convert` first.")
    with source.open("rb") as file:
        is_packed = file.read(6).startswith((b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04"))
    if is_packed or found["format"] not in _FORMATS or not found["virtual-size"]:
        raise BadInput(f"{source} is not a disk image. Unpack it if it is compressed; it may be {', '.join(_FORMATS)}.")
    return found["format"], found["virtual-size"]


class StoreImage(Step, action="image.store", summary="copying it"):
    folder: Path
    format: str
    source: Path
    boot_files: dict[str, Path]
    group: int

    def observe(self) -> None:
        vm_folder.check_absent(self.folder)

    def do(self) -> None:
        folder = self.folder
        folder.parent.mkdir(0o711, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        tools.run("qemu-img", "convert", "-f", self.format, "-O", "qcow2", self.source, folder / IMAGE)
        for name, source in self.boot_files.items():
            shutil.copyfile(source, folder / name)
        for path in (*folder.iterdir(), folder):
            os.chown(path, -1, self.group)
            path.chmod(0o710 if path == folder else 0o440)

    def undo(self, _: None) -> None:
        for name in (IMAGE, *self.boot_files):
            Path(self.folder, name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            os.rmdir(self.folder)
