"""Choosing how a VM's vNPUs reach its guest."""

from dataclasses import replace

from vnpu.planner._draft import Draft
from vnpu.planner.slices import set_transport
from vnpu.types.domain import Domain
from vnpu.types.errors import BadInput, VnpuError
from vnpu.types.host import Emulator
from vnpu.types.records import Slice, Vm, key_of
from vnpu.types.spec import VmSpec
from vnpu.types.transports import IVSHMEM, VFIO_USER


def settle(draft: Draft, spec: VmSpec, old: Vm | None, domain: Domain | None) -> VmSpec:
    """A VM keeps the transport that it began with, unless its spec names another: its guest may know no other."""
    held = draft.slices_of(key_of("vm", spec.name))
    own = [granted for granted in held if granted.attachment.is_vnpu and not granted.lent]
    had = old and (old.spec.transport or IVSHMEM)
    if spec.transport is None and (old is not None or (own and _is_better(draft, spec))):
        spec = replace(spec, transport=old.spec.transport if old else VFIO_USER)
    transport, theirs = spec.transport or IVSHMEM, domain if spec.existing else None
    grows = any(key_of("slice", granted.name) not in draft.host.resources for granted in own)
    if (own or transport == VFIO_USER) and (not old or grows or (had, old.spec.emulator) != (transport, spec.emulator)):
        _check(draft, spec.name, transport, _emulator(draft, spec, theirs))
    if own:
        _check_coherence(draft, spec.name, theirs.facts[0].is_emulated if theirs else spec.virt_type == "qemu")
    if had not in (None, transport) and domain is not None and domain.running and not draft.host.hypervisor.is_preview:
        raise VnpuError(f"The VM '{spec.name}' is running, so its transport cannot change. Shut it down first.")
    for granted in own:
        if granted.attachment.kind != transport:
            set_transport(draft, granted, transport)
    return spec


def settle_lent(draft: Draft, granted: Slice, vm: Vm | None, domain: Domain, named: str | None) -> None:
    if not granted.attachment.is_vnpu:
        if named:
            raise BadInput(f"The slice '{granted.name}' is of a real card, which has no transport. Leave it out.")
        return
    transport = named or (vm and vm.spec.transport) or IVSHMEM
    _check(draft, domain.name, transport, draft.host.hypervisor.emulators.get(domain.facts[-1].emulator_path or ""))
    _check_coherence(draft, domain.name, domain.facts[-1].is_emulated)
    set_transport(draft, granted, transport)


def _is_better(draft: Draft, spec: VmSpec) -> bool:
    """Given a choice, only where vnpu installs the guest's side: an image may have one older than vfio-user."""
    hypervisor, emulator = draft.host.hypervisor, _emulator(draft, spec, None)
    if emulator is None or not emulator.has_vfio_user:
        return False
    return emulator.lacks_ivshmem or bool(spec.agent and not hypervisor.confinement and not spec.current_memory)


def _emulator(draft: Draft, spec: VmSpec, domain: Domain | None) -> Emulator | None:
    named = spec.emulator or (domain.facts[0].emulator_path if domain and domain.facts else None)
    return draft.host.hypervisor.emulators.get(named or spec.arch or draft.host.topology.arch)


def _check(draft: Draft, name: str, transport: str, emulator: Emulator | None) -> None:
    if emulator is not None and transport == VFIO_USER and not emulator.has_vfio_user:
        draft.refuse(
            f"The VM '{name}' has the emulator {emulator.path}, which lacks vfio-user. Use ivshmem, or QEMU 10.1.1 or "
            "later: `vnpu private-qemu` unpacks one, for a VM's `emulator`.",
        )
    if emulator is not None and transport == IVSHMEM and emulator.lacks_ivshmem:
        draft.refuse(
            f"The VM '{name}' has the emulator {emulator.path}, which lacks ivshmem-doorbell. Use vfio-user, "
            "which needs QEMU 10.1.1 or later, or give the slice to a container.",
        )


def _check_coherence(draft: Draft, name: str, is_emulated: bool) -> None:
    if not is_emulated and draft.host.hypervisor.lacks_s2fwb:
        draft.refuse(
            f"This host's CPU lacks FEAT_S2FWB, so under KVM the VM '{name}' would read stale data from a vNPU. "
            "Give the slice to a container, or emulate the VM with `virt_type: qemu`. Real cards are not affected.",
        )
