"""NVIDIA's vGPUs on newer stacks, which have no mdev: each VF is given a type, and stays on NVIDIA's driver."""

import contextlib
import re

from vnpu.drivers import device_nodes, nvml, vf_count
from vnpu.drivers.mechanism import CardRef, Mechanism, Probe
from vnpu.drivers.vendor_output import unknown_layout
from vnpu.linux import kernel, sysfs
from vnpu.types.errors import DoesNotFit, NotReady, VnpuError
from vnpu.types.host import Host
from vnpu.types.offer import Offer, Template
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Card, Slice
from vnpu.types.topology import PciFunction
from vnpu.types.units import WHOLE, round_up

_CURRENT, _CREATABLE = "nvidia/current_vgpu_type", "nvidia/creatable_vgpu_types"
_GIB = 1 << 30


def parse_creatable(listing: str) -> dict[int, str]:
    """A VF's nvidia/creatable_vgpu_types: a heading, then each type's id and name."""
    heading, *lines = [line for line in listing.splitlines() if line.strip()] or ["ID"]
    found = [re.fullmatch(r"\s*([0-9]+)\s*:\s*(\S.*?)\s*", line) for line in lines]
    if not heading.lstrip().startswith("ID") or not all(found):
        raise unknown_layout("cat nvidia/creatable_vgpu_types", listing)
    return {int(match[1]): match[2] for match in filter(None, found)}


def _frame_buffer(name: str) -> int:
    """A type's name ends in its gigabytes and its licence class, as in L40S-12Q. 0 stands for a half."""
    match = re.search(r"-([0-9]+)[A-Z][0-9]*$", name)
    return (int(match[1]) * _GIB or _GIB // 2) if match else 0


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
        usable = 0
        with contextlib.suppress(NotReady):
            usable = nvml.memory(function.address)
        # A GPU in use lists only the size that it has begun with, and NVML leaves out what ECC takes.
        memory = max(*map(_frame_buffer, names.values()), round_up(usable, 4 * _GIB), 1)
        templates = {}
        for kind, name in names.items():
            part, details = _frame_buffer(name), (("type", kind), ("vfs", len(vfs)))
            share = max(WHOLE * part // memory, 1)
            templates[kind] = Template(name.split()[-1], share, part, (("VFs", 1),), details=details)
        made = {vf: number for vf, folder in folders.items() if (number := sysfs.number(folder / _CURRENT))}
        instances = tuple(
            (vf, templates.get(number, Template(str(number), 1, uses=(("VFs", 1),)))) for vf, number in made.items()
        )
        return Offer(self.via, tuple(templates.values()), (("VFs", len(folders)),), instances, tuple(folders), memory)

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        return (vf_count.setup(host, card, granted.grant.details["vfs"]),)

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        return (CreateVgpu(CardRef.of(host, card), str(granted.grant.instance), granted.grant.details["type"]),)
