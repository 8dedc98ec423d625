"""Who holds what: card, slice, VM, the guest's own slice, container. The fields are public."""

from collections import defaultdict
from collections.abc import Sequence

from vnpu.libvirt import domains
from vnpu.manager import reports, vm_reports
from vnpu.manager.core import Manager
from vnpu.types.codec import Sparse
from vnpu.types.frozen import frozen
from vnpu.types.records import Vm, key_of, name_of
from vnpu.types.reports import GuestSlice, SliceReport


@frozen
class Branch(Sparse):
    kind: str
    name: str
    children: "list[Branch]"
    share: float | None = None
    memory: int | None = None
    policy: str | None = None
    state: str | None = None


def tree(manager: Manager, timeout: float) -> list[Branch]:
    slices, vms = reports.slices(manager), {key_of("vm", vm.name): vm for vm in manager.records(Vm)}
    # A guest that has cut slices may run containers that its spec does not name.
    containers = vm_reports.containers(
        manager, None, timeout, {name_of(report.owner or "") for report in slices if report.guest_slices}
    )
    uris = filter(domains.is_running, {vm.uri for vm in vms.values()})
    states = {domain.uuid: domain.state for uri in uris for domain in domains.list_all(uri)}
    cut: dict[tuple[str, str | None], list[SliceReport]] = defaultdict(list)
    for own in slices:
        cut[own.card, own.parent].append(own)

    def users(vm: str | None, name: str) -> list[Branch]:
        own = [container for container in containers if (container.vm, container.slice) == (vm, name)]
        return [Branch("container", container.name, [], state=container.state) for container in own]

    def inner(vm: Vm, leases: Sequence[GuestSlice], parent: str | None) -> list[Branch]:
        mine = [lease for lease in leases if lease.parent == parent]
        children = {lease.name: inner(vm, leases, lease.name) + users(vm.name, lease.name) for lease in mine}
        return [Branch("slice", lease.name, children[lease.name], lease.share, lease.memory) for lease in mine]

    def guest(vm: Vm, held: SliceReport) -> Branch:
        # Only a vNPU tells the host how a guest has cut it. For a real card, the spec says who was given it.
        asked = [container.slice for container in vm.spec.containers if container.slice]
        given = [wanted.name for wanted in asked if wanted.parent == held.name]
        unseen = [name for name in given if all(lease.name != name for lease in held.guest_slices)]
        children = inner(vm, held.guest_slices, None) + [user for name in unseen for user in users(vm.name, name)]
        return Branch("vm", vm.name, children, state=states.get(vm.uuid))

    def branch(own: SliceReport) -> Branch:
        children = [*map(branch, cut[own.card, own.name]), *users(None, own.name)]
        children += [guest(vms[own.owner], own)] if own.owner in vms else []
        return Branch("slice", own.name, children, own.share, own.memory, own.policy, own.state)

    cards = reports.cards(manager)
    return [
        Branch("card", card.name, [*map(branch, cut[card.name, None])], None, card.memory, card.policy, card.state)
        for card in cards
    ]
