"""Which resources are a spec's own. An equal name does not make one so."""

from collections.abc import Iterable, Mapping

from vnpu.planner._draft import Draft
from vnpu.types.errors import BadInput
from vnpu.types.host import Host
from vnpu.types.plan import Resource
from vnpu.types.records import Container, Storage, Vm, describe, key_of
from vnpu.types.spec import CardSpec, ContainerSpec, SliceSpec, Spec, VmSpec


def keys_named(spec: Spec) -> list[str]:
    """Without the slices of its VMs and containers, which come and go with their owners."""
    kinds: dict[str, tuple[CardSpec | SliceSpec | VmSpec | ContainerSpec, ...]]
    kinds = {"card": spec.cards, "slice": spec.slices, "vm": spec.vms, "container": spec.containers}
    return [key_of(kind, member.name) for kind, members in kinds.items() for member in members]


def slices_named(spec: Spec) -> list[tuple[SliceSpec, str | None]]:
    """Each with the key of its owner."""
    return [
        *((wanted, None) for wanted in spec.slices),
        *((wanted, key_of("vm", vm.name)) for vm in spec.vms for wanted in vm.slices),
        *((container.slice, key_of("container", container.name)) for container in spec.containers if container.slice),
    ]


def all_keys_named(spec: Spec) -> set[str]:
    return {*keys_named(spec), *(key_of("slice", wanted.name) for wanted, _ in slices_named(spec))}


def owns(spec: Spec, resource: Resource) -> bool:
    """A server has no origin, and is still no nameless spec's."""
    vm = vm_of(resource)
    return resource.origin in spec.origins and not (vm and vm.spec.server)


def vm_of(resource: Resource) -> Vm | None:
    record = resource.record
    return record.vm if isinstance(record, Storage) else record if isinstance(record, Vm) else None


def earlier_vms(host: Host, spec: Spec) -> dict[str, Resource]:
    """By the spec's name for each: the VM, the same under a former name, or the storage that it left."""
    by_uuid = {
        resource.record.uuid: resource for resource in host.resources.values() if isinstance(resource.record, Vm)
    }
    found = {}
    for vm in spec.vms:
        key, domain = key_of("vm", vm.name), host.hypervisor.domain(vm.name)
        renamed = by_uuid.get(domain.uuid) if domain else None
        if old := host.resources.get(key) or renamed or host.resources.get(key_of("storage", key)):
            found[vm.name] = old
    return found


def maker(resource: Resource) -> str:
    return f"the spec '{resource.origin}'" if resource.origin else "a command, or a spec with no name"


def dropped(spec: Spec, resources: Iterable[Resource]) -> list[str]:
    """What it made, and no longer names."""
    named = all_keys_named(spec)
    made = (resource for resource in resources if spec.origin is not None and owns(spec, resource))
    return [resource.key for resource in made if resource.key not in named and not isinstance(resource.record, Storage)]


def to_delete(spec: Spec, resources: Mapping[str, Resource], with_storage: bool) -> tuple[list[str], list[str]]:
    """The keys of what it names and made, and a warning for each other thing that has one of its names."""
    only_edits = {key_of("vm", vm.name) for vm in spec.vms if vm.existing}
    slices = (resources.get(key_of("slice", wanted.name)) for wanted, owner in slices_named(spec) if owner)
    keys = [other.key for other in slices if other and owns(spec, other) and not getattr(other.record, "owner", None)]
    storage = [key_of("storage", key) for key in keys_named(spec) if with_storage and key not in only_edits]
    warnings = []
    for resource in filter(None, map(resources.get, (*keys_named(spec), *storage))):
        if not owns(spec, resource):
            warnings.append(f"The {describe(resource.key)} stays, since it was made by {maker(resource)}.")
        elif resource.key in only_edits and isinstance(resource.record, Vm) and not resource.record.spec.existing:
            warnings.append(f"The {describe(resource.key)} stays, since `existing: true` never removes a domain.")
        else:
            keys.append(resource.key)
    return keys, warnings


def claim(draft: Draft, spec: Spec, adopt: bool) -> None:
    """Specs may share a card or a slice. A VM or a container holds data, and answers to one."""
    resources, named = draft.host.resources, all_keys_named(spec)
    draft.taken_over |= {key for key in named & resources.keys() if adopt or owns(spec, resources[key])}
    for vm in spec.vms:
        _follow_rename(draft, spec, vm)
    for key in keys_named(spec):
        if draft.find(Storage, key) is not None and draft.earlier(key) is None:
            draft.succeed(key_of("storage", key), key)
        old = draft.earlier(key)
        if old is None or not isinstance(old.record, Vm | Container | Storage):
            continue
        is_only_lent_to = isinstance(old.record, Vm) and old.record.spec.existing and old.origin is None
        if is_only_lent_to:
            draft.taken_over.add(key)
        elif not (adopt or owns(spec, old) or draft.host.hypervisor.is_preview):
            raise BadInput(
                f"The {describe(old.key)} was made by {maker(old)}. Choose another name, or take it over with all "
                "that it holds by `vnpu apply --adopt`."
            )


def _follow_rename(draft: Draft, spec: Spec, wanted: VmSpec) -> None:
    hypervisor, old = draft.host.hypervisor, draft.find(Vm, wanted.name)
    domain = hypervisor.domain(old.uuid if old else wanted.name)
    if old and domain and wanted.name not in (domain.name, domain.uuid):
        raise BadInput(
            f"The VM '{wanted.name}' was renamed to '{domain.name}' in libvirt. Give it that name in the spec, or "
            "rename it back with `virsh domrename`."
        )
    for former in draft.records(Vm) if domain and not old else ():
        if domain and former.uuid == domain.uuid and all(former.name != vm.name for vm in spec.vms):
            draft.succeed(key_of("vm", former.name), key_of("vm", wanted.name))
