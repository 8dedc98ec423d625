"""The host's topology, with what is claimed. The fields are public."""

from vnpu.allocation.claims import Claims
from vnpu.allocation.inventory import Inventory
from vnpu.manager import reports
from vnpu.manager.core import Manager
from vnpu.types.frozen import frozen
from vnpu.types.placement import Cpus
from vnpu.types.reports import CardReport
from vnpu.types.topology import Cache, Node, PagePool


@frozen
class NodeReport:
    cpus: Cpus
    free_cpus: list[int]
    memory: int | None
    free_memory: int | None
    distances: dict[int, int]
    huge_pages: list[PagePool]


@frozen
class CpuClaim:
    owner: str
    cpus: list[int]


@frozen
class HostReport:
    arch: str
    cpus: Cpus
    cores: tuple[Cpus, ...]
    sockets: dict[int, dict[str, Cpus]]
    nodes: dict[int, NodeReport]
    caches: tuple[Cache, ...]
    claims: list[CpuClaim]
    cards: list[CardReport]


def nodeinfo(manager: Manager) -> HostReport:
    host = manager.observe(ask_libvirt=None)
    topology, claims = host.topology, Claims(Inventory(host))
    sockets = {socket: {"cpus": cpus} for socket, cpus in topology.sockets.items()}
    nodes = {node.id: _node(node, claims) for node in topology.nodes}
    owned = [CpuClaim(*pair) for pair in claims.by_owner(topology.cpus).items()]
    cards = reports.cards(manager, host)
    return HostReport(topology.arch, topology.cpus, topology.cores, sockets, nodes, topology.caches, owned, cards)


def _node(node: Node, claims: Claims) -> NodeReport:
    pools = [pool._replace(free=(claims.free_memory(node, pool.size) or 0) // pool.size) for pool in node.huge_pages]
    free = claims.free_memory(node, None)
    return NodeReport(node.cpus, claims.free_cpus(node.cpus), node.memory, free, node.distances, pools)
