"""Doing, in the guest, what the host's spec asks of it."""

from dataclasses import replace
from pathlib import Path

import tenacity

from vnpu.guest.copies import copy_in
from vnpu.linux import tools, vnpu_devices
from vnpu.manager import Manager, lifecycle
from vnpu.types import vm_files
from vnpu.types.codec import from_plain
from vnpu.types.errors import NotReady
from vnpu.types.records import Slice, key_of
from vnpu.types.spec import ContainerSpec, Spec
from vnpu.types.vm_files import GuestOrder
from vnpu.wire.documents import Document

_PLUG_TIMEOUT = 30


def set_up(manager: Manager, request: Document) -> None:
    """Safe to repeat. The first time after each boot, it also starts the containers again."""
    if request.get("version") != vm_files.GUEST_PROTOCOL:
        raise NotReady(f"The host sent an order of version {request.get('version')}. Install its guest package.")
    order = from_plain(GuestOrder, request)
    _await_cards(manager.layout.sysfs, set(order.cards))
    manager.recovery.revive(strict=True)
    just_booted = _mount_items()
    copy_in(list(order.copies), manager.layout.state / "copies.json")
    spec = _with_real_cards(manager, order.spec, order.ports)
    _leave_former_cards(manager, spec)
    plan = manager.apply(spec, prune=True, repair=just_booted or order.repair)
    started = {resource.record.name for _, resource in plan.changes if resource.record.kind == "container"}
    for container in spec.containers:
        if just_booted and container.name not in started:
            lifecycle.start_container(manager, container.name)


def _leave_former_cards(manager: Manager, spec: Spec) -> None:
    """A clone's vNPUs have other names than those on which its containers were made. Their volumes are kept."""
    cards = {granted.owner: granted.card for granted in manager.records(Slice)}
    wanted = {key_of("container", own.name): own.slice.card for own in spec.containers if own.slice}
    present = {name for card in manager.found_cards for name in (card.name, card.address)}
    if gone := [key for key, card in wanted.items() if cards.get(key, card) not in {card, *present}]:
        manager.delete(gone)


@tenacity.retry(stop=tenacity.stop_after_delay(_PLUG_TIMEOUT), wait=tenacity.wait_fixed(0.5), reraise=True)
def _await_cards(sysfs: Path, names: set[str]) -> None:
    """One that was just plugged in takes the kernel a moment."""
    vnpu_devices.enable_all(sysfs)
    if missing := names - {device.identity.name for device in vnpu_devices.find(sysfs)}:
        raise NotReady(f"The guest does not see the vNPU '{min(missing)}'. Check `lspci` and the kernel's log.")


def _with_real_cards(manager: Manager, spec: Spec, ports: dict[str, str]) -> Spec:
    """A vNPU knows its slice's name. A real card does not, and is found behind its root port."""

    def on_its_card(container: ContainerSpec) -> ContainerSpec:
        wanted = container.slice
        if wanted is None or wanted.card not in ports:
            return container
        functions = manager.topology.functions
        found = [address for address, function in functions.items() if function.path[-1:] == (ports[wanted.card],)]
        if not found:
            raise NotReady(f"The guest does not see the card '{wanted.card}'. Check `lspci` and the kernel's log.")
        return replace(container, slice=replace(wanted, card=found[0]))

    return replace(spec, containers=tuple(map(on_its_card, spec.containers)))


def _mount_items() -> bool:
    """False if that was already done. Each image holds one file or folder, under its own name."""
    items = Path(vm_files.ITEMS_MOUNT)
    first_time = not items.exists()
    items.mkdir(0o700, exist_ok=True)
    for image in Path(vm_files.PAYLOAD_MOUNT).glob("*.squashfs"):
        mount_point, item = items / image.stem / "mount", items / image.stem / "item"
        if not item.exists():
            mount_point.mkdir(parents=True, exist_ok=True)
            tools.run("mount", "-t", "squashfs", "-o", "ro,loop", image, mount_point)
            item.symlink_to(next(mount_point.iterdir()))
    return first_time
