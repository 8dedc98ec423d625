"""VMs: their slices, their domain, and what their guests will be asked to do."""

import uuid
from dataclasses import replace

from vnpu.model import vm_files
from vnpu.model.codec import to_plain
from vnpu.model.errors import BadInput, DoesNotFit, NotReady, VnpuError
from vnpu.model.host import Host
from vnpu.model.plan import Resource, Step
from vnpu.model.records import Grant, Slice, Vm, key_of
from vnpu.model.spec import VmSpec
from vnpu.model.units import format_size
from vnpu.planner import cpus
from vnpu.planner.draft import Draft
from vnpu.planner.slices import Free, put_slice, refusal

_BOOT_FILES = ("image", "kernel", "initrd")


def put_vm(draft: Draft, spec: VmSpec, prune: bool) -> None:
    host = draft.host
    old = draft.find(Vm, spec.name)
    if old is not None and not prune:
        spec = _keeping_unnamed(old.spec, spec)
    _check_host(host, spec, old)
    slices = [put_slice(draft, wanted, owner=key_of("vm", spec.name)) for wanted in spec.slices]
    _check_containers(draft, spec, slices)
    identity = old.uuid if old else str(uuid.uuid5(uuid.NAMESPACE_URL, f"vnpu:{host.layout.state}:{spec.name}"))
    vm = Vm(spec.name, spec, host.hypervisor.uri, identity, cpus.for_vm(draft, spec, old))
    resource = Resource(vm, _steps(host, vm, slices), tuple(key_of("slice", granted.name) for granted in slices))
    if old is not None:
        _check_update(draft, host.resources[resource.key], resource)
    draft.put(resource)


def _steps(host: Host, vm: Vm, slices: list[Slice]) -> tuple[Step, ...]:
    from vnpu.render.domain import domain_xml  # lxml, which the guest package lacks.

    spec = vm.spec
    folder = {"folder": str(host.layout.vm_folder(vm.name)), "owner": list(host.hypervisor.qemu_user)}
    domain = {"uri": vm.uri, "uuid": vm.uuid}
    inner, copies = vm_files.guest_spec(spec)
    order = {
        "cards": [granted.name for granted in slices],
        "copies": to_plain(copies),
        "spec": to_plain(inner),
    }
    return (
        Step("vm.disk", folder | {name: getattr(spec, name) for name in _BOOT_FILES}),
        Step("vm.payload", folder | {"cargo": to_plain(vm_files.cargo(spec)) if spec.has_guest_side else None}),
        Step("vm.define", domain | {"xml": domain_xml(host, vm, slices)}),
        Step("vm.start", domain | {"start": spec.start}),
        Step("vm.guest", domain | {"order": order if spec.has_guest_side else None, "folder": folder["folder"]}),
    )


def _keeping_unnamed(old: VmSpec, new: VmSpec) -> VmSpec:
    slices = {wanted.name: wanted for wanted in (*old.slices, *new.slices)}
    containers = {container.name: container for container in (*old.containers, *new.containers)}
    return replace(new, slices=tuple(slices.values()), containers=tuple(containers.values()))


def _check_host(host: Host, spec: VmSpec, old: Vm | None) -> None:
    if host.arch not in ("x86_64", "aarch64"):
        raise NotReady(f"vnpu cannot make VMs on {host.arch}. Use an x86-64 or aarch64 host, or containers.")
    if old is None and any(domain.name == spec.name for domain in host.hypervisor.domains):
        raise BadInput(f"libvirt has a domain '{spec.name}' that vnpu did not create. Choose another name.")
    if old is not None and old.uri != host.hypervisor.uri:
        raise BadInput(f"The VM '{spec.name}' lives at {old.uri}. Pass that with -c.")
    if spec.memory > host.memory:
        raise DoesNotFit(
            f"The VM '{spec.name}' asks for {format_size(spec.memory)}, and the host has {format_size(host.memory)}."
        )


def _check_containers(draft: Draft, spec: VmSpec, slices: list[Slice]) -> None:
    """The guest would refuse these too, but only after a boot."""
    held = {granted.name: granted for granted in slices}
    cards = {card.name: card for card in draft.cards()}
    cut: dict[str, list[Grant]] = {name: [] for name in held}
    if len({container.name for container in spec.containers}) < len(spec.containers):
        raise BadInput(f"Two containers of the VM '{spec.name}' have the same name. Give each its own.")
    for container in spec.containers:
        draft.warnings += [
            f"The container '{container.name}' gets a copy of {volume.source}: what it writes stays in the VM."
            for volume in container.volumes
            if volume.is_path and not volume.read_only
        ]
        if container.slice is None:
            continue
        parent = held.get(container.slice.parent or "")
        if parent is None:
            raise BadInput(
                f"The container '{container.name}' is in a VM, so its slice needs `from:` with one of "
                f"the VM's slices: {', '.join(held) or 'it has none'}."
            )
        card = cards[parent.card]
        grant = draft.drivers[card.driver].carve(card, container.slice, parent.grant.memory)
        free = Free.left_of(parent.grant.memory, cut[parent.name])
        if not free.covers(grant):
            raise refusal(container.slice.name, grant, f"slice '{parent.name}'", free)
        cut[parent.name].append(grant)


def _check_update(draft: Draft, old: Resource, new: Resource) -> None:
    assert isinstance(new.record, Vm)
    vm = new.record
    changed = {step.action for step in new.steps if step not in old.steps}
    if "vm.disk" in changed:
        raise VnpuError(f"Another image or kernel would discard the disk of the VM '{vm.name}'. Delete it first.")
    domain = next((domain for domain in draft.host.hypervisor.domains if domain.uuid == vm.uuid), None)
    if domain is None or not domain.running:
        return
    if "vm.payload" in changed or old.needs != new.needs:
        raise VnpuError(
            f"The VM '{vm.name}' is running, so its slices and the images and files carried into it cannot "
            f"change. Run `vnpu shutdown {vm.name}` first."
        )
    if "vm.define" in changed:
        draft.warnings.append(f"The VM '{vm.name}' is running. Its new settings apply at its next start.")
