"""Slices: where each is cut from, who holds it, and whether it fits."""

from collections.abc import Collection
from dataclasses import replace

from vnpu.model.errors import BadInput, DoesNotFit, NotFound, VnpuError
from vnpu.model.plan import Resource
from vnpu.model.records import Card, Grant, Slice, describe, is_vm, key_of
from vnpu.model.settings import Candidate
from vnpu.model.spec import SliceSpec
from vnpu.model.units import format_size
from vnpu.planner import card_choice, claims, ranking
from vnpu.planner.card_choice import Option
from vnpu.planner.draft import Draft, Free
from vnpu.planner.ranking import Criterion


def settled_card(draft: Draft, spec: SliceSpec) -> Card | None:
    """The card that a slice names, or has already. None if it is the planner's to choose."""
    old, parent = draft.find(Slice, spec.name), _parent(draft, spec)
    wanted = (parent.card if parent else spec.card) or (old.card if old else None)
    if wanted is None:
        return None
    card = draft.card(wanted)
    if card is None:
        known = ", ".join(card.address or card.name for card in draft.cards())
        fix = f"The cards are: {known}." if known else "Make one with `vnpu card-create`."
        raise NotFound(f"There is no card {wanted!r}. {fix}")
    return draft.find(Card, card.name) or card


def put_slice(
    draft: Draft, spec: SliceSpec, owner: str | None = None, beside: Collection[str] = (), uuid: str = ""
) -> Slice:
    """Place a slice. `check_capacity` judges it once the whole spec is placed.

    Its owner's domain has this `uuid`, and also asks by name for the PCI functions `beside` it.
    """
    old, parent = draft.find(Slice, spec.name), _parent(draft, spec)
    card = settled_card(draft, spec) or _chosen_card(draft, spec, owner)
    lent = old is not None and old.lent and owner in (None, old.owner)
    owner = old.owner if old and lent else owner
    driver = draft.drivers[card.driver]
    grant = driver.carve(card, replace(spec, card=card.name), parent.grant.memory if parent else card.memory)
    attachment = driver.attachment(draft.host, card, spec.name, owner)
    granted = Slice(spec.name, card.name, spec.parent, grant, attachment, owner, lent)
    if old is not None:
        _check_changeable(draft, old, granted)
    if old is None or old.owner != owner:
        _check_functions(draft, granted, beside, uuid)
    needs = key_of("slice", parent.name) if parent else key_of("card", card.name)
    draft.put(Resource(granted, driver.slice_steps(draft.host, granted), (needs,)))
    return granted


def hand_over(draft: Draft, old: Slice, owner: str | None, uuid: str = "") -> None:
    """Lend a slice to a VM, or with no `owner` take it back."""
    card = draft.card(old.card)
    if card is None:
        if owner is not None:
            raise NotFound(f"The card '{old.card}' of the slice '{old.name}' is gone. See `vnpu card-list`.")
        draft.revise(replace(draft.resource(key_of("slice", old.name)), record=replace(old, owner=None, lent=False)))
        return
    driver = draft.drivers[card.driver]
    new = replace(old, attachment=driver.attachment(draft.host, card, old.name, owner), owner=owner, lent=bool(owner))
    if owner is not None:
        _check_leaf(draft, old)
        _check_functions(draft, new, (), uuid)
    draft.revise(Resource(new, driver.slice_steps(draft.host, new), draft.resource(key_of("slice", old.name)).needs))


def check_capacity(draft: Draft) -> None:
    """Every card and slice must hold its children. Judging them last lets two slices swap shares."""
    slices = {granted.name: granted for granted in draft.records(Slice)}
    families: dict[tuple[str, str | None], list[Slice]] = {}
    for granted in slices.values():
        families.setdefault((granted.card, granted.parent), []).append(granted)
    for (name, parent), children in families.items():
        card = draft.card(name)
        if card is None or (parent and parent not in slices):
            continue  # Gone from the bus, or being deleted; that is reported elsewhere.
        source = describe(key_of("slice", parent) if parent else key_of("card", name))
        _check_family(draft, source, slices[parent].grant.memory if parent else card.memory, children)
        if draft.count_on(card) > card.max_instances:
            raise DoesNotFit(
                f"The card '{name}' would have {draft.count_on(card)} slices, and allows {card.max_instances}. "
                "Delete a slice, or on an emulated card raise --max-instances."
            )


