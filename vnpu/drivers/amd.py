"""AMD Instinct's compute partitions, for containers. A GPU is cut into equal parts, all at once."""

import errno
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from vnpu.drivers import device_nodes
from vnpu.drivers.device_nodes import CdiTarget, Edits, ExposeNodes
from vnpu.drivers.mechanism import CardRef, Mechanism, Probe
from vnpu.drivers.vendor_output import Gauges
from vnpu.linux import kernel, kfd, sysfs
from vnpu.types.errors import DoesNotFit, NotReady
from vnpu.types.host import Host
from vnpu.types.offer import Offer, Template
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Card, Grant, Setup, Slice
from vnpu.types.topology import PciFunction
from vnpu.types.units import WHOLE

_MODE, _UNDIVIDED = "current_compute_partition", "SPX"
_PARTS = {"DPX": 2, "TPX": 3, "QPX": 4}  # CPX has one for each die.
_CAUSES = {
    errno.EBUSY: "a program is computing; on older kernels, on any of the host's GPUs",
    errno.EINVAL: "its memory partition mode (NPS) does not allow that",
}


class SetPartitioning(Step, action="amd.mode", summary="setting its compute partitions"):
    card: CardRef
    mode: str

    def observe(self) -> str:
        return sysfs.text(self.card.folder() / _MODE)

    def do(self) -> None:
        self.card.check()
        if not self.holds():
            device_nodes.check_unused(self.card.sysfs, str(self.card))
            try:
                kernel.write(self.card.folder() / _MODE, self.mode)
            except OSError as error:
                cause = _CAUSES.get(error.errno or 0, error.strerror)
                raise NotReady(f"amdgpu cannot put {self.card} into {self.mode}: {cause}. See `dmesg`.") from error
            kernel.settle(self.card.sysfs)

    def undo(self, found: str) -> None:
        if self.holds() and found:
            SetPartitioning(self.card, found).do()

    def holds(self) -> bool:
        return not self.card.change() and self.observe() == self.mode


class ExposePartition(ExposeNodes, action="amd.cdi", summary=ExposeNodes.summary):
    mode: str
    number: int

    def edits(self) -> Edits:
        """None in another mode, where that number is a part of another size."""
        found = kfd.partitions(self.card.folder()) if SetPartitioning(self.card, self.mode).holds() else []
        return device_nodes.amd_edits(found[self.number].nodes if self.number < len(found) else ())


class AmdPartition(Mechanism):
    via = "partition"
    enforced_by = "card"
    serves = ("container",)

    def offer(self, probe: Probe, function: PciFunction) -> Offer | None:
        """A GPU that is divided already is used as it is."""
        folder = probe.folder(function.address)
        if function.driver != "amdgpu" or not (now := sysfs.text(folder / _MODE)):
            return None
        if not (found := kfd.partitions(folder)):
            raise NotReady("KFD lists no compute node for it. See what `dmesg` says of kfd.")
        available = re.findall(r"[A-Z]PX", sysfs.text(folder / "available_compute_partition"))
        parts = {mode: _PARTS.get(mode, found[0].dies) for mode in available if mode != _UNDIVIDED}
        memory = sysfs.number(folder / "mem_info_vram_total") or 0
        templates = tuple(
            Template(mode, WHOLE // count, memory // count, details=(("parts", count),))
            for mode, count in (parts if now == _UNDIVIDED else {now: len(found)}).items()
        )
        return Offer(self.via, templates, memory=memory) if templates else None

    def pick_instance(
        self, host: Host, offer: Offer, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        if others := {sibling.template for sibling in siblings} - {grant.template}:
            raise DoesNotFit(
                f"The slice '{name}' needs the mode {grant.template}, and its card's others need {others.pop()}. "
                "A GPU is cut into equal parts, so ask the same of it for each."
            )
        free = set(map(str, range(grant.details["parts"]))) - {sibling.instance for sibling in siblings}
        return replace(grant, instance=min(free, key=int))

    def exists(self, offer: Offer, grant: Grant) -> bool:
        return [size.name for size in offer.templates] == [grant.template]

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        mode = str(granted.grant.template)
        step = SetPartitioning(CardRef.of(host, card), mode)
        return (Resource(Setup(f"partitions-{card.address}", card.name, mode), (step,)),)

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        place = str(granted.grant.template), int(str(granted.grant.instance))
        return (ExposePartition(CardRef.of(host, card), CdiTarget.of(host, granted), *place),)

    def links(self, probe: Probe, function: PciFunction) -> tuple[str, ...]:
        """The GPUs of one XGMI hive."""
        gpus = [at for at, other in probe.topology.functions.items() if other.driver == "amdgpu"]
        hives = {at: sysfs.number(probe.folder(at) / "xgmi_hive_info/xgmi_hive_id") for at in gpus}
        own = hives.pop(function.address, None)
        return tuple(at for at, hive in hives.items() if own and hive == own)

    def gauges(self, probe: Probe, function: PciFunction) -> Gauges | None:
        folder = probe.folder(function.address)

        def sensor(pattern: str, unit: int) -> float | None:
            readings = filter(None, map(sysfs.number, sorted(folder.glob(f"hwmon/*/{pattern}"))))
            return next((reading / unit for reading in readings), None)

        if function.driver != "amdgpu":
            return None
        files = ("gpu_busy_percent", "mem_info_vram_used", "mem_info_vram_total")
        load, used, total = (sysfs.number(folder / name) for name in files)
        return Gauges(load, used, total, sensor("temp*_input", 1000), sensor("power1_[ai][vn]*", 1_000_000))
