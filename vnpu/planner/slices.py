"""Slices: where each is cut from, who holds it, and whether it fits."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import PurePath

from vnpu.allocation import card_choice, cards, devices, ranking
from vnpu.allocation.cards import Option
from vnpu.config import checks
from vnpu.drivers.fpga import FpgaRegion
from vnpu.planner import setups
from vnpu.planner._draft import Draft
from vnpu.types import transports
from vnpu.types.errors import BadInput, DoesNotFit, NotFound, NotReady, VnpuError
from vnpu.types.plan import Resource
from vnpu.types.records import Attachment, Card, Container, Grant, Slice, Vm, describe, is_vm, key_of, name_of
from vnpu.types.spec import SliceSpec


def settled_card(draft: Draft, spec: SliceSpec) -> Card | None:
    """The card that a slice names, or has already. None if it is still to be chosen."""
    old, parent = draft.find(Slice, spec.name), _parent(draft, spec)
    wanted = (parent.card if parent else spec.card) or (old.card if old else None)
    return None if wanted is None else _settled(draft, draft.require_card(wanted))


def choose_templates(draft: Draft, wanted: Iterable[tuple[SliceSpec, str | None]]) -> None:
    """Choose together the sizes that a spec asks of one real card."""
    by_card: dict[str, dict[str, list[Option]]] = defaultdict(dict)
    for spec, owner in wanted:
        card = draft.card(spec.card or "")
        if card is not None and card.offers and draft.find(Slice, spec.name) is None:
            by_card[card.name][spec.name] = cards.options(draft, spec, owner)[0]
    for wants in by_card.values():
        # Where nothing fits, each slice is tried in turn, and the first that fails says why.
        for name, option in zip(wants, card_choice.together(list(wants.values())) or (), strict=False):
            draft.chosen_grants[name] = option.grant


def put_slice(
    draft: Draft, spec: SliceSpec, owner: str | None = None, beside: Collection[str] = (), uuid: str = ""
) -> Slice:
    """Place a slice. One of a vNPU is judged by `finish`, once the whole spec is placed.

    Its owner's domain has this `uuid`, and also asks by name for the PCI functions `beside` it.
    """
    old = draft.find(Slice, spec.name)
    card = settled_card(draft, spec) or _choose_card(draft, spec, owner)
    lent = old is not None and old.lent and owner in (None, old.owner)
    owner = old.owner if old and lent else owner
    if draft.is_wanted(key_of("slice", spec.name)):
        raise BadInput(f"The spec names the slice '{spec.name}' twice. Give each its own name.")
    if old is not None:
        _check_changeable(draft, old, card, spec, owner)
    grant = old.grant if old and old.grant.asked else _grant(draft, card, spec, owner, is_new=old is None)
    if old and old.grant.asked and old.grant.asked.bitstream != spec.bitstream:
        return load(draft, old, spec.bitstream)
    if old and old.grant.asked and old.owner == owner:
        draft.put(draft.resources[key_of("slice", spec.name)])
        return old
    attachment = draft.host.drivers[card.driver].attachment(draft.host, card, grant, spec.name, owner)
    if old and old.attachment.is_vnpu and attachment.is_vnpu:
        attachment = old.attachment
    granted = Slice(spec.name, card.name, spec.parent, grant, attachment, owner, lent, card.identity)
    if attachment.is_vnpu:
        granted = replace(granted, domain=uuid or (old.domain if old else None))
    if old is None or old.owner != owner:
        _check_functions(draft, card, granted, beside, uuid)
    _enter(draft, card, granted)
    return granted


def resize(draft: Draft, old: Slice, change: Callable[[SliceSpec], SliceSpec]) -> None:
    """Its owner's spec changes with it, or the next edit of that VM would put the old size back."""
    card, grant = draft.card(old.card), old.grant
    if card is None:
        raise NotFound(f"The card '{old.card}' of the slice '{old.name}' is gone. See `vnpu slice-info`.")
    if grant.asked:
        raise BadInput(f"The slice '{old.name}' is cut by {grant.via}, which cannot resize it. Delete it first.")

    def resized(spec: SliceSpec) -> SliceSpec:
        now = replace(spec, share=grant.share, memory=grant.memory, via=None)
        return change(replace(now, priority=grant.priority, ceiling=grant.ceiling, policy=grant.policy))

    wanted = resized(SliceSpec(old.name, None, old.parent))
    checks.check_slice(wanted)
    _enter(draft, card, replace(old, grant=_grant(draft, card, wanted, old.owner, is_new=False)))
    _change_in_owner(draft, old, resized)


