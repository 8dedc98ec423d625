"""A VM's slices, its place, and the steps that make it. `vm_fitting` completes them once all is placed."""

import itertools
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vnpu.model import vm_files
from vnpu.model.codec import to_plain
from vnpu.model.domain import Domain, Facts
from vnpu.model.errors import BadInput, DoesNotFit, NotFound, NotReady
from vnpu.model.host import Host
from vnpu.model.placement import Placement
from vnpu.model.plan import Resource, Step
from vnpu.model.records import Card, Grant, Storage, Vm, key_of
from vnpu.model.spec import SliceSpec, Tuning, VmSpec
from vnpu.model.transports import VFIO_USER
from vnpu.model.units import WHOLE, format_size
from vnpu.planner import firmware, pools, transport
from vnpu.planner.capacity import refusal
from vnpu.planner.claims import Claims, cards_in
from vnpu.planner.draft import Draft
from vnpu.planner.free import Free
from vnpu.planner.ownership import vm_of
from vnpu.planner.placement import Placer
from vnpu.planner.request import Request, make_request
from vnpu.planner.slices import put_slice, settled_card
from vnpu.render import edit, facts
from vnpu.render.skeleton import skeleton

BOOT_FILES = ("image", "kernel", "initrd")


def put_vm(draft: Draft, spec: VmSpec, prune: bool = False, place_anew: bool = False) -> None:
    host, key = draft.host, key_of("vm", spec.name)
    earlier = draft.earlier(key)
    old = draft.find(Vm, spec.name) or (vm_of(earlier) if earlier else None)
    was_removed = earlier is not None and isinstance(earlier.record, Storage)
    for kind, items in (("slices", spec.slices), ("containers", spec.containers)):
        if len({item.name for item in items}) < len(items):
            raise BadInput(f"The VM '{spec.name}' names one of its {kind} twice. Give each its own name.")
    if old is not None and not prune and not was_removed:
        spec = _keeping_unnamed(old.spec, spec)
    domain = _checked_domain(host, spec, old)
    identity = domain.uuid if domain else old.uuid if old else _new_uuid(draft, spec.name)
    base = base_facts(spec, domain)
    request = make_request(spec, base)
    if spec.memory and host.topology.memory and spec.memory > host.topology.memory:
        sizes = format_size(spec.memory), format_size(host.topology.memory)
        raise DoesNotFit(f"The VM '{spec.name}' asks for {sizes[0]}, and the host has {sizes[1]}. Ask for less.")
    open_slices = _put_settled_slices(draft, spec, identity, base)
    grows = old is not None and any(key_of("slice", one.name) not in host.resources for one in spec.slices)
    anew = place_anew or (grows and not (domain and domain.running))
    claims = Claims(draft, key, identity)
    placer = Placer(draft, claims, request, _cards_of(draft, key, base), open_slices)
    placement = None if old is None or anew else _kept(host, claims, old, spec, request)
    if placement is not None:
        fit = placer.near(placement.nodes)
    elif base is not None and _keeps_pins(draft, spec, base):
        fit = placer.near(tuple(sorted(host.topology.nodes_of(base.all_cpus))))
    else:
        fit = placer.place()
        placement = fit.placement
    for wanted, option in zip(open_slices, fit.chosen, strict=True):
        draft.chosen_grants[wanted.name] = option.grant
        put_slice(draft, replace(wanted, card=option.card.name), key, uuid=identity)
    check_containers(draft, spec)
    draft.warnings += [
        f"The container '{container.name}' gets a copy of {volume.source}: what it writes stays in the VM."
        for container in spec.containers
        for volume in container.volumes
        if volume.is_path and not volume.read_only
    ]
    if not spec.existing:
        spec = firmware.settle(draft, _settled(draft, spec, old), old)
    spec = transport.settle(draft, spec, old, domain)
    vm = Vm(spec.name, spec, host.hypervisor.uri, identity, placement)
    if old is not None:
        vm = replace(vm, volumes=vm_files.inherited_volumes(spec, old.spec, old.volumes))
    draft.put(Resource(vm, _steps(draft, vm, earlier)))


def base_facts(spec: VmSpec, domain: Domain | None) -> Facts | None:
    """Someone else's domain, as its owner wrote it."""
    return facts.read(edit.without_settings(domain.xml)) if domain and spec.existing else None


def _variants(name: str) -> Iterator[str]:
    """A VM that was renamed, or whose disk another domain rests on, still has what came of its name."""
    return (f"{name}+{number}" if number else name for number in itertools.count())


