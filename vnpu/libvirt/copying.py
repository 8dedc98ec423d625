"""Filling a new VM's folder from another VM's, which is shut off."""

import os
import shutil
from pathlib import Path

from vnpu.libvirt import base_images, disks, domains, storage, vm_folder
from vnpu.libvirt.domxml import edit, xml
from vnpu.libvirt.domxml.editor import append, detach
from vnpu.linux import tools
from vnpu.types import vm_files
from vnpu.types.errors import VnpuError


def copy(uri: str, original: vm_folder.Original, uuid: str, folder: Path, owner: tuple[int, int]) -> None:
    """With the edits that its user made to the domain. Its TPM's keys are its identity, and are not copied."""
    source = original.folder
    for pattern in (vm_files.data_disk("*"), vm_files.KERNEL, vm_files.INITRD):
        for path in source.glob(pattern):
            tools.run("cp", "--reflink=auto", "--", path, folder)
            vm_folder.hand_over(folder / path.name, owner)
    if (source / vm_files.DISK).exists():
        _copy_disk(disks.current(uri, original.uuid, source), source, folder)
        vm_folder.hand_over(folder / vm_files.DISK, owner)
    with domains.using(uri, original.uuid, "copy") as domain:
        if domain.isActive():
            raise VnpuError(f"The VM '{domain.name()}' was started while it was being copied. Try again.")
        root = xml.parse(edit.without_slices(domains.definition(domain)), "domain")
    nvram = storage.nvram_of(uri, root)
    if nvram and Path(nvram).exists():
        shutil.copyfile(nvram, folder / vm_files.NVRAM)
        vm_folder.hand_over(folder / vm_files.NVRAM, owner)
    _make_its_own(root, uuid, source, folder)
    vm_folder.write_private(folder / vm_files.DEFINITION, xml.to_text(root, "<domain/>"))


def _copy_disk(disk: Path, source: Path, folder: Path) -> None:
    """As one overlay, without the original's snapshots."""
    base = disks.backing_of(source / vm_files.DISK)
    assert base is not None
    if own := base_images.copy_in(source):
        os.link(own, base := folder / own.name)
    below = "-B", base, "-F", disks.info(base)["format"]
    tools.run("qemu-img", "convert", "-f", "qcow2", "-O", "qcow2", *below, disk, folder / vm_files.DISK)


def _make_its_own(root: xml.Element, uuid: str, source: Path, folder: Path) -> None:
    root.findall("uuid")[0].text = uuid
    for element in root.iter("source", "log"):
        if (path := Path(element.get("file", ""))).parent == source:
            element.set("file", str(folder / path.name))
    for element in root.iter("kernel", "initrd"):
        if (path := Path(element.text or "")).parent == source:
            element.text = str(folder / path.name)
    for first in root.findall("devices/disk/target[@dev='vda']/../source"):
        first.set("file", str(folder / vm_files.DISK))
    # The skeleton gives its own interfaces new addresses, and libvirt those that the user added.
    for element in (*root.findall("devices/disk/backingStore"), *root.findall("os/nvram")):
        detach(element)
    for system in root.findall("os") if (folder / vm_files.NVRAM).exists() else ():
        append(system, "nvram", folder / vm_files.NVRAM)
    for mac in root.findall("devices/interface/mac"):
        if f"nic:{mac.get('address')}=" not in edit.parts_in(root):
            detach(mac)
