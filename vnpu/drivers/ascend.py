"""Huawei Ascend: the host's mode, and vNPUs for containers. Those for VMs are mdevs."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vnpu.drivers import device_nodes, npu_smi
from vnpu.drivers.device_nodes import CdiTarget, Edits, ExposeNodes
from vnpu.drivers.mechanism import CardRef, Mechanism, Probe
from vnpu.drivers.npu_smi import Chip
from vnpu.drivers.vendor_output import Gauges
from vnpu.types.errors import DoesNotFit, NotReady, VnpuError
from vnpu.types.host import Host
from vnpu.types.offer import Offer, Template, Video
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Card, Grant, Setup, Slice
from vnpu.types.topology import PciFunction, is_vfio
from vnpu.types.units import WHOLE

MODE_SETUP = "host-mode"
# npu-smi makes a vNPU whatever is left of these. A chip's memory is less than its templates add up to.
_UNCHECKED = ("Memory", "PNGD")
_WHOLE_CHIP = "chip"
_FIRST_ID, _IDS_FOR_A_CHIP, _USABLE_FOR_INFERENCE = 100, 16, 8


def mode_setup(mode: str, automatic: bool = True) -> Resource:
    """A slice makes one for the mode that it found, so that `restore` can bring that back."""
    return Resource(Setup(MODE_SETUP, None, mode, automatic), (SetMode(mode),))


def template(name: str, uses: Mapping[str, float], capacity: Mapping[str, int]) -> Template:
    """Its share is its part of the AI cores of all the chips behind the function."""

    def total(table: Mapping[str, float], resource: str) -> int:
        return int(sum(count for key, count in table.items() if key.endswith(resource)))

    cores, counted = total(uses, "AICORE"), tuple((key, int(uses[key])) for key in capacity if uses.get(key, 0) >= 1)
    share = max(WHOLE * cores // max(total(capacity, "AICORE"), cores, 1), 1)
    says_video = any(key.endswith("VDEC") for key in uses)
    video = Video(total(uses, "VDEC"), total(uses, "VENC"), total(uses, "JPEGD")) if says_video else None
    return Template(name, share, total(uses, "Memory") << 30, counted, video=video)


def checked(totals: Mapping[str, int]) -> dict[str, int]:
    return {key: total for key, total in totals.items() if not key.endswith(_UNCHECKED)}


def memory_of(templates: Iterable[Template]) -> int:
    """The card's, counted as its templates count theirs. Their shares have been rounded down."""
    return max((round(size.memory * WHOLE / (size.share + 0.5) / (1 << 30)) << 30 for size in templates), default=0)


def described_uses(name: str, description: str) -> dict[str, int]:
    """From an mdev type's description, under npu-smi's names. A second chip's resources are its own."""
    chip = re.match(r"vnpu-(p[0-9]+_)", name)
    found = re.findall(r"^(\w+ num|memory size): *([0-9]+)", description, re.MULTILINE)
    names = {key: "Memory" if key == "memory size" else key.split()[0].upper() for key, _ in found}
    return {f"{chip[1] if chip else ''}{names[key]}": int(count) for key, count in found}


def in_vm_mode(probe: Probe, function: PciFunction, offer: Offer) -> Offer | None:
    if function.driver is None or not npu_smi.is_installed():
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


