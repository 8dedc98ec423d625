"""Emulated cards."""

from vnpu.model.errors import BadInput, DoesNotFit, NotFound
from vnpu.model.plan import Resource
from vnpu.model.records import Attachment, Card, key_of
from vnpu.model.spec import CardSpec
from vnpu.model.units import format_size
from vnpu.planner import card_choice, claims
from vnpu.planner.claims import Claims
from vnpu.planner.draft import Draft
from vnpu.sched.policies import policy_named


def put_card(draft: Draft, spec: CardSpec) -> None:
    topology = draft.host.topology
    if any(card.name == spec.name for card in draft.host.found_cards):
        raise BadInput(f"'{spec.name}' is a card on the PCI bus, not an emulated one. Choose another name.")
    spec.engine.check()
    old = draft.find(Card, spec.name)
    nodes = {topology.node_of.get(cpu) for cpu in spec.cpus}
    card = Card(
        spec.name,
        "emulated",
        spec.memory,
        spec.max_instances,
        policy_named(spec.policy),
        spec.cpus,
        spec.sandbox,
        numa_node=nodes.pop() if len(nodes) == 1 else None,
        engine=spec.engine,
    )
    Claims(draft, key_of("card", card.name)).check_free(cpu for cpu in card.cpus if not old or cpu not in old.cpus)
    if card.engine.device is None:
        _check_host_memory(draft, card)
    elif old is None or old.engine.device != card.engine.device:
        _check_device_free(draft, card, card.engine.device)
    draft.put(Resource(card, draft.drivers[card.driver].card_steps(draft.host.layout, card)))


def _check_host_memory(draft: Draft, card: Card) -> None:
    total = draft.host.topology.memory
    claimed = sum(other.memory for other in draft.records(Card) if other.name != card.name and not other.engine.device)
    if total is not None and card.memory > total - claimed:
        raise DoesNotFit(
            f"The card '{card.name}' asks for {format_size(card.memory)}, and the host has "
            f"{format_size(max(total - claimed, 0))} that no card claims. Ask for less."
        )


def _check_device_free(draft: Draft, card: Card, address: str) -> None:
    physical = draft.card(address)
    if physical is None or not physical.offers:
        raise NotFound(f"There is no card at {address} for the {card.engine.name} engine. See `vnpu card-list`.")
    holders = claims.domain_holders(draft) | claims.slice_holders(draft)
    cut = [f"it has the slice '{granted.name}'" for granted in draft.slices_on(physical)]
    held = claims.obstacle(draft.host.topology, physical, Attachment("devices", "", None, (address,)), holders, ())
    if cause := card_choice.out_of_pool(draft, physical) or held or next(iter(cut), None):
        raise DoesNotFit(
            f"The card '{card.name}' cannot have {address} beneath it: {cause.rstrip('.')}. "
            "Free that, or choose another."
        )
    if physical.memory and card.memory > physical.memory:
        raise DoesNotFit(
            f"The card '{card.name}' asks for {format_size(card.memory)}, and {address} has "
            f"{format_size(physical.memory)}. Ask for less."
        )
