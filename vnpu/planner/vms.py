"""A VM's slices, its place, and the steps that make it. `domain_config` completes them once all is placed."""

import itertools
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vnpu.allocation import devices, pools
from vnpu.allocation.claims import Claims, host_memory_of
from vnpu.allocation.free import check_children
from vnpu.allocation.request import Request, make_request
from vnpu.allocation.vm_placement import Placer
from vnpu.libvirt.booting import SetUpGuest
from vnpu.libvirt.domxml import edit, facts
from vnpu.libvirt.domxml.skeleton import skeleton
from vnpu.libvirt.payload import PackPayload
from vnpu.libvirt.seed import Seed
from vnpu.libvirt.steps import DefineDomain, EditDomain, StartDomain, folder_of
from vnpu.libvirt.vm_folder import MakeDisk
from vnpu.planner import firmware, transport
from vnpu.planner._draft import Draft
from vnpu.planner.ownership import vm_of
from vnpu.planner.slices import put_slice, settled_card
from vnpu.types import vm_files
from vnpu.types.domain import Domain, Facts
from vnpu.types.errors import BadInput, DoesNotFit, NotFound, NotReady
from vnpu.types.host import Host
from vnpu.types.placement import Placement
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Card, Grant, Storage, Vm, key_of
from vnpu.types.spec import SliceSpec, Tuning, VmSpec
from vnpu.types.topology import NVIDIA
from vnpu.types.transports import VFIO_USER
from vnpu.types.units import WHOLE

BOOT_FILES = ("image", "kernel", "initrd")


def put_vm(draft: Draft, spec: VmSpec, prune: bool = False, place_anew: bool = False) -> None:
    host, key = draft.host, key_of("vm", spec.name)
    earlier = draft.earlier(key)
    old = draft.find(Vm, spec.name) or (vm_of(earlier) if earlier else None)
    was_removed = earlier is not None and isinstance(earlier.record, Storage)
    if old is not None and not prune and not was_removed:
        spec = _keeping_unnamed(old.spec, spec)
    domain = _checked_domain(host, spec, old)
    identity = domain.uuid if domain else old.uuid if old else _new_uuid(draft, spec.name)
    base = base_facts(spec, domain)
    request = make_request(spec, base)
    open_slices = _put_settled_slices(draft, spec, identity, base)
    grows = old is not None and any(key_of("slice", wanted.name) not in host.resources for wanted in spec.slices)
    anew = place_anew or (grows and not (domain and domain.running))
    claims = Claims(draft, key, identity)
    if request.tuning.page_size in (None, "small") and not any(cell.page_size for cell in request.cells):
        claims.check_memory(request.memory)
    placer = Placer(draft, claims, request, _cards_of(draft, key, base), open_slices, draft.notes)
    placement = None if old is None or anew else _kept(host, claims, old, spec, request)
    if placement is not None:
        fit = placer.near(placement.nodes)
    elif base is not None and _keeps_pins(draft, spec, base):
        fit = placer.near(tuple(sorted(host.topology.nodes_of(base.all_cpus))))
    else:
        fit = placer.place()
        placement = fit.placement
    beside = [option.card.address or "" for option in fit.chosen]
    for wanted, option in zip(open_slices, fit.chosen, strict=True):
        draft.chosen_grants[wanted.name] = option.grant
        put_slice(draft, replace(wanted, card=option.card.name), key, beside, identity)
    _check_cards(draft, spec)
    check_containers(draft, spec)
    draft.notes.warnings += [
        f"The container '{container.name}' gets a copy of {volume.source}: what it writes stays in the VM."
        for container in spec.containers
        for volume in container.volumes
        if volume.is_path and not volume.read_only
    ]
    if not spec.existing:
        spec = firmware.settle(draft, _settled(draft, spec, old), old)
    spec = transport.settle(draft, spec, old, domain)
    vm = Vm(spec.name, spec, host.hypervisor.uri, identity, placement)
    claims.check_memory(host_memory_of(vm))  # With `any` size of page, this is known only now.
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
        domain.uuid for domain in host.hypervisor.domains
    }
    drawn = (str(uuid.uuid5(uuid.NAMESPACE_URL, f"vnpu:{host.layout.state}:{variant}")) for variant in _variants(name))
    return next(uuid for uuid in drawn if uuid not in taken)


def _folder(draft: Draft, name: str, earlier: Resource | None) -> Path:
    if earlier is not None:
        return folder_of(earlier)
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
    beside |= {
        f.address for address in beside & set(functions) for f in draft.host.topology.companions_of(functions[address])
    }
    for wanted, card in zip(spec.slices, cards, strict=True):
        if card is not None:
            put_slice(draft, wanted, key_of("vm", spec.name), beside, identity)
    return [wanted for wanted, card in zip(spec.slices, cards, strict=True) if card is None]


