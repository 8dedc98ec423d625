"""Keeping a placement in step with the host: pins for vCPUs that come and go, and where the rest float."""

from dataclasses import replace

from vnpu.allocation import pinning
from vnpu.allocation.claims import Claims
from vnpu.allocation.ranking import Notes
from vnpu.allocation.request import Request
from vnpu.types.errors import DoesNotFit
from vnpu.types.host import Host
from vnpu.types.placement import Cell, Cpus, Placement
from vnpu.types.topology import Topology


def resized(topology: Topology, claims: Claims, request: Request, placement: Placement) -> Placement:
    """With pins for the dedicated vCPUs that are now enabled. No pin moves."""
    policy, threads = request.tuning.thread_policy, placement.threads
    active = {vcpu for core in request.cores(threads) if set(core) & set(request.enabled) for vcpu in core}
    pins = {vcpu: pin for vcpu, pin in enumerate(placement.pins) if pin and vcpu in active}
    for cell in placement.cells:
        free = set(claims.free_cpus(_cpus_of(topology, cell))) - placement.owned
        whole = []
        for core in pinning.cores_to_pin(request, threads, cell.vcpus):
            missing = [vcpu for vcpu in core if vcpu not in pins]
            partners = [cpu for vcpu in core for cpu in pins.get(vcpu, ())]
            siblings = [cpu for partner in partners for cpu in topology.core_of.get(partner, ()) if cpu in free]
            for vcpu, cpu in zip(missing, dict.fromkeys(siblings), strict=False):
                pins[vcpu] = (cpu,)
                free.remove(cpu)
            whole.append([vcpu for vcpu in missing if vcpu not in pins])
        taken = pinning.take(topology, free, list(filter(None, whole)), policy)
        if isinstance(taken, str):
            where = "the host" if cell.node is None else f"node {cell.node}"
            raise DoesNotFit(f"The new vCPUs of the VM '{request.name}' do not fit on {where}: {taken}. Ask for fewer.")
        pins |= {vcpu: (cpu,) for vcpu, cpu in taken.items()}
    pinned = [cpu for pin in pins.values() for cpu in pin]
    idle = tuple(claims.free_cpus(pinning.idle_siblings(topology, pinned, policy)))
    return replace(placement, pins=tuple(pins.get(vcpu, ()) for vcpu in range(len(placement.pins))), idle=idle)


def with_pools(host: Host, claims: Claims, request: Request, placement: Placement, notes: Notes) -> Placement:
    """Whatever has no pin floats over the CPUs that nobody owns, on its own node while any are left there."""
    topology, owned = host.topology, placement.owned
    free = tuple(cpu for cpu in claims.pool(topology.cpus) if cpu not in owned)
    if not free and any(not placement.pins[vcpu] for vcpu in request.enabled):
        notes.warnings.append(
            f"Cards and pinned VMs own every CPU, so the VM '{request.name}' overlaps them and can slow them down."
        )
    anywhere = tuple(cpu for cpu in topology.cpus if cpu not in host.settings.reserved_cpus) or topology.cpus

    def near(*cells: Cell) -> Cpus:
        return tuple(sorted(set(free).intersection(cpu for cell in cells for cpu in _cpus_of(topology, cell))))

    floating = [any(not placement.pins[vcpu] for vcpu in cell.vcpus) for cell in placement.cells]
    cells = tuple(
        replace(cell, pool=(near(cell) or free or anywhere) if floats else ())
        for cell, floats in zip(placement.cells, floating, strict=True)
    )
    if placement.emulator_isolated:
        return replace(placement, cells=cells)
    # Its own CPUs are better than another node's, unless it asked to share.
    own = tuple(sorted(owned))
    elsewhere = (free or own) if request.tuning.emulator_policy == "share" else (own or free)
    return replace(placement, cells=cells, emulator=near(*cells) or elsewhere or anywhere)


def _cpus_of(topology: Topology, cell: Cell) -> Cpus:
    return topology.node[cell.node].cpus if cell.node in topology.node else topology.cpus
