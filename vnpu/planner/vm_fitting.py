"""The last stage of a plan: what goes into each domain, now that every claim is known."""

from dataclasses import replace

from vnpu.model.catalog import DiskImage
from vnpu.model.codec import to_plain
from vnpu.model.domain import Device, Domain, Facts, Fitting
from vnpu.model.errors import BadInput, VnpuError
from vnpu.model.placement import Placement
from vnpu.model.plan import Args, Lapse, Preview, Resource, State, Step
from vnpu.model.records import Slice, Vm, key_of
from vnpu.model.topology import LOCAL_DISTANCE, Topology, is_vfio
from vnpu.model.transports import VFIO_USER
from vnpu.model.units import format_size
from vnpu.planner import audit, pools
from vnpu.planner.claims import Claims
from vnpu.planner.draft import Draft
from vnpu.planner.ownership import vm_of
from vnpu.planner.request import Request, make_request
from vnpu.planner.vms import BOOT_FILES, base_facts
from vnpu.render import drift, edit, facts, reshaping

_SPARE_PORTS = 2


def fit_vms(draft: Draft) -> None:
    """Complete the plan's own VMs, and move any other off the CPUs that the plan dedicates."""
    claimed = set(Claims(draft).owners) - set(Claims(Draft(draft.host, draft.drivers)).owners)
    for vm in draft.records(Vm):
        key = key_of("vm", vm.name)
        if draft.is_wanted(key):
            _fit(draft, vm)
        elif vm.placement and vm.placement.floating & claimed:
            if draft.host.hypervisor.domain(vm.uuid) and draft.resource(key).state != State.QUARANTINED:
                _fit(draft, draft.require(Vm, vm.name))
            else:
                draft.warnings.append(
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


def _fit(draft: Draft, vm: Vm) -> None:
    key = key_of("vm", vm.name)
    domain, slices = draft.host.hypervisor.domain(vm.uuid), draft.slices_of(key)
    base = base_facts(vm.spec, domain)
    request = make_request(vm.spec, base)
    if vm.placement is not None:
        vm = replace(vm, placement=pools.with_pools(draft, Claims(draft, key, vm.uuid), request, vm.placement))
    fitting = _fitting(draft, vm, request, slices, base, domain)
    old, is_preview = draft.earlier(key), draft.host.hypervisor.is_preview
    steps = tuple(_completed(step, fitting, old, domain) for step in draft.resource(key).steps)
    images = [draft.require(DiskImage, one.name) for one in draft.records(DiskImage) if one.path == vm.spec.image]
    needed: list[Slice | DiskImage] = [*slices, *images]
    resource = Resource(vm, steps, tuple(key_of(one.kind, one.name) for one in needed))
    edit_step = next(step for step in steps if "skeleton" in step.args)
    if old is not None and not is_preview:
        if edit_step in old.steps:
            _note_drift(draft, vm, domain, fitting, edit_step)
        _check_update(vm, old, domain, steps, draft.lapses[key])
    if (
        is_preview
        or old is None
        or old.steps != steps
        or any(edit_step.action in one.actions for one in draft.lapses[key])
    ):
        _preview(draft, vm, domain, fitting, edit_step.args)
    draft.revise(resource)


def _note_drift(draft: Draft, vm: Vm, domain: Domain | None, fitting: Fitting, step: Step) -> None:
    if domain is None:
        problem = "has no domain"
    elif found := domain.xml and drift.differences(domain, fitting, step.args["skeleton"]):
        problem = f"differs from its spec in its {', '.join(found)}"
    else:
        return
    draft.lapses[key_of("vm", vm.name)].append(Lapse(f"The VM '{vm.name}' {problem}.", (step.action,)))


def _completed(step: Step, fitting: Fitting, old: Resource | None, domain: Domain | None) -> Step:
    if "skeleton" in step.args:
        before = next((one.args for one in (old.steps if old else ()) if one.args.get("skeleton")), {})
        formerly = before.get("formerly")
        if before and before["skeleton"] != step.args["skeleton"] and domain and not edit.knows_its_parts(domain.xml):
            formerly = reshaping.parts_of(before["skeleton"])
        return Step(
            step.action, step.args | {"fitting": to_plain(fitting)} | ({"formerly": formerly} if formerly else {})
        )
    if step.args.get("order"):
        vnpus = [device.slice for device in fitting.devices if device.attachment.is_vnpu]
        real = {device.slice: device.attachment.path for device in fitting.devices if device.slice not in vnpus}
        return Step(step.action, step.args | {"order": step.args["order"] | {"cards": vnpus, "real": real}})
    return step


def _fitting(
    draft: Draft, vm: Vm, request: Request, slices: list[Slice], base: Facts | None, domain: Domain | None
) -> Fitting:
    topology, spec, placement = draft.host.topology, vm.spec, vm.placement
    cells = placement.cells if placement else base.cells if base else ()
    homes = {cell.node: number for number, cell in enumerate(cells) if cell.node is not None and len(cells) > 1}
    ours, sized = base is None, base is None or spec.vcpus or spec.max_vcpus
    return Fitting(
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
        # Without it, a guest on AMD sees each thread as a core.
        topoext=topology.is_amd and placement is not None and placement.threads > 1,
        description=spec.description,
    )


def _bars(draft: Draft, slices: list[Slice], domain: Domain | None) -> tuple[int, ...]:
    """Of its slices, and of any device that its user gave it. A VF may not exist yet, so its card is asked."""
    functions, now = draft.host.topology.functions, domain.facts[0] if domain and domain.facts else None
    whole = set(now.hostdevs).difference(now.marked_devices) if now else set()
    whole.update(address for one in slices if one.grant.via == "passthrough" for address in one.attachment.functions)
    cards = [draft.card(one.card) for one in slices if one.grant.via != "passthrough"]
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
    return tuple(
        tuple(
            LOCAL_DISTANCE if one == other else max(topology.distance(one, other), LOCAL_DISTANCE + 1)
            for other in nodes
        )
        for one in nodes
    )


def _check_update(vm: Vm, old: Resource, domain: Domain | None, steps: tuple[Step, ...], lapses: list[Lapse]) -> None:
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
    stale = [lapse.problem for lapse in lapses if "vm.payload" in lapse.actions]
    if is_running and (stale or any(step.action == "vm.payload" and step not in old.steps for step in steps)):
        raise VnpuError(
            f"{''.join(f'{problem} ' for problem in stale)}The VM '{vm.name}' is running, so the images and files "
            f"carried into it cannot change. Run `vnpu shutdown {vm.name}` first."
        )


def _preview(draft: Draft, vm: Vm, domain: Domain | None, fitting: Fitting, args: Args) -> None:
    """Make the edit on a copy, so that whatever it would refuse is refused before anything changes."""
    before = domain.xml if domain and domain.xml else None
    after = edit.fit(before, fitting, args["skeleton"], args.get("formerly", ""))
    draft.previews.append(Preview(vm.name, before, after))
    now = facts.read(after)
    if fitting.current_memory:
        check_balloon(vm.name, now)
        if fitting.current_memory < now.memory and any(one.attachment.kind == VFIO_USER for one in fitting.devices):
            draft.warnings.append(
                f"The VM '{vm.name}' has a vfio-user device, so QEMU gives the host none of what its balloon takes."
            )
    for finding in audit.of_edit(draft, vm, now):
        if finding.check in audit.FATAL:
            raise BadInput(f"The VM '{vm.name}' could not start. {finding.problem} {finding.fix}")
        draft.warnings.append(f"In the VM '{vm.name}': {finding.problem} {finding.fix}")
    if domain is not None and domain.live_xml and not draft.host.hypervisor.is_preview:
        edit.plugging(domain.live_xml, fitting)
        config, live = domain.facts
        moved = (now.memory, now.nodeset, now.window, now.skeleton) != (
            config.memory,
            config.nodeset,
            config.window,
            config.skeleton,
        )
        if moved or not live.can_become(now):
            draft.warnings.append(f"The VM '{vm.name}' is running. Some of its new settings apply at its next start.")
