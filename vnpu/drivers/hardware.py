"""Real cards. Each mechanism says what it can cut from a card, and this chooses among them."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import TypeVar

from vnpu.drivers import mdev
from vnpu.drivers.amd import AmdPartition
from vnpu.drivers.ascend import AscendVnpu
from vnpu.drivers.fpga import FpgaRegion, FpgaVf
from vnpu.drivers.mdev import Mdev
from vnpu.drivers.mechanism import Mechanism, Probe
from vnpu.drivers.nvidia_mig import NvidiaMig
from vnpu.drivers.nvidia_vgpu import NvidiaVgpu
from vnpu.drivers.passthrough import Passthrough
from vnpu.drivers.sriov import Sriov
from vnpu.drivers.vendor_output import Gauges
from vnpu.linux import sysfs
from vnpu.types.driver import Reading
from vnpu.types.errors import BadInput, DoesNotFit, NotReady, VnpuError
from vnpu.types.host import Host
from vnpu.types.layout import Layout
from vnpu.types.offer import Offer, Template
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Attachment, Card, Grant, Slice, is_vm
from vnpu.types.reports import Usage
from vnpu.types.spec import SliceSpec
from vnpu.types.topology import PciFunction, Topology, is_vfio
from vnpu.types.units import WHOLE, ceil_div, format_share, format_size

T = TypeVar("T")
# Where a request names none, the first that can serve it is used. A new one costs a file and an entry here.
_ALL = (Mdev(), NvidiaVgpu(), AscendVnpu(), NvidiaMig(), AmdPartition(), FpgaRegion(), FpgaVf(), Sriov(), Passthrough())
MECHANISMS: dict[str, Mechanism] = {mechanism.via: mechanism for mechanism in _ALL}
_OWNERS = {"vm": "VMs", "container": "containers"}


class HardwareDriver:
    def discover(self, layout: Layout, topology: Topology) -> list[Card]:
        """Any endpoint can be asked for by its address. Only accelerators and mdev parents are listed."""
        probe = Probe(layout.sysfs, topology)
        cards = [_card(probe, function) for function in topology.functions.values() if not function.is_bridge]
        for parent in sorted((layout.sysfs / "class/mdev_bus").glob("*")):
            if parent.name not in topology.functions and (offer := mdev.offer_of([parent.resolve()])):
                name = re.sub(r"[^A-Za-z0-9_.-]", "_", parent.name)
                cards.append(Card(name, "hardware", offer.memory, WHOLE, offers=(offer,)))
        return cards

    def carve(self, card: Card, request: SliceSpec, whole_memory: int, owner: str | None) -> list[Grant]:
        if request.parent:
            raise BadInput(
                f"'{request.parent}' is a slice of a real card, and cannot be cut again. Hand it over whole."
            )
        if request.share == 0 or request.priority != "normal" or request.ceiling or request.policy:
            raise BadInput(
                f"The card {card.name} is scheduled by its own driver, so a slice of it cannot have a priority, a "
                "ceiling, a policy or a share of 0. Leave that out, or make an emulated card on it with --engine."
            )
        offer = _offer_for(card, request, owner)
        if request.nic and offer.via != Sriov.via:
            raise BadInput("mac, vlan, spoof_check and trust are for a NIC's VF. Leave them out, or use `via: sriov`.")
        if request.bitstream and offer.via not in (FpgaRegion.via, FpgaVf.via):
            raise BadInput(f"A bitstream is for a region of an FPGA, and this slice would be cut by {offer.via}.")
        capacity, enforced_by = dict(offer.capacity), MECHANISMS[offer.via].enforced_by
        asked = replace(request, card=None)
        sizes = sorted(_covering(card, offer, request), key=lambda template: _preference(template, capacity))
        like = partial(Grant, via=offer.via, enforced_by=enforced_by, asked=asked)
        return [
            like(
                size.share,
                size.memory,
                template=size.name,
                uses=dict(size.uses),
                details=dict(size.details),
                video=size.video,
            )
            for size in sizes
        ]

    def pick_instance(
        self, host: Host, card: Card, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        offer = next(offer for offer in card.offers if offer.via == grant.via)
        return MECHANISMS[grant.via].pick_instance(host, offer, grant, name, siblings, held)

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        mechanism = MECHANISMS[grant.via]
        if not _serves(mechanism, owner):
            raise BadInput(
                f"The slice '{name}' is cut by {grant.via}, which serves only {_OWNERS[mechanism.serves[0]]}."
            )
        return mechanism.attachment(host, card, grant, name, owner)

    def card_steps(self, layout: Layout, card: Card) -> tuple[Step, ...]:
        return ()

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        return MECHANISMS[granted.grant.via].setups(host, card, granted)

    def slice_steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        return MECHANISMS[granted.grant.via].steps(host, card, granted)

    def read(self, layout: Layout, card: Card, slices: Sequence[Slice]) -> Reading:
        details: dict[str, object] = {"mechanisms": [offer.via for offer in card.offers if not offer.obstacle]}
        details |= _ask_vendors(lambda mechanism: mechanism.details(layout.sysfs, card)) or {}
        faults = {granted.name: cause for granted in slices if (cause := _fault(card, granted))}
        intact = {granted.name: Usage() for granted in slices if granted.name not in faults}
        return Reading(details | {"links": list(card.links)}, intact, card.problem, faults)


def _fault(card: Card, granted: Slice) -> str | None:
    if granted.identity != card.identity:
        return f"The device at {card.address} is now {card.identity}, and was {granted.identity}."
    offer = next((offer for offer in card.offers if offer.via == granted.grant.via), Offer(granted.grant.via))
    if MECHANISMS[offer.via].exists(offer, granted.grant):
        return None
    return offer.obstacle or f"Its {granted.grant.template} is gone from the card. Run `vnpu restore`."


def _card(probe: Probe, function: PciFunction) -> Card:
    folder = probe.folder(function.address)
    # A remote host's cards, and those that VFIO has, can only be seen whole.
    divisible = function.parent is None and not is_vfio(function.driver) and folder.exists()
    mechanisms = [mechanism for mechanism in MECHANISMS.values() if divisible or mechanism.via == Passthrough.via]
    offers = [_offer(mechanism, probe, function) for mechanism in mechanisms]
    # A VF may be what its guest has for a whole card, and then shows no parent.
    listed = function.parent is None and (function.is_accelerator or (function.has_mdev and not function.is_console))
    links = _ask_vendors(lambda mechanism: mechanism.links(probe, function)) if divisible and listed else ()
    if divisible and listed and (whole := offers[-1]):
        cause = _ask_vendors(lambda mechanism: mechanism.obstacle_to_containers(probe, function))
        offers[-1] = whole._replace(container_obstacle=cause)
    return Card(
        name="pci_" + function.address.replace(":", "_").replace(".", "_"),  # As in `virsh nodedev-list`.
        driver="hardware",
        memory=max(offer.memory for offer in offers if offer),
        max_instances=WHOLE,
        address=function.address,
        numa_node=function.numa_node,
        listed=listed,
        offers=tuple(filter(None, offers)),
        identity=function.identity,
        links=links or (),
        problem=_failure(probe, function) if listed else None,
    )


def _failure(probe: Probe, function: PciFunction) -> str | None:
    if sysfs.has_failed(probe.folder(function.address)):
        return "It has failed: it reads as all ones. Try `vnpu card-enable`, or reboot."
    if function.unreset:
        return f"It is not handed on: {function.unreset}."
    return _ask_vendors(lambda mechanism: mechanism.health_problem(probe, function))


def _offer(mechanism: Mechanism, probe: Probe, function: PciFunction) -> Offer | None:
    """What is wrong with one mechanism of one card must not hide the others."""
    try:
        return mechanism.offer(probe, function)
    except VnpuError as error:
        return Offer(mechanism.via, obstacle=str(error))


def _ask_vendors(question: Callable[[Mechanism], T]) -> T | None:
    """The first answer. Many cards have none, and their vendors' tools then fail."""
    for mechanism in MECHANISMS.values():
        with contextlib.suppress(VnpuError):
            if answer := question(mechanism):
                return answer
    return None


