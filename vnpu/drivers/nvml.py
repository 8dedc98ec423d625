"""NVIDIA's management library. Each function asks one GPU, so that one which is lost does not hide the others."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from vnpu.drivers.vendor_output import Gauges, question
from vnpu.linux import threads
from vnpu.types.errors import NotReady
from vnpu.types.units import MIB

T = TypeVar("T")
P = ParamSpec("P")
_TIMEOUT = 120
_MOST_INSTANCES = 64


class Profile(NamedTuple):
    """A size of MIG instance."""

    name: str
    id: int
    compute_slices: int
    most: int
    memory: int
    starts: tuple[int, ...]  # The memory slices where it can begin, and how many it takes.
    width: int
    video: tuple[int, int, int]  # Its decoders, encoders and JPEG decoders.


class Instance(NamedTuple):
    profile: int
    start: int
    id: int


class VgpuType(NamedTuple):
    id: int
    name: str
    memory: int
    most: int


def _of_gpu(ask: Callable[Concatenate[Any, Any, P], T]) -> Callable[Concatenate[str, P], T]:
    """The caller gives a PCI address. NVML is closed again each time, since it keeps every GPU's node open."""

    def by_address(address: str, /, *arguments: P.args, **options: P.kwargs) -> T:
        return _call(
            address, lambda nvml: ask(nvml, nvml.nvmlDeviceGetHandleByPciBusId(address), *arguments, **options)
        )

    functools.update_wrapper(by_address, ask)
    return by_address


def _call(address: str, ask: Callable[[Any], T]) -> T:
    import pynvml

    def work() -> T:
        pynvml.nvmlInit()
        try:
            return ask(pynvml)
        finally:
            pynvml.nvmlShutdown()

    try:
        return threads.within(_TIMEOUT, work, f"NVIDIA's driver has not answered for {address}. See `dmesg`.")
    except pynvml.NVMLError as error:
        raise NotReady(f"NVIDIA's driver says of {address}: {error}. See `nvidia-smi -i {address}`.") from error


@question
def is_installed() -> bool:
    import pynvml

    try:
        return _call("any GPU", lambda _: True)
    except NotReady as error:
        return not isinstance(error.__cause__, pynvml.NVMLError_LibraryNotFound)


@question
def failure(address: str) -> str | None:
    """In NVML's words, why the GPU can do no more work."""

    def ask(nvml: Any) -> str | None:
        try:
            nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByPciBusId(address), nvml.nvmlMemory_v2)
        except (nvml.NVMLError_GpuIsLost, nvml.NVMLError_ResetRequired, nvml.NVMLError_Unknown) as error:
            return str(error)
        return None

    return _call(address, ask)


def _optional(nvml: Any, ask: Callable[..., Any], *arguments: object) -> Any:
    """None for what this GPU, or this version of its driver, does not have."""
    with contextlib.suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_InvalidArgument, nvml.NVMLError_NotFound):
        return ask(*arguments)


def _listed(kind: Any, ask: Callable[..., Any], *arguments: object) -> list[Any]:
    items, count = (kind * _MOST_INSTANCES)(), ctypes.c_uint(_MOST_INSTANCES)
    ask(*arguments, items, ctypes.byref(count))
    return list(items[: count.value])


@question
@_of_gpu
def memory(nvml: Any, gpu: Any) -> int:
    return int(nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2).total)


@question
@_of_gpu
def gauges(nvml: Any, gpu: Any) -> Gauges:
    """With MIG on, a GPU has no utilization."""
    sizes = nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2)
    load = _optional(nvml, nvml.nvmlDeviceGetUtilizationRates, gpu)
    temperature = _optional(nvml, nvml.nvmlDeviceGetTemperature, gpu, nvml.NVML_TEMPERATURE_GPU)
    milliwatts = _optional(nvml, nvml.nvmlDeviceGetPowerUsage, gpu)
    return Gauges(load and load.gpu, sizes.used, sizes.total, temperature, milliwatts and milliwatts / 1000)


@question
@_of_gpu
def linked(nvml: Any, gpu: Any, *others: str) -> tuple[str, ...]:
    """Those that it reaches by NVLink, directly or through a switch."""
    found = []
    for address in others:
        with contextlib.suppress(nvml.NVMLError):
            other = nvml.nvmlDeviceGetHandleByPciBusId(address)
            if nvml.nvmlDeviceGetP2PStatus(gpu, other, nvml.NVML_P2P_CAPS_INDEX_NVLINK) == nvml.NVML_P2P_STATUS_OK:
                found.append(address)
    return tuple(found)


@question
@_of_gpu
def mig_mode(nvml: Any, gpu: Any) -> bool | None:
    """None if it has no MIG."""
    modes = _optional(nvml, nvml.nvmlDeviceGetMigMode, gpu)
    return bool(modes[0] == nvml.NVML_DEVICE_MIG_ENABLE) if modes else None


