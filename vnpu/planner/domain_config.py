"""The last stage of a plan: what goes into each domain, now that every claim is known."""

from dataclasses import replace

from vnpu.allocation import pools
from vnpu.allocation.claims import Claims
from vnpu.allocation.inventory import Inventory
from vnpu.allocation.request import Request, make_request
from vnpu.libvirt.booting import SetUpGuest
from vnpu.libvirt.domxml import drift, edit, facts, skeleton_update
from vnpu.libvirt.payload import PackPayload
from vnpu.libvirt.steps import DefineDomain, EditDomain
from vnpu.planner import audit
from vnpu.planner._draft import Draft
from vnpu.planner.ownership import vm_of
from vnpu.planner.vms import BOOT_FILES, base_facts
from vnpu.types.catalog import DiskImage
from vnpu.types.domain import Device, Domain, DomainConfig, Facts
from vnpu.types.errors import BadInput, VnpuError
from vnpu.types.placement import Placement
from vnpu.types.plan import Drift, Preview, Resource, State, Step
from vnpu.types.records import Slice, Vm, key_of
from vnpu.types.topology import LOCAL_DISTANCE, Topology, is_vfio
from vnpu.types.transports import VFIO_USER
from vnpu.types.units import format_size

_SPARE_PORTS = 2


def configure_vms(draft: Draft) -> None:
    """Complete the plan's own VMs, and move any other off the CPUs that the plan dedicates."""
    claimed = set(Claims(draft).owners) - set(Claims(Inventory(draft.host)).owners)
    for vm in draft.records(Vm):
        key = key_of("vm", vm.name)
        if draft.is_wanted(key):
            _configure(draft, vm)
        elif vm.placement and vm.placement.floating & claimed:
            if draft.host.hypervisor.domain(vm.uuid) and draft.resources[key].state != State.QUARANTINED:
                _configure(draft, draft.require(Vm, vm.name))
            else:
                draft.notes.warnings.append(
                    f"The VM '{vm.name}' can run on CPUs that are now claimed. Apply its spec again to move it."
                )


def check_balloon(name: str, now: Facts) -> None:
    if now.current_memory < now.memory:
        if now.hostdevs or now.mdevs or any(cell.page_size for cell in now.cells):
            raise BadInput(
                f"The VM '{name}' has a real device or huge pages, so a balloon would free none of its memory."
            )
        if not now.has_balloon:
            raise BadInput(f"The VM '{name}' has no balloon. Give it <memballoon model='virtio'/> with `virsh edit`.")


def _configure(draft: Draft, vm: Vm) -> None:
    key = key_of("vm", vm.name)
    domain, slices = draft.host.hypervisor.domain(vm.uuid), draft.slices_of(key)
    base = base_facts(vm.spec, domain)
    request = make_request(vm.spec, base)
    if vm.placement is not None:
        vm = replace(
            vm, placement=pools.with_pools(draft.host, Claims(draft, key, vm.uuid), request, vm.placement, draft.notes)
        )
    config = _config(draft, vm, request, slices, base, domain)
    old, is_preview = draft.earlier(key), draft.host.hypervisor.is_preview
    steps = tuple(_completed(step, config, old, domain) for step in draft.resources[key].steps)
    images = [draft.require(DiskImage, image.name) for image in draft.records(DiskImage) if image.path == vm.spec.image]
    needed: list[Slice | DiskImage] = [*slices, *images]
    resource = Resource(vm, steps, tuple(key_of(granted.kind, granted.name) for granted in needed))
    edit_step = resource.step(EditDomain)
    assert edit_step is not None
    if old is not None and not is_preview:
        if edit_step in old.steps:
            _note_drift(draft, vm, domain, edit_step)
        _check_update(vm, old, domain, steps, draft.drifts[key])
    has_drifted = any(type(edit_step) in found.steps for found in draft.drifts[key])
    if is_preview or old is None or old.steps != steps or has_drifted:
        _preview(draft, vm, domain, edit_step)
    draft.revise(resource)


