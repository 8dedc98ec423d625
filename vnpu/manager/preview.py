"""A VM's XML, worked out without changing anything."""

from dataclasses import replace

from vnpu import planner
from vnpu.libvirt.domxml import facts
from vnpu.manager.core import Manager
from vnpu.types.domain import Domain
from vnpu.types.errors import BadInput
from vnpu.types.plan import Plan, State
from vnpu.types.records import key_of
from vnpu.types.spec import NEW_ONLY, Spec, VmSpec


def domain_xml(manager: Manager, spec: Spec, base: str | None, explain: bool) -> Plan:
    """A plan whose one preview is the spec's one VM: new, or as an edit of `base`. It is never carried out."""
    if len(spec.vms) != 1:
        raise BadInput(f"The spec has {len(spec.vms)} VMs, and domxml prints one. Put it in a spec of its own.")
    vm, notes = spec.vms[0], []
    edits_libvirts = vm.existing and base is None
    host = manager.observe(ask_libvirt=True if edits_libvirts else None)
    resources = {key: replace(resource, plan=None, state=State.READY) for key, resource in host.resources.items()}
    domains = [domain for domain in host.hypervisor.domains if domain.name != vm.name or edits_libvirts]
    if base is not None:
        domain = from_file(base, vm.name)
        domains = [domain, *(other for other in domains if other.name != domain.facts[0].name)]
        resources.pop(key_of("vm", vm.name), None)
        resources.pop(key_of("storage", key_of("vm", vm.name)), None)
        blank = VmSpec(vm.name)
        unused = {key: getattr(blank, key) for key in NEW_ONLY if getattr(vm, key) != getattr(blank, key)}
        vm = replace(vm, existing=True, **unused)
        if unused:
            notes.append(f"The base keeps its own boot and disks, so these keys have no effect: {', '.join(unused)}.")
    hypervisor = replace(host.hypervisor, domains=tuple(domains), is_preview=True)
    host = manager.with_emulators(replace(host, resources=resources, hypervisor=hypervisor), [vm])
    plan = planner.plan_apply(host, replace(spec, vms=(vm,)), explain=explain)
    previews = tuple(preview for preview in plan.previews if preview.name == vm.name)
    return replace(plan, previews=previews, warnings=(*notes, *plan.warnings))


def from_file(text: str, name: str | None = None) -> Domain:
    found = facts.read(text)
    return Domain(name or found.name, "file", "shut off", text, facts=(found,))
