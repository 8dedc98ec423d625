"""What is left when its reason has gone. It goes in a plan of its own, so that nothing is free while still in use."""

from collections.abc import Collection, Iterable, Mapping

from vnpu.planner._draft import Draft, planned
from vnpu.planner.removal import keep_storage
from vnpu.planner.slices import hand_over
from vnpu.types.plan import Resource, State
from vnpu.types.records import Setup, Slice, Storage, Vm, key_of
from vnpu.types.spec import VmSpec
from vnpu.types.storage import StorageInfo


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


@planned
def plan_tidy(draft: Draft, keys: Collection[str]) -> None:
    """For those of `keys` that are still left over."""
    for resource in (resource for resource in leftovers(draft.host.resources) if resource.key in keys):
        if isinstance(resource.record, Slice):
            hand_over(draft, resource.record, None)
        else:
            draft.remove(resource.key)


@planned
def plan_orphans(draft: Draft, gone: Iterable[Resource]) -> None:
    """Free what VMs hold whose domains were removed behind vnpu's back. Their disks are kept."""
    for resource in gone:
        vm = resource.record
        if draft.host.resources.get(resource.key) != resource or not isinstance(vm, Vm):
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
            keep_storage(draft, draft.forget(resource.key), StorageInfo(), is_doomed=False)
