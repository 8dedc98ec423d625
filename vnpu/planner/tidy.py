"""What is left when its reason has gone. It goes in a plan of its own, so that nothing is free while still in use."""

from collections.abc import Collection, Iterable, Mapping

from vnpu.model.belongings import Belongings
from vnpu.model.driver import Driver
from vnpu.model.host import Host
from vnpu.model.plan import Plan, Resource, State
from vnpu.model.records import Setup, Slice, Storage, Vm, key_of
from vnpu.model.spec import VmSpec
from vnpu.planner.draft import Draft
from vnpu.planner.removal import keep_storage
from vnpu.planner.slices import hand_over


def leftovers(resources: Mapping[str, Resource]) -> list[Resource]:
    """Lent slices and doomed storage whose VM is gone, unused settings, and records of domains with no edit."""
    needed = {key for resource in resources.values() for key in resource.needs}

    def is_left_over(resource: Resource) -> bool:
        record = resource.record
        if isinstance(record, Slice):
            return record.lent and record.owner not in resources
        if isinstance(record, Storage):
            return record.is_doomed and record.name not in resources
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


def plan_orphans(host: Host, drivers: Mapping[str, Driver], gone: Iterable[Resource]) -> Plan:
    """Free what VMs hold whose domains were removed behind vnpu's back. Their disks are kept."""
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
            # Not removed: its user may be about to define it again.
            keep_storage(draft, draft.forget(resource.key), Belongings(), is_doomed=False)
    return draft.plan()
