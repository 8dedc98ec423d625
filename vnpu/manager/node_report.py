"""The host's topology, with what is claimed. The keys are public JSON fields."""

from vnpu.drivers import DRIVERS
from vnpu.manager import reports
from vnpu.manager.core import Manager
from vnpu.manager.reports import Row
from vnpu.model.topology import Node
from vnpu.planner.claims import Claims
from vnpu.planner.draft import Draft


def nodeinfo(manager: Manager) -> Row:
    host = manager.observe(ask_libvirt=None)
    topology, claims = host.topology, Claims(Draft(host, DRIVERS))
    return {
        "arch": topology.arch,
        "cpus": list(topology.cpus),
        "cores": [list(core) for core in topology.cores],
        "sockets": {str(socket): {"cpus": list(cpus)} for socket, cpus in topology.sockets.items()},
        "nodes": {str(node.id): _node(node, claims) for node in topology.nodes},
        "caches": [{"level": cache.level, "size": cache.size, "cpus": list(cache.cpus)} for cache in topology.caches],
        "claims": [{"owner": owner, "cpus": cpus} for owner, cpus in claims.by_owner(topology.cpus).items()],
        "cards": reports.cards(manager, host),
    }


def _node(node: Node, claims: Claims) -> Row:
    return {
        "cpus": list(node.cpus),
        "free_cpus": claims.free_cpus(node.cpus),
        "memory": node.memory,
        "free_memory": claims.free_memory(node, None),
        "distances": {str(other): distance for other, distance in node.distances.items()},
        "huge_pages": [
            {"size": pool.size, "total": pool.total, "free": (claims.free_memory(node, pool.size) or 0) // pool.size}
            for pool in node.huge_pages
        ],
    }
