"""Who has each PCI function, and whether one can be handed out."""

from collections.abc import Callable, Collection

from vnpu.allocation.inventory import Inventory
from vnpu.types.domain import Facts
from vnpu.types.records import Attachment, Card, Slice, describe, key_of
from vnpu.types.topology import Topology


def domain_holders(inventory: Inventory, but_uuid: str = "") -> dict[str, str]:
    """The domain whose XML has each PCI function."""
    domains = [domain for domain in inventory.host.hypervisor.domains if domain.uuid != but_uuid]
    return {at: f"the VM '{domain.name}'" for domain in domains for facts in domain.facts for at in facts.hostdevs}


def holders(inventory: Inventory, but_uuid: str = "", but: Callable[[Slice], bool] = lambda _: False) -> dict[str, str]:
    """Also those in the ledger: a slice's owner, or an emulated card that computes on the function."""
    found = domain_holders(inventory, but_uuid)
    found |= {card.device: f"the card '{card.name}'" for card in inventory.records(Card) if card.device}
    for address, granted in inventory.held_functions.items():
        if not but(granted):
            found[address] = f"the {describe(granted.owner or key_of('slice', granted.name))}"
    return found


def unavailable(inventory: Inventory) -> set[str]:
    functions = inventory.host.topology.functions.values()
    return {*holders(inventory), *(function.address for function in functions if function.host_use or function.unreset)}


def cards_in(inventory: Inventory, facts: Facts) -> list[Card]:
    """What a domain should run beside: its accelerators, or if it has none, any other device of the host's."""
    names = [*facts.hostdevs, *(inventory.host.topology.mdevs.get(uuid, "") for uuid in facts.mdevs)]
    cards = [card for card in map(inventory.card, names) if card is not None]
    return [card for card in cards if card.listed] or cards


def obstacle(
    topology: Topology, card: Card, attachment: Attachment, holders: dict[str, str], beside: Collection[str]
) -> str:
    """Why a slice cannot be handed out like this, if it cannot. The functions `beside` it go to the same VM."""
    for address in filter(None, (card.address, *attachment.functions)):
        if address in holders:
            return f"{holders[address]} has {address}"
    for function in (topology.functions[address] for address in attachment.functions if address in topology.functions):
        if function.unreset:
            return function.unreset
        for other in topology.group_of(function) if attachment.kind == "pci" else ():
            if other.host_use:
                return f"it needs {other.address}, and {other.host_use}"
            if other.address not in attachment.functions and other.address not in beside:
                return (
                    f"it shares IOMMU group {function.iommu_group} with {other.address}, and a group can only be "
                    "handed over whole"
                )
        for held, holder in holders.items():
            if held == function.parent:
                return f"{holder} has its physical function, {held}"
            if held in topology.functions and topology.functions[held].parent == function.address:
                return f"{holder} has its virtual function {held}"
    return ""
