"""Where VMs run: printing their XML, changing their pins and sizes, and auditing them."""

from collections.abc import Callable
from dataclasses import replace

from vnpu import planner
from vnpu.drivers import DRIVERS
from vnpu.manager import reports
from vnpu.manager.core import Manager
from vnpu.model.domain import Domain, Fitting
from vnpu.model.errors import BadInput, VnpuError
from vnpu.model.host import Host
from vnpu.model.plan import Plan, State
from vnpu.model.records import Vm, key_of
from vnpu.model.spec import Spec, VmSpec
from vnpu.planner import audit, vm_changes
from vnpu.planner.audit import Finding
from vnpu.planner.draft import Draft
from vnpu.render import facts

_NOT_FOR_A_BASE = (
    "image",
    "kernel",
    "initrd",
    "cmdline",
    "firmware",
    "files",
    "containers",
    "iothreads",
    "arch",
    "virt_type",
)


def domain_xml(manager: Manager, spec: Spec, base: str | None, explain: bool) -> Plan:
    """A plan whose last preview is the spec's one VM: new, or as an edit of `base`. It is never carried out."""
    if len(spec.vms) != 1:
        raise BadInput(f"The spec has {len(spec.vms)} VMs, and domxml prints one. Put it in a spec of its own.")
    vm, notes = spec.vms[0], []
    host = manager.observe(ask_libvirt=True if vm.existing and base is None else None)
    resources = {key: replace(one, plan=None, state=State.READY) for key, one in host.resources.items()}
    domains = [one for one in host.hypervisor.domains if one.name != vm.name or (vm.existing and base is None)]
    if base is not None:
        domain = _from_file(base, vm.name)
        domains = [domain, *(one for one in domains if one.name != domain.facts[0].name)]
        resources.pop(key_of("vm", vm.name), None)
        blank = VmSpec(vm.name)
        unused = {key: getattr(blank, key) for key in _NOT_FOR_A_BASE if getattr(vm, key) != getattr(blank, key)}
        vm = replace(vm, existing=True, **unused)
        notes = [f"The base keeps its own boot and disks, so these keys have no effect: {', '.join(unused)}."] * bool(
            unused
        )
    hypervisor = replace(host.hypervisor, domains=tuple(domains), is_preview=True)
    host = replace(host, resources=resources, hypervisor=hypervisor)
    plan = planner.plan_apply(host, DRIVERS, replace(spec, vms=(vm,)), explain=explain)
    previews = tuple(preview for preview in plan.previews if preview.name == vm.name)
    return replace(plan, previews=previews, warnings=(*notes, *plan.warnings))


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
        from vnpu.runtimes import editing

        editing.retune(manager.uri, uuid, fitting)
    return plan


def attach(manager: Manager, name: str, slice_name: str, repin: bool, explain: bool) -> Plan:
    row = reports.one(reports.slices(manager), "slice", slice_name)
    if row["state"] == "in-use" and row["owner"] is None:
        raise VnpuError(f"A program on the host is using the slice '{slice_name}'. End it first.")
    return change(manager, name, lambda draft: vm_changes.attach(draft, name, slice_name, repin), explain)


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
    host, domain = manager.observe(ask_libvirt=None), _from_file(text)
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


def _from_file(text: str, name: str | None = None) -> Domain:
    found = facts.read(text)
    return Domain(name or found.name, "file", "shut off", text, facts=(found,))
