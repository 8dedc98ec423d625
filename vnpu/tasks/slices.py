"""A task's needs as slices on named cards, and the hosts against which the queue judges it."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from vnpu.allocation import card_choice, cards
from vnpu.allocation.cards import Option
from vnpu.allocation.inventory import Inventory
from vnpu.allocation.ranking import Notes
from vnpu.allocation.templates import sized
from vnpu.tasks.task import ORIGIN_PREFIX, Need, Task
from vnpu.types.errors import DoesNotFit
from vnpu.types.host import Host
from vnpu.types.plan import Resource
from vnpu.types.records import Card, Setup, Slice, key_of
from vnpu.types.spec import SliceSpec, Spec
from vnpu.types.units import WHOLE


def choose(host: Host, task: Task, kept: Mapping[str, str]) -> Spec:
    """Its slices, each on a named card, or DoesNotFit. It may not use the cards in `kept`, which says why."""
    inventory = Inventory(
        replace(host, settings=replace(host.settings, strategy=task.request.strategy or host.settings.strategy))
    )
    wanted = _wanted(inventory, task)
    wants = []
    for label, spec in zip(task.request.labels, wanted, strict=True):
        options, refused = _options(inventory, task, spec)
        refused |= {option.card.name: kept[option.card.name] for option in options if option.card.name in kept}
        wants.append([option for option in options if option.card.name not in kept])
        if not wants[-1]:
            raise _refusal(f"No card can give its slice{f' {label!r}' * (len(wanted) > 1)}", refused)
    notes, separate = Notes(), task.request.separate_cards
    choice = card_choice.choose(inventory.host, task.name, task.name, wants, notes, separate)
    if choice is None:
        names = ", ".join(dict.fromkeys(option.card.name for want in wants for option in want))
        if notes.refused:
            raise _refusal("No place is allowed", notes.refused)
        if separate:
            raise DoesNotFit(f"It needs {len(wants)} separate cards, and finds room only on {names}.")
        raise DoesNotFit(f"Each of its {len(wants)} slices fits alone, on {names}, but they do not fit together.")
    slices = (
        replace(spec, card=option.card.name, via=option.grant.via if option.card.offers else spec.via)
        for spec, option in zip(wanted, choice, strict=True)
    )
    return Spec(task.origin, slices=tuple(slices))


def usable_cards(host: Host, task: Task) -> frozenset[str]:
    """Those on which any of its slices could go. None, if it does not fit as a whole."""
    try:
        choose(host, task, {})
    except DoesNotFit:
        return frozenset()
    inventory = Inventory(host)
    return frozenset(
        option.card.name for spec in _wanted(inventory, task) for option in _options(inventory, task, spec)[0]
    )


def without_tasks(host: Host) -> Host:
    """As it will be once every task has ended."""
    return _without(host, lambda resource: (resource.origin or "").startswith(ORIGIN_PREFIX))


def at_its_best(host: Host) -> Host:
    """With every card empty, healthy and enabled, and no rule: what does not fit there never will."""
    switches = {card.off_switch for card in Inventory(host).cards()}

    def is_in_the_way(resource: Resource) -> bool:
        record = resource.record
        return isinstance(record, Slice) or (isinstance(record, Setup) and record.name in switches)

    empty = _without(host, is_in_the_way)
    found = (replace(_freed(card, lambda _: True), problem=None) for card in host.found_cards)
    return replace(
        empty,
        found_cards=tuple(found),
        resources={key: replace(resource, plan=None) for key, resource in empty.resources.items()},
        hypervisor=replace(host.hypervisor, domains=()),
        settings=replace(host.settings, rule=None),
    )


def _without(host: Host, goes: Callable[[Resource], bool]) -> Host:
    gone = {key: resource.record for key, resource in host.resources.items() if goes(resource)}
    instances: dict[str, set[str | None]] = {}
    for granted in gone.values():
        if isinstance(granted, Slice):
            instances.setdefault(granted.card, set()).add(granted.grant.instance)
    found = (
        _freed(card, instances[card.name].__contains__) if card.name in instances else card for card in host.found_cards
    )
    resources = {key: resource for key, resource in host.resources.items() if key not in gone}
    return replace(host, found_cards=tuple(found), resources=resources)


def _freed(card: Card, goes: Callable[[str], bool]) -> Card:
    """A real card reports its own instances, and how many more it would make beside them."""
    offers = (
        offer._replace(
            instances=tuple(pair for pair in offer.instances if not goes(pair[0])),
            templates=tuple(size._replace(available=None) for size in offer.templates),
        )
        for offer in card.offers
    )
    return replace(card, offers=tuple(offers))


def _wanted(inventory: Inventory, task: Task) -> list[SliceSpec]:
    def spec_of(label: str, need: Need) -> SliceSpec:
        spec = SliceSpec(task.slice_name(label), need.card, None, need.share, need.memory, template=need.template)
        spec = sized(spec, inventory.host.settings)
        # A real card goes whole only to someone who asks for that.
        is_whole = task.request.image is not None and (spec.share, spec.memory) == (WHOLE, None)
        return replace(spec, via="passthrough") if is_whole else spec

    return list(map(spec_of, task.request.labels, task.request.needs))


def _options(inventory: Inventory, task: Task, spec: SliceSpec) -> tuple[list[Option], dict[str, str]]:
    # To a card, a task is like a container: it is served by sockets and device nodes, and never by VFIO.
    owner = key_of("container", task.name)
    options, refused = cards.options(inventory, spec, owner)
    if spec.via == "passthrough":  # With MIG on, all of a GPU is its largest instance.
        for own in cards.options(inventory, replace(spec, via=None, card=None), owner)[0]:
            if own.card.name in refused and any(offer.container_obstacle for offer in own.card.offers):
                options.append(own)
    named = [*refused, *(option.card.name for option in options)] if task.request.image is None else []
    real = [name for name in named if (card := inventory.card(name)) and card.offers]
    refused |= dict.fromkeys(real, "a real card serves only a task with an --image")
    return [option for option in options if option.card.name not in real], refused


def _refusal(cause: str, refused: Mapping[str, str]) -> DoesNotFit:
    details = "; ".join(f"{name}: {why}".rstrip(".") for name, why in refused.items())
    return DoesNotFit(f"{cause} ({details}).")