def _new_uuid(draft: Draft, name: str) -> str:
    host = draft.host
    taken = {vm.uuid for vm in map(vm_of, host.resources.values()) if vm} | {
        one.uuid for one in host.hypervisor.domains
    }
    drawn = (str(uuid.uuid5(uuid.NAMESPACE_URL, f"vnpu:{host.layout.state}:{one}")) for one in _variants(name))
    return next(one for one in drawn if one not in taken)


def _folder(draft: Draft, name: str, earlier: Resource | None) -> Path:
    if earlier is not None:
        return Path(earlier.steps[0].args["folder"])
    folders = map(draft.host.layout.vm_folder, _variants(name))
    return next(folder for folder in folders if folder.name not in draft.host.vm_folders)


def _keeping_unnamed(old: VmSpec, new: VmSpec) -> VmSpec:
    slices = {wanted.name: wanted for wanted in (*old.slices, *new.slices)}
    containers = {container.name: container for container in (*old.containers, *new.containers)}
    return replace(new, slices=tuple(slices.values()), containers=tuple(containers.values()))


def _checked_domain(host: Host, spec: VmSpec, old: Vm | None) -> Domain | None:
    if old is not None and old.uri != host.hypervisor.uri:
        raise BadInput(f"The VM '{spec.name}' lives at {old.uri}. Pass that with -c.")
    if old is not None and spec.existing != old.spec.existing:
        fix = "Add `existing: true`." if old.spec.existing else "Remove `existing`."
        raise BadInput(f"vnpu {'did not create' if old.spec.existing else 'created'} the VM '{spec.name}'. {fix}")
    domain = host.hypervisor.domain(old.uuid if old else spec.name)
    if spec.existing and domain is None:
        raise NotFound(f"There is no domain '{spec.name}' at {host.hypervisor.uri}. See `vnpu list --all`.")
    if old is not None and domain is None and host.hypervisor.domain(spec.name):
        raise BadInput(f"libvirt has another domain '{spec.name}' now. Rename that with `virsh domrename`.")
    if domain is not None and old is None:
        if not spec.existing:
            raise BadInput(
                f"libvirt has a domain '{spec.name}' that vnpu did not create. Choose another name, or let vnpu "
                "edit it with `existing: true`."
            )
        if domain.is_transient:
            raise BadInput(f"The domain '{spec.name}' is transient, so an edit would not last. `virsh define` it.")
        if domain.facts[0].is_marked and not host.hypervisor.is_preview:
            raise BadInput(
                f"The domain '{spec.name}' carries the mark of another vnpu state folder. Use that --state-dir, or "
                "remove <vnpu:vm> from its metadata with `virsh edit`."
            )
    return domain


def _put_settled_slices(draft: Draft, spec: VmSpec, identity: str, base: Facts | None) -> list[SliceSpec]:
    """Returns the others, whose cards are chosen together with the VM's nodes."""
    cards = [settled_card(draft, wanted) for wanted in spec.slices]
    beside = {*(card.address for card in cards if card and card.address), *(base.hostdevs if base else ())}
    functions = draft.host.topology.functions
    beside |= {f.address for one in beside & set(functions) for f in draft.host.topology.companions_of(functions[one])}
    for wanted, card in zip(spec.slices, cards, strict=True):
        if card is not None:
            put_slice(draft, wanted, key_of("vm", spec.name), beside, identity)
    return [wanted for wanted, card in zip(spec.slices, cards, strict=True) if card is None]


def _cards_of(draft: Draft, key: str, base: Facts | None) -> list[Card]:
    held = [draft.card(granted.card) for granted in draft.slices_of(key)]
    held += cards_in(draft, base) if base else []
    return list({card.name: card for card in held if card}.values())


def _kept(host: Host, claims: Claims, old: Vm, spec: VmSpec, request: Request) -> Placement | None:
    """A VM stays where it is until what it asks for changes."""
    asked = [(one.memory, one.cpu_policy, one.tuning, one.pins == "keep") for one in (old.spec, spec)]
    if old.placement is None or asked[0] != asked[1] or len(old.placement.pins) != request.max_vcpus:
        return None
    return pools.resized(host.topology, claims, request, old.placement)


def _keeps_pins(draft: Draft, spec: VmSpec, base: Facts) -> bool:
    keeps = spec.pins == "keep" or (spec.pins == "auto" and base.is_placed)
    if keeps and (spec.cpu_policy != "shared" or spec.tuning != Tuning()):
        draft.warnings.append(
            f"The domain '{spec.name}' keeps its own pins and memory placement, so its cpu_policy and properties "
            "have no effect. To replace them, set `pins: replace`."
        )
    return keeps


