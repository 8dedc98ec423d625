"""Emulated cards."""

from dataclasses import replace

from vnpu.allocation import cards, devices
from vnpu.allocation.claims import Claims, host_memory_of
from vnpu.planner._draft import Draft
from vnpu.sched.policies import policy_named
from vnpu.types.errors import BadInput, DoesNotFit, NotFound
from vnpu.types.plan import Resource
from vnpu.types.records import Attachment, Card, key_of
from vnpu.types.spec import CardSpec
from vnpu.types.units import format_size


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
    claims = Claims(draft, key_of("card", card.name))
    claims.check_free(cpu for cpu in card.cpus if not old or cpu not in old.cpus)
    claims.check_memory(host_memory_of(card))
    if card.engine.device and (old is None or old.engine.device != card.engine.device):
        _check_device_free(draft, card, card.engine.device)
    draft.put(Resource(card, draft.host.drivers[card.driver].card_steps(draft.host.layout, card)))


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