def _chip_at(address: str, place: int) -> Chip:
    """npu-smi's ids for a card can differ after a reboot, where its address cannot."""
    for chip in _chips(npu_smi.chips(), address):
        if chip.place == place:
            return chip
    raise NotReady(f"`npu-smi info` does not show chip {place} of the card {address}. See `dmesg`.")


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
    place: int  # Its chip's id within the card.
    template: str
    id: int

    def observe(self) -> None:
        self.card.check()
        if self.id in npu_smi.usage(self._chip()).vnpus:
            raise VnpuError(f"Someone else has just made the vNPU {self.id}. Try again.")

    def do(self) -> None:
        self.card.check()
        if not self.holds():
            chip = self._chip()
            npu_smi.change("create-vnpu", "-i", chip.npu, "-c", chip.chip, "-f", self.template, "-v", self.id)
            if not self.holds():
                raise VnpuError(f"npu-smi says that it made the vNPU {self.id}, and does not list it.")

    def undo(self, _: None) -> None:
        if self.holds():
            chip = self._chip()
            if self.id in npu_smi.usage(chip).busy:
                raise VnpuError(f"A container is still using the vNPU {self.id}. Stop it first.")
            npu_smi.change("destroy-vnpu", "-i", chip.npu, "-c", chip.chip, "-v", self.id)

    def holds(self) -> bool:
        if self.card.change() or npu_smi.mode() != "container":
            return False
        return bool(npu_smi.usage(self._chip()).vnpus.get(self.id) == self.template)

    def _chip(self) -> Chip:
        return _chip_at(str(self.card), self.place)


class ExposeVnpu(ExposeNodes, action="ascend.cdi", summary=ExposeNodes.summary):
    id: int

    def edits(self) -> Edits:
        """Inside its container a vNPU must have a whole chip's name."""
        return device_nodes.ascend_edits({f"/dev/davinci{self.id}": str(device_nodes.DEV / f"vdavinci{self.id}")})


class ExposeChip(ExposeNodes, action="ascend.chip", summary=ExposeNodes.summary):
    place: int

    def edits(self) -> Edits:
        node = f"davinci{device_nodes.ascend_id(_chip_at(str(self.card), self.place))}"
        return device_nodes.ascend_edits({f"/dev/{node}": str(device_nodes.DEV / node)})


def _own_chips(probe: Probe, function: PciFunction) -> list[Chip]:
    is_driven = function.driver and not is_vfio(function.driver) and probe.folder(function.address).exists()
    chips = probe.once(npu_smi.chips) if function.is_ascend and is_driven and npu_smi.is_installed() else []
    return [chip for chip in chips if chip.address == function.address]


def _prefix(place: int) -> str:
    return f"p{place}_" if place else ""


