"""Slices: where each is cut from, and whether it fits."""

from collections.abc import Iterable
from typing import NamedTuple

from vnpu.model.errors import BadInput, DoesNotFit, NotFound, VnpuError
from vnpu.model.plan import Resource
from vnpu.model.records import Card, Grant, Slice, describe, key_of
from vnpu.model.spec import SliceSpec
from vnpu.model.units import WHOLE, format_share, format_size
from vnpu.planner.draft import Draft


class Free(NamedTuple):
    share: int
    memory: int

    @classmethod
    def left_of(cls, memory: int, grants: Iterable[Grant]) -> "Free":
        taken = list(grants)
        return cls(WHOLE - sum(grant.share for grant in taken), memory - sum(grant.memory for grant in taken))

    def covers(self, grant: Grant) -> bool:
        return grant.share <= self.share and grant.memory <= self.memory

    def __str__(self) -> str:
        return f"{format_share(self.share)} and {format_size(self.memory)}"


def put_slice(draft: Draft, spec: SliceSpec, owner: str | None = None) -> Slice:
    """Place a slice. `check_capacity` judges it once the whole spec is placed."""
    old = draft.find(Slice, spec.name)
    parent = _parent(draft, spec)
    card = _card(draft, spec, (parent.card if parent else spec.card) or (old.card if old else None))
    driver = draft.drivers[card.driver]
    grant = driver.carve(card, spec, parent.grant.memory if parent else card.memory)
    attachment = driver.attachment(draft.host.layout, spec.name, to_vm=(owner or "").startswith("vm/"))
    granted = Slice(spec.name, card.name, spec.parent, grant, attachment, owner)
    if old is not None:
        _check_changeable(old, granted)
    needs = key_of("slice", parent.name) if parent else key_of("card", card.name)
    draft.put(Resource(granted, driver.slice_steps(draft.host, granted), (needs,)))
    return granted


def check_capacity(draft: Draft) -> None:
    """Every card and slice must hold its children. Judging them last lets two slices swap shares."""
    slices = {granted.name: granted for granted in draft.records(Slice)}
    cards = {card.name: card for card in draft.cards()}
    families: dict[tuple[str, str | None], list[Slice]] = {}
    for granted in slices.values():
        families.setdefault((granted.card, granted.parent), []).append(granted)
    for (card, parent), children in families.items():
        if card not in cards or (parent and parent not in slices):
            continue  # Gone from the bus, or being deleted; that is reported elsewhere.
        source = describe(key_of("slice", parent) if parent else key_of("card", card))
        memory = slices[parent].grant.memory if parent else cards[card].memory
        _check_family(draft, source, memory, children)
    for card_record in cards.values():
        count = sum(granted.card == card_record.name for granted in slices.values())
        if count > card_record.max_instances:
            raise DoesNotFit(
                f"The card '{card_record.name}' would have {count} slices, and allows {card_record.max_instances}. "
                "Delete a slice, or on an emulated card raise --max-instances."
            )


def refusal(name: str, grant: Grant, source: str, free: Free) -> DoesNotFit:
    return DoesNotFit(
        f"The slice '{name}' needs {Free(grant.share, grant.memory)}, and the {source} has {free} free. "
        "Ask for less, or delete a slice."
    )


def _check_family(draft: Draft, source: str, memory: int, children: list[Slice]) -> None:
    before = {key: resource.record for key, resource in draft.host.resources.items()}
    taken = [child for child in children if before.get(key_of("slice", child.name)) == child]
    free = Free.left_of(memory, (child.grant for child in taken))
    if free.memory < 0:
        raise DoesNotFit(
            f"The slices of the {source} hold {format_size(memory - free.memory)}, which is more than "
            f"{format_size(memory)}. Delete a slice first."
        )
    for child in children:
        if child not in taken:
            if not free.covers(child.grant):
                raise refusal(child.name, child.grant, source, free)
            free = Free(free.share - child.grant.share, free.memory - child.grant.memory)


def _parent(draft: Draft, spec: SliceSpec) -> Slice | None:
    if spec.parent is None:
        return None
    parent = draft.find(Slice, spec.parent)
    if parent is None:
        raise NotFound(f"There is no slice '{spec.parent}' to cut '{spec.name}' from. Name it earlier in the spec.")
    if parent.owner is not None:
        raise BadInput(f"The slice '{parent.name}' belongs to the {describe(parent.owner)}, so it cannot be cut here.")
    return parent


def _card(draft: Draft, spec: SliceSpec, wanted: str | None) -> Card:
    """The card of that name or address, or else the first with room."""
    candidates = [card for card in draft.cards() if wanted is None or wanted in (card.name, card.address)]
    if not candidates:
        known = ", ".join(card.name for card in draft.cards())
        fix = f"The cards are: {known}." if known else "Make one with `vnpu card-create`."
        raise NotFound(f"There is no card {f'{wanted!r}' if wanted else 'on this host'}. {fix}")
    if len(candidates) > 1:
        free = {card.name: _free_on(draft, card) for card in candidates}
        candidates = [
            card
            for card in candidates
            if free[card.name].covers(draft.drivers[card.driver].carve(card, spec, card.memory))
        ]
        if not candidates:
            room = "; ".join(f"'{name}' has {left} free" for name, left in free.items())
            raise DoesNotFit(f"No card has room for the slice '{spec.name}': {room}. Ask for less.")
    return draft.find(Card, candidates[0].name) or candidates[0]


def _free_on(draft: Draft, card: Card) -> Free:
    on_card = [granted for granted in draft.records(Slice) if granted.card == card.name and not granted.parent]
    return Free.left_of(card.memory, (granted.grant for granted in on_card))


def _check_changeable(old: Slice, new: Slice) -> None:
    if old.owner != new.owner:
        holder = f"belongs to the {describe(old.owner)}" if old.owner else "exists already"
        raise BadInput(f"The slice '{old.name}' {holder}. Choose another name, or delete it first.")
    if (old.card, old.parent) != (new.card, new.parent):
        raise VnpuError(f"The slice '{old.name}' cannot move to another card or parent. Delete it first.")
    if old.attachment.kind != "socket" and old.grant.memory != new.grant.memory:
        raise VnpuError(f"The memory of '{old.name}' is fixed while a VM holds it. Delete the VM first.")
