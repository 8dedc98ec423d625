"""Huawei Ascend: the host's mode, and vNPUs for containers. Those for VMs are mdevs."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from vnpu.drivers import device_nodes
from vnpu.drivers.device_nodes import Edits
from vnpu.drivers.mechanism import Mechanism, Survey, change_of_card, check_card, on_card
from vnpu.host import npu_smi, tools
from vnpu.host.npu_smi import Chip
from vnpu.model.errors import DoesNotFit, NotReady, VnpuError
from vnpu.model.host import Host
from vnpu.model.offer import Offer, Template
from vnpu.model.plan import Action, Args, Resource, Step
from vnpu.model.records import Card, Grant, Setup, Slice
from vnpu.model.topology import PciFunction
from vnpu.model.units import WHOLE

MODE_SETUP = "host-mode"
_FIRST_ID, _IDS_FOR_A_CHIP, _USABLE_FOR_INFERENCE = 100, 16, 8


def mode_setup(mode: str, automatic: bool = True) -> Resource:
    """A slice makes one for the mode that it found, so that `restore` can bring that back."""
    return Resource(Setup(MODE_SETUP, None, mode, automatic), (Step("ascend.mode", {"mode": mode}),))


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


def in_vm_mode(survey: Survey, function: PciFunction, offer: Offer) -> Offer | None:
    if function.driver is None or not tools.find("npu-smi"):
        return offer if offer.templates else None
    if survey.once(npu_smi.mode) != "vm":
        return Offer(offer.via, obstacle="Ascend cards are in container mode. For VMs, run `vnpu host-mode vm`.")
    if not offer.templates:
        fix = f"Run `vnpu card-set {function.address} --vfs COUNT`." if function.max_vfs else "Load its mdev driver."
        return Offer(offer.via, obstacle=f"The card shows no mdev types. {fix}")
    marked = (one._replace(details=(*one.details, ("needs_mode", True))) for one in offer.templates)
    return offer._replace(templates=tuple(marked))


def linked(survey: Survey, function: PciFunction) -> tuple[str, ...]:
    addresses = {chip.device: chip.address for chip in survey.once(npu_smi.chips)}
    pairs = npu_smi.parse_links(survey.once(npu_smi.run, "info", "-t", "topo"))
    return tuple(sorted({addresses[b] for a, b in pairs if addresses.get(a) == function.address and b in addresses}))


def sickness(survey: Survey, function: PciFunction) -> str | None:
    """A chip goes on working through a warning or an alarm."""
    states = {chip.health for chip in survey.once(npu_smi.chips) if chip.address == function.address}
    return "npu-smi calls its health critical. See `npu-smi info -t health`." if "Critical" in states else None


def _chips(found: list[Chip], address: str) -> list[Chip]:
    own = [chip for chip in found if chip.address == address]
    if not own:
        raise NotReady(f"`npu-smi info` does not show the card {address}. Check its driver.")
    return own


def _set_mode(args: Args) -> None:
    if npu_smi.mode() != args["mode"]:
        npu_smi.change("vnpu-mode", "-d", npu_smi.MODES[args["mode"]])


def _restore_mode(args: Args, found: str) -> None:
    if found != args["mode"]:
        _set_mode({"mode": found})


def _place(args: Args) -> tuple[int, int]:
    """npu-smi's ids for the chip now. They can differ after a reboot, where the address cannot."""
    chip = _chips(npu_smi.chips(), args["card"])[args["place"]]
    return chip.npu, chip.chip


def _exists(args: Args) -> bool:
    if change_of_card(args) or npu_smi.mode() != "container":
        return False
    return bool(npu_smi.usage(*_place(args)).vnpus.get(args["id"]) == args["template"])


def _check_absent(args: Args) -> None:
    check_card(args)
    if args["id"] in npu_smi.usage(*_place(args)).vnpus:
        raise VnpuError(f"Someone else has just made the vNPU {args['id']}. Try again.")