def move(draft: Draft, old: Slice, card: Card) -> None:
    """With the slices that are cut from it."""
    if old.parent:
        raise BadInput(f"The slice '{old.name}' is cut from '{old.parent}'. Move that, which takes it along.")
    for end in (draft.require_card(old.card), card):
        if end.driver != "emulated":
            raise BadInput(f"Only a slice of an emulated card can move, and '{end.name}' is not one. Cut a new slice.")
    if card.name == old.card:
        return
    if cause := cards.out_of_pool(draft, card):
        raise DoesNotFit(f"The card '{card.name}' gives no new slice: {cause}")
    family = [old]
    for member in family:
        family += [draft.require(Slice, child.name) for child in draft.records(Slice) if child.parent == member.name]
        _enter(draft, card, replace(member, card=card.name))
        _change_in_owner(draft, member, lambda spec: replace(spec, card=spec.card and card.name))


def _change_in_owner(draft: Draft, old: Slice, change: Callable[[SliceSpec], SliceSpec]) -> None:
    if old.owner and is_vm(old.owner):
        vm = draft.require(Vm, name_of(old.owner))
        if vm.uri != draft.host.hypervisor.uri:
            raise BadInput(f"The VM '{vm.name}' lives at {vm.uri}. Pass that with -c.")
        slices = tuple(change(wanted) if wanted.name == old.name else wanted for wanted in vm.spec.slices)
        draft.update(replace(vm, spec=replace(vm.spec, slices=slices)))
    elif old.owner:
        container = draft.require(Container, name_of(old.owner))
        own = container.spec.slice and change(container.spec.slice)
        draft.update(replace(container, spec=replace(container.spec, slice=own)))


def load(draft: Draft, old: Slice, bitstream: str | None) -> Slice:
    """Put other logic into a region. None wipes it."""
    if old.grant.via != FpgaRegion.via or old.grant.asked is None:
        raise BadInput(
            f"The slice '{old.name}' is cut by {old.grant.via}, which cannot be loaded anew. Delete it first."
        )
    new = replace(old, grant=replace(old.grant, asked=replace(old.grant.asked, bitstream=bitstream)))
    _enter(draft, draft.require_card(old.card), new)
    return new


def hand_over(draft: Draft, old: Slice, owner: str | None, uuid: str = "") -> None:
    """Lend a slice to a VM, or with no `owner` take it back."""
    card = draft.card(old.card)
    if card is None or card.identity != old.identity:
        if owner is not None:
            raise NotFound(f"The card '{old.card}' of the slice '{old.name}' is gone. See `vnpu slice-info`.")
        draft.update(replace(old, owner=None, lent=False))
        return
    attachment = draft.host.drivers[card.driver].attachment(draft.host, card, old.grant, old.name, owner)
    new = replace(
        old, attachment=attachment, owner=owner, lent=bool(owner), domain=uuid if attachment.is_vnpu else None
    )
    if owner is not None:
        _check_leaf(draft, old)
        _check_functions(draft, card, new, (), uuid)
    _enter(draft, card, new)


def set_transport(draft: Draft, granted: Slice, transport: str) -> None:
    path = PurePath(granted.attachment.path).with_name(transports.SOCKETS[transport])
    card = draft.require(Card, granted.card)
    _enter(draft, card, replace(granted, attachment=Attachment(transport, str(path))))


def _enter(draft: Draft, card: Card, granted: Slice) -> None:
    driver = draft.host.drivers[card.driver]
    source = key_of("slice", granted.parent) if granted.parent else key_of("card", card.name)
    needs = (source, *(setups.need(draft, resource) for resource in driver.setups(draft.host, card, granted)))
    draft.revise(Resource(granted, driver.slice_steps(draft.host, card, granted), needs))