class AscendVnpu(Mechanism):
    via = "vnpu"
    enforced_by = "vendor driver"
    serves = ("container",)

    def offer(self, probe: Probe, function: PciFunction) -> Offer | None:
        if not function.is_ascend or function.driver is None:
            return None
        if not npu_smi.is_installed():
            raise NotReady("npu-smi is not installed. Install Huawei's driver package.")
        if probe.once(npu_smi.mode) != "container":
            raise NotReady("Ascend cards are in VM mode. For containers, run `vnpu host-mode container`.")
        chips, usages, errors = _chips(probe.once(npu_smi.chips), function.address), {}, []
        for chip in chips:
            try:
                usages[chip] = npu_smi.usage(chip)
            except NotReady as error:  # The card's other chip may be well.
                errors.append(error)
        if not usages:
            raise errors[0]
        # A chip that does not answer still counts, so that shares mean the same when it is back.
        like, places = next(iter(usages.values())), range(max(chip.place for chip in chips) + 1)
        whole = {_prefix(place) + key: total for place in places for key, total in checked(like.total).items()}
        templates: list[Template] = []
        instances = []
        for chip, usage in usages.items():
            sizes = self._sizes(probe, chip, usage, whole)
            if len(places) == 1:
                del sizes[_WHOLE_CHIP]  # That is the whole card.
            is_well = chip.health != "Critical"
            templates += [size if is_well else size._replace(available=0) for size in sizes.values()]
            unknown = Template("unknown", WHOLE // len(places), uses=((f"{_prefix(chip.place)}AICORE", WHOLE),))
            instances += [(str(number), sizes.get(name, unknown)) for number, name in usage.vnpus.items()]
        return Offer(self.via, tuple(templates), tuple(whole.items()), tuple(instances), memory=memory_of(templates))

    def _sizes(self, probe: Probe, chip: Chip, usage: npu_smi.Usage, capacity: dict[str, int]) -> dict[str, Template]:
        """Always asked of the card: chips of one name have different tables."""
        table = npu_smi.parse_templates(probe.once(npu_smi.info, "-t", "template-info", "-i", chip.npu))
        first, prefix = _FIRST_ID + _IDS_FOR_A_CHIP * probe.once(device_nodes.ascend_id, chip), _prefix(chip.place)
        ids = list(range(first, first + (_USABLE_FOR_INFERENCE if chip.name.startswith("310") else _IDS_FOR_A_CHIP)))
        sizes = {}
        for name, uses in {**table, _WHOLE_CHIP: dict[str, float](usage.total)}.items():
            size = template(prefix + name, {prefix + key: count for key, count in uses.items()}, capacity)
            details = (("place", chip.place), ("template", name), ("ids", ids))
            sizes[name] = size._replace(details=details, label=name if prefix else None)
        return sizes

    def exists(self, offer: Offer, grant: Grant) -> bool:
        is_chip = grant.details["template"] == _WHOLE_CHIP
        return grant.template in [size.name for size in offer.templates] if is_chip else super().exists(offer, grant)

    def pick_instance(
        self, host: Host, offer: Offer, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        """npu-smi does not say which id it gave, so one is chosen for it."""
        taken = {*dict(offer.instances), *(sibling.instance for sibling in siblings)}
        details = dict(grant.details)
        free = [number for number in details.pop("ids") if str(number) not in taken]
        if details["template"] == _WHOLE_CHIP:
            return replace(grant, instance=grant.template, details=details)
        if not free:
            raise DoesNotFit(f"The chip has used all of its vNPU ids, so '{name}' does not fit. Delete a slice.")
        return replace(grant, instance=str(free[0]), details=details)

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        return (mode_setup("container"),)

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        ref, target, details = CardRef.of(host, card), CdiTarget.of(host, granted), granted.grant.details
        if details["template"] == _WHOLE_CHIP:
            return (ExposeChip(ref, target, details["place"]),)
        number = int(str(granted.grant.instance))
        return CreateVnpu(ref, details["place"], details["template"], number), ExposeVnpu(ref, target, number)

    def links(self, probe: Probe, function: PciFunction) -> tuple[str, ...]:
        if not _own_chips(probe, function):
            return ()
        pairs, addresses = npu_smi.parse_links(probe.once(npu_smi.info, "-t", "topo")), {}
        for chip in probe.once(npu_smi.chips):
            with contextlib.suppress(NotReady):
                addresses[probe.once(device_nodes.ascend_id, chip)] = chip.address
        linked = {addresses[far] for near, far in pairs if addresses.get(near) == function.address and far in addresses}
        return tuple(sorted(linked - {function.address}))

    def health_problem(self, probe: Probe, function: PciFunction) -> str | None:
        """A chip goes on working through a warning or an alarm, and a card through the loss of one of two chips."""
        is_critical = {chip.health for chip in _own_chips(probe, function)} == {"Critical"}
        return "npu-smi calls its health critical. See `npu-smi info -t health`." if is_critical else None

    def obstacle_to_containers(self, probe: Probe, function: PciFunction) -> str | None:
        sick = [chip.chip for chip in _own_chips(probe, function) if chip.health == "Critical"]
        return f"npu-smi calls the health of its chip {sick[0]} critical. Ask for the other." if sick else None

    def gauges(self, probe: Probe, function: PciFunction) -> Gauges | None:
        """Two chips have their memory together, the mean of their loads, and the higher temperature."""
        chips = [chip.gauges for chip in _own_chips(probe, function)]
        ways: tuple[Callable[[list[Any]], Any], ...] = (lambda loads: sum(loads) / len(loads), sum, sum, max, sum)
        columns = ([value for value in column if value is not None] for column in zip(*chips, strict=True))
        return Gauges(*(way(values) if values else None for way, values in zip(ways, columns))) if chips else None  # noqa: B905