@_of_gpu
def enable_mig(nvml: Any, gpu: Any) -> None:
    if status := nvml.nvmlDeviceSetMigMode(gpu, nvml.NVML_DEVICE_MIG_ENABLE):
        raise nvml.NVMLError(status)


def _profiles(nvml: Any, gpu: Any) -> list[Any]:
    numbers = range(nvml.NVML_GPU_INSTANCE_PROFILE_COUNT)
    found = (_optional(nvml, nvml.nvmlDeviceGetGpuInstanceProfileInfo, gpu, number) for number in numbers)
    return sorted(filter(None, found), key=lambda info: (info.sliceCount, info.memorySizeMB))


@question
@_of_gpu
def profiles(nvml: Any, gpu: Any) -> list[Profile]:
    found = []
    for info in _profiles(nvml, gpu):
        places = _listed(
            nvml.c_nvmlGpuInstancePlacement_t, nvml.nvmlDeviceGetGpuInstancePossiblePlacements, gpu, info.id
        )
        sizes = info.sliceCount, info.instanceCount, info.memorySizeMB * MIB
        where = tuple(place.start for place in places), places[0].size if places else 0
        video = info.decoderCount, info.encoderCount, info.jpegCount
        found.append(Profile(info.name.removeprefix("MIG "), info.id, *sizes, *where, video))
    return found


def _instances(nvml: Any, gpu: Any) -> dict[tuple[int, int], Any]:
    return {
        (info.id, nvml.nvmlGpuInstanceGetInfo(instance).placement.start): instance
        for info in _profiles(nvml, gpu)
        for instance in _listed(nvml.c_nvmlGpuInstance_t, nvml.nvmlDeviceGetGpuInstances, gpu, info.id)
    }


@question
@_of_gpu
def instances(nvml: Any, gpu: Any) -> list[Instance]:
    return [Instance(*place, nvml.nvmlGpuInstanceGetInfo(made).id) for place, made in _instances(nvml, gpu).items()]


def _compute_instances(nvml: Any, instance: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Each profile that can be cut from a GPU instance, with those that have been."""
    ask, shared = nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo, nvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    for number in range(nvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT):
        if info := _optional(nvml, ask, instance, number, shared):
            yield (
                info,
                _listed(nvml.c_nvmlComputeInstance_t, nvml.nvmlGpuInstanceGetComputeInstances, instance, info.id),
            )


@_of_gpu
def create(nvml: Any, gpu: Any, profile: int, place: range) -> None:
    """A GPU instance with one compute instance that fills it, or whichever of the two is missing."""
    placement = nvml.c_nvmlGpuInstancePlacement_t(place.start, len(place))
    instance = _instances(nvml, gpu).get((profile, place.start))
    instance = instance or nvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, profile, ctypes.byref(placement))
    found = list(_compute_instances(nvml, instance))
    if not any(made for _, made in found):
        largest = max((info for info, _ in found), key=lambda info: (info.sliceCount, info.multiprocessorCount))
        nvml.nvmlGpuInstanceCreateComputeInstance(instance, largest.id)


@_of_gpu
def destroy(nvml: Any, gpu: Any, profile: int, start: int) -> None:
    instance = _instances(nvml, gpu)[profile, start]
    for _, made in _compute_instances(nvml, instance):
        for compute_instance in made:
            nvml.nvmlComputeInstanceDestroy(compute_instance)
    nvml.nvmlGpuInstanceDestroy(instance)


@question
@_of_gpu
def mig_devices(nvml: Any, gpu: Any) -> list[str]:
    """Each one's profile, and its UUID for CUDA_VISIBLE_DEVICES."""
    numbers = range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu))
    found = filter(None, (_optional(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, number) for number in numbers))
    return [f"{nvml.nvmlDeviceGetName(device).split()[-1]} {nvml.nvmlDeviceGetUUID(device)}" for device in found]


@question
@_of_gpu
def forbids_compute(nvml: Any, gpu: Any) -> bool:
    return bool(_optional(nvml, nvml.nvmlDeviceGetComputeMode, gpu) == nvml.NVML_COMPUTEMODE_PROHIBITED)


@question
@_of_gpu
def vgpu_types(nvml: Any, gpu: Any) -> list[VgpuType]:
    """All that it supports, whatever it has room for now."""
    found = []
    for kind in _optional(nvml, nvml.nvmlDeviceGetSupportedVgpus, gpu) or ():
        name, size = nvml.nvmlVgpuTypeGetName(kind), nvml.nvmlVgpuTypeGetFramebufferSize(kind)
        found.append(VgpuType(kind, name, size, nvml.nvmlVgpuTypeGetMaxInstances(gpu, kind)))
    return found
