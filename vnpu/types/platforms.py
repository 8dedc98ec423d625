"""The drivers' APIs at which a shim can share a real device. The build runs this file by itself."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Platform(NamedTuple):
    libraries: tuple[str, ...]  # By the names that programs load them by. The first that is installed is probed.
    sources: tuple[str, ...] = ()  # In shims/, beside the core and the platform's own file.
    visible_devices: str | None = None  # The variable that leaves a program only its card's device.
    folders: tuple[str, ...] = ()  # Where its libraries may be, if ldconfig does not know them.
    is_of_driver: bool = False  # They must match the kernel's driver, so no program brings its own.
    is_layer: bool = False  # Its loader calls the shim, so no library needs a front.

    @property
    def sonames(self) -> set[str]:
        """A wheel that brings a library may have taken the version off its name."""
        return {name for library in self.libraries for name in (library, library.rstrip(".0123456789"))}


PLATFORMS = {
    "opencl": Platform(("libOpenCL.so.1",), is_layer=True),
    "cuda": Platform(
        ("libcuda.so.1", "libnvidia-ml.so.1"),
        ("streams", "cuda_streams", "gpu_memory"),
        "CUDA_VISIBLE_DEVICES",
        is_of_driver=True,
    ),
    "ascend": Platform(
        ("libruntime.so", "libacl_rt_impl.so"),
        ("streams",),
        "ASCEND_RT_VISIBLE_DEVICES",
        ("/usr/local/Ascend/cann/lib64", "/usr/local/Ascend/*/latest/lib64"),
    ),
    "hip": Platform(
        ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"),
        ("streams", "gpu_memory"),
        "ROCR_VISIBLE_DEVICES",
        ("/opt/rocm/lib",),
    ),
    "level-zero": Platform(("libze_loader.so.1",), (), "ZE_AFFINITY_MASK"),
    "cudla": Platform(("libcudla.so.1",), ("streams", "cuda_streams"), None, ("/usr/local/cuda/lib64",)),
    "vpi": Platform(
        ("libnvvpi.so.4", "libnvvpi.so.3", "libnvvpi.so.2"), ("streams",), None, ("/opt/nvidia/vpi*/lib64",)
    ),
}


def shim_name(platform: str) -> str:
    return f"libvnpu-{platform}.so"


@dataclass(frozen=True)
class PlatformDevice:
    """One device of a platform. All but the first two fields are what its driver said when the card was made."""

    platform: str
    index: int
    model: str = ""
    memory: int = 0
    address: str | None = None
    selector: str = ""
    libraries: dict[str, str] = field(default_factory=dict)  # The host's, by name.

    def __str__(self) -> str:
        return f"{self.platform}:{self.index}"
