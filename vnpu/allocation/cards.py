"""What each card has free, and what it could grant."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from vnpu.allocation import devices
from vnpu.allocation.free import Free, check_children
from vnpu.allocation.inventory import Inventory
from vnpu.types.errors import BadInput, DoesNotFit, NotReady
from vnpu.types.records import Attachment, Card, Grant, Slice, key_of
from vnpu.types.spec import DeviceMatch, SliceSpec
from vnpu.types.units import WHOLE


class Option(NamedTuple):
    """One way in which a card could give a slice."""

    card: Card
    grant: Grant
    free: Free
    source: str  # Cards with the same source can only go together, so one of them is all that can be chosen.


def free_on(inventory: Inventory, card: Card) -> Free:
    """On a real card, whatever others have made or hold counts too."""
    if not card.offers:
        return inventory.ungranted(card)
    grants = [granted.grant for granted in inventory.slices_on(card)]
    own, unavailable, capacity = {grant.instance for grant in grants}, devices.unavailable(inventory), dict[str, int]()
    for offer in card.offers:
        made = Counter(size.name for _, size in offer.instances)
        capacity |= {
            size.name: size.available + made[size.name] for size in offer.templates if size.available is not None
        }
        capacity |= offer.capacity
        others = [size for instance, size in offer.instances if instance not in own]
        grants += [Grant(size.share, size.memory, template=size.name, uses=dict(size.uses)) for size in others]
        grants += [Grant(0, 0, uses={"VFs": 1})] * len(
            unavailable.intersection(offer.vfs) - own - {*dict(offer.instances)}
        )
    return functools.reduce(Free.less, grants, Free(WHOLE, None, tuple(capacity.items()), card.max_instances))


def out_of_pool(inventory: Inventory, card: Card) -> str | None:
    """Why it gives no new slice, whatever it has free."""
    own = inventory.resources.get(key_of("card", card.name))
    if key_of("setup", card.off_switch) in inventory.resources:
        return card.problem or f"It is disabled. Run `vnpu card-enable {card.name}`."
    return card.problem or (own.problem if own else None)


def free_share(inventory: Inventory, card: Card) -> int:
    """What no slice has. A domain or an engine that holds the card has all of it."""
    return 0 if card.address and card.address in devices.holders(inventory) else max(free_on(inventory, card).share, 0)


def grantable_share(inventory: Inventory, card: Card) -> int:
    return 0 if out_of_pool(inventory, card) or free_on(inventory, card).instances <= 0 else free_share(inventory, card)


def options(inventory: Inventory, spec: SliceSpec, owner: str | None) -> tuple[list[Option], dict[str, str]]:
    """Each way in which a card could give a slice, the best of each card first, and why each other card cannot."""
    if spec.match:
        asks = list(_matching(inventory, spec, spec.match))
    else:
        asks = [(card, spec) for card in filter(None, [inventory.card(spec.card)] if spec.card else inventory.cards())]
    found, refused = [], {}
    if not asks:
        lacking = "device that matches" if spec.match else "such card" if spec.card else "card; see `vnpu card-create`"
        refused[spec.card or "the host"] = f"there is no {lacking}"
    for card, ask in asks:
        try:
            found += _options_on(inventory, card, ask, owner)
        except (BadInput, DoesNotFit, NotReady) as error:
            refused[card.name] = str(error).removeprefix(f"{card.name}: ")
    return found, refused


def how_many(inventory: Inventory, spec: SliceSpec, owner: str | None = None) -> dict[str, int]:
    """By card, how many more such slices alone would fit."""
    by_card = defaultdict(list)
    for option in options(inventory, spec, owner)[0]:
        by_card[option.card.name].append(option)
    return {name: own[0].free.count([option.grant for option in own]) for name, own in by_card.items()}


def grant(inventory: Inventory, card: Card, name: str, grants: Sequence[Grant]) -> Grant:
    """The first that a real card has room for, with the very instance that it will be."""
    free = free_on(inventory, card)
    chosen = next(filter(free.covers, grants), grants[-1])
    free.take(name, chosen, f"card '{card.name}'")
    siblings, host = [granted.grant for granted in inventory.slices_on(card)], inventory.host
    return host.drivers[card.driver].pick_instance(host, card, chosen, name, siblings, devices.unavailable(inventory))


def check_vnpus(inventory: Inventory) -> None:
    """Every vNPU and each of its slices must hold its children. Judging them together lets two slices swap shares."""
    olds = (old.record for old in inventory.host.resources.values() if isinstance(old.record, Slice))
    before = {(old.card, old.name): old.grant for old in olds}
    for card in (card for card in inventory.cards() if not card.offers):
        slices = {granted.name: granted for granted in inventory.slices_on(card)}
        families: dict[str | None, dict[str, Grant]] = defaultdict(dict)
        for granted in slices.values():
            families[granted.parent][granted.name] = granted.grant
        for parent, children in families.items():
            held = {name for name, grant in children.items() if before.get((card.name, name)) == grant}
            if parent is None:
                check_children(f"card '{card.name}'", card.memory, children, held)
            elif parent in slices:  # Else it is being deleted, which is refused elsewhere.
                check_children(f"slice '{parent}'", slices[parent].grant.memory, children, held)
        if len(slices) > card.max_instances:
            raise DoesNotFit(
                f"The card '{card.name}' would have {len(slices)} slices, and allows {card.max_instances}. "
                "Delete a slice, or on an emulated card raise --max-instances."
            )


def _options_on(inventory: Inventory, card: Card, spec: SliceSpec, owner: str | None) -> list[Option]:
    if cause := out_of_pool(inventory, card):
        raise DoesNotFit(cause)
    host, free, source = inventory.host, free_on(inventory, card), card
    driver = host.drivers[card.driver]
    grants = driver.carve(card, spec, card.memory, owner)
    if card.offers:
        whole = grants[0].via == "passthrough"
        attachment = driver.attachment(host, card, grants[0], spec.name, owner) if whole else Attachment("", "")
        # An alias may go on to take the rest of a group, as of a board's NVSwitches. That is checked once it has.
        alike = [other.address or "" for other, _ in _matching(inventory, spec, spec.match)] if spec.match else []
        if obstacle := devices.obstacle(host.topology, card, attachment, devices.holders(inventory), alike):
            raise DoesNotFit(obstacle)
        source = inventory.card(min(attachment.functions, default=card.name)) or card
    if free.instances <= 0:
        raise DoesNotFit(f"it has all of its {card.max_instances} slices")
    if not any(map(free.covers, grants)):
        raise DoesNotFit("it has {1} free, and {0} is needed".format(*free.against(grants[-1])))
    return [Option(card, grant, free, source.name) for grant in grants if free.covers(grant)]


def _matching(inventory: Inventory, spec: SliceSpec, match: DeviceMatch) -> Iterator[tuple[Card, SliceSpec]]:
    """As in Nova, a function that can have VFs is given whole only to an alias that asks for type-PF."""
    for function in inventory.host.topology.functions.values():
        card = inventory.card(function.address)
        if card is None or function.parent:
            continue
        kinds = ("type-pf",) if function.max_vfs else ("type-pci", None)
        if match.device_type in kinds and match.has(function.vendor, function.device):
            yield card, replace(spec, via="passthrough")
        elif (
            match.device_type in ("type-vf", None)
            and function.max_vfs
            and match.has(function.vendor, function.vf_device)
        ):
            yield card, replace(spec, via="sriov")
