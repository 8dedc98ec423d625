"""The read-only disks that carry things into a guest."""

import hashlib
import json
import os
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path

from vnpu.containers import podman
from vnpu.libvirt.seed import Seed
from vnpu.libvirt.vm_folder import hand_over, write_private
from vnpu.linux import tools
from vnpu.types import vm_files
from vnpu.types.plan import Step
from vnpu.types.spec import Image

_SMALL = 1 << 20
# Uncompressed: it is read once, from a local disk, perhaps by an emulated CPU.
_UNCOMPRESSED = ("-noI", "-noD", "-noF", "-noX")
_SQUASH = ("-noappend", "-no-progress", "-quiet", "-exit-on-error", "-no-duplicates", *_UNCOMPRESSED)


class PackPayload(Step, action="vm.payload", summary="packing what it carries"):
    folder: Path
    owner: tuple[int, int]
    items: tuple[Image, ...] | None  # None for a VM without an agent.
    seed: Seed | None = None
    for_vfio_user: bool = False  # A change packs it again, since its guest package may not know that transport.

    def do(self) -> None:
        payload = Path(self.folder, vm_files.PAYLOAD)
        self._pack_seed(payload.with_name(vm_files.SEED))
        if self.items is None:
            payload.unlink(missing_ok=True)
            return
        with tempfile.TemporaryDirectory(prefix=vm_files.SCRATCH, dir=payload.parent) as scratch:
            contents = Path(scratch, "contents")
            packed = {item.source: _fingerprint(item) for item in self.items}
            from vnpu.guest import guest_package

            guest_package.write(contents / "package")
            for item in self.items:
                name = vm_files.item_name(item.source)
                source = Path(item.source)
                if item.kind == "name":
                    source = Path(scratch, name)
                    podman.save(item.source, source)
                # An image of its own for each, since two items may have the same file name.
                _squash(source.resolve(), contents / f"{name}.squashfs", "-keep-as-directory")
            _squash(contents, Path(scratch, "payload"))
            hand_over(Path(scratch, "payload"), self.owner)
            Path(scratch, "payload").replace(payload)
        write_private(payload.with_name(vm_files.PACKED), json.dumps(packed))

    def _pack_seed(self, path: Path) -> None:
        if self.seed is None:
            path.unlink(missing_ok=True)
            return
        with tempfile.TemporaryDirectory(prefix=vm_files.SCRATCH, dir=path.parent) as scratch:
            made = self.seed.write(self.items is not None, Path(scratch))
            hand_over(made, self.owner)
            made.replace(path)


def changed_since_packed(folder: Path, items: Iterable[Image]) -> list[str] | None:
    """Their sources. None if that is not known."""
    try:
        packed = json.loads((folder / vm_files.PACKED).read_text())
    except (FileNotFoundError, ValueError):
        return None
    return [item.source for item in items if item.source in packed and packed[item.source] != _fingerprint(item)]


def _fingerprint(item: Image) -> str:
    """Of small files' contents, so that a fresh checkout is no change. Large ones go by their time."""
    if item.kind == "name":
        return podman.stamp_of(item)
    root, digest = Path(item.source).resolve(), hashlib.sha256()
    for path in sorted((root, *root.rglob("*"))):
        status, content = path.lstat(), b""
        if stat.S_ISLNK(status.st_mode):
            content = os.fsencode(path.readlink())
        elif stat.S_ISREG(status.st_mode):
            content = path.read_bytes() if status.st_size <= _SMALL else f"{status.st_size} {status.st_mtime}".encode()
        digest.update(b"%s\0%o\0%d\0%s" % (os.fsencode(path.relative_to(root)), status.st_mode, len(content), content))
    return digest.hexdigest()


def _squash(source: Path, target: Path, *options: str) -> None:
    # Without root, a root folder's files can only be the user's own, and in the guest they are root's.
    owners = () if os.geteuid() == 0 else ("-all-root",)
    tools.run("mksquashfs", source, target, *_SQUASH, *owners, *options)
