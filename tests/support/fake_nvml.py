"""A stand-in for libnvidia-ml, beneath NVIDIA's own bindings. Its statuses are those that nvml.h documents."""

import ctypes
import functools

import pynvml
from pynvml import NVML_ERROR_GPU_IS_LOST as LOST
from pynvml import NVML_ERROR_NOT_FOUND as NOT_FOUND
from pynvml import NVML_ERROR_NOT_SUPPORTED as NOT_SUPPORTED

MIB = 1 << 20
# An H100 of 80 GB, as nvidia-smi lists it. By NVML's constant: name, id, compute slices, most, MiB, places and width.
PROFILES = {
    pynvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE: ("1g.10gb", 19, 1, 7, 9984, range(7), 1),
    pynvml.NVML_GPU_INSTANCE_PROFILE_2_SLICE: ("2g.20gb", 14, 2, 3, 20096, (0, 2, 4), 2),
    pynvml.NVML_GPU_INSTANCE_PROFILE_3_SLICE: ("3g.40gb", 9, 3, 2, 40448, (0, 4), 4),
    pynvml.NVML_GPU_INSTANCE_PROFILE_4_SLICE: ("4g.40gb", 5, 4, 1, 40448, (0,), 4),
    pynvml.NVML_GPU_INSTANCE_PROFILE_7_SLICE: ("7g.80gb", 0, 7, 1, 81152, (0,), 8),
}
VGPU_TYPES = {10: ("H100-20A", 20), 11: ("H100-20C", 20), 12: ("H100-40C", 40), 13: ("H100-80C", 80)}
BY_ID = {profile[1]: profile for profile in PROFILES.values()}
COMPUTE_SLICES = (1, 2, 3, 4, 7)  # By NVML's constant, which is also the profile's id.
GPU, PEER = 100, 101  # Handles. That of an instance is one more than its first memory slice.


def number(handle):
    return ctypes.cast(handle, ctypes.c_void_p).value


def put(reference, handle):
    ctypes.cast(reference, ctypes.POINTER(ctypes.c_void_p))[0] = handle


def fill(reference, **fields):
    for name, value in fields.items():
        setattr(reference._obj, name, value)


def listed(items, count, values):
    for place, value in enumerate(values):
        items[place] = ctypes.cast(value, type(items[0])) if isinstance(value, int) else value
    fill(count, value=len(values))


