"""`nodeinfo`: the host drawn as a tree."""

from typing import TYPE_CHECKING

import click

from vnpu.cli import common
from vnpu.cli.printing import cell, print_drawing, print_json
from vnpu.manager import node_report
from vnpu.manager.node_report import HostReport, NodeReport
from vnpu.manager.target import Target
from vnpu.types.reports import CardReport
from vnpu.types.units import format_cpus, format_size

if TYPE_CHECKING:
    from rich.tree import Tree


@click.command("nodeinfo")
@common.as_json
@click.pass_obj
def nodeinfo(target: Target, as_json: bool) -> None:
    """Draw the host's sockets, NUMA nodes, caches and cards, with what is claimed.

    vnpu -c qemu+ssh://server/system nodeinfo
    """
    host = node_report.nodeinfo(target.manager())
    if as_json:
        print_json(host)
        return
    from rich.tree import Tree

    tree = Tree(f"{host.arch}: {len(host.cpus)} CPUs on {len(host.cores)} cores")
    sockets: dict[str, Tree] = {}
    for number, node in host.nodes.items():
        own = ", ".join(str(name) for name, socket in host.sockets.items() if set(socket["cpus"]) & set(node.cpus))
        if own and own not in sockets:
            sockets[own] = tree.add(f"socket {own}")
        branch = sockets.get(own, tree).add(_node_label(number, node))
        _draw_node(branch, host, node)
        _draw_cards(branch, [card for card in host.cards if card.numa_node == number])
    homeless = set(host.cpus).difference(*(node.cpus for node in host.nodes.values()))
    unknown = [card for card in host.cards if card.numa_node is None]
    if homeless or unknown:
        _draw_cards(tree.add("no known node" + (f": CPUs {format_cpus(homeless)}" if homeless else "")), unknown)
    print_drawing(tree)


def _node_label(number: int, node: NodeReport) -> str:
    cpus = f"CPUs {format_cpus(node.cpus)} ({len(node.free_cpus)} free)" if node.cpus else "no CPUs"
    memory = f", {cell('memory', node.memory)} ({cell('memory', node.free_memory)} unclaimed)"
    return f"node {number}: {cpus}{'' if node.memory is None else memory}"


def _draw_node(branch: "Tree", host: HostReport, node: NodeReport) -> None:
    cpus = set(node.cpus)
    if len(node.distances) > 1:
        branch.add("distances: " + ", ".join(f"{value} to {other}" for other, value in node.distances.items()))
    if siblings := [core for core in host.cores if len(core) > 1 and core[0] in cpus]:
        branch.add("siblings: " + " ".join(f"[{format_cpus(core)}]" for core in siblings))
    caches: dict[str, list[str]] = {}
    for cache in host.caches:
        if cpus.intersection(cache.cpus):
            kind = f"L{cache.level}" + (f" of {format_size(cache.size)}" if cache.size else "")
            caches.setdefault(kind, []).append(f"[{format_cpus(cache.cpus)}]")
    for kind, groups in caches.items():
        branch.add(f"{kind}: {' '.join(groups)}")
    for pool in node.huge_pages:
        if pool.total:
            branch.add(f"huge pages of {format_size(pool.size)}: {pool.total} ({pool.free} free)")
    for claim in host.claims:
        if claimed := cpus.intersection(claim.cpus):
            branch.add(f"CPUs {format_cpus(claimed)}: claimed by {cell('owner', claim.owner)}")


def _draw_cards(branch: "Tree", cards: list[CardReport]) -> None:
    bridges: dict[tuple[str, ...], Tree] = {(): branch}
    for card in cards:
        path = tuple(card.pcie_path or ())
        for depth in range(1, len(path) + 1):
            if path[:depth] not in bridges:
                bridges[path[:depth]] = bridges[path[: depth - 1]].add(path[depth - 1])
        facts = [card.pci_id if card.address else card.driver, card.host_driver]
        facts.append(None if card.iommu_group is None else f"IOMMU group {card.iommu_group}")
        facts.append(f"held by {card.held_by}" if card.held_by else f"{cell('share', card.free_share)} free")
        bridges[path].add(cell("card", f"card {card.address or card.name}: {', '.join(filter(None, facts))}"))
