"""A VM that comes from another host, or has gone to one."""

from dataclasses import replace

from vnpu.libvirt.payload import PackPayload
from vnpu.libvirt.steps import KeepFiles
from vnpu.libvirt.vm_folder import MakeDisk
from vnpu.planner import removal
from vnpu.planner._draft import Draft, planned
from vnpu.planner.completion import finish
from vnpu.planner.vms import put_vm
from vnpu.types.errors import BadInput
from vnpu.types.journeys import Traveller
from vnpu.types.plan import Resource
from vnpu.types.records import Storage, describe, key_of
from vnpu.types.storage import EVERYTHING


@planned
def plan_arrival(draft: Draft, traveller: Traveller) -> None:
    """It is shut off, and takes up its files as if it had been removed from this host. The source brings those."""
    vm, uri = traveller.vm, draft.host.hypervisor.uri
    key, draft.origin = key_of("vm", vm.name), traveller.origin
    needed = {key, key_of("storage", key), *(key_of("slice", own.name) for own in vm.spec.slices)}
    for taken in sorted(needed.intersection(draft.resources)):
        raise BadInput(f"The {describe(taken)} exists here already. Rename or delete one of the two.")
    if traveller.folder is not None:
        files = KeepFiles(uri, vm.uuid, traveller.folder, None, False)
        draft.inherit(key, Resource(Storage(key, replace(vm, uri=uri, placement=None)), (files,)))
        draft.already_done = MakeDisk, PackPayload
    put_vm(draft, replace(vm.spec, start=False, autostart=None))
    finish(draft)


@planned
def plan_departure(draft: Draft, name: str, keeps_files: bool) -> None:
    """With the slices that were lent to it. Files that another host uses must not become storage to delete."""
    key = key_of("vm", name)
    keys = [key, *(key_of("slice", granted.name) for granted in draft.slices_of(key))]
    if not keeps_files:
        removal.remove(draft, keys, EVERYTHING)
        return
    for own in keys:
        draft.remove(own)
