"""Asking KVM itself."""

import ctypes
import fcntl
import os
import struct
from contextlib import ExitStack

# From <linux/kvm.h>.
_CREATE_VM, _CREATE_VCPU, _GET_ONE_REG = 0xAE01, 0xAE41, 0x4010AEAB
_ARM_VCPU_INIT, _ARM_PREFERRED_TARGET, _VCPU_INIT_SIZE = 0x4020AEAE, 0x8020AEAF, 32
_ID_AA64MMFR2_EL1, _FWB_SHIFT = 0x6030_0000_0013_C03A, 40
_SMALLEST_ARM_ADDRESS = 32  # Bits. Not every ARM CPU has the default of 40.


def try_vm() -> None:
    """Raises OSError unless this user can make a VM. Another hypervisor can hold the CPU's extension."""
    with ExitStack() as descriptors:
        _new_vcpu(descriptors)


def lacks_s2fwb() -> bool:
    """Without FEAT_S2FWB, an ARM guest's uncached view of a window is not coherent with the host's cached one.

    The kernel hides that feature from programs, and shows it to a vCPU. False also where KVM cannot be asked.
    """
    if os.uname().machine != "aarch64":
        return False
    value = ctypes.c_uint64()
    try:
        with ExitStack() as descriptors:
            vm, vcpu = _new_vcpu(descriptors)
            fcntl.ioctl(vcpu, _ARM_VCPU_INIT, fcntl.ioctl(vm, _ARM_PREFERRED_TARGET, bytes(_VCPU_INIT_SIZE)))
            fcntl.ioctl(vcpu, _GET_ONE_REG, struct.pack("QQ", _ID_AA64MMFR2_EL1, ctypes.addressof(value)))
    except OSError:
        return False
    return not value.value >> _FWB_SHIFT & 0xF


def _new_vcpu(descriptors: ExitStack) -> tuple[int, int]:
    def kept(descriptor: int) -> int:
        descriptors.callback(os.close, descriptor)
        return descriptor

    kvm = kept(os.open("/dev/kvm", os.O_RDWR))
    vm = kept(fcntl.ioctl(kvm, _CREATE_VM, _SMALLEST_ARM_ADDRESS * (os.uname().machine == "aarch64")))
    return vm, kept(fcntl.ioctl(vm, _CREATE_VCPU, 0))
