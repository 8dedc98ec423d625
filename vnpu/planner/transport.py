"""Choosing how a VM's vNPUs reach its guest."""

from dataclasses import replace

from vnpu.model.domain import Domain
from vnpu.model.errors import BadInput, NotReady, VnpuError
from vnpu.model.records import Slice, Vm, key_of
from vnpu.model.spec import VmSpec
from vnpu.model.transports import IVSHMEM, VFIO_USER
from vnpu.planner.draft import Draft
from vnpu.planner.slices import set_transport


def settle(draft: Draft, spec: VmSpec, old: Vm | None, domain: Domain | None) -> VmSpec:
    """A VM keeps the transport that it began with, unless its spec names another: its guest may know no other."""
    own = [one for one in draft.slices_of(key_of("vm", spec.name)) if one.attachment.is_vnpu and not one.lent]
    had = old and (old.spec.transport or IVSHMEM)
    if spec.transport is None and (old is not None or (own and _is_better(draft, spec))):
        spec = replace(spec, transport=old.spec.transport if old else VFIO_USER)
    elif spec.transport == VFIO_USER and (old is None or (had, old.spec.emulator) != (VFIO_USER, spec.emulator)):
        _check_vfio_user(draft, spec.name, _emulator(draft, spec, domain if spec.existing else None))
    transport = spec.transport or IVSHMEM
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
    if named == VFIO_USER:
        _check_vfio_user(draft, domain.name, domain.facts[-1].emulator_path)
    set_transport(draft, granted, named or (vm and vm.spec.transport) or IVSHMEM)


def _is_better(draft: Draft, spec: VmSpec) -> bool:
    """Only where vnpu installs the guest's side, since an image may have one that is older than vfio-user."""
    hypervisor = draft.host.hypervisor
    if not spec.agent or hypervisor.confinement or spec.current_memory:
        return False
    emulator = _emulator(draft, spec, None)
    return emulator is not None and hypervisor.has_vfio_user(emulator)


def _emulator(draft: Draft, spec: VmSpec, domain: Domain | None) -> str | None:
    named = spec.emulator or (domain.facts[0].emulator_path if domain and domain.facts else None)
    return named or draft.host.hypervisor.default_emulator(spec.arch or draft.host.topology.arch)


def _check_vfio_user(draft: Draft, name: str, emulator: str | None) -> None:
    hypervisor = draft.host.hypervisor
    if hypervisor.confinement:
        draft.warnings.append(
            f"libvirt confines QEMU with {hypervisor.confinement}, and does not grant it a vfio-user socket. "
            f"The VM '{name}' needs the rule that `vnpu doctor` gives."
        )
    if emulator is not None and not hypervisor.has_vfio_user(emulator):
        problem = (
            f"The VM '{name}' has the emulator {emulator}, which lacks vfio-user. Use ivshmem, or QEMU 10.1.1 or "
            "later: `vnpu private-qemu` unpacks one, for a VM's `emulator`."
        )
        if not hypervisor.is_preview:
            raise NotReady(problem)
        draft.warnings.append(problem)
