"""Which cards could give a slice, and which of them lie closest together."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from vnpu.model.errors import BadInput
from vnpu.model.records import Card, Grant
from vnpu.model.spec import DeviceMatch, SliceSpec
from vnpu.model.topology import PciFunction, Topology
from vnpu.planner import claims
from vnpu.planner.draft import Draft, Free


class Option(NamedTuple):
    card: Card
    grant: Grant
    free: Free
    instances: int  # How many more slices it can have.
    source: str  # Cards with the same source can only go together, so one of them is all that can be chosen.


def options(draft: Draft, spec: SliceSpec, owner: str | None) -> tuple[list[Option], dict[str, str]]:
    """The cards that have room for a slice, and why each other one does not."""
    host, fitting, refused = draft.host, [], {}
    cards = draft.cards()
    if spec.match is not None:
        functions = host.topology.functions
        cards = [c for c in host.found_cards if c.address in functions and _matches(spec.match, functions[c.address])]
    if not cards:
        refused["the host"] = f"it has no {'device that matches' if spec.match else 'card; see `vnpu card-create`'}"
    holders = claims.domain_holders(draft) | claims.slice_holders(draft) if any(card.address for card in cards) else {}
    for card in cards:
        driver, free, instances = (
            draft.drivers[card.driver],
            draft.free_on(card),
            card.max_instances - draft.count_on(card),
        )
        try:
            grant = driver.carve(card, spec, card.memory)
            held = driver.attachment(host, card, spec.name, owner).functions if card.address else ()
        except BadInput as error:
            refused[card.name] = str(error)
            continue
        if held and (obstacle := claims.obstacle(host.topology, held, holders, ())):
            refused[card.name] = obstacle
        elif not free.covers(grant):
            refused[card.name] = f"it has {free} free, and {Free(grant.share, grant.memory)} is needed"
        elif instances <= 0:
            refused[card.name] = f"it has all of its {card.max_instances} slices"
        else:
            fitting.append(Option(card, grant, free, instances, min(held, default=card.name)))
    return fitting, refused


def distance(topology: Topology, one: Card, other: Card) -> int:
    """The PCIe links between two cards, plus the distance between their nodes if those differ."""
    if one is other:
        return 0
    paths = [
        (*topology.functions[c.address].path, c.name) if c.address in topology.functions else () for c in (one, other)
    ]
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*paths, strict=False)))
    links = len(paths[0]) + len(paths[1]) - 2 * shared
    if one.numa_node is None or other.numa_node is None or one.numa_node == other.numa_node:
        return links
    return links + topology.distance(one.numa_node, other.numa_node)


class Chooser:
    """Gives each of a VM's slices a card, all or none."""

    def __init__(self, topology: Topology, strategy: str, fixed: Sequence[Card]) -> None:
        self._topology, self._fixed = topology, fixed
        self._sign = 1 if strategy == "pack" else -1
        self._distances: dict[tuple[str, str], int] = {}

    def spread(self, cards: Sequence[Card]) -> int:
        return sum(itertools.starmap(self._distance, itertools.combinations(cards, 2)))

    def choices(
        self, wants: Sequence[Sequence[Option]], nodes: Collection[int], uncovered: frozenset[int]
    ) -> Iterator[tuple[Option, ...]]:
        """The tightest choice around each card in turn. Each node in `uncovered` must get one of the cards."""
        anchors = {option.card.name: option.card for want in wants for option in want}
        seen = set()
        for anchor in anchors.values() or [None]:
            near = [*self._fixed, anchor] if anchor else []
            rank = {
                name: (
                    bool(nodes) and card.numa_node not in nodes,
                    card is not anchor,
                    sum(self._distance(card, one) for one in near),
                )
                for name, card in anchors.items()
            }
            ordered = [sorted(want, key=lambda o: (rank[o.card.name], self._sign * o.free.share)) for want in wants]
            chosen = _Search(ordered).first(uncovered)
            if chosen is None:
                return  # The search is exhaustive, so another order would fare no better.
            if (names := tuple(sorted(option.card.name for option in chosen))) not in seen:
                seen.add(names)
                yield chosen

    def _distance(self, one: Card, other: Card) -> int:
        if (one.name, other.name) not in self._distances:
            self._distances[one.name, other.name] = distance(self._topology, one, other)
        return self._distances[one.name, other.name]


class _Search:
    """Depth first. Of cards that nothing tells apart, only one is tried at each step."""

    def __init__(self, wants: Sequence[Sequence[Option]]) -> None:
        self._wants = wants
        self._left = {option.source: (option.free, option.instances) for want in wants for option in want}
        self._uses: dict[str, tuple[object, ...]] = dict.fromkeys(self._left, ())
        for place, want in enumerate(wants):
            for option in want:
                self._uses[option.source] += (place, option.card.numa_node, option.grant.share, option.grant.memory)
        self._dead_ends: set[object] = set()

    def first(self, uncovered: frozenset[int], place: int = 0) -> tuple[Option, ...] | None:
        if len(uncovered) > len(self._wants) - place:
            return None
        if place == len(self._wants):
            return ()
        if self._dead_ends and self._state(place, uncovered) in self._dead_ends:
            return None
        for option in self._wants[place]:
            free, instances = before = self._left[option.source]
            if instances > 0 and free.covers(option.grant):
                self._left[option.source] = free.less(option.grant), instances - 1
                rest = self.first(uncovered - {option.card.numa_node}, place + 1)
                self._left[option.source] = before
                if rest is not None:
                    return (option, *rest)
        self._dead_ends.add(self._state(place, uncovered))
        return None

    def _state(self, place: int, uncovered: frozenset[int]) -> object:
        return place, uncovered, tuple(sorted((hash(self._uses[source]), left) for source, left in self._left.items()))


def _matches(match: DeviceMatch, function: PciFunction) -> bool:
    """As in Nova, a function that can have VFs is given only to an alias that asks for type-PF."""
    kind = "type-vf" if function.parent else "type-pf" if function.max_vfs else "type-pci"
    kind_fits = kind == match.device_type if match.device_type else kind != "type-pf"
    return kind_fits and match.vendor in (None, function.vendor) and match.device in (None, function.device)
