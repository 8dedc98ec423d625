"""Pure decisions: a Host and a Spec go in, a Plan or a refusal comes out.

The modules about VMs are imported on first use, since they need lxml and a guest has none.
"""

from collections.abc import Callable, Iterable, Mapping

from vnpu.model.belongings import NOTHING, Discard
from vnpu.model.driver import Driver
from vnpu.model.errors import BadInput
from vnpu.model.host import Host
from vnpu.model.plan import Plan, Resource
from vnpu.model.records import Slice, Vm, describe, key_of
from vnpu.model.spec import SliceSpec, Spec, VmSpec
from vnpu.planner import ownership, removal, setups
from vnpu.planner.capacity import check_capacity
from vnpu.planner.card_choice import choose_types
from vnpu.planner.cards import put_card
from vnpu.planner.containers import put_container
from vnpu.planner.draft import Draft
from vnpu.planner.flavor import with_plain_slices
from vnpu.planner.sharing import check_policies
from vnpu.planner.slices import put_slice, resize


def plan_apply(
    host: Host,
    drivers: Mapping[str, Driver],
    spec: Spec,
    prune: bool = False,
    explain: bool = False,
    discard: Discard = NOTHING,
    adopt: bool = False,
) -> Plan:
    """What makes the host match the spec. With `prune`, what it made and no longer names goes."""
    draft = Draft(host, drivers, spec.origin, explain)
    spec = with_plain_slices(spec, host.settings)
    ownership.claim(draft, spec, adopt)
    for key in ownership.keys_named(spec):
        draft.lapses[key] += host.lapses.get(key, ())
    if prune:
        removal.remove(draft, ownership.dropped(spec, draft.resources()), discard)
    for card in spec.cards:
        put_card(draft, card)
    choose_types(draft, ownership.slices_named(spec))
    for wanted in spec.slices:
        put_slice(draft, wanted)
    # The hardest to place come first: those that name their cards, then those with CPUs of their own.
    for vm in sorted(spec.vms, key=lambda vm: (vm.cpu_policy == "shared", not any(one.card for one in vm.slices))):
        from vnpu.planner.vms import put_vm

        put_vm(draft, vm, prune)
    for container in spec.containers:
        put_container(draft, container)
    return finish(draft)


def plan_delete(
    host: Host, drivers: Mapping[str, Driver], keys: Iterable[str], missing_ok: bool = False, discard: Discard = NOTHING
) -> Plan:
    """Remove all of these resources, with the slices that they own, or none."""
    draft = Draft(host, drivers)
    removal.remove(draft, [key for key in keys if key in host.resources or not missing_ok], discard)
    return draft.plan()


def plan_resize(host: Host, drivers: Mapping[str, Driver], name: str, change: Callable[[SliceSpec], SliceSpec]) -> Plan:
    draft = Draft(host, drivers)
    old = draft.require(Slice, name)
    resize(draft, old, change)
    check_capacity(draft)
    check_policies(draft)
    for vm in draft.records(Vm):
        if key_of("vm", vm.name) == old.owner:
            from vnpu.planner.vms import check_containers

            check_containers(draft, vm.spec)
    return draft.plan()


def plan_remake(host: Host, drivers: Mapping[str, Driver], vm: VmSpec) -> Plan:
    """Give one VM another spec. Those of its own slices that this does not name go."""
    from vnpu.planner.vms import put_vm

    draft, (vm,) = Draft(host, drivers), with_plain_slices(Spec(vms=(vm,)), host.settings).vms
    own = {one.name for one in draft.slices_of(key_of("vm", vm.name)) if not one.lent}
    removal.remove(draft, [key_of("slice", name) for name in own - {wanted.name for wanted in vm.slices}])
    put_vm(draft, vm, prune=True)
    return finish(draft)


def plan_entries(host: Host, drivers: Mapping[str, Driver], entries: Iterable[Resource]) -> Plan:
    """Add flavors, images or keypairs."""
    draft = Draft(host, drivers)
    for entry in entries:
        if draft.find(type(entry.record), entry.record.name) is not None:
            raise BadInput(f"The {describe(entry.key)} exists already. Choose another name, or delete it.")
        draft.put(entry)
    return draft.plan()


def plan_setup(host: Host, drivers: Mapping[str, Driver], setup: Resource) -> Plan:
    draft = Draft(host, drivers)
    setups.choose(draft, setup)
    check_policies(draft)
    return draft.plan()


def finish(draft: Draft) -> Plan:
    check_capacity(draft)
    check_policies(draft)
    if draft.records(Vm):
        from vnpu.planner.vm_fitting import fit_vms

        fit_vms(draft)
    return draft.plan()
