"""Where VMs run: changing their pins and sizes, and auditing them."""

from collections.abc import Callable, Collection
from dataclasses import replace

from vnpu import planner
from vnpu.drivers import DRIVERS
from vnpu.manager import reports
from vnpu.manager.core import Manager
from vnpu.manager.preview import from_file
from vnpu.model.domain import Fitting
from vnpu.model.errors import VnpuError
from vnpu.model.host import Host
from vnpu.model.plan import Plan
from vnpu.model.records import Vm, key_of
from vnpu.planner import audit, vm_changes
from vnpu.planner.audit import Finding
from vnpu.planner.claims import Claims
from vnpu.planner.draft import Draft
from vnpu.runtimes import editing


def change(manager: Manager, name: str, decide: Callable[[Draft], Fitting | None], explain: bool = False) -> Plan:
    """One of `vm_changes`. What it returns is the user's own edit, which goes straight to libvirt."""
    direct: dict[str, Fitting] = {}

    def make_plan(host: Host) -> Plan:
        draft = Draft(host, DRIVERS, explain=explain)
        if (fitting := decide(draft)) is not None:
            direct[vm_changes.look_up(draft, name)[0].uuid] = fitting
            vm_changes.preview_direct(draft, name, fitting)
        return planner.finish(draft)

    plan = manager.change(make_plan, ask_libvirt=True)
    for uuid, fitting in {} if manager.dry_run else direct.items():
        editing.retune(manager.uri, uuid, fitting)
    return plan


def attach(
    manager: Manager, name: str, slice_name: str, repin: bool, explain: bool, transport: str | None = None
) -> Plan:
    row = reports.one(reports.slices(manager), "slice", slice_name)
    if row["state"] == "in-use" and row["owner"] is None:
        raise VnpuError(f"A program on the host is using the slice '{slice_name}'. End it first.")
    return change(manager, name, lambda draft: vm_changes.attach(draft, name, slice_name, repin, transport), explain)


def release(manager: Manager, name: str) -> Plan:
    return change(manager, name, lambda draft: vm_changes.release(draft, name))


def pins(manager: Manager, name: str) -> dict[int, tuple[int, ...]]:
    """Where each vCPU can run: now, or if the VM is off at its next start."""
    host = manager.observe(ask_libvirt=True)
    now = vm_changes.look_up(Draft(host, DRIVERS), name)[0].facts[-1]
    return {vcpu: now.cpus_of(vcpu) or host.topology.cpus for vcpu in range(now.max_vcpus)}


def check(manager: Manager, name: str) -> list[Finding]:
    draft = Draft(manager.observe(ask_libvirt=True), DRIVERS)
    return audit.of_domain(draft, vm_changes.look_up(draft, name)[0])


def check_file(manager: Manager, text: str) -> list[Finding]:
    host, domain = manager.observe(ask_libvirt=None), from_file(text)
    return audit.of_domain(
        Draft(host, DRIVERS), replace(domain, uuid=(host.hypervisor.domain(domain.name) or domain).uuid)
    )


def mend(manager: Manager, name: str, explain: bool) -> Plan:
    plan = change(manager, name, lambda draft: vm_changes.place_anew(draft, name), explain)
    if not plan.changes and not manager.dry_run:
        # The ledger was right, so the domain was changed behind its back.
        (vm,) = (vm for vm in manager.records(Vm) if name in (vm.name, vm.uuid))
        resource = manager.ledger.resources()[key_of("vm", vm.name)]
        manager.journal.do(resource.key, next(step for step in resource.steps if "fitting" in step.args))
    return plan


def free_cpu(manager: Manager, allowed: Collection[int], wanted: int | None) -> int:
    """The one that is wanted, or else the last, of those that no card or VM claims."""
    claims = Claims(Draft(manager.observe(ask_libvirt=None), DRIVERS))
    cpu = max(claims.free_cpus(allowed) or allowed) if wanted is None else wanted
    claims.check_free([cpu])
    return cpu
