"""Pure decisions: a Host and a Spec go in, a Plan or a refusal comes out.

The modules about VMs are imported on first use, since they need lxml and a guest has none.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from vnpu.model.driver import Driver
from vnpu.model.host import Host
from vnpu.model.plan import Plan, Resource, State
from vnpu.model.records import Slice, Vm, key_of
from vnpu.model.spec import Spec, VmSpec
from vnpu.planner.cards import put_card
from vnpu.planner.containers import put_container
from vnpu.planner.draft import Draft
from vnpu.planner.flavor import with_counted_slices
from vnpu.planner.slices import check_capacity, hand_over, put_slice


def keys_named(spec: Spec) -> list[str]:
    """Without the slices of its VMs and containers, which come and go with their owners."""
    return [
        *(key_of("card", card.name) for card in spec.cards),
        *(key_of("slice", wanted.name) for wanted in spec.slices),
        *(key_of("vm", vm.name) for vm in spec.vms),
        *(key_of("container", container.name) for container in spec.containers),
    ]


def plan_apply(
    host: Host, drivers: Mapping[str, Driver], spec: Spec, prune: bool = False, explain: bool = False
) -> Plan:
    """What makes the host match the spec. With `prune`, what it made and no longer names goes."""
    draft = Draft(host, drivers, spec.origin, explain)
    spec = replace(spec, vms=tuple(with_counted_slices(vm, host.settings) for vm in spec.vms))
    if prune and spec.origin is not None:
        owned = [*(wanted for vm in spec.vms for wanted in vm.slices), *(one.slice for one in spec.containers)]
        named = {*keys_named(spec), *(key_of("slice", wanted.name) for wanted in owned if wanted)}
        _remove(draft, [key for key, old in host.resources.items() if old.origin == spec.origin and key not in named])
    for card in spec.cards:
        put_card(draft, card)
    for wanted in spec.slices:
        put_slice(draft, wanted)
    # The hardest to place come first: those that name their cards, then those with CPUs of their own.
    for vm in sorted(spec.vms, key=lambda vm: (vm.cpu_policy == "shared", not any(one.card for one in vm.slices))):
        from vnpu.planner.vms import put_vm

        put_vm(draft, vm, prune)
    for container in spec.containers:
        put_container(draft, container)
    return finish(draft)


def plan_delete(host: Host, drivers: Mapping[str, Driver], keys: Iterable[str], missing_ok: bool = False) -> Plan:
    """Remove all of these resources, with the slices that they own, or none."""
    draft = Draft(host, drivers)
    _remove(draft, [key for key in keys if key in host.resources or not missing_ok])
    return draft.plan()


def finish(draft: Draft) -> Plan:
    check_capacity(draft)
    if draft.records(Vm):
        from vnpu.planner.vm_fitting import fit_vms

        fit_vms(draft)
    return draft.plan()


def plan_tidy(host: Host, drivers: Mapping[str, Driver]) -> Plan:
    draft = Draft(host, drivers)
    for resource in leftovers(host.resources):
        if isinstance(resource.record, Slice):
            hand_over(draft, resource.record, None)
        else:
            draft.remove(resource.key)
    return draft.plan()


def leftovers(resources: Mapping[str, Resource]) -> list[Resource]:
    """Lent slices whose VM is gone, and records of domains in which nothing of vnpu's is left.

    They go in a plan of their own, so that a slice is never free while a VM may still have it.
    """

    def is_left_over(resource: Resource) -> bool:
        record = resource.record
        if isinstance(record, Slice):
            return record.lent and record.owner not in resources
        return isinstance(record, Vm) and not resource.needs and record.spec == VmSpec.untouched(record.name)

    return [resource for resource in resources.values() if resource.state == State.READY and is_left_over(resource)]


def _remove(draft: Draft, keys: list[str]) -> None:
    owned = [granted for key in keys for granted in draft.slices_of(key) if not granted.lent]
    for key in sorted({*keys, *(key_of("slice", granted.name) for granted in owned)}):
        draft.remove(key)