def _check_cards(draft: Draft, spec: VmSpec) -> None:
    held = draft.slices_of(key_of("vm", spec.name))
    if spec.tuning.separate_cards and len({granted.card for granted in held}) < len(held):
        raise DoesNotFit(
            f"group_policy=isolate gives each slice of the VM '{spec.name}' a card to itself. Name no card."
        )
    own, functions = {at for granted in held for at in granted.attachment.functions}, draft.host.topology.functions
    switches = [at for at, function in functions.items() if function.is_nvswitch and at not in own]
    gpus = {at for at, function in functions.items() if function.vendor == NVIDIA and function.is_accelerator}
    if switches and gpus and gpus <= own:
        draft.notes.warnings.append(
            f"The VM '{spec.name}' has every GPU and lacks the NVSwitches {', '.join(switches)}. CUDA starts there "
            "only if Fabric Manager drives those: name each as a slice of the VM, unless another runs it for you."
        )


def _cards_of(draft: Draft, key: str, base: Facts | None) -> list[Card]:
    held = [draft.card(granted.card) for granted in draft.slices_of(key)]
    held += devices.cards_in(draft, base) if base else []
    return list({card.name: card for card in held if card}.values())


def _kept(host: Host, claims: Claims, old: Vm, spec: VmSpec, request: Request) -> Placement | None:
    """A VM stays where it is until what it asks for changes."""
    asked = [(vm.memory, vm.cpu_policy, vm.tuning, vm.pins == "keep") for vm in (old.spec, spec)]
    if old.placement is None or asked[0] != asked[1] or len(old.placement.pins) != request.max_vcpus:
        return None
    return pools.resized(host.topology, claims, request, old.placement)


def _keeps_pins(draft: Draft, spec: VmSpec, base: Facts) -> bool:
    keeps = spec.pins == "keep" or (spec.pins == "auto" and base.is_placed)
    if keeps and (spec.cpu_policy != "shared" or spec.tuning != Tuning()):
        draft.notes.warnings.append(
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
    are_vnpus = [granted.attachment.is_vnpu for granted in draft.slices_of(key_of("vm", spec.name)) if not granted.lent]
    # Behind an IOMMU the guest can use vfio-pci, which gives it the vNPU's interrupt. A real card would be slowed.
    iommu = spec.iommu and arch == "x86_64" and all(are_vnpus) and bool(are_vnpus or (old and old.spec.iommu))
    has_work = bool(any(are_vnpus) or spec.files or spec.containers or spec.cloud_init or (old and old.spec.agent))
    agent = spec.image is not None and (has_work if spec.agent is None else spec.agent)
    virt_type = spec.virt_type or ("kvm" if host.hypervisor.kvm and arch == host.topology.arch else "qemu")
    emulator = spec.emulator or (host.settings.emulator if arch == host.topology.arch else None)
    return replace(spec, arch=arch, iommu=iommu, agent=agent, virt_type=virt_type, emulator=emulator)


def _steps(draft: Draft, vm: Vm, earlier: Resource | None) -> tuple[Step, ...]:
    hypervisor, spec = draft.host.hypervisor, vm.spec
    if spec.existing:
        return (EditDomain(vm.uri, vm.uuid),)
    folder, owner = _folder(draft, vm.name, earlier), hypervisor.qemu_user
    disk = earlier and earlier.step(MakeDisk)
    inherited = earlier is not None and (earlier.key != key_of("vm", vm.name) or bool(disk and disk.inherited))
    seed = Seed(vm.name, vm.uuid, vm_files.macs(spec, vm.uuid), spec.cloud_init) if spec.cloud_init else None
    items = vm_files.items(spec) if spec.agent else None
    order = vm_files.guest_order(spec, vm.volumes) if spec.agent else None
    made = tuple(disk for disk in spec.disks if disk.size)
    text = skeleton(spec, vm.uuid, folder, hypervisor.relabels)
    return (
        MakeDisk(vm.uri, vm.uuid, folder, owner, spec.image, spec.kernel, spec.initrd, spec.disk, inherited, made),
        PackPayload(folder, owner, items, seed, spec.transport == VFIO_USER),
        DefineDomain(vm.uri, vm.uuid, skeleton=text, inherited=inherited),
        StartDomain(vm.uri, vm.uuid, spec.start, spec.autostart),
        SetUpGuest(vm.uri, vm.uuid, folder, order, seed is not None),
    )


def check_containers(draft: Draft, spec: VmSpec) -> None:
    """The guest would refuse these too, but only after a boot."""
    held = {granted.name: granted for granted in draft.slices_of(key_of("vm", spec.name))}
    cut: dict[str, dict[str, Grant]] = {name: {} for name in held}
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
            grant = draft.host.drivers[card.driver].carve(card, wanted, parent.grant.memory, "container/")[0]
        cut[parent.name][wanted.name] = grant
    for name, children in cut.items():
        check_children(f"slice '{name}'", held[name].grant.memory, children)