def _note_drift(draft: Draft, vm: Vm, domain: Domain | None, step: EditDomain) -> None:
    if domain is None:
        problem = "has no domain"
    elif found := domain.xml and drift.differences(domain, step.config, step.skeleton):
        problem = f"differs from its spec in its {', '.join(found)}"
    else:
        return
    draft.drifts[key_of("vm", vm.name)].append(Drift(f"The VM '{vm.name}' {problem}.", (type(step),)))


def _completed(step: Step, config: DomainConfig, old: Resource | None, domain: Domain | None) -> Step:
    if isinstance(step, EditDomain):
        before = old and old.step(DefineDomain)
        formerly = before.formerly if before else ""
        if before and before.skeleton and before.skeleton != step.skeleton and domain:
            formerly = formerly if edit.knows_its_parts(domain.xml) else skeleton_update.parts_of(before.skeleton)
        return replace(step, config=config, formerly=formerly)
    if isinstance(step, SetUpGuest) and step.order:
        vnpus = tuple(device.slice for device in config.devices if device.attachment.is_vnpu)
        real = {device.slice: device.attachment.path for device in config.devices if device.slice not in vnpus}
        return replace(step, order=replace(step.order, cards=vnpus, real=real))
    return step


def _config(
    draft: Draft, vm: Vm, request: Request, slices: list[Slice], base: Facts | None, domain: Domain | None
) -> DomainConfig:
    topology, spec, placement = draft.host.topology, vm.spec, vm.placement
    cells = placement.cells if placement else base.cells if base else ()
    homes = {cell.node: number for number, cell in enumerate(cells) if cell.node is not None and len(cells) > 1}
    ours, sized = base is None, base is None or spec.vcpus or spec.max_vcpus
    return DomainConfig(
        devices=tuple(_device(draft, granted, homes) for granted in slices),
        placement=placement,
        distances=_distances(topology, placement),
        binds_memory=topology.has_numa,
        enabled=request.enabled if sized else None,
        max_vcpus=request.max_vcpus if sized else None,
        memory=request.memory if ours or spec.memory else None,
        current_memory=spec.current_memory,
        cpu_share=spec.cpu_share,
        iothreads=int(ours and bool(request.dedicated and spec.image)) if spec.iothreads is None else spec.iothreads,
        spare_ports=_SPARE_PORTS * ours if spec.spare_ports is None else spec.spare_ports,
        bars64=_bars(draft, slices, domain) if slices or placement else (),
        cpu_sockets=request.sockets(placement) if placement else None,
        # Without it, a guest on AMD sees each thread as a core.
        topoext=topology.is_amd and placement is not None and placement.threads > 1,
        description=spec.description,
    )


def _bars(draft: Draft, slices: list[Slice], domain: Domain | None) -> tuple[int, ...]:
    """Of its slices, and of any device that its user gave it. A VF may not exist yet, so its card is asked."""
    functions, now = draft.host.topology.functions, domain.facts[0] if domain and domain.facts else None
    whole = set(now.hostdevs).difference(now.marked_devices) if now else set()
    whole.update(
        address for granted in slices if granted.grant.via == "passthrough" for address in granted.attachment.functions
    )
    cards = [draft.card(granted.card) for granted in slices if granted.grant.via != "passthrough"]
    return (
        *(bar for address in sorted(whole.intersection(functions)) for bar in functions[address].bars64),
        *(bar for card in cards if card and card.address in functions for bar in functions[card.address].vf_bars64),
    )


def _device(draft: Draft, granted: Slice, homes: dict[int, int]) -> Device:
    card, function = draft.card(granted.card), draft.host.topology.functions.get(granted.attachment.path)
    slot = f"vnpu-{granted.name}" if granted.attachment.is_vnpu else granted.attachment.path
    if function is not None and function.parent is None:
        slot = function.slot
    cell = homes.get(card.numa_node) if card and card.numa_node is not None else None
    unbound = granted.grant.via in ("passthrough", "sriov") and not (function and is_vfio(function.driver))
    return Device(
        granted.name, granted.card, granted.attachment, slot, cell, unbound and draft.host.hypervisor.is_preview
    )


