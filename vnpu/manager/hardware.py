"""Commands about real cards as a whole, and about the host that they are in."""

import os
from dataclasses import replace
from pathlib import Path

from vnpu import planner
from vnpu.allocation.inventory import Inventory
from vnpu.drivers import ascend, device_nodes, npu_smi, vfio
from vnpu.drivers.mechanism import vfs_in
from vnpu.libvirt import domains
from vnpu.linux import kernel, sysfs
from vnpu.manager.core import Manager
from vnpu.planner import setups
from vnpu.types.errors import NotReady
from vnpu.types.plan import Plan, Resource
from vnpu.types.records import Setup, Slice, key_of
from vnpu.types.units import parse_address


def set_vfs(manager: Manager, name: str, count: int | None) -> Plan:
    return _restored(manager, manager.change(lambda host: setups.plan_vfs(host, name, count), ask_libvirt=None))


def host_mode(manager: Manager) -> str:
    domains.check_local(manager.uri)
    if not npu_smi.is_installed():
        raise NotReady("Only Ascend hosts have a mode, and npu-smi is not installed. Install Huawei's driver package.")
    return npu_smi.mode()


def set_host_mode(manager: Manager, mode: str) -> Plan:
    now = host_mode(manager)
    plan = manager.change(lambda host: setups.plan_host_mode(host, mode, now), ask_libvirt=None)
    return _restored(manager, plan, key_of("setup", ascend.MODE_SETUP))


def load_region(manager: Manager, name: str, bitstream: Path) -> Plan:
    plan = manager.change(lambda host: planner.plan_load(host, name, os.path.abspath(bitstream)))
    return _restored(manager, plan, key_of("slice", name))  # The same path may hold another bitstream by now.


def disable(manager: Manager, name: str) -> Plan:
    return manager.change(lambda host: setups.plan_disable(host, name), ask_libvirt=None)


def enable(manager: Manager, name: str) -> Plan:
    """Put a card back into the pool. One that is missing or has failed is first looked for again."""
    address = parse_address(name.removeprefix("pci_").replace("_", ":", 2).replace("_", "."))
    reset = False
    if address is not None and not manager.dry_run:
        domains.check_local(manager.uri)
        _rediscover(manager, address)
        reset = _reset_again(manager, address)
        manager.forget()
    card = Inventory(manager.observe(ask_libvirt=False)).require_card(name)
    if card.problem and not manager.dry_run:
        raise NotReady(f"The card {card.address} was looked for again, and is no better. {card.problem}")
    plan = manager.change(lambda host: setups.plan_enable(host, name), ask_libvirt=None)
    plan = replace(plan, update=(*plan.update, *[Resource(card, ())] * reset))
    records: list[Slice | Setup] = [*manager.records(Slice), *manager.records(Setup)]
    return _restored(
        manager, plan, *(key_of(granted.kind, granted.name) for granted in records if granted.card == card.name)
    )


def _reset_again(manager: Manager, address: str) -> bool:
    """With its VFs. One that has no reset at all is taken on the word of whoever asks."""
    root = manager.layout.sysfs
    own = {address, *vfs_in(root / "bus/pci/devices" / address)} & manager.unreset_functions().keys()
    for function in own:
        device_nodes.check_unused(root, function)
        vfio.reset(root, function, on_trust=True)
    return bool(own)


def _rediscover(manager: Manager, address: str) -> None:
    root = manager.layout.sysfs
    folder = root / "bus/pci/devices" / address
    if sysfs.has_failed(folder):
        device_nodes.check_unused(root, address)
        kernel.write(folder / "remove", 1)
    if not folder.exists():
        kernel.write(root / "bus/pci/rescan", 1)
        kernel.settle(root)


def _restored(manager: Manager, plan: Plan, *keys: str) -> Plan:
    """The ledger may have said so already, while the host has drifted."""
    restored = manager.restore([*keys, *plan.kept], strict=True)
    return replace(plan, update=(*plan.update, *(resource for resource in restored if resource not in plan.update)))
