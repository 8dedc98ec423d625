"""Huawei Ascend: the host's mode, and vNPUs for containers. Those for VMs are mdevs."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from vnpu.drivers import device_nodes, npu_smi
from vnpu.drivers.device_nodes import CdiTarget, Edits, ExposeNodes
from vnpu.drivers.mechanism import CardRef, Mechanism, Probe
from vnpu.drivers.npu_smi import Chip
from vnpu.drivers.vendor_output import Gauges
from vnpu.linux import tools
from vnpu.types.errors import DoesNotFit, NotReady, VnpuError
from vnpu.types.host import Host
from vnpu.types.offer import Offer, Template
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Card, Grant, Setup, Slice
from vnpu.types.topology import PciFunction, is_vfio
from vnpu.types.units import WHOLE

MODE_SETUP = "host-mode"
_FIRST_ID, _IDS_FOR_A_CHIP, _USABLE_FOR_INFERENCE = 100, 16, 8


def mode_setup(mode: str, automatic: bool = True) -> Resource:
    """A slice makes one for the mode that it found, so that `restore` can bring that back."""
    return Resource(Setup(MODE_SETUP, None, mode, automatic), (SetMode(mode),))


def template(name: str, uses: Mapping[str, int], capacity: Mapping[str, int]) -> Template:
    """Its share is its part of the AI cores of all the chips behind the function."""
    cores = [sum(count for key, count in table.items() if key.endswith("AICORE")) for table in (uses, capacity)]
    counted = tuple((key, count) for key, count in uses.items() if count and key in capacity)
    return Template(name, max(WHOLE * cores[0] // max(cores[1], cores[0], 1), 1), memory_of(uses), counted)


def memory_of(table: Mapping[str, int]) -> int:
    return sum(count for key, count in table.items() if key.endswith("Memory")) << 30


def described_uses(name: str, description: str) -> dict[str, int]:
    """From an mdev type's description, under npu-smi's names. A second chip's resources are its own."""
    chip = re.match(r"vnpu-(p[0-9]+_)", name)
    found = re.findall(r"^(\w+ num|memory size): *([0-9]+)", description, re.MULTILINE)
    names = {key: "Memory" if key == "memory size" else key.split()[0].upper() for key, _ in found}
    return {f"{chip[1] if chip else ''}{names[key]}": int(count) for key, count in found}


def in_vm_mode(probe: Probe, function: PciFunction, offer: Offer) -> Offer | None:
    if function.driver is None or not tools.find("npu-smi"):
        return offer if offer.templates else None
    if probe.once(npu_smi.mode) != "vm":
        return Offer(offer.via, obstacle="Ascend cards are in container mode. For VMs, run `vnpu host-mode vm`.")
    if not offer.templates:
        fix = f"Run `vnpu card-set {function.address} --vfs COUNT`." if function.max_vfs else "Load its mdev driver."
        return Offer(offer.via, obstacle=f"The card shows no mdev types. {fix}")
    marked = (size._replace(details=(*size.details, ("needs_mode", True))) for size in offer.templates)
    return offer._replace(templates=tuple(marked))


def _chips(found: list[Chip], address: str) -> list[Chip]:
    own = [chip for chip in found if chip.address == address]
    if not own:
        raise NotReady(f"`npu-smi info` does not show the card {address}. Check its driver.")
    return own


class SetMode(Step, action="ascend.mode", summary="setting it"):
    mode: str

    def observe(self) -> str:
        return npu_smi.mode()

    def holds(self) -> bool:
        return npu_smi.mode() == self.mode

    def do(self) -> None:
        if not self.holds():
            npu_smi.change("vnpu-mode", "-d", npu_smi.MODES[self.mode])

    def undo(self, found: str) -> None:
        if found != self.mode:
            SetMode(found).do()


class CreateVnpu(Step, action="ascend.vnpu", summary="making its vNPU"):
    card: CardRef
    place: int  # Of its chip, among the card's.
    template: str
    id: int

    def observe(self) -> None:
        self.card.check()
        if self.id in npu_smi.usage(*self._chip()).vnpus:
            raise VnpuError(f"Someone else has just made the vNPU {self.id}. Try again.")

    def do(self) -> None:
        self.card.check()
        if not self.holds():
            npu, chip = self._chip()
            npu_smi.change("create-vnpu", "-i", npu, "-c", chip, "-f", self.template, "-v", self.id)
            if not self.holds():
                raise VnpuError(f"npu-smi says that it made the vNPU {self.id}, and does not list it.")

    def undo(self, _: None) -> None:
        if self.holds():
            npu, chip = self._chip()
            if self.id in npu_smi.usage(npu, chip).busy:
                raise VnpuError(f"A container is still using the vNPU {self.id}. Stop it first.")
            npu_smi.change("destroy-vnpu", "-i", npu, "-c", chip, "-v", self.id)

    def holds(self) -> bool:
        if self.card.change() or npu_smi.mode() != "container":
            return False
        return bool(npu_smi.usage(*self._chip()).vnpus.get(self.id) == self.template)

    def _chip(self) -> tuple[int, int]:
        """npu-smi's ids for the chip now. They can differ after a reboot, where the address cannot."""
        chip = _chips(npu_smi.chips(), str(self.card))[self.place]
        return chip.npu, chip.chip