class Nvml:
    def __init__(self, address, mig):
        self.handles, self.mig, self.opened, self.changes = {address: GPU}, mig, 0, []
        self.instances, self.compute_instances = {}, {}  # Their profiles' ids, by first memory slice.
        self.lost, self.busy, self.compute_mode = set(), set(), pynvml.NVML_COMPUTEMODE_DEFAULT
        self.is_older_than_library = False  # The kernel's module, after an upgrade.

    def __getattr__(self, name):
        function = getattr(type(self), name.removeprefix("nvml"))

        def call(*arguments):
            return function(self, *arguments) or pynvml.NVML_SUCCESS

        return functools.wraps(function)(call)

    def InitWithFlags(self, _):
        if self.is_older_than_library:
            return pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
        self.opened += 1
        return None

    def Shutdown(self):
        self.opened -= 1

    def DeviceGetHandleByPciBusId_v2(self, address, handle):
        if (at := address.value.decode()) in self.lost or at not in self.handles:
            return LOST if at in self.lost else NOT_FOUND
        return put(handle, self.handles[at])

    def DeviceGetP2PStatus(self, _gpu, _other, index, status):
        fill(status, value=pynvml.NVML_P2P_STATUS_OK if index == pynvml.NVML_P2P_CAPS_INDEX_NVLINK else 5)

    def DeviceGetMemoryInfo_v2(self, _, memory):
        fill(memory, total=81559 * MIB, used=100 * MIB)

    def DeviceGetUtilizationRates(self, _, rates):
        return NOT_SUPPORTED if self.mig else fill(rates, gpu=12)

    def DeviceGetTemperature(self, _gpu, _sensor, degrees):
        fill(degrees, value=41)

    def DeviceGetPowerUsage(self, _, milliwatts):
        fill(milliwatts, value=70250)

    def DeviceGetComputeMode(self, _, mode):
        fill(mode, value=self.compute_mode)

    def DeviceGetSupportedVgpus(self, _, count, types):
        if types is None:
            fill(count, value=len(VGPU_TYPES))
            return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
        types[:] = list(VGPU_TYPES)
        return None

    def VgpuTypeGetName(self, kind, name, _):
        name.value = f"NVIDIA {VGPU_TYPES[kind][0]}".encode()

    def VgpuTypeGetFramebufferSize(self, kind, size):
        fill(size, value=int(VGPU_TYPES[kind][1] * (1 << 30)))

    def VgpuTypeGetMaxInstances(self, _, kind, count):
        fill(count, value=int(80 // VGPU_TYPES[kind][1]))

    def DeviceGetMigMode(self, _gpu, current, _pending):
        return NOT_SUPPORTED if self.mig is None else fill(current, value=self.mig)

    def DeviceSetMigMode(self, _gpu, mode, _status):
        self.mig = bool(mode)
        self.changes.append("mode")

    def DeviceGetGpuInstanceProfileInfoV(self, _, constant, info):
        if not self.mig or constant not in PROFILES:
            return NOT_SUPPORTED
        name, profile, slices, most, memory, *_ = PROFILES[constant]
        sizes = {"sliceCount": slices, "instanceCount": most, "memorySizeMB": memory}
        sizes |= {"decoderCount": slices, "jpegCount": slices}
        return fill(info, name=f"MIG {name}".encode(), id=profile, **sizes)

    def DeviceGetGpuInstancePossiblePlacements_v2(self, _, profile, places, count):
        *_, starts, width = BY_ID[profile]
        listed(places, count, [pynvml.c_nvmlGpuInstancePlacement_t(start, width) for start in starts])

    def DeviceGetGpuInstances(self, gpu, profile, handles, count):
        own = self.instances if number(gpu) == GPU else {}
        listed(handles, count, [start + 1 for start, made in own.items() if made == profile])

    def GpuInstanceGetInfo(self, handle, info):
        start = number(handle) - 1
        place = pynvml.c_nvmlGpuInstancePlacement_t(start, BY_ID[self.instances[start]][-1])
        fill(info, id=start + 1, profileId=self.instances[start], placement=place)

    def DeviceCreateGpuInstanceWithPlacement(self, _, profile, place, handle):
        start, width, (*_, starts, wanted) = place._obj.start, place._obj.size, BY_ID[profile]
        if start not in starts or width != wanted:
            return pynvml.NVML_ERROR_INVALID_ARGUMENT
        if any(start < other + BY_ID[made][-1] and other < start + width for other, made in self.instances.items()):
            return pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES
        self.instances[start] = profile
        self.changes.append("create")
        return put(handle, start + 1)

    def GpuInstanceDestroy(self, handle):
        if number(handle) - 1 in self.compute_instances:
            return pynvml.NVML_ERROR_IN_USE
        del self.instances[number(handle) - 1]
        return self.changes.append("destroy")

    def GpuInstanceGetComputeInstanceProfileInfoV(self, handle, constant, _engine, info):
        fits = (
            constant < len(COMPUTE_SLICES) and COMPUTE_SLICES[constant] <= BY_ID[self.instances[number(handle) - 1]][2]
        )
        return fill(info, id=constant, sliceCount=COMPUTE_SLICES[constant]) if fits else NOT_SUPPORTED

    def GpuInstanceGetComputeInstances(self, handle, profile, handles, count):
        listed(handles, count, [number(handle)] * (self.compute_instances.get(number(handle) - 1) == profile))

    def GpuInstanceCreateComputeInstance(self, handle, profile, _):
        self.compute_instances[number(handle) - 1] = profile

    def ComputeInstanceDestroy(self, handle):
        if number(handle) - 1 in self.busy:
            return pynvml.NVML_ERROR_IN_USE
        del self.compute_instances[number(handle) - 1]
        return None

    def DeviceGetMaxMigDeviceCount(self, _, count):
        fill(count, value=7)

    def DeviceGetMigDeviceHandleByIndex(self, _, index, handle):
        starts = sorted(self.compute_instances)
        return put(handle, starts[index.value] + 1) if index.value < len(starts) else NOT_FOUND

    def DeviceGetName(self, handle, name, _):
        name.value = f"NVIDIA H100 80GB HBM3 MIG {BY_ID[self.instances[number(handle) - 1]][0]}".encode()

    def DeviceGetUUID(self, handle, uuid, _):
        uuid.value = f"MIG-{number(handle):08}".encode()