def refusal(name: str, grant: Grant, source: str, free: Free) -> DoesNotFit:
    return DoesNotFit(
        f"The slice '{name}' needs {Free(grant.share, grant.memory)}, and the {source} has {free} free. "
        "Ask for less, or delete a slice."
    )


def _check_family(draft: Draft, source: str, memory: int, children: list[Slice]) -> None:
    def is_kept(child: Slice) -> bool:
        old = draft.host.resources.get(key_of("slice", child.name))
        return old is not None and isinstance(old.record, Slice) and old.record.grant == child.grant

    free = Free.left_of(memory, (child.grant for child in children if is_kept(child)))
    if free.memory < 0:
        raise DoesNotFit(
            f"The slices of the {source} hold {format_size(memory - free.memory)}, which is more than "
            f"{format_size(memory)}. Delete a slice first."
        )
    for child in children:
        if not is_kept(child):
            if not free.covers(child.grant):
                raise refusal(child.name, child.grant, source, free)
            free = free.less(child.grant)


def _parent(draft: Draft, spec: SliceSpec) -> Slice | None:
    if spec.parent is None:
        return None
    parent = draft.find(Slice, spec.parent)
    if parent is None:
        raise NotFound(f"There is no slice '{spec.parent}' to cut '{spec.name}' from. Name it earlier in the spec.")
    if parent.owner is not None:
        raise BadInput(f"The slice '{parent.name}' belongs to the {describe(parent.owner)}, so it cannot be cut here.")
    return parent


def _chosen_card(draft: Draft, spec: SliceSpec, owner: str | None) -> Card:
    def view(option: Option) -> Candidate:
        return Candidate(spec.name, (), (option.card.name,), 0, 0, option.free.share / 10)

    if not draft.cards():
        raise NotFound("There is no card on this host. Make one with `vnpu card-create`.")
    fits, refused = card_choice.options(draft, spec, owner)
    scores = ranking.scored(draft, fits, view, refused)
    if not scores:
        raise ranking.refusal(f"slice '{spec.name}'", refused, "Ask for less, or delete a slice.")
    strategy = draft.host.settings.strategy
    criteria: list[Criterion[Option]] = [
        Criterion("your rule's score", lambda option: scores[id(option)], -1),
        Criterion(f"free share ({strategy})", lambda option: option.free.share / 10, ranking.strategy_sign(draft)),
    ]
    allowed = [option for option in fits if id(option) in scores]
    card = ranking.best(draft, f"slice '{spec.name}'", allowed, view, criteria, refused).card
    return draft.find(Card, card.name) or card


def _check_functions(draft: Draft, granted: Slice, beside: Collection[str], uuid: str) -> None:
    if not granted.attachment.functions:
        return

    def is_its_own(other: Slice) -> bool:
        # A user may name a card's functions one by one, though the first brings the rest along.
        same_vm = granted.owner is not None and other.owner == granted.owner
        return other.name == granted.name or (same_vm and other.card != granted.card)

    holders = claims.domain_holders(draft, uuid) | claims.slice_holders(draft, is_its_own)
    if obstacle := claims.obstacle(draft.host.topology, granted.attachment.functions, holders, beside):
        raise DoesNotFit(
            f"The slice '{granted.name}' cannot have the card {granted.attachment.path}: {obstacle}. "
            "Free that, or choose another card."
        )


def _check_leaf(draft: Draft, granted: Slice) -> None:
    if children := [child.name for child in draft.records(Slice) if child.parent == granted.name]:
        raise BadInput(f"The slice '{granted.name}' is cut into {', '.join(children)}. Delete those, or attach one.")


def _check_changeable(draft: Draft, old: Slice, new: Slice) -> None:
    if old.owner != new.owner:
        # A spec may take back a slice of its own that was detached.
        origin = draft.resource(key_of("slice", old.name)).origin
        if old.owner or origin is None or origin != draft.origin or not is_vm(new.owner):
            holder = f"belongs to the {describe(old.owner)}" if old.owner else "exists already"
            raise BadInput(f"The slice '{old.name}' {holder}. Choose another name, or delete it first.")
        _check_leaf(draft, old)
    if (old.card, old.parent) != (new.card, new.parent):
        raise VnpuError(f"The slice '{old.name}' cannot move to another card or parent. Delete it first.")
    if old.attachment.kind != "socket" and old.grant.memory != new.grant.memory:
        raise VnpuError(f"The memory of '{old.name}' is fixed while a VM holds it. Detach it first.")
