"""What a VM has written: finding it, keeping it when the VM goes, and removing it when that is asked for."""

import contextlib
import logging
from pathlib import Path

from vnpu.host import kernel, machine
from vnpu.model import vm_files
from vnpu.model.belongings import Belongings
from vnpu.model.errors import VnpuError
from vnpu.model.plan import Args
from vnpu.render import xml
from vnpu.render.editor import detach
from vnpu.render.skeleton import folder_of
from vnpu.runtimes import base_images, confinement, disks, domains, vm_folder
from vnpu.runtimes.guest import Guest

log = logging.getLogger(__name__)
# A guest whose agent answers will shut down. Any other may have no system to hear the request.
_SHUTDOWN_TIMEOUT, _UNHEARD_TIMEOUT = 180, 10


def belongings(uri: str, uuid: str, folder: Path, nvram: str | None, is_gone: bool) -> Belongings:
    """Once a VM `is_gone` from the ledger, a domain with its UUID is someone's who has defined it again."""
    domain, state = None if is_gone else domains.find(uri, uuid), Belongings()
    if domain is not None:
        with domains.explained("read the domain"):
            nvram = _nvram_of(uri, xml.parse(domains.definition(domain), "domain"))
            names = tuple(sorted(snapshot.getName() for snapshot in domain.listAllSnapshots()))
            state = Belongings(
                is_running=bool(domain.isActive()), is_saved=bool(domain.hasManagedSaveImage()), snapshots=names
            )
    nvram = nvram if nvram and (state.is_running or Path(nvram).exists()) else None
    theirs = disks.needed_by_others(uri, None if is_gone else uuid)
    made = [path for path in (folder / vm_files.DISK, *map(Path, filter(None, [nvram]))) if path.exists()]
    others = set(folder.glob("*")) - {*vm_folder.own_files(folder), *folder.glob(f"{vm_files.SCRATCH}*")}
    return Belongings(
        tuple(str(path) for path in made if path.resolve() not in theirs),
        tuple(map(str, sorted({*others, *(path for path in made if path.resolve() in theirs)}))),
        nvram,
        {},
        state.is_running,
        state.is_saved,
        state.snapshots,
    )


def _nvram_of(uri: str, root: xml.Element) -> str | None:
    """Before 9.2, libvirt chooses the file at each start, and leaves it out of the definition."""
    if (stated := root.findtext("os/nvram")) or root.find("os[@firmware='efi']") is None:
        return stated
    home = machine.config_home() if "/session" in uri else Path("/var/lib")
    return str(home / "libvirt/qemu/nvram" / f"{root.findtext('name')}_VARS.fd")


def keep_definition(args: Args) -> None:
    """It has the user's edits, and says which file each disk is now."""
    domain, path = domains.find(args["uri"], args["uuid"]), Path(args["folder"], vm_files.DEFINITION)
    if domain is None:
        path.unlink(missing_ok=True)  # It is from an earlier time.
    elif path.parent.exists():
        with domains.explained("read the domain"):
            text = domains.definition(domain)
        try:
            vm_folder.write_private(path, text)
        except OSError:
            path.unlink(missing_ok=True)
            if not args["is_doomed"]:  # A full disk must not keep anyone from making room.
                raise


def kept_definition(uri: str, skeleton: str) -> str | None:
    """What a VM that takes up its storage again begins as. None is its skeleton."""
    folder, new = folder_of(skeleton), xml.parse(skeleton, "domain")
    if disks.first_of(skeleton) is None and not (folder / vm_files.DEFINITION).exists():
        return None
    disk = disks.current(uri, new.findtext("uuid"), folder)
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


def shut_down(args: Args) -> None:
    """So that the disk which is kept has all that the guest wrote. The delete then cuts whatever still runs."""
    with contextlib.suppress(VnpuError):
        patience = _SHUTDOWN_TIMEOUT if Guest(args["uri"], args["uuid"], patience=10).answers() else _UNHEARD_TIMEOUT
        domains.shut_down(args["uri"], args["uuid"])
        kernel.wait_until(lambda: not domains.is_active(args), patience, pause=0.5)


def start_again(args: Args, was_running: bool) -> None:
    domains.start(args | {"start": was_running})


def remove(args: Args, _: None) -> None:
    theirs, nvram = disks.needed_by_others(args["uri"]), args["nvram"] and Path(args["nvram"])
    if nvram and nvram.resolve() not in theirs:
        nvram.unlink(missing_ok=True)
    vm_folder.remove(Path(args["folder"]), but=theirs)
    if domains.find(args["uri"], args["uuid"]) is None:
        confinement.admit(args["uri"], args["uuid"], (), None, is_running=False)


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
