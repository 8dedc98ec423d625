"""Emulated cards."""

from vnpu.model.errors import BadInput, DoesNotFit
from vnpu.model.plan import Resource
from vnpu.model.records import Card, key_of
from vnpu.model.spec import CardSpec
from vnpu.model.units import format_size
from vnpu.planner.claims import Claims
from vnpu.planner.draft import Draft
from vnpu.sched.policies import policy_named


def put_card(draft: Draft, spec: CardSpec) -> None:
    topology = draft.host.topology
    if any(card.name == spec.name for card in draft.host.found_cards):
        raise BadInput(f"'{spec.name}' is a card on the PCI bus, not an emulated one. Choose another name.")
    old = draft.find(Card, spec.name)
    nodes = {topology.node_of.get(cpu) for cpu in spec.cpus}
    node = nodes.pop() if len(nodes) == 1 else None
    policy = policy_named(spec.policy)
    card = Card(spec.name, "emulated", spec.memory, spec.max_instances, policy, spec.cpus, spec.sandbox, numa_node=node)
    Claims(draft, key_of("card", card.name)).check_free(cpu for cpu in card.cpus if not old or cpu not in old.cpus)
    claimed = sum(other.memory for other in draft.records(Card) if other.name != card.name)
    if topology.memory is not None and card.memory > topology.memory - claimed:
        raise DoesNotFit(
            f"The card '{card.name}' asks for {format_size(card.memory)}, and the host has "
            f"{format_size(max(topology.memory - claimed, 0))} that no card claims. Ask for less."
        )
    draft.put(Resource(card, draft.drivers[card.driver].card_steps(draft.host.layout, card)))
