"""Which cards a task's slices go on. The planner says what fits, so no rule of a card is repeated here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from vnpu.drivers import DRIVERS
from vnpu.model.errors import DoesNotFit
from vnpu.model.host import Host
from vnpu.model.plan import Resource
from vnpu.model.records import Card, Setup, Slice, key_of
from vnpu.model.settings import Candidate
from vnpu.model.spec import SliceSpec, Spec
from vnpu.model.units import WHOLE
from vnpu.planner import card_choice, ranking
from vnpu.planner.card_choice import Chooser, Option
from vnpu.planner.draft import Draft
from vnpu.planner.flavor import sized
from vnpu.planner.ranking import Criterion
from vnpu.tasks.task import ORIGIN_PREFIX, Need, Task

Choice = tuple[Option, ...]  # An option for each need.


def seat(host: Host, task: Task, kept: Mapping[str, str]) -> Spec:
    """Its slices, each on a named card, or DoesNotFit. It may not use the cards in `kept`, which says why."""
    draft, strategy = Draft(host, DRIVERS), task.request.strategy or host.settings.strategy
    wanted = _wanted(draft, task)
    wants = []
    for label, spec in zip(task.request.labels, wanted, strict=True):
        options, refused = _options(draft, task, spec)
        refused |= {one.card.name: kept[one.card.name] for one in options if one.card.name in kept}
        wants.append([one for one in options if one.card.name not in kept])
        if not wants[-1]:
            raise _refusal(f"No card can give its slice{f' {label!r}' * (len(wanted) > 1)}", refused)
    chooser = Chooser(host.topology, strategy, ())
    choice = _best(draft, task, strategy, chooser, _choices(task, strategy, chooser, wants))
    slices = (
        replace(spec, card=one.card.name, via=one.grant.via if one.card.offers else spec.via)
        for spec, one in zip(wanted, choice, strict=True)
    )
    return Spec(task.origin, slices=tuple(slices))


def usable_cards(host: Host, task: Task) -> frozenset[str]:
    """Those on which any of its slices could go. None, if it does not fit as a whole."""
    try:
        seat(host, task, {})
    except DoesNotFit:
        return frozenset()
    draft = Draft(host, DRIVERS)
    return frozenset(one.card.name for spec in _wanted(draft, task) for one in _options(draft, task, spec)[0])


def without_tasks(host: Host) -> Host:
    """As it will be once every task has ended."""
    return _without(host, lambda resource: (resource.origin or "").startswith(ORIGIN_PREFIX))


def at_its_best(host: Host) -> Host:
    """With every card empty, healthy and enabled, and no rule: what does not fit there never will."""
    switches = {card.off_switch for card in Draft(host, DRIVERS).cards()}

    def is_in_the_way(resource: Resource) -> bool:
        record = resource.record
        return isinstance(record, Slice) or (isinstance(record, Setup) and record.name in switches)

    empty = _without(host, is_in_the_way)
    cards = (replace(_freed(card, lambda _: True), problem=None) for card in host.found_cards)
    return replace(
        empty,
        found_cards=tuple(cards),
        resources={key: replace(one, plan=None) for key, one in empty.resources.items()},
        hypervisor=replace(host.hypervisor, domains=()),
        settings=replace(host.settings, rule=None),
    )


def _without(host: Host, goes: Callable[[Resource], bool]) -> Host:
    gone = {key: one.record for key, one in host.resources.items() if goes(one)}
    seats: dict[str, set[str | None]] = {}
    for granted in gone.values():
        if isinstance(granted, Slice):
            seats.setdefault(granted.card, set()).add(granted.grant.seat)
    cards = (_freed(card, seats[card.name].__contains__) if card.name in seats else card for card in host.found_cards)
    resources = {key: one for key, one in host.resources.items() if key not in gone}
    return replace(host, found_cards=tuple(cards), resources=resources)


def _freed(card: Card, goes: Callable[[str], bool]) -> Card:
    """A real card reports its own instances, and how many more it would make beside them."""
    offers = (
        offer._replace(
            instances=tuple(pair for pair in offer.instances if not goes(pair[0])),
            templates=tuple(one._replace(available=None) for one in offer.templates),
        )
        for offer in card.offers
    )
    return replace(card, offers=tuple(offers))


def _wanted(draft: Draft, task: Task) -> list[SliceSpec]:
    def spec_of(label: str, need: Need) -> SliceSpec:
        spec = SliceSpec(task.slice_name(label), need.card, None, need.share, need.memory, template=need.template)
        spec = sized(spec, draft.host.settings)
        # A real card goes whole only to someone who asks for that.
        is_whole = task.request.image is not None and (spec.share, spec.memory) == (WHOLE, None)
        return replace(spec, via="passthrough") if is_whole else spec

    return list(map(spec_of, task.request.labels, task.request.needs))


def _options(draft: Draft, task: Task, spec: SliceSpec) -> tuple[list[Option], dict[str, str]]:
    # To a card, a task is like a container: it is served by sockets and device nodes, and never by VFIO.
    options, refused = card_choice.options(draft, spec, key_of("container", task.name))
    if task.request.image is None:
        real = {card.name for card in draft.cards() if card.offers}
        refused |= dict.fromkeys(real, "a real card serves only a task with an --image")
        options = [one for one in options if one.card.name not in real]
    if spec.card is None:
        return options, refused
    name = card.name if (card := draft.card(spec.card)) else spec.card
    return [one for one in options if one.card.name == name], {name: refused.get(name, "there is no such card")}


def _choices(task: Task, strategy: str, chooser: Chooser, wants: Sequence[Sequence[Option]]) -> list[Choice]:
    """Spreading allows a card as few of the task's slices as will do."""
    count, separate = len(wants), task.request.separate_cards
    cards = list(dict.fromkeys(one.card.name for want in wants for one in want))
    for most in [1] if separate else range(1, count + 1) if strategy == "spread" else [count]:
        limited = [[one._replace(instances=min(one.instances, most)) for one in want] for want in wants]
        if most * len(cards) >= count and (choices := list(chooser.choices(limited, (), frozenset()))):
            return choices
    if separate:
        raise DoesNotFit(f"It needs {count} separate cards, and finds room only on {', '.join(cards)}.")
    raise DoesNotFit(f"Each of its {count} slices fits alone, on {', '.join(cards)}, but they do not fit together.")


def _best(draft: Draft, task: Task, strategy: str, chooser: Chooser, choices: list[Choice]) -> Choice:
    def free_share(choice: Choice) -> float:
        return sum({one.card.name: one.free.share for one in choice}.values()) / 10

    def view(choice: Choice) -> Candidate:
        return Candidate(task.name, (), tuple(one.card.name for one in choice), 0, 0, free_share(choice))

    refused: dict[str, str] = {}
    scores = ranking.scored(draft, choices, view, refused)
    if not scores:
        raise _refusal("No place is allowed", refused)
    sign = 1 if strategy == "pack" else -1
    criteria: list[Criterion[Choice]] = [
        Criterion("your rule's score", lambda choice: scores[id(choice)], -1),
        Criterion("cards", lambda choice: len({one.card.name for one in choice}), sign),
        Criterion("links between cards", lambda choice: chooser.spread([one.card for one in choice])),
        Criterion("free share", free_share, sign),
    ]
    return ranking.best(draft, task.name, [one for one in choices if id(one) in scores], view, criteria, refused)


def _refusal(cause: str, refused: Mapping[str, str]) -> DoesNotFit:
    details = "; ".join(f"{name}: {why}".rstrip(".") for name, why in refused.items())
    return DoesNotFit(f"{cause} ({details}).")
