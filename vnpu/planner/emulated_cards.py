"""Cards that vnpu serves: emulated ones, and real devices that a shim shares."""

from dataclasses import replace

from vnpu.allocation import cards, devices
from vnpu.allocation.claims import Claims, host_memory_of
from vnpu.planner._draft import Draft
from vnpu.sched.policies import policy_named
from vnpu.types.errors import BadInput, DoesNotFit, NotFound
from vnpu.types.plan import Resource
from vnpu.types.platforms import PlatformDevice
from vnpu.types.records import Attachment, Card, key_of
from vnpu.types.spec import CardSpec
from vnpu.types.units import MIB, format_size


def put_card(draft: Draft, spec: CardSpec) -> None:
    topology = draft.host.topology
    if any(card.name == spec.name for card in draft.host.found_cards):
        raise BadInput(f"'{spec.name}' is a card on the PCI bus, not an emulated one. Choose another name.")
    old = draft.find(Card, spec.name)
    nodes = {topology.node_of.get(cpu) for cpu in spec.cpus}
    card = Card(
        spec.name, "emulated", spec.memory, spec.max_instances, policy_named(spec.policy), spec.cpus, spec.sandbox
    )
    card = replace(card, numa_node=nodes.pop() if len(nodes) == 1 else None, engine=spec.engine)
    card = (
        _on_platform(draft, card, spec.platform) if spec.platform else replace(card, hold_programs=spec.hold_programs)
    )
    if old and str(old.platform) != str(card.platform) and draft.slices_on(old):
        raise BadInput(f"The card '{card.name}' has slices, so it cannot move to another device. Delete them first.")
    claims = Claims(draft, key_of("card", card.name))
    claims.check_free(cpu for cpu in card.cpus if not old or cpu not in old.cpus)
    claims.check_memory(host_memory_of(card))
    if card.device and (old is None or old.device != card.device):
        _check_device_free(draft, card, card.device)
    draft.put(Resource(card, draft.host.drivers[card.driver].card_steps(draft.host.layout, card)))


def _on_platform(draft: Draft, card: Card, device: PlatformDevice) -> Card:
    for other in draft.records(Card):
        if other.name != card.name and str(other.platform) == str(device):
            raise DoesNotFit(f"The card '{other.name}' has {device} already. Cut slices from that one.")
    if not card.memory and not device.memory:
        raise BadInput(f"The driver of {device} does not say how much memory it has. Give the card a memory size.")
    if card.memory > device.memory > 0:
        sizes = format_size(card.memory), format_size(device.memory)
        raise DoesNotFit(f"The card '{card.name}' asks for {sizes[0]}, and {device} has {sizes[1]}. Ask for less.")
    # The rest is for what no allocation shows: each process's context, and its code.
    memory = card.memory or device.memory * 9 // 10 // MIB * MIB
    physical = draft.card(device.address) if device.address else None
    device = device if physical else replace(device, address=None)  # A Jetson's, or WSL's, is on no bus that we see.
    return replace(
        card, driver="shim", memory=memory, platform=device, numa_node=physical.numa_node if physical else None
    )


def _check_device_free(draft: Draft, card: Card, address: str) -> None:
    physical = draft.card(address)
    if physical is None or not physical.offers:
        raise NotFound(f"There is no card at {address} for the {card.engine.name} engine. See `vnpu card-list`.")
    holders = devices.holders(draft)
    cut = [f"it has the slice '{granted.name}'" for granted in draft.slices_on(physical)]
    held = devices.obstacle(draft.host.topology, physical, Attachment("devices", "", None, (address,)), holders, ())
    if cause := cards.out_of_pool(draft, physical) or held or next(iter(cut), None):
        raise DoesNotFit(
            f"The card '{card.name}' cannot have {address} beneath it: {cause.rstrip('.')}. "
            "Free that, or choose another."
        )
    if physical.memory and card.memory > physical.memory:
        raise DoesNotFit(
            f"The card '{card.name}' asks for {format_size(card.memory)}, and {address} has "
            f"{format_size(physical.memory)}. Ask for less."
        )
