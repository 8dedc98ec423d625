"""Commands about real cards as a whole, and about the host that they are in."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vnpu.drivers import DRIVERS, ascend, device_nodes, vf_count, vfio
from vnpu.drivers.mechanism import vfs_in
from vnpu.host import kernel, npu_smi, sysfs, tools
from vnpu.manager.core import Manager
from vnpu.model.errors import DoesNotFit, NotFound, NotReady
from vnpu.model.host import Host
from vnpu.model.plan import Plan, Resource, State
from vnpu.model.records import Card, Grant, Setup, Slice, key_of
from vnpu.model.spec import SliceSpec
from vnpu.model.units import parse_address, percent
from vnpu.planner import claims, setups
from vnpu.planner.draft import Draft
from vnpu.runtimes import domains


def find_card(draft: Draft, name: str) -> Card:
    card = draft.card(name)
    if card is None:
        raise NotFound(f"There is no card '{name}'. See `vnpu card-list`, or give a PCI address.")
    return card


def templates(manager: Manager, name: str) -> list[dict[str, Any]]:
    """Each fixed size, and how many more of it alone would fit."""
    draft = Draft(manager.observe(ask_libvirt=None), DRIVERS)
    card = find_card(draft, name)
    if not card.offers:
        return [_named_template(draft, card, *pair) for pair in draft.host.settings.all_templates.items()]
    rows: dict[tuple[str, str | None], dict[str, Any]] = {}
    for offer in card.offers:
        blank: dict[str, Any] = {
            "name": None,
            "via": offer.via,
            "share": None,
            "memory": None,
            "fits": 0,
            "resources": {},
        }
        if offer.obstacle:
            rows[offer.via, None] = blank | {"problem": offer.obstacle}
        left = {one.name: claims.free_on(draft, card) for one in offer.templates}
        for one in offer.templates:
            size = {"name": one.name, "share": percent(one.share), "memory": one.memory or None}
            row = rows.setdefault(
                (offer.via, one.name), blank | size | {"resources": dict(one.uses), "problem": offer.obstacle}
            )
            grant = Grant(one.share, one.memory, offer.via, "", one.name, dict(one.uses))
            while not offer.obstacle and row["fits"] != one.available and left[one.name].covers(grant):
                left[one.name] = left[one.name].less(grant)
                row["fits"] += 1
    return list(rows.values())


def _named_template(draft: Draft, card: Card, name: str, size: SliceSpec) -> dict[str, Any]:
    (grant,), free = DRIVERS[card.driver].carve(card, size, card.memory, None), draft.free_on(card)
    fits = min(free.share // grant.share, (free.memory or 0) // grant.memory, card.max_instances - draft.count_on(card))
    row = {"name": name, "via": grant.via, "share": percent(grant.share), "memory": grant.memory}
    return row | {"fits": max(fits, 0), "resources": {}, "problem": None}


def set_vfs(manager: Manager, name: str, count: int | None) -> Plan:
    """With no count, the card gets VFs when a slice needs one, and its own count back afterwards."""

    def decide(draft: Draft) -> None:
        card = find_card(draft, name)
        wanted = vf_count.setup(draft.host, card, count or 0, automatic=False)
        if count is None:
            setups.let_go(draft, wanted.record.name)
            return
        if count != sum(one.parent == card.address for one in draft.host.topology.functions.values()):
            setups.check_vfs_free(draft, card)
        setups.choose(draft, wanted)

    return _restored(manager, _change(manager, decide))


def host_mode(manager: Manager) -> str:
    domains.check_local(manager.uri)
    if not tools.find("npu-smi"):
        raise NotReady("Only Ascend hosts have a mode, and npu-smi is not installed. Install Huawei's driver package.")
    return npu_smi.mode()


def set_host_mode(manager: Manager, mode: str) -> Plan:
    now = host_mode(manager)

    def decide(draft: Draft) -> None:
        setups.choose(draft, ascend.mode_setup(mode, automatic=False))
        ascends = [
            card
            for card in draft.cards()
            if getattr(draft.host.topology.functions.get(card.address or ""), "is_ascend", False)
        ]
        for card in ascends if mode != now else ():
            if made := [seat for offer in card.offers for seat, _ in offer.instances]:
                raise DoesNotFit(
                    f"The card {card.address} has vNPUs in {now} mode: {', '.join(made)}. Remove them first."
                )

    return _restored(manager, _change(manager, decide), key_of("setup", ascend.MODE_SETUP))


def disable(manager: Manager, name: str) -> Plan:
    return _change(manager, lambda draft: setups.disable(draft, find_card(draft, name)))


def enable(manager: Manager, name: str) -> Plan:
    """Put a card back into the pool. One that is missing or has failed is first looked for again."""
    address = parse_address(name.removeprefix("pci_").replace("_", ":", 2).replace("_", "."))
    reset = False
    if address is not None and not manager.dry_run:
        domains.check_local(manager.uri)
        _rediscover(manager, address)
        reset = _reset_again(manager, address)

    def decide(draft: Draft) -> None:
        card = find_card(draft, name)
        if card.problem and not manager.dry_run:
            raise NotReady(f"The card {card.address} was looked for again, and is no better. {card.problem}")
        if draft.find(Setup, card.off_switch):
            draft.remove(key_of("setup", card.off_switch))
        for resource in draft.host.resources.values():
            setup = resource.record
            if isinstance(setup, Setup) and setup.card == card.name and resource.state == State.QUARANTINED:
                draft.remove(resource.key)

    plan = _change(manager, decide)
    card = find_card(Draft(manager.observe(ask_libvirt=False), DRIVERS), name)
    plan = replace(plan, update=(*plan.update, *[Resource(card, ())] * reset))
    records: list[Slice | Setup] = [*manager.records(Slice), *manager.records(Setup)]
    return _restored(manager, plan, *(key_of(one.kind, one.name) for one in records if one.card == card.name))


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


def _change(manager: Manager, decide: Callable[[Draft], None]) -> Plan:
    def make_plan(host: Host) -> Plan:
        draft = Draft(host, DRIVERS)
        decide(draft)
        return draft.plan()

    return manager.change(make_plan, ask_libvirt=None)


def _restored(manager: Manager, plan: Plan, *keys: str) -> Plan:
    """The ledger may have said so already, while the host has drifted."""
    restored = manager.restore([*keys, *plan.kept], strict=True)
    return replace(plan, update=(*plan.update, *(one for one in restored if one not in plan.update)))
