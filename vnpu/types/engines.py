"""What an emulated card can compute on: ONNX Runtime's execution providers, and what each needs."""

from dataclasses import field, replace
from typing import NamedTuple

from vnpu.types.errors import BadInput
from vnpu.types.frozen import frozen
from vnpu.types.platforms import PlatformDevice


class Provider(NamedTuple):
    name: str
    package: str
    levels_on_cpu: tuple[int, ...] = ()  # Empty if it needs a device. Work on a device is level 1.
    runs_on_device: bool = True
    memory_option: str | None = None  # The provider's own limit on the device's memory.
    tensor_home: str | None = None  # ONNX Runtime's name for that memory, if tensors can stay there.
    caps_device_memory: bool = False  # For a whole slice, and not only for each of its models.
    copies_to_load: int = 0  # Of the weights, at least, where it would abort if it lacked the memory for them.


PROVIDERS = {
    "cpu": Provider("CPUExecutionProvider", "onnxruntime", (1, 2, 3), runs_on_device=False),
    # It fuses a graph into one operator, so there is nowhere to stop for level 2.
    "openvino": Provider("OpenVINOExecutionProvider", "onnxruntime-openvino", (1, 3), copies_to_load=3),
    "cuda": Provider("CUDAExecutionProvider", "onnxruntime-gpu", (), True, "gpu_mem_limit", "cuda", True),
    "cann": Provider("CANNExecutionProvider", "onnxruntime-cann", memory_option="npu_mem_limit", tensor_home="cann"),
    "migraphx": Provider("MIGraphXExecutionProvider", "onnxruntime-migraphx", memory_option="migraphx_mem_limit"),
}


@frozen
class Engine:
    name: str = "cpu"
    device: str | None = None  # The PCI address of the physical card beneath.
    path: str | None = None  # A folder with another build of ONNX Runtime.
    options: dict[str, str] = field(default_factory=dict)
    preemption_level: int | None = None  # None is the highest that it can do.
    memory_cap: bool = True  # False accepts an engine that cannot hold a slice to its memory.

    @property
    def provider(self) -> Provider:
        return PROVIDERS[self.name]

    @property
    def levels(self) -> tuple[int, ...]:
        return (1,) if self.device else self.provider.levels_on_cpu

    @property
    def level(self) -> int:
        return self.preemption_level or self.levels[-1]

    @property
    def caps_memory(self) -> bool:
        return self.device is None or self.provider.caps_device_memory

    def check(self) -> None:
        if self.device and not self.provider.runs_on_device:
            raise BadInput(f"The {self.name} engine has no use for a device. Choose another engine, or leave it out.")
        if not self.levels:
            raise BadInput(f"The {self.name} engine needs a `device`: the PCI address of a card in `vnpu card-list`.")
        if self.level not in self.levels:
            raise BadInput(
                f"The {self.name} engine cannot preempt at level {self.level}{' on a device' * bool(self.device)}. "
                f"Choose {' or '.join(map(str, self.levels))}."
            )
        if self.memory_cap and not self.caps_memory:
            raise BadInput(
                f"The {self.name} engine cannot hold a slice to its memory on a device, so one tenant could take "
                "another's. If you trust them all, give the engine `memory_cap: false`, or --no-memory-cap."
            )
        if self.provider.memory_option in self.options:
            raise BadInput(f"vnpu sets {self.provider.memory_option} to each slice's memory. Leave that option out.")


@frozen
class CardSettings:
    """What a card's supervisor is told."""

    cgroup_prefix: str
    cpus: tuple[int, ...] = ()
    policy: str = "fixed"
    max_instances: int = 64
    sandbox: bool = True
    engine: Engine = field(default_factory=Engine)
    device_nodes: dict[str, str] = field(default_factory=dict)  # Host paths, by their place in the sandbox.
    device_files: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    hold_programs: bool = True
    platform: PlatformDevice | None = (
        None  # Then programs compute for themselves, through a shim, and it has no engine.
    )

    @property
    def holds_programs(self) -> bool:
        """Only a card that computes on CPUs has any to lose to a program."""
        return self.hold_programs and self.device is None and self.platform is None

    @property
    def device(self) -> str | None:
        return self.platform.address if self.platform else self.engine.device

    @property
    def engine_name(self) -> str:
        return self.platform.platform if self.platform else self.engine.name

    @property
    def level(self) -> int:
        return 1 if self.platform else self.engine.level

    @property
    def fixed_at_start(self) -> object:
        """What a running worker cannot change."""
        return len(self.cpus), self.sandbox, replace(self.engine, preemption_level=None)