def gauges(root: Path, topology: Topology, addresses: Iterable[str]) -> dict[str, Gauges]:
    probe, functions = Probe(root, topology), topology.functions
    found = {at: _ask_vendors(methodcaller("gauges", probe, functions[at])) for at in addresses if at in functions}
    return {address: own for address, own in found.items() if own}


def _serves(mechanism: Mechanism, owner: str | None) -> bool:
    return owner is None or owner.partition("/")[0] in mechanism.serves


def _offer_for(card: Card, request: SliceSpec, owner: str | None) -> Offer:
    terms = request.memory, request.template, request.nic, request.decoders, request.encoders, request.bitstream
    is_whole = request.share in (None, WHOLE) and not any(terms)
    # A real card goes whole only to someone who names it, or asks for that.
    via = request.via or (Passthrough.via if is_whole and request.card and card.address else None)
    names = {via, NvidiaVgpu.via} if via == Mdev.via else {via} if via else set(MECHANISMS) - {Passthrough.via}
    offers = [offer for offer in card.offers if offer.via in names]
    serving = [offer for offer in offers if _serves(MECHANISMS[offer.via], owner)]
    # A vendor's own mechanism says why it cannot be used, rather than give way to bare VFs.
    serving = [offer for offer in serving if offer.via != Sriov.via] or serving
    for offer in serving:
        if offer.container_obstacle and owner and not is_vm(owner):
            raise NotReady(f"{card.name}: {offer.container_obstacle}")
        if not offer.obstacle:
            return offer
    if serving:
        causes = " ".join(dict.fromkeys(str(offer.obstacle) for offer in reversed(serving)))
        raise (BadInput if via == Passthrough.via else NotReady)(f"{card.name}: {causes}")
    if offers:
        served = _OWNERS[MECHANISMS[offers[0].via].serves[0]]
        raise BadInput(
            f"The card {card.name} is cut by {offers[0].via}, which serves only {served}. Ask for all of it."
        )
    has = ", ".join(offer.via for offer in card.offers)
    raise BadInput(f"The card {card.name} {f'has no {via}' if via else 'cannot be cut'}. It offers: {has}.")


