"""The destination's side of a move. It claims what the VM needs, and then does as the source decides."""

import os
import shutil
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from vnpu.libvirt import base_images, disks, domains, migration, parked, vm_folder
from vnpu.linux import machine, tools
from vnpu.manager import departure, journeys, lifecycle
from vnpu.manager.core import Manager
from vnpu.planner import moving
from vnpu.types import vm_files
from vnpu.types.domain import DomainConfig
from vnpu.types.errors import BadInput, NotReady
from vnpu.types.host import Host
from vnpu.types.journeys import Journey, Traveller, Welcome
from vnpu.types.records import key_of


def welcome(manager: Manager, traveller: Traveller) -> Welcome:
    vm = traveller.vm
    journeys.check_at_home(manager.layout, vm.uuid)
    for own in domains.list_all(manager.uri):
        if vm.uuid == own.uuid or vm.name == own.name:
            raise BadInput(f"libvirt has the domain '{own.name}' already. Name another host, or rename one of the two.")
    _check_files(traveller)
    if traveller.is_live:
        migration.check_rights(manager.uri)
    if manager.dry_run and vm.spec.existing:  # It cannot be planned before it is defined.
        return Welcome(DomainConfig(), "")
    if not manager.dry_run:
        journeys.store(manager.layout, Journey(traveller))
        _make_room(manager, traveller)

    def look(host: Host) -> Host:
        return manager.with_emulators(host, [vm.spec])

    plan = manager.change(lambda host: moving.plan_arrival(host, traveller), True, look=look, is_moving=True)
    (resource,) = (own for own in plan.create if own.key == key_of("vm", vm.name))
    return Welcome(parked.edit_step(resource).config, _libvirt_socket(manager.uri))


def prepare(manager: Manager, traveller: Traveller) -> None:
    """For a live migration, once the image is here. libvirt fills the disks."""
    migration.let_qemu_use(departure.edit_step(manager, traveller), traveller.sockets)
    folder, owner = traveller.folder, domains.observe(manager.uri).qemu_user
    for name, kind, size in traveller.empty_disks:
        assert folder is not None
        base = base_images.copy_in(folder) if name == vm_files.DISK else None
        below = ["-b", str(base), "-F", disks.info(base)["format"]] if base else []
        tools.run("qemu-img", "create", "-f", kind, *below, folder / name, str(size))
        vm_folder.hand_over(folder / name, owner)


def commit(manager: Manager, traveller: Traveller, starts: bool) -> None:
    if journeys.of(manager.layout, traveller) is None:
        return
    uuid = traveller.vm.uuid
    with domains.using(manager.uri, uuid, "resume") as handle:
        if starts and traveller.is_live and handle.state()[0] == domains.bindings().VIR_DOMAIN_PAUSED:
            handle.resume()
        handle.setAutostart(bool(traveller.vm.spec.autostart))
    migration.let_qemu_use(departure.edit_step(manager, traveller), None)
    _end(manager, traveller)
    manager.recover()  # That plugs its vNPUs in.
    if starts and not traveller.is_live:
        lifecycle.start_vm(manager, uuid)


def abort(manager: Manager, traveller: Traveller) -> None:
    if journeys.of(manager.layout, traveller) is None:
        return
    departure.let_go(manager, traveller)
    if traveller.folder is not None and traveller.is_copied:
        vm_folder.remove(traveller.folder)
    _end(manager, traveller)


def _end(manager: Manager, traveller: Traveller) -> None:
    if traveller.sockets is not None:
        shutil.rmtree(traveller.sockets, ignore_errors=True)
    journeys.file_of(manager.layout, traveller).unlink()


def _check_files(traveller: Traveller) -> None:
    is_shared = traveller.probe is not None and traveller.probe.exists()
    if traveller.is_copied and is_shared:
        raise BadInput(f"Both hosts share {traveller.folder}. Leave out --copy-storage.")
    if traveller.folder is not None and traveller.is_copied:
        vm_folder.check_absent(traveller.folder)
    elif traveller.folder is not None and not is_shared:
        raise BadInput(f"It does not share {traveller.folder} with the VM's host. Add --copy-storage.")
    for path in (path for path in traveller.shared_files if not os.path.exists(path)):
        raise NotReady(f"The VM needs {path}, which is not here. Mount or copy it first.")


def _make_room(manager: Manager, traveller: Traveller) -> None:
    owner = domains.observe(manager.uri).qemu_user
    if traveller.sockets is not None:
        traveller.sockets.mkdir(0o700)
        os.chown(traveller.sockets, *owner)
    if traveller.folder is None:
        domains.define(manager.uri, traveller.definition, validate=False)
        return
    vm_folder.make(traveller.folder, owner)
    vm_folder.write_private(traveller.folder / vm_files.DEFINITION, traveller.definition)


def _libvirt_socket(uri: str) -> str:
    folder = (machine.user_runtime_folder() if "/session" in uri else Path("/run")) / "libvirt"
    named = parse_qs(urlsplit(uri).query).get("socket", [])
    return next(filter(os.path.exists, (*named, f"{folder}/virtqemud-sock")), f"{folder}/libvirt-sock")