def _create(args: Args) -> None:
    check_card(args)
    if not _exists(args):
        npu, chip = _place(args)
        npu_smi.change("create-vnpu", "-i", npu, "-c", chip, "-f", args["template"], "-v", args["id"])
        if not _exists(args):
            raise VnpuError(f"npu-smi says that it made the vNPU {args['id']}, and does not list it.")


def _destroy(args: Args, _: None) -> None:
    if _exists(args):
        npu, chip = _place(args)
        if args["id"] in npu_smi.usage(npu, chip).busy:
            raise VnpuError(f"A container is still using the vNPU {args['id']}. Stop it first.")
        npu_smi.change("destroy-vnpu", "-i", npu, "-c", chip, "-v", args["id"])


def _edits(args: Args) -> Edits:
    """Inside its container a vNPU must have a whole chip's name."""
    return device_nodes.ascend_edits({f"/dev/davinci{args['id']}": str(device_nodes.DEV / f"vdavinci{args['id']}")})


class AscendVnpu(Mechanism):
    via = "vnpu"
    enforced_by = "vendor driver"
    serves = ("container",)
    actions = MappingProxyType(
        {
            "ascend.mode": Action(
                "setting it",
                _set_mode,
                _restore_mode,
                lambda _: npu_smi.mode(),
                lambda args: npu_smi.mode() == args["mode"],
            ),
            "ascend.vnpu": Action("making its vNPU", _create, _destroy, _check_absent, _exists),
            "ascend.cdi": device_nodes.cdi_action(_edits),
        }
    )

    def offer(self, survey: Survey, function: PciFunction) -> Offer | None:
        if not function.is_ascend or function.driver is None:
            return None
        if not tools.find("npu-smi"):
            raise NotReady("npu-smi is not installed. Install Huawei's driver package.")
        if survey.once(npu_smi.mode) != "container":
            raise NotReady("Ascend cards are in VM mode. For containers, run `vnpu host-mode container`.")
        chips = _chips(survey.once(npu_smi.chips), function.address)
        usages = [npu_smi.usage(chip.npu, chip.chip) for chip in chips]
        prefixes = [f"p{place}_" if place else "" for place in range(len(chips))]
        capacity = {
            prefix + key: total
            for prefix, usage in zip(prefixes, usages, strict=True)
            for key, total in usage.total.items()
        }
        templates: list[Template] = []
        instances = []
        for place, (chip, usage, prefix) in enumerate(zip(chips, usages, prefixes, strict=True)):
            first = _FIRST_ID + _IDS_FOR_A_CHIP * device_nodes.ascend_id(chip)
            ids = range(first, first + (_USABLE_FOR_INFERENCE if chip.name.startswith("310") else _IDS_FOR_A_CHIP))
            # Always asked of the card: chips of one name have different tables.
            table = npu_smi.parse_templates(survey.once(npu_smi.run, "info", "-t", "template-info", "-i", chip.npu))
            sizes = {
                name: template(prefix + name, {prefix + key: count for key, count in uses.items()}, capacity)._replace(
                    details=(("place", place), ("template", name), ("ids", list(ids)))
                )
                for name, uses in table.items()
            }
            templates += sizes.values()
            instances += [(str(number), sizes.get(name, Template(name, WHOLE))) for number, name in usage.vnpus.items()]
        return Offer(self.via, tuple(templates), tuple(capacity.items()), tuple(instances), memory=memory_of(capacity))

    def seat(
        self, host: Host, offer: Offer, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        """npu-smi does not say which id it gave, so one is chosen for it."""
        taken = {*dict(offer.instances), *(sibling.seat for sibling in siblings)}
        details = dict(grant.details)
        free = [number for number in details.pop("ids") if str(number) not in taken]
        if not free:
            raise DoesNotFit(f"The chip has used all of its vNPU ids, so '{name}' does not fit. Delete a slice.")
        return replace(grant, seat=str(free[0]), details=details)

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        return (mode_setup("container"),)

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        number = int(str(granted.grant.seat))
        return (
            Step("ascend.vnpu", on_card(host, card) | granted.grant.details | {"id": number}),
            device_nodes.step("ascend.cdi", host, card, granted, id=number),
        )
