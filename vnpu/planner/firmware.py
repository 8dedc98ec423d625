"""What a VM that vnpu creates needs of its firmware."""

from dataclasses import replace

from vnpu.planner._draft import Draft
from vnpu.types.errors import BadInput
from vnpu.types.records import Vm, key_of
from vnpu.types.spec import VmSpec

# For a domain without ACPI, an older libvirt passes QEMU an option that it has since removed.
_FIRST_LIBVIRT_WITHOUT_NO_ACPI, _FIRST_QEMU_WITHOUT_NO_ACPI = (9, 2, 0), (9, 0, 0)


def settle(draft: Draft, spec: VmSpec, old: Vm | None) -> VmSpec:
    """The spec's `arch`, `agent` and `emulator` must have been settled."""
    if not spec.has_acpi and (old is None or old.spec.has_acpi or old.spec.emulator != spec.emulator):
        _check_runs_without_acpi(draft, spec)
    if spec.secure_boot is not None:
        _check_secure_boot(draft, spec, old)
        return replace(spec, without_secure_boot=spec.is_efi and not spec.secure_boot)
    if old and old.spec.is_efi and spec.is_efi:  # Its variables were made at its first start, with or without keys.
        return replace(spec, without_secure_boot=old.spec.without_secure_boot)
    # Secure Boot refuses a kernel that no shim vouches for, and locks Linux down, so that no agent can map a BAR.
    return replace(spec, without_secure_boot=spec.is_efi and bool(spec.kernel or spec.agent))


def _check_secure_boot(draft: Draft, spec: VmSpec, old: Vm | None) -> None:
    has_vnpu = any(granted.attachment.is_vnpu for granted in draft.slices_of(key_of("vm", spec.name)))
    if spec.secure_boot and (spec.kernel or has_vnpu):
        raise BadInput(
            f"Secure Boot would keep the VM '{spec.name}' from booting a `kernel` of its own, or from driving a vNPU. "
            "Leave out one or the other."
        )
    if old and old.spec.is_efi and spec.is_efi and old.spec.without_secure_boot == spec.secure_boot:
        raise BadInput(
            f"The UEFI variables of the VM '{spec.name}' were made {'without' if spec.secure_boot else 'with'} "
            "Secure Boot. Keep that, or give the new VM another name."
        )


def _check_runs_without_acpi(draft: Draft, spec: VmSpec) -> None:
    hypervisor = draft.host.hypervisor
    if hypervisor.version is None or hypervisor.version >= _FIRST_LIBVIRT_WITHOUT_NO_ACPI:
        return
    emulator = hypervisor.emulators.get(spec.emulator or str(spec.arch))
    if emulator is None or emulator.version < _FIRST_QEMU_WITHOUT_NO_ACPI:
        return
    problem = (
        f"The VM '{spec.name}' boots an ARM kernel without ACPI, which libvirt before 9.2 cannot ask of "
        f"{emulator.path}. Set `firmware: efi`, or use a QEMU older than 9.0."
    )
    draft.refuse(problem)
