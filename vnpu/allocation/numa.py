"""Matching a guest's cells to a set of host nodes."""

from collections.abc import Sequence
from dataclasses import replace

from vnpu.allocation import pinning
from vnpu.allocation.claims import Claims
from vnpu.allocation.pinning import CellFit
from vnpu.allocation.request import Request
from vnpu.types.placement import Cell, Placement
from vnpu.types.topology import Topology


class NumaFitter:
    """For one way of laying the guest out. Each cell is tried on each node once, however many sets hold that node."""

    def __init__(
        self, topology: Topology, claims: Claims, request: Request, threads: int, cells: Sequence[Cell]
    ) -> None:
        self._topology, self._request, self._threads, self._cells = topology, request, threads, cells
        self._fits: dict[tuple[int, int], CellFit] = {}
        self._refusals: dict[tuple[int, int], str] = {}
        for number, cell in enumerate(cells):
            for node in (node for node in topology.nodes if node.cpus):
                outcome = pinning.fit_cell(topology, claims, request, cell, threads, node, is_first=number == 0)
                if isinstance(outcome, CellFit):
                    self._fits[number, node.id] = outcome
                else:
                    self._refusals[number, node.id] = outcome

    def has_room(self, node: int) -> bool:
        return any((number, node) in self._fits for number in range(len(self._cells)))

    def on(self, nodes: tuple[int, ...]) -> Placement | str:
        """The placement, or why there is none."""
        cell_on: dict[int, int] = {}
        for number in range(len(self._cells)):
            if not self._settle(number, nodes, cell_on, set()):
                node = next(node for node in nodes if node not in cell_on)
                return (f"on node {node}, " if len(nodes) > 1 else "") + self._refusals[number, node]
        return self._placement(sorted(cell_on, key=cell_on.__getitem__))

    def _settle(self, number: int, nodes: tuple[int, ...], cell_on: dict[int, int], tried: set[int]) -> bool:
        """Give a cell a node: an empty one, or else one whose cell can move over."""
        for node in sorted(nodes, key=cell_on.__contains__):
            if node not in tried and (number, node) in self._fits:
                tried.add(node)
                if node not in cell_on or self._settle(cell_on[node], nodes, cell_on, tried):
                    cell_on[node] = number
                    return True
        return False

    def _placement(self, homes: list[int]) -> Placement:
        fits = [self._fits[place] for place in enumerate(homes)]
        pins = {vcpu: cpu for fit in fits for vcpu, cpu in fit.pins.items()}
        cells = zip(self._cells, homes, fits, strict=True)
        return Placement(
            cells=tuple(replace(cell, node=node, page_size=fit.page_size) for cell, node, fit in cells),
            pins=tuple((pins[vcpu],) if vcpu in pins else () for vcpu in range(self._request.max_vcpus)),
            threads=self._threads,
            idle=pinning.idle_siblings(self._topology, list(pins.values()), self._request.tuning.thread_policy),
            emulator=() if fits[0].emulator is None else (fits[0].emulator,),
            emulator_isolated=fits[0].emulator is not None,
        )
