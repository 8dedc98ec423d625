"""Real cards. Each mechanism says what it can cut from a card, and this chooses among them."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from vnpu.drivers import ascend, mdev, nvidia_mig
from vnpu.drivers.ascend import AscendVnpu
from vnpu.drivers.mdev import Mdev
from vnpu.drivers.mechanism import Mechanism, Survey
from vnpu.drivers.nvidia_mig import NvidiaMig
from vnpu.drivers.nvidia_vgpu import NvidiaVgpu
from vnpu.drivers.passthrough import Passthrough
from vnpu.drivers.sriov import Sriov
from vnpu.host import sysfs, tools
from vnpu.model.driver import Reading
from vnpu.model.errors import BadInput, DoesNotFit, NotReady, VnpuError
from vnpu.model.host import Host
from vnpu.model.layout import Layout
from vnpu.model.offer import Offer, Template
from vnpu.model.plan import Action, Resource, Step
from vnpu.model.records import Attachment, Card, Grant, Slice
from vnpu.model.spec import SliceSpec
from vnpu.model.topology import PciFunction, Topology, is_vfio
from vnpu.model.units import WHOLE, ceil_div, format_share, format_size

# Where a request names none, the first that can serve it is used. A new one costs a file and an entry here.
MECHANISMS: dict[str, Mechanism] = {
    one.via: one for one in (Mdev(), NvidiaVgpu(), AscendVnpu(), NvidiaMig(), Sriov(), Passthrough())
}
_OWNERS = {"vm": "VMs", "container": "containers"}


class HardwareDriver:
    actions: Mapping[str, Action] = {name: act for one in MECHANISMS.values() for name, act in one.actions.items()}

    def discover(self, layout: Layout, topology: Topology) -> list[Card]:
        """Any endpoint can be asked for by its address. Only accelerators and mdev parents are listed."""
        survey = Survey(layout.sysfs, topology)
        cards = [_card(survey, function) for function in topology.functions.values() if not function.is_bridge]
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
        capacity, enforced_by = dict(offer.capacity), MECHANISMS[offer.via].enforced_by
        asked = replace(request, card=None)
        return [
            Grant(
                one.share, one.memory, offer.via, enforced_by, one.name, dict(one.uses), None, dict(one.details), asked
            )
            for one in sorted(_covering(card, offer, request), key=lambda one: _preference(one, capacity))
        ]

    def seat(
        self, host: Host, card: Card, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        offer = next(offer for offer in card.offers if offer.via == grant.via)
        return MECHANISMS[grant.via].seat(host, offer, grant, name, siblings, held)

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
        if any(offer.via == NvidiaMig.via and offer.instances for offer in card.offers):
            with contextlib.suppress(VnpuError):
                details["mig_devices"] = nvidia_mig.uuids(str(card.address))
        lapsed = {granted.name: cause for granted in slices if (cause := _lapse(card, granted))}
        intact: dict[str, dict[str, object]] = {granted.name: {} for granted in slices if granted.name not in lapsed}
        return Reading(details | {"links": list(card.links)}, intact, card.problem, lapsed)


def _lapse(card: Card, granted: Slice) -> str | None:
    if granted.identity != card.identity:
        return f"The device at {card.address} is now {card.identity}, and was {granted.identity}."
    offer = next((offer for offer in card.offers if offer.via == granted.grant.via), Offer(granted.grant.via))
    if offer.via in (Passthrough.via, Sriov.via) or granted.grant.seat in dict(offer.instances):
        return None
    return offer.obstacle or f"Its {granted.grant.template} is gone from the card. Run `vnpu restore`."


def _card(survey: Survey, function: PciFunction) -> Card:
    folder = survey.folder(function.address)
    # A remote host's cards, and those that VFIO has, can only be seen whole.
    divisible = function.parent is None and not is_vfio(function.driver) and folder.exists()
    offers = [_offer(one, survey, function) for one in MECHANISMS.values() if divisible or one.via == Passthrough.via]
    # A VF may be what its guest has for a whole card, and then shows no parent.
    listed = function.parent is None and (function.is_accelerator or (function.has_mdev and not function.is_console))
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
        links=_links(survey, function) if divisible and listed else (),
        problem=_failure(survey, function) if listed else None,
    )


def _failure(survey: Survey, function: PciFunction) -> str | None:
    if sysfs.has_failed(survey.folder(function.address)):
        return "It has failed: it reads as all ones. Try `vnpu card-enable`, or reboot."
    if function.unreset:
        return f"It is not handed on: {function.unreset}."
    with contextlib.suppress(VnpuError):  # Its offers say what is wrong with the tool.
        return ascend.sickness(survey, function) if _answers_to_npu_smi(survey, function) else None
    return None


def _answers_to_npu_smi(survey: Survey, function: PciFunction) -> bool:
    is_driven = (
        function.driver is not None and not is_vfio(function.driver) and survey.folder(function.address).exists()
    )
    return function.is_ascend and is_driven and tools.find("npu-smi") is not None


def _offer(mechanism: Mechanism, survey: Survey, function: PciFunction) -> Offer | None:
    """What is wrong with one mechanism of one card must not hide the others."""
    try:
        return mechanism.offer(survey, function)
    except VnpuError as error:
        return Offer(mechanism.via, obstacle=str(error))


def _links(survey: Survey, function: PciFunction) -> tuple[str, ...]:
    with contextlib.suppress(VnpuError):  # Many cards have none, and their tools then print an error.
        if _answers_to_npu_smi(survey, function):
            return ascend.linked(survey, function)
        if function.driver == "nvidia" and tools.find("nvidia-smi"):
            return nvidia_mig.linked(survey, function)
    return ()


def _serves(mechanism: Mechanism, owner: str | None) -> bool:
    return owner is None or owner.partition("/")[0] in mechanism.serves


def _offer_for(card: Card, request: SliceSpec, owner: str | None) -> Offer:
    is_whole = request.share in (None, WHOLE) and not (request.memory or request.template or request.nic)
    # A real card goes whole only to someone who names it, or asks for that.
    via = request.via or (Passthrough.via if is_whole and request.card and card.address else None)
    names = {via, NvidiaVgpu.via} if via == Mdev.via else {via} if via else set(MECHANISMS) - {Passthrough.via}
    offers = [offer for offer in card.offers if offer.via in names]
    serving = [offer for offer in offers if _serves(MECHANISMS[offer.via], owner)]
    # A vendor's own mechanism says why it cannot be used, rather than give way to bare VFs.
    serving = [offer for offer in serving if offer.via != Sriov.via] or serving
    for offer in serving:
        if not offer.obstacle:
            return offer
    if serving:
        raise (BadInput if via == Passthrough.via else NotReady)(f"{card.name}: {serving[0].obstacle}")
    if offers:
        served = _OWNERS[MECHANISMS[offers[0].via].serves[0]]
        raise BadInput(
            f"The card {card.name} is cut by {offers[0].via}, which serves only {served}. Ask for all of it."
        )
    has = ", ".join(offer.via for offer in card.offers)
    raise BadInput(f"The card {card.name} {f'has no {via}' if via else 'cannot be cut'}. It offers: {has}.")


def _covering(card: Card, offer: Offer, request: SliceSpec) -> list[Template]:
    """Those of the smallest size that is enough, since a larger one would take what nobody asked for."""
    named = [one for one in offer.templates if request.template in (None, one.name, one.name.removeprefix("vnpu-"))]
    if not named and request.template:
        names = ", ".join(dict.fromkeys(one.name for one in offer.templates))
        raise BadInput(f"The card {card.name} has no template '{request.template}'. It has: {names}.")
    if request.memory and named and not any(one.memory for one in named):
        raise BadInput(f"The card {card.name} does not say how much memory a slice has. Leave `memory` out.")
    # A share is rounded down, so a third covers 33.4.
    enough = [one for one in named if one.share + 1 >= (request.share or 0) and one.memory >= (request.memory or 0)]
    makeable = [one for one in enough if one.available != 0]
    if not makeable:
        largest = max(named, key=lambda one: one.share, default=None)
        size = (
            largest and f"{format_share(largest.share)}{f' and {format_size(largest.memory)}' * bool(largest.memory)}"
        )
        cause = "no room for another of that size" if enough or not named else f"no {offer.via} size above {size}"
        raise DoesNotFit(f"The card {card.name} has {cause}. See `vnpu template-list {card.name}`.")
    return [one for one in makeable if one.share == min(other.share for other in makeable)]


def _preference(template: Template, capacity: Mapping[str, int]) -> tuple[int, int, float]:
    """The best equipped of those that take no more than their part of any resource."""
    parts = [(count, capacity[key]) for key, count in template.uses if capacity.get(key)]
    greedy = sum(count > ceil_div(total * (template.share + 1), WHOLE) and total > 1 for count, total in parts)
    return template.memory, greedy, -sum(count / total for count, total in parts if total > 1)
