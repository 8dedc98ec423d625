"""Removing resources. What users have written stays as a Storage, unless they have asked for it to go."""

from collections.abc import Collection
from dataclasses import replace

from vnpu.containers.steps import KeepVolumes
from vnpu.libvirt.steps import KeepFiles, ShutDown, folder_of
from vnpu.planner._draft import Draft
from vnpu.types.errors import VnpuError
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Card, Container, Setup, Storage, Vm, key_of
from vnpu.types.storage import NOTHING, Discard, StorageInfo


def remove(draft: Draft, keys: Collection[str], discard: Discard = NOTHING) -> None:
    """With the slices that they own."""
    owned = [granted for key in keys for granted in draft.slices_of(key) if not granted.lent]
    switches = [card.off_switch for card in draft.records(Card) if key_of("card", card.name) in keys]
    also = [key_of("slice", granted.name) for granted in owned]
    also += [key_of("setup", switch) for switch in switches if draft.find(Setup, switch)]
    for key in sorted({*keys, *also}):
        draft.remove(key)
        resource, own = draft.host.resources[key], draft.host.storage.get(key, StorageInfo())
        record = resource.record
        if isinstance(record, Container) or (isinstance(record, Vm) and not record.spec.existing):
            _check_asked(record.name, own, discard)
            if key_of("storage", key) not in keys:
                is_empty = isinstance(record, Vm) and not (record.spec.image or own.nvram or own.removable)
                keep_storage(draft, resource, own, discard.remove_all_storage or is_empty)
            draft.loses += [f"the saved state of '{record.name}'"] * own.is_saved
            draft.loses += [f"the snapshot '{name}' of '{record.name}'" for name in own.snapshots]
        if isinstance(record, Storage) or discard.remove_all_storage:
            draft.loses += own.removable
        else:
            draft.keeps += own.removable
        draft.keeps += own.spared


def keep_storage(draft: Draft, owner: Resource, own: StorageInfo, is_doomed: bool) -> None:
    record, steps = owner.record, list[Step]()
    if isinstance(record, Vm):
        steps.append(KeepFiles(record.uri, record.uuid, folder_of(owner), own.nvram, is_doomed))
        steps += [ShutDown(record.uri, record.uuid)] * (own.is_running and not is_doomed)
        storage = Storage(owner.key, _without_secrets(record), is_doomed)
    elif own.volumes:
        steps.append(KeepVolumes(own.volumes))
        storage = Storage(owner.key, None, is_doomed)
    else:
        return
    images = tuple(key for key in owner.needs if key.startswith("image/") and not is_doomed)
    kept = Resource(storage, tuple(steps), images, owner.origin)
    if earlier := draft.host.resources.get(kept.key):  # Its owner is quarantined, and this is another try.
        kept = replace(kept, steps=earlier.steps)
    draft.revise(kept)


def _check_asked(name: str, own: StorageInfo, discard: Discard) -> None:
    """libvirt keeps these only with their domain."""
    if own.is_saved and not discard.managed_save:
        raise VnpuError(
            f"The VM '{name}' has a saved state, which would be lost with its domain. Start it and shut it down "
            "first, or give --managed-save."
        )
    if own.snapshots and not discard.snapshots_metadata:
        raise VnpuError(
            f"The VM '{name}' has snapshots ({', '.join(own.snapshots[:5])}), which libvirt would forget with its "
            "domain. To go on all the same, give --snapshots-metadata."
        )


def _without_secrets(vm: Vm) -> Vm:
    containers = tuple(replace(container, env={}, command=()) for container in vm.spec.containers)
    return replace(vm, placement=None, spec=replace(vm.spec, slices=(), containers=containers, cloud_init=None))