def _covering(card: Card, offer: Offer, request: SliceSpec) -> list[Template]:
    """Those of the smallest size that is enough, since a larger one would take what nobody asked for."""
    named = [size for size in offer.templates if request.template is None or size.answers_to(request.template)]
    if not named and request.template:
        names = ", ".join(dict.fromkeys(size.label or size.name for size in offer.templates))
        raise BadInput(f"The card {card.name} has no template '{request.template}'. It has: {names}.")
    if request.template is None:
        named = [size for size in named if size.computes] or named
    if request.decoders or request.encoders:
        named = _with_video(card, named, request)
    if request.memory and named and not any(size.memory for size in named):
        raise BadInput(f"The card {card.name} does not say how much memory a slice has. Leave `memory` out.")
    # A share is rounded down, so a third covers 33.4.
    enough = [size for size in named if size.share + 1 >= (request.share or 0) and size.memory >= (request.memory or 0)]
    makeable = [size for size in enough if size.available != 0]
    if not makeable:
        largest = max(named, key=lambda size: size.share, default=None)
        size = (
            largest and f"{format_share(largest.share)}{f' and {format_size(largest.memory)}' * bool(largest.memory)}"
        )
        cause = "no room for another of that size" if enough or not named else f"no {offer.via} size above {size}"
        raise DoesNotFit(f"The card {card.name} has {cause}. See `vnpu template-list {card.name}`.")
    return [size for size in makeable if size.share == min(other.share for other in makeable)]


def _preference(template: Template, capacity: Mapping[str, int]) -> tuple[int, int, float]:
    """The best equipped of those that take no more than their part of any resource."""
    parts = [(count, capacity[key]) for key, count in template.uses if capacity.get(key)]
    # On a card of two chips, the resources are one chip's, and so its part is that of the chip's compute.
    part = max([template.share + 1, *(WHOLE * count // total for count, total in parts[:1])])
    greedy = sum(count > ceil_div(total * part, WHOLE) and total > 1 for count, total in parts)
    return template.memory, greedy, -sum(count / total for count, total in parts if total > 1)


def _with_video(card: Card, sizes: list[Template], request: SliceSpec) -> list[Template]:
    known = {size.name: size.video for size in sizes if size.video}
    if not known:
        raise BadInput(f"The card {card.name} does not say which video engines such a slice has. Leave those out.")
    enough = [
        name for name, has in known.items() if has.decoders >= request.decoders and has.encoders >= request.encoders
    ]
    if not enough:
        wanted = f"{request.decoders} decoders and {request.encoders} encoders"
        raise DoesNotFit(f"The card {card.name} has no such size with {wanted}. See `vnpu template-list {card.name}`.")
    return [size for size in sizes if size.name in enough]
