"""Which cards could give a slice, and which of them lie closest together."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from vnpu.model.errors import BadInput, DoesNotFit, NotReady
from vnpu.model.records import Attachment, Card, Grant, Setup, Slice
from vnpu.model.spec import DeviceMatch, SliceSpec
from vnpu.model.topology import Topology
from vnpu.planner import claims
from vnpu.planner.draft import Draft
from vnpu.planner.free import Free


class Option(NamedTuple):
    card: Card
    grant: Grant
    free: Free
    instances: int  # How many more slices it can have.
    source: str  # Cards with the same source can only go together, so one of them is all that can be chosen.


def out_of_pool(draft: Draft, card: Card) -> str | None:
    disabled = draft.find(Setup, card.off_switch) is not None
    return card.problem or (f"It is disabled. Run `vnpu card-enable {card.name}`." if disabled else None)


def options(draft: Draft, spec: SliceSpec, owner: str | None) -> tuple[list[Option], dict[str, str]]:
    """Each way in which a card could give a slice, and why each other card cannot."""
    asks = [(card, spec) for card in draft.cards()] if spec.match is None else list(_matching(draft, spec, spec.match))
    fitting, refused = [], {}
    if not asks:
        refused["the host"] = f"it has no {'device that matches' if spec.match else 'card; see `vnpu card-create`'}"
    for card, ask in asks:
        try:
            found = out_of_pool(draft, card) or _options_on(draft, card, ask, owner)
        except (BadInput, DoesNotFit, NotReady) as error:
            found = str(error)
        if isinstance(found, str):
            refused[card.name] = found
        else:
            fitting += found
    return fitting, refused


def choose_types(draft: Draft, wanted: Iterable[tuple[SliceSpec, str | None]]) -> None:
    """Choose together the sizes that a spec asks of one real card, since the best for one may shut out another."""
    by_card: dict[str, dict[str, list[Option]]] = {}
    for spec, owner in wanted:
        card = draft.card(spec.card or "")
        if card is not None and card.offers and draft.find(Slice, spec.name) is None:
            grants, free = draft.drivers[card.driver].carve(card, spec, card.memory, owner), claims.free_on(draft, card)
            by_card.setdefault(card.name, {})[spec.name] = [
                Option(card, one, free, card.max_instances, "") for one in grants
            ]
    for wants in by_card.values():
        # Where nothing fits, each slice is tried in turn, and the first that fails says why.
        for name, option in zip(wants, _Search(list(wants.values())).first(frozenset()) or (), strict=False):
            draft.chosen_grants[name] = option.grant


def _options_on(draft: Draft, card: Card, spec: SliceSpec, owner: str | None) -> list[Option] | str:
    driver, free, source = draft.drivers[card.driver], claims.free_on(draft, card), card
    grants = driver.carve(card, spec, card.memory, owner)
    if card.offers:
        whole = grants[0].via == "passthrough"
        attachment = driver.attachment(draft.host, card, grants[0], spec.name, owner) if whole else Attachment("", "")
        holders = claims.domain_holders(draft) | claims.slice_holders(draft)
        if obstacle := claims.obstacle(draft.host.topology, card, attachment, holders, ()):
            return obstacle
        source = draft.card(min(attachment.functions, default=card.name)) or card
    instances = card.max_instances - draft.count_on(card)
    fitting = [Option(card, grant, free, instances, source.name) for grant in grants if free.covers(grant)]
    if not fitting:
        return "it has {1} free, and {0} is needed".format(*free.against(grants[-1]))
    return fitting if instances > 0 else f"it has all of its {card.max_instances} slices"


def distance(topology: Topology, one: Card, other: Card) -> int:
    """The PCIe links between two cards, plus the distance between their nodes. A link of their own counts as one."""
    if one is other or other.address in one.links:
        return int(one is not other)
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
                self._uses[option.source] += (
                    place,
                    option.card.numa_node,
                    option.grant.share,
                    option.grant.memory,
                    *option.grant.uses.items(),
                )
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


def _matching(draft: Draft, spec: SliceSpec, match: DeviceMatch) -> Iterator[tuple[Card, SliceSpec]]:
    """As in Nova, a function that can have VFs is given whole only to an alias that asks for type-PF."""
    for function in draft.host.topology.functions.values():
        card = draft.card(function.address)
        if card is None or function.parent or match.vendor not in (None, function.vendor):
            continue
        kinds = ("type-pf",) if function.max_vfs else ("type-pci", None)
        if match.device_type in kinds and match.device in (None, function.device):
            yield card, replace(spec, via="passthrough")
        elif match.device_type in ("type-vf", None) and function.max_vfs and match.device in (None, function.vf_device):
            yield card, replace(spec, via="sriov")
