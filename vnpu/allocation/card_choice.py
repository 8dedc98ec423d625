"""Choosing cards, for one slice or for several together."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from vnpu.allocation.cards import Option
from vnpu.allocation.free import Free
from vnpu.allocation.ranking import Criterion, Notes, Ranking, strategy_sign
from vnpu.types.host import Host
from vnpu.types.records import Card, Grant
from vnpu.types.settings import Candidate
from vnpu.types.topology import Topology
from vnpu.types.units import WHOLE


def choose(
    host: Host, subject: str, name: str, wants: Sequence[Sequence[Option]], notes: Notes, separate: bool = False
) -> tuple[Option, ...] | None:
    """An option for each slice of something that is tied to no node. With `separate`, each has a card to itself.

    None if they do not fit together, or if the user's rule allows no choice, which `notes` then says.
    """
    strategy, chooser = host.settings.strategy, Chooser(host.topology, host.settings.strategy, ())
    choices: list[tuple[Option, ...]] = []
    # Spreading allows a card as few of the slices as will do.
    for most in [1] if separate else range(1, len(wants) + 1) if strategy == "spread" else [len(wants)]:
        if len(wants) == 1:
            choices = [
                (next(iterator),) for _, iterator in itertools.groupby(wants[0], lambda option: option.card.name)
            ]
        elif most * len({option.card.name for want in wants for option in want}) >= len(wants):
            choices = choices or list(chooser.choices(wants, (), frozenset(), most))

    def view(choice: tuple[Option, ...]) -> Candidate:
        return Candidate(name, (), tuple(option.card.name for option in choice), 0, 0, free_share(choice))

    ranking, sign = Ranking(host.settings.rule, view, notes), strategy_sign(strategy)
    criteria: list[Criterion[tuple[Option, ...]]] = [
        Criterion("the number of cards", lambda choice: len({option.card.name for option in choice}), sign),
        Criterion("the distance between its cards", lambda choice: chooser.spread([option.card for option in choice])),
        Criterion(f"free share ({strategy})", free_share, sign),
    ]
    allowed = ranking.allowed(choices)
    return ranking.best(subject, allowed, criteria) if allowed else None


def together(wants: Sequence[Sequence[Option]]) -> tuple[Option, ...] | None:
    """The first option of each want with which they all fit, since the best for one may shut out another."""
    return _Search(wants).first(frozenset())


def by_amounts(
    wants: Sequence[tuple[dict[str, int], Sequence[str]]], free: Mapping[str, Counter[str]], strategy: str
) -> list[str]:
    """For another host, of which only amounts are known. Every want gets a provider that it names, or none does."""
    classes = sorted({name for amounts, _ in wants for name in amounts})
    left = {
        provider: Free(0, None, tuple((name, counts[name]) for name in classes)) for provider, counts in free.items()
    }
    ordered = []
    for amounts, among in wants:
        order = sorted((strategy_sign(strategy) * free[provider][next(iter(amounts))], provider) for provider in among)
        ordered.append([Option(Card(name, "", 0, 0), Grant(0, 0, uses=amounts), left[name], name) for _, name in order])
    return [option.source for option in together(ordered) or ()]


def free_share(choice: Iterable[Option]) -> float:
    return sum({option.card.name: option.free.share for option in choice}.values()) / 10


def distance(topology: Topology, card: Card, other: Card) -> int:
    """The PCIe links between two cards, plus the distance between their nodes. A link of their own counts as one."""
    if card is other or other.address in card.links:
        return int(card is not other)
    paths = [
        (*topology.functions[c.address].path, c.name) if c.address in topology.functions else () for c in (card, other)
    ]
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*paths, strict=False)))
    links = len(paths[0]) + len(paths[1]) - 2 * shared
    if card.numa_node is None or other.numa_node is None or card.numa_node == other.numa_node:
        return links
    return links + topology.distance(card.numa_node, other.numa_node)


class Chooser:
    """Gives each of a VM's slices a card, all or none."""

    def __init__(self, topology: Topology, strategy: str, fixed: Sequence[Card]) -> None:
        self._topology, self._fixed = topology, fixed
        self._sign = strategy_sign(strategy)
        self._distances: dict[tuple[str, str], int] = {}

    def spread(self, cards: Sequence[Card]) -> int:
        return sum(itertools.starmap(self._distance, itertools.combinations(cards, 2)))

    def choices(
        self, wants: Sequence[Sequence[Option]], nodes: Collection[int], uncovered: frozenset[int], most: int = WHOLE
    ) -> Iterator[tuple[Option, ...]]:
        """The tightest choice around each card in turn. Each node in `uncovered` must get one of the cards."""
        anchors = {option.card.name: option.card for want in wants for option in want}
        seen = set()
        for anchor in anchors.values() or [None]:
            near = [*self._fixed, anchor] if anchor else []
            rank = {}
            for name, card in anchors.items():
                is_away = bool(nodes) and card.numa_node not in nodes
                rank[name] = (is_away, card is not anchor, sum(self._distance(card, other) for other in near))
            ordered = [sorted(want, key=lambda o: (rank[o.card.name], self._sign * o.free.share)) for want in wants]
            chosen = _Search(ordered, most).first(uncovered)
            if chosen is None:
                return  # The search is exhaustive, so another order would fare no better.
            if (names := tuple(sorted(option.card.name for option in chosen))) not in seen:
                seen.add(names)
                yield chosen

    def _distance(self, card: Card, other: Card) -> int:
        if (card.name, other.name) not in self._distances:
            self._distances[card.name, other.name] = distance(self._topology, card, other)
        return self._distances[card.name, other.name]


class _Search:
    """Depth first. Of cards that nothing tells apart, only one is tried at each step."""

    def __init__(self, wants: Sequence[Sequence[Option]], most: int = WHOLE) -> None:
        """No card gets more than `most` of the slices."""
        self._wants = wants
        free = {option.source: option.free for want in wants for option in want}
        self._left = {source: left._replace(instances=min(left.instances, most)) for source, left in free.items()}
        self._uses: dict[str, tuple[object, ...]] = dict.fromkeys(self._left, ())
        for place, want in enumerate(wants):
            for option in want:
                grant = option.grant
                self._uses[option.source] += (
                    place,
                    option.card.numa_node,
                    grant.share,
                    grant.memory,
                    *grant.uses.items(),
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
            if (before := self._left[option.source]).covers(option.grant):
                self._left[option.source] = before.less(option.grant)
                rest = self.first(uncovered - {option.card.numa_node}, place + 1)
                self._left[option.source] = before
                if rest is not None:
                    return (option, *rest)
        self._dead_ends.add(self._state(place, uncovered))
        return None

    def _state(self, place: int, uncovered: frozenset[int]) -> object:
        return place, uncovered, tuple(sorted((hash(self._uses[source]), left) for source, left in self._left.items()))
