"""Choosing a VM's nodes, cards, cores and memory together."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from vnpu.allocation import card_choice, cards, ranking
from vnpu.allocation.cards import Option
from vnpu.allocation.claims import Claims
from vnpu.allocation.inventory import Inventory
from vnpu.allocation.numa import NumaFitter
from vnpu.allocation.ranking import Criterion, Notes, Ranking
from vnpu.allocation.request import Request
from vnpu.types.placement import Cell, Placement
from vnpu.types.records import Card
from vnpu.types.settings import Candidate
from vnpu.types.spec import SliceSpec
from vnpu.types.units import ceil_div, format_size

_MOST_NODE_SETS = 2000  # All of them, for up to 13 nodes.


class Fit(NamedTuple):
    placement: Placement | None
    nodes: tuple[int, ...]
    chosen: tuple[Option, ...]  # One for each slice that named no card.


class Placer:
    def __init__(
        self,
        inventory: Inventory,
        claims: Claims,
        request: Request,
        fixed: Sequence[Card],
        open_slices: Sequence[SliceSpec],
        notes: Notes,
    ) -> None:
        """The VM has its `fixed` cards already, and needs one for each of its `open_slices`."""
        self._inventory, self._claims, self._request, self._fixed = inventory, claims, request, fixed
        self._topology, self._slices = inventory.host.topology, open_slices
        self._chooser = card_choice.Chooser(self._topology, inventory.host.settings.strategy, fixed)
        self._refused, self._warnings = dict[str, str](), notes.warnings
        self._ranking = Ranking(inventory.host.settings.rule, self._view, replace(notes, refused=self._refused))
        self._wants = []
        for wanted in open_slices:
            options, refused = cards.options(inventory, wanted, f"vm/{request.name}")
            self._wants.append(options)
            self._refused |= refused
        usable = [*fixed, *(option.card for want in self._wants for option in want)]
        self._card_nodes = {card.numa_node for card in usable if card.numa_node is not None}

    def place(self) -> Fit:
        """On the fewest nodes that put it beside its cards."""
        fits: list[Fit] = []
        self._check_cards()
        has_siblings = any(len(core) > 1 for core in self._topology.cores)
        if self._request.tuning.host_has_siblings not in (None, has_siblings):
            refused = {"the host": f"its cores have {'several threads' if has_siblings else 'one thread'} each"}
            raise ranking.refusal(f"VM '{self._request.name}'", refused, "Leave out trait:HW_CPU_HYPERTHREADING.")
        for count in self._cell_counts():
            fits += self._ranking.allowed(self._fits_on(count))
            if any(not self._far(fit, known_only=True) for fit in fits):
                break
        if not fits and self._request.may_float:
            if self._card_nodes and len(self._topology.nodes) > 1:
                reasons = "; ".join(f"{name}: {reason}" for name, reason in list(self._refused.items())[-4:])
                self._warnings.append(f"The VM '{self._request.name}' is not kept beside its cards. {reasons}.")
            whole = Cell(tuple(range(self._request.max_vcpus)), self._request.memory)
            threads = next(self._request.layouts(1, 1))[0] if self._request.tuning.is_shaped else 1
            floating = Placement((whole,), ((),) * len(whole.vcpus), threads)
            fits = self._ranking.allowed(self._with_cards(floating, (), "preferred"))
        return self._winner(fits)

    def near(self, nodes: tuple[int, ...]) -> Fit:
        """Cards alone, for a VM that stays where it is."""
        self._check_cards()
        if not self._wants:
            return Fit(None, nodes, ())
        self._fixed = []  # Wherever those lie, they are no bar to one more.
        return self._winner(self._ranking.allowed(self._with_cards(None, nodes, "preferred")))

    def _check_cards(self) -> None:
        if card_choice.together(self._wants) is None:
            free = {option.card.name: option.free for want in self._wants for option in want}
            self._refused |= {name: f"it has {left.share / 10:g}% free" for name, left in free.items()}
            count = f"{len(self._wants)} slice{'s' * (len(self._wants) > 1)}"
            fix = f"Cards are given all or none, and {len(free)} can serve its {count}. Ask for less, or free a card."
            raise ranking.refusal(f"VM '{self._request.name}'", self._refused, fix)

    def _cell_counts(self) -> Iterable[int]:
        request, nodes = self._request, [node for node in self._topology.nodes if node.cpus]
        if not self._card_nodes and request.may_float:
            return ()
        if request.tuning.numa_nodes:
            if request.tuning.numa_nodes > len(nodes):
                self._refused["the host"] = (
                    f"it has {len(nodes)} nodes with CPUs, and {request.tuning.numa_nodes} are needed"
                )
            return (request.tuning.numa_nodes,)
        if self._card_nodes:
            return range(1, min(len(self._card_nodes), len(self._fixed) + len(self._wants)) + 1)
        # With no card to stay beside, a VM that is larger than any node spans as few as would hold it.
        cpus = max(len(node.cpus) for node in nodes)
        memory = max(node.memory or request.memory for node in nodes)
        fewest = max(
            ceil_div(len(request.dedicated.intersection(request.enabled)), cpus), ceil_div(request.memory, memory)
        )
        return range(1, 2) if fewest == 1 else range(min(fewest, len(nodes)), len(nodes) + 1)

    def _fits_on(self, count: int) -> Iterator[Fit]:
        by_cards = count > 1 and not self._request.tuning.numa_nodes and bool(self._card_nodes)
        ids = [node.id for node in self._topology.nodes if node.cpus and (not by_cards or node.id in self._card_nodes)]
        layouts = self._request.layouts(count, max(map(len, self._topology.cores))) if count <= len(ids) else ()
        fitters = [NumaFitter(self._topology, self._claims, self._request, *layout) for layout in layouts]
        # Where there are too many sets to try, those with room and with cards come first.
        ids.sort(key=lambda node: (not any(fitter.has_room(node) for fitter in fitters), node not in self._card_nodes))
        for some in itertools.islice(itertools.combinations(ids, count), _MOST_NODE_SETS):
            nodes = tuple(sorted(some))
            outcome: Placement | str = f"{len(self._request.enabled)} vCPUs cannot be split {count} ways"
            for fitter in fitters:
                if isinstance(outcome := fitter.on(nodes), Placement):
                    yield from self._with_cards(outcome, nodes, "legacy", by_cards)
                    break
            else:
                self._refused[_name(nodes)] = str(outcome)

    def _with_cards(
        self, placement: Placement | None, nodes: tuple[int, ...], default: str, each_node: bool = False
    ) -> Iterator[Fit]:
        stated = self._request.tuning.affinity
        for card in self._fixed:
            if not self._may_use(card, nodes, stated or default):
                where = "no known node" if card.numa_node is None else f"node {card.numa_node}"
                self._refused[_name(nodes)] = f"its card {card.name} is on {where} (PCI affinity: {stated or default})"
                return
        policies = [stated or (wanted.match and wanted.match.affinity) or default for wanted in self._slices]
        wants = [
            [o for o in want if self._may_use(o.card, nodes, p)] for want, p in zip(self._wants, policies, strict=True)
        ]
        uncovered = frozenset(nodes if each_node else ()) - {card.numa_node for card in self._fixed}
        most = 1 if self._request.tuning.separate_cards else len(wants)
        choices = list(self._chooser.choices(wants, nodes, uncovered, most))
        if not choices:
            usable = len({option.card.name for want in wants for option in want})
            self._refused[_name(nodes)] = f"{usable} cards with room are near enough, and {len(wants)} slices need one"
        yield from (Fit(placement, nodes, chosen) for chosen in choices)

    def _may_use(self, card: Card, nodes: tuple[int, ...], policy: str) -> bool:
        """Nova's four policies."""
        if policy == "preferred" or not nodes or card.numa_node in nodes:
            return True
        if card.numa_node is None or policy != "socket":
            return card.numa_node is None and policy == "legacy"
        return any(self._topology.sockets_of(card.numa_node) & self._topology.sockets_of(node) for node in nodes)

    def _cards(self, fit: Fit) -> list[Card]:
        return [*self._fixed, *(option.card for option in fit.chosen)]

    def _far(self, fit: Fit, known_only: bool = False) -> int:
        nodes = [card.numa_node for card in self._cards(fit)]
        return sum(node not in fit.nodes and not (known_only and node is None) for node in nodes)

    def _view(self, fit: Fit) -> Candidate:
        nodes = [self._topology.node[node] for node in fit.nodes]
        return Candidate(
            name=self._request.name,
            nodes=fit.nodes,
            cards=tuple(card.name for card in self._cards(fit)),
            free_cpus=sum(len(self._claims.free_cpus(node.cpus)) for node in nodes),
            free_memory=sum(self._claims.free_memory(node, None) or 0 for node in nodes),
            free_share=card_choice.free_share(fit.chosen),
        )

    def _winner(self, fits: list[Fit]) -> Fit:
        subject = f"VM '{self._request.name}'"
        if not fits:
            spans = len(self._topology.nodes) > 1 and not self._request.cells
            fix = "Ask for less, or free something" + ", or change the nodes that it spans with hw:numa_nodes" * spans
            raise ranking.refusal(subject, dict(sorted(self._refused.items())), f"{fix}.")
        fits.sort(key=lambda fit: fit.nodes)
        return self._ranking.best(subject, fits, self._criteria())

    def _criteria(self) -> list[Criterion[Fit]]:
        strategy = self._inventory.host.settings.strategy
        sign = ranking.strategy_sign(strategy)
        with_other_cards = {card.numa_node for card in self._inventory.cards()} - self._card_nodes

        def to_cards(fit: Fit) -> int:
            return sum(self._reach(card, fit.nodes) for card in self._cards(fit))

        def between_nodes(fit: Fit) -> int:
            return sum(itertools.starmap(self._topology.distance, itertools.combinations(fit.nodes, 2)))

        def as_size(figure: float) -> str:
            return format_size(int(figure))

        return [
            Criterion("cards away from its nodes", self._far),
            Criterion("the number of nodes", lambda fit: len(fit.nodes)),
            Criterion("the distance between its cards", lambda fit: self._chooser.spread(self._cards(fit))),
            Criterion("the distance to its cards", to_cards),
            Criterion("threads in each guest core", lambda fit: fit.placement.threads if fit.placement else 1, -1),
            Criterion("the distance between its nodes", between_nodes),
            Criterion("nodes taken from other cards", lambda fit: len(with_other_cards.intersection(fit.nodes))),
            Criterion(f"free share of its cards ({strategy})", lambda fit: self._view(fit).free_share, sign),
            Criterion(f"free CPUs ({strategy})", lambda fit: self._view(fit).free_cpus, sign),
            Criterion(f"free memory ({strategy})", lambda fit: self._view(fit).free_memory, sign, as_size),
        ]

    def _reach(self, card: Card, nodes: tuple[int, ...]) -> int:
        home = card.numa_node
        return 0 if home is None else min((self._topology.distance(node, home) for node in nodes), default=0)


def _name(nodes: tuple[int, ...]) -> str:
    return ranking.label(Candidate("", nodes, (), 0, 0, 0))
