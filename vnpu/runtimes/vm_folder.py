"""A VM's files: its overlay, its kernel, and the read-only disk that carries things into its guest."""

import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

from vnpu.host import machine, tools
from vnpu.model import vm_files
from vnpu.model.errors import BadInput, VnpuError
from vnpu.model.plan import Args
from vnpu.runtimes import guest_package, podman, seed

# Uncompressed: it is read once, from a local disk, perhaps by an emulated CPU.
_SQUASH = (
    "-noappend",
    "-no-progress",
    "-quiet",
    "-exit-on-error",
    "-noI",
    "-noD",
    "-noF",
    "-noX",
    "-no-duplicates",
)


def check_absent(args: Args) -> None:
    if os.path.lexists(args["folder"]):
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
            _hand_over(folder / name, args["owner"])
    disk = folder / vm_files.DISK
    if args["image"] and not disk.exists():
        _make_disk(Path(args["image"]), disk, args["owner"])
    if "size" in args:  # It never shrinks, not even when a resize is rolled back.
        now = json.loads(tools.run("qemu-img", "info", "-f", "qcow2", "--output=json", disk).stdout)["virtual-size"]
        if args["size"] > now:
            tools.run("qemu-img", "resize", "-f", "qcow2", disk, str(args["size"]))


def remove(args: Args, _: None) -> None:
    if os.path.exists(args["folder"]):
        shutil.rmtree(args["folder"])


def pack_payload(args: Args) -> None:
    payload = Path(args["folder"], vm_files.PAYLOAD)
    _pack_seed(args, payload.with_name(vm_files.SEED))
    if args["cargo"] is None:
        payload.unlink(missing_ok=True)
        return
    with tempfile.TemporaryDirectory(dir=payload.parent) as scratch:
        contents = Path(scratch, "contents")
        guest_package.write(contents / "package")
        for item in args["cargo"]:
            name = vm_files.cargo_name(item["source"])
            source = Path(item["source"])
            if item["kind"] == "name":
                source = Path(scratch, name)
                podman.save(item["source"], source)
            # An image of its own for each, since two items may have the same file name.
            _squash(source.resolve(), contents / f"{name}.squashfs", "-keep-as-directory")
        _squash(contents, Path(scratch, "payload"))
        _hand_over(Path(scratch, "payload"), args["owner"])
        Path(scratch, "payload").replace(payload)


def _pack_seed(args: Args, path: Path) -> None:
    if "seed" not in args:
        path.unlink(missing_ok=True)
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        made = seed.write(args["seed"], args["cargo"] is not None, Path(scratch))
        _hand_over(made, args["owner"])
        made.replace(path)


def _squash(source: Path, target: Path, *options: str) -> None:
    # Without root, a root folder's files can only be the user's own, and in the guest they are root's.
    owners = () if os.geteuid() == 0 else ("-all-root",)
    tools.run("mksquashfs", source, target, *_SQUASH, *owners, *options)


def _make_disk(image: Path, disk: Path, owner: list[int]) -> None:
    chain = json.loads(tools.run("qemu-img", "info", "--backing-chain", "--output=json", image).stdout)
    if not isinstance(chain, list) or not chain:
        raise BadInput(f"{image} is not a disk image. Give a qcow2 or raw file.")
    image_format = chain[0]["format"]
    if all(_readable_by(Path(layer["filename"]).resolve(), *owner) for layer in chain):
        tools.run("qemu-img", "create", "-f", "qcow2", "-F", image_format, "-b", image.resolve(), disk)
    else:
        # A copy, rather than opening the user's folders to QEMU.
        tools.run("qemu-img", "convert", "-f", image_format, "-O", "qcow2", image, disk)
    _hand_over(disk, owner)


def _readable_by(path: Path, user: int, group: int) -> bool:
    if user == os.geteuid():
        return True
    return machine.mode_allows(path, user, group, stat.S_IROTH) and machine.can_enter(path, user, group)


def _hand_over(path: Path, owner: list[int]) -> None:
    path.chmod(0o600)
    os.chown(path, *owner)
