"""What a VM has written: finding it, keeping it when the VM goes, and removing it when that is asked for."""

import logging
from pathlib import Path

from vnpu.libvirt import base_images, data_disks, disks, domains, vm_folder
from vnpu.libvirt.domxml import xml
from vnpu.libvirt.domxml.editor import detach
from vnpu.libvirt.domxml.skeleton import folder_of
from vnpu.linux import machine
from vnpu.types import vm_files
from vnpu.types.errors import VnpuError
from vnpu.types.storage import StorageInfo

log = logging.getLogger(__name__)


def inspect(uri: str, uuid: str, folder: Path, nvram: str | None, is_gone: bool) -> StorageInfo:
    """Once a VM `is_gone` from the ledger, a domain with its UUID is someone's who has defined it again."""
    domain, state = None if is_gone else domains.find(uri, uuid), StorageInfo()
    if domain is not None:
        with domains.explained("read the domain"):
            nvram = nvram_of(uri, xml.parse(domains.definition(domain), "domain"))
            names = tuple(sorted(snapshot.getName() for snapshot in domain.listAllSnapshots()))
            state = StorageInfo(
                is_running=bool(domain.isActive()), is_saved=bool(domain.hasManagedSaveImage()), snapshots=names
            )
    nvram = nvram if nvram and (state.is_running or Path(nvram).exists()) else None
    theirs = disks.needed_by_others(uri, None if is_gone else uuid)
    more = [*sorted(folder.glob(vm_files.data_disk("*"))), domains.tpm_state(uri, uuid)]
    made = [path for path in (folder / vm_files.DISK, *more, *map(Path, filter(None, [nvram]))) if path.exists()]
    made += [Path(volume.path()) for volume in data_disks.volumes_of(uri, folder)]
    others = set(folder.glob("*")) - {*vm_folder.own_files(folder), *folder.glob(f"{vm_files.SCRATCH}*")}
    own = tuple(str(path) for path in made if path.resolve() not in theirs)
    spared = tuple(map(str, sorted({*others, *(path for path in made if path.resolve() in theirs)})))
    return StorageInfo(own, spared, nvram, {}, state.is_running, state.is_saved, state.snapshots)


def nvram_of(uri: str, root: xml.Element) -> str | None:
    """Before 9.2, libvirt chooses the file at each start, and leaves it out of the definition."""
    if (stated := root.findtext("os/nvram")) or root.find("os[@firmware='efi']") is None:
        return stated
    home = machine.config_home() if "/session" in uri else Path("/var/lib")
    return str(home / "libvirt/qemu/nvram" / f"{root.findtext('name')}_VARS.fd")


def firmware_state(uri: str, uuid: str) -> list[Path]:
    """Its UEFI variables and its TPM's keys, which libvirt keeps."""
    with domains.using(uri, uuid, "read") as domain:
        nvram = nvram_of(uri, xml.parse(domains.definition(domain), "domain"))
    return [path for path in (domains.tpm_state(uri, uuid), *map(Path, filter(None, [nvram]))) if path.exists()]


def rename(uri: str, uuid: str, name: str) -> None:
    """With its UEFI variables, where libvirt finds those by its name."""
    with domains.using(uri, uuid, "rename") as domain:
        before = nvram_of(uri, xml.parse(domains.definition(domain), "domain"))
        domain.rename(name)
        after = nvram_of(uri, xml.parse(domains.definition(domain), "domain"))
    if before and after and before != after and Path(before).exists():
        Path(before).replace(after)


def kept_definition(uri: str, skeleton: str) -> str | None:
    """What a VM that takes up its storage again begins as. None is its skeleton."""
    folder, new = folder_of(skeleton), xml.parse(skeleton, "domain")
    if disks.first_of(skeleton) is None and not (folder / vm_files.DEFINITION).exists():
        return None
    disk = disks.current(uri, new.findtext("uuid") or "", folder)
    if disk.resolve() in disks.needed_by_others(uri):
        raise VnpuError(f"Another domain uses {disk} or rests on it, so it cannot be written. Name the VM otherwise.")
    if (folder / vm_files.DEFINITION).exists():
        root = xml.parse((folder / vm_files.DEFINITION).read_text(), "domain")
        root.findall("name")[0].text = new.findtext("name")
    else:
        root = new
        root.findall("devices/disk/source")[0].set("file", str(disk))
    return _without_chains(root)


def _without_chains(root: xml.Element) -> str:
    """libvirt then reads what the VM's own disk rests on from its files."""
    for below in root.findall("devices/disk/target[@dev='vda']/../backingStore"):
        detach(below)
    return xml.to_text(root, "<domain/>")


def secure_base(uri: str, uuid: str, folder: Path, image: Path) -> None:
    """Move a disk from the user's file onto a copy of `image`. One that is open moves once it is closed."""
    if base_images.copy_in(folder) is None:
        log.warning("Copying %s into %s, so that the disk there no longer depends on it.", image, folder)
        base_images.keep(image, folder)
    domain = domains.find(uri, uuid)
    with domains.explained("change the domain"):
        if domain is not None and (domain.isActive() or domain.hasManagedSaveImage()):
            return
        if domain is not None and "<backingStore " in (text := domains.definition(domain)):
            domains.define(uri, _without_chains(xml.parse(text, "domain")), validate=False)
    base_images.rest_on_copy(folder)
