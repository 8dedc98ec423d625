"""Changing any domain's slices, pins and sizes, and auditing it."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Concatenate, ParamSpec

from vnpu.allocation.claims import Claims
from vnpu.allocation.inventory import Inventory
from vnpu.libvirt import domains, editing
from vnpu.libvirt.domxml import drift
from vnpu.libvirt.steps import EditDomain
from vnpu.manager import changes, reports, run_state, vm_storage
from vnpu.manager.core import Manager
from vnpu.manager.preview import from_file
from vnpu.planner import audit, vm_changes
from vnpu.planner.audit import unmendable
from vnpu.types.domain import Domain
from vnpu.types.errors import VnpuError
from vnpu.types.frozen import frozen
from vnpu.types.host import Host
from vnpu.types.placement import Cpus
from vnpu.types.plan import Plan
from vnpu.types.records import Vm, key_of
from vnpu.types.reports import Change, Finding, Outcome
from vnpu.types.spec import Spec, VmSpec

P = ParamSpec("P")


@frozen
class Audit(Outcome):
    findings: tuple[Finding, ...] = ()


def change(
    manager: Manager,
    plan_it: Callable[Concatenate[Host, str, P], Plan],
    name: str,
    *arguments: P.args,
    **options: P.kwargs,
) -> Plan:
    """By a function of `planner.vm_changes`."""
    plan = manager.change(lambda host: plan_it(host, name, *arguments, **options), ask_libvirt=True)
    for uuid, config in {} if manager.dry_run else plan.direct_edits.items():
        editing.retune(manager.uri, uuid, config)
    return plan


def attach(
    manager: Manager,
    name: str,
    slice_name: str,
    repin: bool = False,
    transport: str | None = None,
    explain: bool = False,
) -> Plan:
    granted = reports.slice(manager, slice_name)
    if granted.state == "in-use" and granted.owner is None:
        raise VnpuError(f"A program on the host is using the slice '{slice_name}'. End it first.")
    return manager.change(
        lambda host: vm_changes.attach(host, name, slice_name, repin, transport, explain),
        ask_libvirt=True,
        look=lambda host: manager.with_emulators(host, [VmSpec(name)]),
    )


def pins(manager: Manager, name: str) -> dict[int, Cpus]:
    """Where each vCPU can run: now, or if the VM is off at its next start."""
    host = manager.observe(ask_libvirt=True)
    now = Inventory(host).require_domain(name)[0].facts[-1]
    return {vcpu: now.cpus_of(vcpu) or host.topology.cpus for vcpu in range(now.max_vcpus)}


def check(manager: Manager, name: str, fix: bool, explain: bool) -> Audit:
    findings = _findings(manager, name)
    if not (fix and any(finding.mendable for finding in findings)):
        return Audit(False, findings=findings)
    domain = domains.named(manager.uri, name)
    is_known = any(vm.uuid == domain.uuid for vm in manager.records(Vm))
    if not is_known and any(own.check == audit.STALE for own in findings):  # A copy, with its original's mark and pins.
        outcome = Outcome(True, (Change("update", "vm", domain.name),))
        if not manager.dry_run:
            editing.disown(manager.uri, domain.uuid)
            check(manager, name, fix, explain)
    else:
        outcome = changes.report(change(manager, vm_changes.mend, name, explain))
    return Audit(
        **vars(replace(outcome, changed=True)), findings=findings if manager.dry_run else _findings(manager, name)
    )


def check_file(manager: Manager, text: str) -> Audit:
    host, domain = manager.observe(ask_libvirt=None), from_file(text)
    domain = replace(domain, uuid=(host.hypervisor.domain(domain.name) or domain).uuid)
    return Audit(False, findings=tuple(audit.of_domain(Inventory(host), domain)))


def _findings(manager: Manager, name: str) -> tuple[Finding, ...]:
    inventory = Inventory(manager.observe(ask_libvirt=True))
    domain, vm = inventory.require_domain(name)
    return *(_against_its_spec(inventory, domain, vm) if vm else ()), *audit.of_domain(inventory, domain)


def _against_its_spec(inventory: Inventory, domain: Domain, vm: Vm) -> Iterator[Finding]:
    resource = inventory.resources[key_of("vm", vm.name)]
    if vm.name not in (domain.name, domain.uuid):
        yield unmendable(
            "renamed", f"It was renamed from '{vm.name}'.", "Give it its new name in its spec, and apply that."
        )
    step = resource.step(EditDomain)
    if found := step and drift.differences(domain, step.config, step.skeleton):
        yield Finding("drift", f"It differs from its spec in its {', '.join(found)}.")
    if trouble := vm_storage.base_trouble(resource):
        yield unmendable("image", trouble, "")
    for drifted in run_state.drifts(inventory.host, Spec(vms=(vm.spec,))).get(resource.key, ()):
        yield unmendable("lapsed", drifted.problem, "Apply its spec.")


def free_cpu(manager: Manager, allowed: Collection[int], wanted: int | None) -> int:
    """The one that is wanted, or else the last, of those that no card or VM claims."""
    claims = Claims(Inventory(manager.observe(ask_libvirt=None)))
    cpu = max(claims.free_cpus(allowed) or allowed) if wanted is None else wanted
    claims.check_free([cpu])
    return cpu
