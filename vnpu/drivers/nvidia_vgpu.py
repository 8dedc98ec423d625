"""NVIDIA's vGPUs on newer stacks, which have no mdev: each VF is given a type, and stays on NVIDIA's driver."""

import contextlib
import re

from vnpu.drivers import device_nodes, nvml, vf_count
from vnpu.drivers.mechanism import CardRef, Mechanism, Probe
from vnpu.drivers.vendor_output import unreadable
from vnpu.linux import kernel, sysfs
from vnpu.types.errors import DoesNotFit, NotReady, VnpuError
from vnpu.types.host import Host
from vnpu.types.offer import Offer, Template
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Card, Slice
from vnpu.types.topology import PciFunction
from vnpu.types.units import WHOLE

_CURRENT, _CREATABLE = "nvidia/current_vgpu_type", "nvidia/creatable_vgpu_types"
_GIB = 1 << 30
# A name ends in its gigabytes and its class, as in L40S-12Q, T4-1B4 and A100-1-5CME. 0 stands for a half.
_SIZE_AND_CLASS = re.compile(r"-([0-9]+)([ABCQ])[A-Z0-9]*$")


def parse_creatable(listing: str) -> dict[int, str]:
    """A VF's nvidia/creatable_vgpu_types: a heading, then each type's id and name."""
    heading, *lines = [line for line in listing.splitlines() if line.strip()] or ["ID"]
    found = [re.fullmatch(r"\s*([0-9]+)\s*:\s*(\S.*?)\s*", line) for line in lines]
    if not heading.lstrip().startswith("ID") or not all(found):
        raise unreadable("cat nvidia/creatable_vgpu_types", listing)
    return {int(match[1]): match[2] for match in filter(None, found)}


def computes(name: str) -> bool:
    """The classes A and B have no CUDA."""
    match = _SIZE_AND_CLASS.search(name)
    return not match or match[2] in "CQ"


def _types(address: str, creatable: dict[int, str]) -> list[nvml.VgpuType]:
    """Without NVML only the names tell, and a GPU in use lists only the size that it has begun with."""
    with contextlib.suppress(NotReady):
        if supported := nvml.vgpu_types(address):
            return supported
    matches = {kind: _SIZE_AND_CLASS.search(name) for kind, name in creatable.items()}
    sizes = {kind: int(match[1]) * _GIB or _GIB // 2 for kind, match in matches.items() if match}
    return [nvml.VgpuType(kind, creatable[kind], size, max(sizes.values()) // size) for kind, size in sizes.items()]


class CreateVgpu(Step, action="nvidia.vgpu", summary="making its vGPU"):
    card: CardRef
    vf: str
    type: int

    def observe(self) -> None:
        if self._present_type():
            raise VnpuError(f"Someone else has just put a vGPU on {self.vf}. Try again.")

    def do(self) -> None:
        self.card.check()
        if not self.holds():
            folder = self.card.folder(self.vf)
            self.observe()
            if self.type not in parse_creatable(sysfs.text(folder / _CREATABLE)):
                raise DoesNotFit(f"The GPU cannot make vGPU type {self.type} now. Most take only one size at a time.")
            kernel.write(folder / _CURRENT, self.type)
            if not self.holds():
                raise VnpuError(f"NVIDIA's driver did not keep vGPU type {self.type} on {self.vf}. See `dmesg`.")
            kernel.settle(self.card.sysfs)

    def undo(self, _: None) -> None:
        if self.holds():
            device_nodes.check_unused(self.card.sysfs, self.vf)
            kernel.write(self.card.folder(self.vf) / _CURRENT, 0)

    def holds(self) -> bool:
        return not self.card.change() and self._present_type() == self.type

    def _present_type(self) -> int | None:
        return sysfs.number(self.card.folder(self.vf) / _CURRENT)


class NvidiaVgpu(Mechanism):
    via = "vgpu"
    enforced_by = "vendor driver"
    serves = ("vm",)

    def offer(self, probe: Probe, function: PciFunction) -> Offer | None:
        vfs = probe.vfs_of(function)
        if function.driver == "nvidia" and function.max_vfs and not vfs and vf_count.NVIDIA_SCRIPT.exists():
            raise NotReady(
                f"Its vGPU types show once it has VFs. Run `vnpu card-set {function.address} --vfs {function.max_vfs}`."
            )
        folders = {vf: probe.folder(vf) for vf in vfs if (probe.folder(vf) / _CREATABLE).exists()}
        if not folders:
            return None
        names: dict[int, str] = {}
        for folder in folders.values():
            names |= parse_creatable(sysfs.text(folder / _CREATABLE))
        templates = {}
        for kind in _types(function.address, names):
            share, details = max(WHOLE // max(kind.most, 1), 1), (("type", kind.id), ("vfs", len(vfs)))
            size = Template(kind.name.split()[-1], share, kind.memory, (("VFs", 1),), details=details, label=kind.name)
            templates[kind.id] = size._replace(available=None if kind.id in names else 0, computes=computes(kind.name))
        memory = max((size.memory for size in templates.values()), default=0)
        made = {vf: number for vf, folder in folders.items() if (number := sysfs.number(folder / _CURRENT))}
        instances = tuple(
            (vf, templates.get(number, Template(str(number), 1, uses=(("VFs", 1),)))) for vf, number in made.items()
        )
        return Offer(self.via, tuple(templates.values()), (("VFs", len(folders)),), instances, tuple(folders), memory)

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        return (vf_count.setup(host, card, granted.grant.details["vfs"]),)

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        return (CreateVgpu(CardRef.of(host, card), str(granted.grant.instance), granted.grant.details["type"]),)