def _settled(draft: Draft, spec: VmSpec, old: Vm | None) -> VmSpec:
    """With the choices made that it left open. Those that the guest has come to rely on stay as they are."""
    host = draft.host
    arch = spec.arch or host.topology.arch
    if arch not in ("x86_64", "aarch64"):
        raise NotReady(f"vnpu cannot make VMs on {arch}. Use an x86-64 or aarch64 host, or `existing: true`.")
    if arch == "aarch64" and (spec.max_vcpus or 0) > (spec.vcpus or 1):
        raise BadInput(f"QEMU cannot hot-plug vCPUs on aarch64. Leave `max_vcpus` out of the VM '{spec.name}'.")
    are_vnpus = [one.attachment.is_vnpu for one in draft.slices_of(key_of("vm", spec.name)) if not one.lent]
    # Behind an IOMMU the guest can use vfio-pci, which gives it the vNPU's interrupt. A real card would be slowed.
    iommu = spec.iommu and arch == "x86_64" and all(are_vnpus) and bool(are_vnpus or (old and old.spec.iommu))
    has_work = bool(any(are_vnpus) or spec.files or spec.containers or spec.cloud_init or (old and old.spec.agent))
    agent = spec.image is not None and (has_work if spec.agent is None else spec.agent)
    virt_type = spec.virt_type or ("kvm" if host.hypervisor.kvm and arch == host.topology.arch else "qemu")
    emulator = spec.emulator or (host.settings.emulator if arch == host.topology.arch else None)
    return replace(spec, arch=arch, iommu=iommu, agent=agent, virt_type=virt_type, emulator=emulator)


def _steps(draft: Draft, vm: Vm, earlier: Resource | None) -> tuple[Step, ...]:
    host, spec, domain = draft.host, vm.spec, {"uri": vm.uri, "uuid": vm.uuid}
    if spec.existing:
        return (Step("vm.edit", {**domain, "skeleton": None}),)
    path = _folder(draft, vm.name, earlier)
    folder = {"folder": str(path), "owner": list(host.hypervisor.qemu_user)}
    inner, copies = vm_files.guest_spec(spec, vm.volumes)
    plain = {key: value for key, value in to_plain(inner).items() if key != "former_origins"}
    order = {"copies": to_plain(copies), "spec": plain} if spec.agent else None
    # A change of transport packs the payload again, whose guest package may be older than that transport.
    needs = {"transport": VFIO_USER} if spec.transport == VFIO_USER else {}
    # Keys that have no value are left out, so that the steps of a VM from an earlier release stay as they are.
    size = {"size": spec.disk} | domain if spec.disk else {}
    is_inherited = earlier is not None and (
        earlier.key != key_of("vm", vm.name) or "inherited" in earlier.steps[0].args
    )
    inherited = {"inherited": True} if is_inherited else {}
    about = {"name": vm.name, "uuid": vm.uuid, "macs": vm_files.macs(spec, vm.uuid)}
    seed = {"seed": about | to_plain(spec.cloud_init)} if spec.cloud_init else {}
    return (
        Step("vm.disk", folder | size | inherited | {name: getattr(spec, name) for name in BOOT_FILES}),
        Step("vm.payload", folder | needs | seed | {"cargo": to_plain(vm_files.cargo(spec)) if spec.agent else None}),
        Step("vm.define", domain | inherited | {"skeleton": skeleton(spec, vm.uuid, path, host.hypervisor.relabels)}),
        Step("vm.start", domain | {"start": spec.start}),
        Step("vm.guest", domain | {"order": order, "folder": str(path)} | ({"cloud_init": True} if seed else {})),
    )


def check_containers(draft: Draft, spec: VmSpec) -> None:
    """The guest would refuse these too, but only after a boot."""
    held = {granted.name: granted for granted in draft.slices_of(key_of("vm", spec.name))}
    cut: dict[str, list[Grant]] = {name: [] for name in held}
    for container in spec.containers:
        if container.slice is None:
            continue
        parent = held.get(container.slice.parent or "")
        card = draft.card(parent.card) if parent else None
        if parent is None or card is None:
            raise BadInput(
                f"The container '{container.name}' is in a VM, so its slice needs `from:` with one of "
                f"the VM's slices: {', '.join(held) or 'it has none'}."
            )
        wanted = container.slice
        if card.offers and parent.grant.via == "passthrough":
            continue  # Only the guest's driver can say how it may be cut.
        if card.offers and wanted == SliceSpec(wanted.name, parent=parent.name):
            grant = replace(parent.grant, share=WHOLE)
        else:
            grant = draft.drivers[card.driver].carve(card, wanted, parent.grant.memory, "container/")[0]
        free = Free.left_of(parent.grant.memory, cut[parent.name])
        if not free.covers(grant):
            raise refusal(container.slice.name, grant, f"slice '{parent.name}'", free)
        cut[parent.name].append(grant)
