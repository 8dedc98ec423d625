"""Where VMs run: changing their pins and sizes, and auditing them."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from vnpu import planner
from vnpu.drivers import DRIVERS
from vnpu.manager import belongings, lapses, reports
from vnpu.manager.core import Manager
from vnpu.manager.preview import from_file
from vnpu.model.codec import from_plain
from vnpu.model.domain import Domain, Fitting
from vnpu.model.errors import VnpuError
from vnpu.model.host import Host
from vnpu.model.plan import Plan
from vnpu.model.records import Vm, key_of
from vnpu.model.spec import Spec
from vnpu.planner import audit, vm_changes
from vnpu.planner.audit import Finding
from vnpu.planner.claims import Claims
from vnpu.planner.draft import Draft
from vnpu.render import drift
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
    domain, vm = vm_changes.look_up(draft, name)
    return [*(_against_its_spec(draft, domain, vm) if vm else ()), *audit.of_domain(draft, domain)]


def _against_its_spec(draft: Draft, domain: Domain, vm: Vm) -> Iterator[Finding]:
    resource = draft.resource(key_of("vm", vm.name))
    if vm.name not in (domain.name, domain.uuid):
        yield Finding(
            "renamed", f"It was renamed from '{vm.name}'.", "Give it its new name in its spec, and apply that."
        )
    args = next(step.args for step in resource.steps if "fitting" in step.args)
    if found := drift.differences(domain, from_plain(Fitting, args["fitting"]), args["skeleton"]):
        yield Finding("drift", f"It differs from its spec in its {', '.join(found)}.")
    if trouble := belongings.base_trouble(resource):
        yield Finding("image", trouble, "")
    for lapse in lapses.of(draft.host, Spec(vms=(vm.spec,))).get(resource.key, ()):
        yield Finding("lapsed", lapse.problem, "Apply its spec.")


def check_file(manager: Manager, text: str) -> list[Finding]:
    host, domain = manager.observe(ask_libvirt=None), from_file(text)
    return audit.of_domain(
        Draft(host, DRIVERS), replace(domain, uuid=(host.hypervisor.domain(domain.name) or domain).uuid)
    )


def mend(manager: Manager, name: str, explain: bool) -> Plan:
    return change(manager, name, lambda draft: vm_changes.place_anew(draft, name), explain)


def free_cpu(manager: Manager, allowed: Collection[int], wanted: int | None) -> int:
    """The one that is wanted, or else the last, of those that no card or VM claims."""
    claims = Claims(Draft(manager.observe(ask_libvirt=None), DRIVERS))
    cpu = max(claims.free_cpus(allowed) or allowed) if wanted is None else wanted
    claims.check_free([cpu])
    return cpu