class ExposeVnpu(ExposeNodes, action="ascend.cdi", summary=ExposeNodes.summary):
    id: int

    def edits(self) -> Edits:
        """Inside its container a vNPU must have a whole chip's name."""
        return device_nodes.ascend_edits({f"/dev/davinci{self.id}": str(device_nodes.DEV / f"vdavinci{self.id}")})


def _own_chips(probe: Probe, function: PciFunction) -> list[Chip]:
    is_driven = function.driver and not is_vfio(function.driver) and probe.folder(function.address).exists()
    chips = probe.once(npu_smi.chips) if function.is_ascend and is_driven and tools.find("npu-smi") else []
    return [chip for chip in chips if chip.address == function.address]


class AscendVnpu(Mechanism):
    via = "vnpu"
    enforced_by = "vendor driver"
    serves = ("container",)

    def offer(self, probe: Probe, function: PciFunction) -> Offer | None:
        if not function.is_ascend or function.driver is None:
            return None
        if not tools.find("npu-smi"):
            raise NotReady("npu-smi is not installed. Install Huawei's driver package.")
        if probe.once(npu_smi.mode) != "container":
            raise NotReady("Ascend cards are in VM mode. For containers, run `vnpu host-mode container`.")
        chips = _chips(probe.once(npu_smi.chips), function.address)
        usages = [npu_smi.usage(chip.npu, chip.chip) for chip in chips]
        prefixes = [f"p{place}_" if place else "" for place in range(len(chips))]
        pairs = zip(prefixes, usages, strict=True)
        capacity = {prefix + key: total for prefix, usage in pairs for key, total in usage.total.items()}
        templates: list[Template] = []
        instances = []
        for place, (chip, usage, prefix) in enumerate(zip(chips, usages, prefixes, strict=True)):
            first = _FIRST_ID + _IDS_FOR_A_CHIP * device_nodes.ascend_id(chip)
            ids = range(first, first + (_USABLE_FOR_INFERENCE if chip.name.startswith("310") else _IDS_FOR_A_CHIP))
            # Always asked of the card: chips of one name have different tables.
            table = npu_smi.parse_templates(probe.once(npu_smi.run, "info", "-t", "template-info", "-i", chip.npu))
            sizes = {
                name: template(prefix + name, {prefix + key: count for key, count in uses.items()}, capacity)._replace(
                    details=(("place", place), ("template", name), ("ids", list(ids)))
                )
                for name, uses in table.items()
            }
            templates += sizes.values()
            instances += [(str(number), sizes.get(name, Template(name, WHOLE))) for number, name in usage.vnpus.items()]
        return Offer(self.via, tuple(templates), tuple(capacity.items()), tuple(instances), memory=memory_of(capacity))

    def pick_instance(
        self, host: Host, offer: Offer, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        """npu-smi does not say which id it gave, so one is chosen for it."""
        taken = {*dict(offer.instances), *(sibling.instance for sibling in siblings)}
        details = dict(grant.details)
        free = [number for number in details.pop("ids") if str(number) not in taken]
        if not free:
            raise DoesNotFit(f"The chip has used all of its vNPU ids, so '{name}' does not fit. Delete a slice.")
        return replace(grant, instance=str(free[0]), details=details)

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        return (mode_setup("container"),)

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        ref, details, number = CardRef.of(host, card), granted.grant.details, int(str(granted.grant.instance))
        create = CreateVnpu(ref, details["place"], details["template"], number)
        return create, ExposeVnpu(ref, CdiTarget.of(host, granted), number)

    def links(self, probe: Probe, function: PciFunction) -> tuple[str, ...]:
        if not (own := {chip.device for chip in _own_chips(probe, function)}):
            return ()
        addresses = {chip.device: chip.address for chip in probe.once(npu_smi.chips)}
        pairs = npu_smi.parse_links(probe.once(npu_smi.run, "info", "-t", "topo"))
        return tuple(sorted({addresses[far] for near, far in pairs if near in own and far in addresses}))

    def health_problem(self, probe: Probe, function: PciFunction) -> str | None:
        """A chip goes on working through a warning or an alarm."""
        is_critical = any(chip.health == "Critical" for chip in _own_chips(probe, function))
        return "npu-smi calls its health critical. See `npu-smi info -t health`." if is_critical else None

    def gauges(self, probe: Probe, function: PciFunction) -> Gauges | None:
        return next((chip.gauges for chip in reversed(_own_chips(probe, function))), None)
