"""Pure decisions: a Host and a Spec go in, a Plan or a refusal comes out."""

from collections.abc import Iterable, Mapping

from vnpu.model.driver import Driver
from vnpu.model.host import Host
from vnpu.model.plan import Plan
from vnpu.model.records import Slice, key_of
from vnpu.model.spec import Spec
from vnpu.planner.cards import put_card
from vnpu.planner.containers import put_container
from vnpu.planner.draft import Draft
from vnpu.planner.slices import check_capacity, put_slice
from vnpu.planner.vms import put_vm


def keys_named(spec: Spec) -> list[str]:
    """Without the slices of its VMs and containers, which come and go with their owners."""
    return [
        *(key_of("card", card.name) for card in spec.cards),
        *(key_of("slice", wanted.name) for wanted in spec.slices),
        *(key_of("vm", vm.name) for vm in spec.vms),
        *(key_of("container", container.name) for container in spec.containers),
    ]


def plan_apply(host: Host, drivers: Mapping[str, Driver], spec: Spec, prune: bool = False) -> Plan:
    """What makes the host match the spec. With `prune`, what it made and no longer names goes."""
    draft = Draft(host, drivers, spec.origin)
    if prune and spec.origin is not None:
        owned = [*(wanted for vm in spec.vms for wanted in vm.slices), *(one.slice for one in spec.containers)]
        named = {*keys_named(spec), *(key_of("slice", wanted.name) for wanted in owned if wanted)}
        for key, resource in host.resources.items():
            if resource.origin == spec.origin and key not in named:
                draft.remove(key)
    for card in spec.cards:
        put_card(draft, card)
    for wanted in spec.slices:
        put_slice(draft, wanted)
    # Dedicated vCPUs first, so that shared ones float over what is left.
    for vm in sorted(spec.vms, key=lambda vm: vm.cpu_policy != "dedicated"):
        put_vm(draft, vm, prune)
    for container in spec.containers:
        put_container(draft, container)
    plan = draft.plan()
    check_capacity(draft)
    return plan


def plan_delete(host: Host, drivers: Mapping[str, Driver], keys: Iterable[str], missing_ok: bool = False) -> Plan:
    """Remove all of these resources, with the slices that they own, or none."""
    doomed = set(keys)
    doomed |= {
        key
        for key, resource in host.resources.items()
        if isinstance(resource.record, Slice) and resource.record.owner in doomed
    }
    draft = Draft(host, drivers)
    for key in sorted(doomed):
        if key in host.resources or not missing_ok:
            draft.remove(key)
    return draft.plan()