def _grant(draft: Draft, card: Card, spec: SliceSpec, owner: str | None, is_new: bool) -> Grant:
    driver, parent = draft.host.drivers[card.driver], _parent(draft, spec)
    if is_new and (cause := cards.out_of_pool(draft, card)):
        raise DoesNotFit(f"The card '{card.name}' gives no new slice: {cause}")
    if spec.name in draft.chosen_grants:
        grants = [draft.chosen_grants[spec.name]]
    else:
        grants = driver.carve(
            card, replace(spec, card=card.name), parent.grant.memory if parent else card.memory, owner
        )
    return cards.grant(draft, card, spec.name, grants) if card.offers else grants[0]


def _parent(draft: Draft, spec: SliceSpec) -> Slice | None:
    if spec.parent is None:
        return None
    parent = draft.find(Slice, spec.parent)
    if parent is None:
        raise NotFound(f"There is no slice '{spec.parent}' to cut '{spec.name}' from. Name it earlier in the spec.")
    if parent.owner is not None:
        raise BadInput(f"The slice '{parent.name}' belongs to the {describe(parent.owner)}, so it cannot be cut here.")
    return parent


def _choose_card(draft: Draft, spec: SliceSpec, owner: str | None) -> Card:
    if not draft.cards():
        raise NotFound("There is no card on this host. Make one with `vnpu card-create`.")
    subject, (options, refused) = f"slice '{spec.name}'", cards.options(draft, spec, owner)
    chosen = card_choice.choose(draft.host, subject, spec.name, [options], replace(draft.notes, refused=refused))
    if chosen is None:
        raise ranking.refusal(subject, refused, "Ask for less, or delete a slice.")
    draft.chosen_grants[spec.name] = chosen[0].grant
    return _settled(draft, chosen[0].card)


def _settled(draft: Draft, card: Card) -> Card:
    """Waits for a plan that is changing it."""
    return draft.find(Card, card.name) or card


def _check_functions(draft: Draft, card: Card, granted: Slice, beside: Collection[str], uuid: str) -> None:
    def is_its_own(other: Slice) -> bool:
        # A user may name a card's functions one by one, though the first brings the rest along.
        same_vm = granted.owner is not None and other.owner == granted.owner
        return other.name == granted.name or (same_vm and other.card != granted.card)

    if not card.offers:
        return
    holders = devices.holders(draft, uuid, is_its_own)
    if obstacle := devices.obstacle(draft.host.topology, card, granted.attachment, holders, beside):
        raise DoesNotFit(
            f"The slice '{granted.name}' cannot have the card {card.address}: {obstacle}. "
            "Free that, or choose another card."
        )


def _check_leaf(draft: Draft, granted: Slice) -> None:
    if children := [child.name for child in draft.records(Slice) if child.parent == granted.name]:
        raise BadInput(f"The slice '{granted.name}' is cut into {', '.join(children)}. Delete those, or attach one.")


def _check_changeable(draft: Draft, old: Slice, card: Card, spec: SliceSpec, owner: str | None) -> None:
    if old.owner != owner:
        # A spec may take back a slice of its own that was detached.
        origin = draft.resources[key_of("slice", old.name)].origin
        if old.owner or origin is None or origin != draft.origin or not is_vm(owner):
            holder = f"belongs to the {describe(old.owner)}" if old.owner else "exists already"
            raise BadInput(f"The slice '{old.name}' {holder}. Choose another name, or delete it first.")
        _check_leaf(draft, old)
    if (old.card, old.parent) != (card.name, spec.parent):
        raise VnpuError(
            f"The slice '{old.name}' cannot move to another card or parent by a spec. "
            f"Name the card '{old.card}', or run `vnpu slice-move` first."
        )
    if old.identity != card.identity:
        raise NotReady(
            f"The device at {card.address} is now {card.identity}, and the slice '{old.name}' was cut from "
            f"{old.identity}. Put that card back, or delete the slice."
        )
    asked = old.grant.asked
    via = asked.via if asked and spec.via in (None, old.grant.via) else spec.via
    if asked and replace(spec, card=None, via=via, bitstream=asked.bitstream) != asked:
        raise BadInput(
            f"The slice '{old.name}' is cut by {old.grant.via}, which cannot change it. "
            "Delete it first, or resize a server to a flavor without it."
        )