def _distances(topology: Topology, placement: Placement | None) -> tuple[tuple[int, ...], ...]:
    nodes = [node for node in placement.nodes if node in topology.node] if placement else []

    # libvirt insists on ACPI's rule, which not all firmware keeps: 10 to itself, and more to any other.
    def between(node: int, other: int) -> int:
        return LOCAL_DISTANCE if node == other else max(topology.distance(node, other), LOCAL_DISTANCE + 1)

    return tuple(tuple(between(node, other) for other in nodes) for node in nodes)


def _check_update(vm: Vm, old: Resource, domain: Domain | None, steps: tuple[Step, ...], drifts: list[Drift]) -> None:
    """Whether a boot file at another path is the same file, only the manager can see."""
    before, is_running = vm_of(old), domain is not None and domain.running
    assert before is not None
    if any(bool(getattr(vm.spec, name)) != bool(getattr(before.spec, name)) for name in BOOT_FILES):
        raise VnpuError(
            f"The VM '{vm.name}' was made with another image or kernel, and keeps its disk. Name those again, or give "
            "the new VM another name."
        )
    if vm.spec.disk and vm.spec.disk < (before.spec.disk or 0):
        size = format_size(before.spec.disk or 0)
        raise BadInput(f"The disk of the VM '{vm.name}' cannot shrink. Keep it at {size}.")
    if is_running and vm.spec.disk and vm.spec.disk != before.spec.disk:
        raise VnpuError(f"The VM '{vm.name}' is running, so its disk cannot grow. Shut it down first.")
    formerly = {disk.name: disk for disk in before.spec.disks if disk.size}
    for disk in (disk for disk in vm.spec.disks if disk.name in formerly):
        was = formerly[disk.name]
        if (disk.pool, disk.format) != (was.pool, was.format) or (disk.size or 0) < (was.size or 0):
            raise BadInput(f"The disk '{disk.name}' of the VM '{vm.name}' can only grow. Give a new disk another name.")
        if is_running and disk.size != was.size:
            raise VnpuError(f"The VM '{vm.name}' is running, so its disk cannot grow. Shut it down first.")
    stale = [found.problem for found in drifts if PackPayload in found.steps]
    if is_running and (stale or any(isinstance(step, PackPayload) and step not in old.steps for step in steps)):
        raise VnpuError(
            f"{''.join(f'{problem} ' for problem in stale)}The VM '{vm.name}' is running, so the images and files "
            f"carried into it cannot change. Run `vnpu shutdown {vm.name}` first."
        )


def _preview(draft: Draft, vm: Vm, domain: Domain | None, step: EditDomain) -> None:
    """Make the edit on a copy, so that whatever it would refuse is refused before anything changes."""
    config, before = step.config, domain.xml if domain and domain.xml else None
    after = edit.apply(before, config, step.skeleton, step.formerly)
    draft.previews.append(Preview(vm.name, before, after))
    now = facts.read(after)
    if config.current_memory:
        check_balloon(vm.name, now)
        if config.current_memory < now.memory and any(device.attachment.kind == VFIO_USER for device in config.devices):
            draft.notes.warnings.append(
                f"The VM '{vm.name}' has a vfio-user device, so QEMU gives the host none of what its balloon takes."
            )
    for finding in audit.of_edit(draft, vm, now):
        if finding.check in audit.FATAL:
            raise BadInput(f"The VM '{vm.name}' could not start. {finding.problem} {finding.fix}")
        draft.notes.warnings.append(f"In the VM '{vm.name}': {finding.problem} {finding.fix}")
    if domain is not None and domain.live_xml and not draft.host.hypervisor.is_preview:
        edit.plugging(domain.live_xml, config)
        was, live = domain.facts
        moved = any(getattr(now, name) != getattr(was, name) for name in ("memory", "nodeset", "window", "skeleton"))
        if moved or not live.can_become(now):
            draft.notes.warnings.append(
                f"The VM '{vm.name}' is running. Some of its new settings apply at its next start."
            )
