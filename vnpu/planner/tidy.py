"""What is left when its reason has gone. It goes in a plan of its own, so that nothing is free while still in use."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from vnpu.model.driver import Driver
from vnpu.model.host import Host
from vnpu.model.plan import Plan, Resource, State, Step
from vnpu.model.records import Setup, Slice, Vm, key_of
from vnpu.model.spec import VmSpec
from vnpu.planner.draft import Draft
from vnpu.planner.slices import hand_over

# With these, a VM's steps do nothing, and the next `apply` finds each of them changed.
_NO_DOMAIN = {"fitting": None, "start": False, "order": None}


def leftovers(resources: Mapping[str, Resource]) -> list[Resource]:
    """Lent slices whose VM is gone, settings that no slice needs, and records of domains with nothing of vnpu's."""
    needed = {key for resource in resources.values() for key in resource.needs}

    def is_left_over(resource: Resource) -> bool:
        record = resource.record
        if isinstance(record, Slice):
            return record.lent and record.owner not in resources
        if isinstance(record, Setup):
            return record.automatic and resource.key not in needed
        return isinstance(record, Vm) and not resource.needs and record.spec == VmSpec.untouched(record.name)

    return [resource for resource in resources.values() if resource.state == State.READY and is_left_over(resource)]


def plan_tidy(host: Host, drivers: Mapping[str, Driver], keys: Collection[str]) -> Plan:
    """For those of `keys` that are still left over."""
    draft = Draft(host, drivers)
    for resource in (one for one in leftovers(host.resources) if one.key in keys):
        if isinstance(resource.record, Slice):
            hand_over(draft, resource.record, None)
        else:
            draft.remove(resource.key)
    return draft.plan()


def has_claims(resource: Resource) -> bool:
    vm = resource.record
    return (
        isinstance(vm, Vm)
        and resource.state == State.READY
        and bool(vm.placement or vm.spec.existing or _images_of(resource) != resource.needs)
    )


def plan_orphans(host: Host, drivers: Mapping[str, Driver], gone: Iterable[Resource]) -> Plan:
    """Free what VMs hold whose domains were removed behind vnpu's back. A disk is kept until `delete`."""
    draft = Draft(host, drivers)
    for resource in gone:
        vm = resource.record
        if host.resources.get(resource.key) != resource or not isinstance(vm, Vm):
            continue  # Another command has changed it since libvirt was asked.
        for granted in draft.slices_of(resource.key):
            if granted.lent:
                hand_over(draft, granted, None)
            else:
                draft.remove(key_of("slice", granted.name))
        if vm.spec.existing:
            draft.remove(resource.key)
        else:
            steps = tuple(Step(s.action, {k: _NO_DOMAIN.get(k, v) for k, v in s.args.items()}) for s in resource.steps)
            vm = replace(vm, placement=None, spec=replace(vm.spec, slices=(), containers=()))
            draft.revise(Resource(vm, steps, _images_of(resource)))
    return draft.plan()


def _images_of(resource: Resource) -> tuple[str, ...]:
    """Its disk rests on these for as long as that is kept."""
    return tuple(key for key in resource.needs if key.startswith("image/"))
