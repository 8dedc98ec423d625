"""NVIDIA's vGPUs on newer stacks, which have no mdev: each VF is given a type, and stays on NVIDIA's driver."""

import re
from pathlib import Path
from types import MappingProxyType

from vnpu.drivers import device_nodes, vf_count
from vnpu.drivers.mechanism import Mechanism, Survey, change_of_card, check_card, device_folder, on_card
from vnpu.host import kernel, nvidia_smi, sysfs, tools
from vnpu.model.errors import DoesNotFit, NotReady, VnpuError
from vnpu.model.host import Host
from vnpu.model.offer import Offer, Template
from vnpu.model.plan import Action, Args, Resource, Step
from vnpu.model.records import Card, Slice
from vnpu.model.topology import PciFunction
from vnpu.model.units import WHOLE, round_up

_CURRENT, _CREATABLE = "nvidia/current_vgpu_type", "nvidia/creatable_vgpu_types"
_GIB = 1 << 30


def _frame_buffer(name: str) -> int:
    """A type's name ends in its gigabytes and its licence class, as in L40S-12Q. 0 stands for a half."""
    match = re.search(r"-([0-9]+)[A-Z][0-9]*$", name)
    return (int(match[1]) * _GIB or _GIB // 2) if match else 0


def _type_of(args: Args) -> int | None:
    return sysfs.number(device_folder(args, args["vf"]) / _CURRENT)


def _holds(args: Args) -> bool:
    return not change_of_card(args) and _type_of(args) == args["type"]


def _check_absent(args: Args) -> None:
    if _type_of(args):
        raise VnpuError(f"Someone else has just put a vGPU on {args['vf']}. Try again.")


def _create(args: Args) -> None:
    check_card(args)
    if not _holds(args):
        folder = device_folder(args, args["vf"])
        _check_absent(args)
        if args["type"] not in nvidia_smi.parse_creatable(sysfs.text(folder / _CREATABLE)):
            raise DoesNotFit(f"The GPU cannot make vGPU type {args['type']} now. Most take only one size at a time.")
        kernel.write(folder / _CURRENT, args["type"])
        if not _holds(args):
            raise VnpuError(f"NVIDIA's driver did not keep vGPU type {args['type']} on {args['vf']}. See `dmesg`.")
        kernel.settle(Path(args["sysfs"]))


def _remove(args: Args, _: None) -> None:
    if _holds(args):
        device_nodes.check_unused(Path(args["sysfs"]), args["vf"])
        kernel.write(device_folder(args, args["vf"]) / _CURRENT, 0)


class NvidiaVgpu(Mechanism):
    via = "vgpu"
    enforced_by = "vendor driver"
    serves = ("vm",)
    actions = MappingProxyType({"nvidia.vgpu": Action("making its vGPU", _create, _remove, _check_absent, _holds)})

    def offer(self, survey: Survey, function: PciFunction) -> Offer | None:
        vfs = survey.vfs_of(function)
        if function.driver == "nvidia" and function.max_vfs and not vfs and vf_count.NVIDIA_SCRIPT.exists():
            raise NotReady(
                f"Its vGPU types show once it has VFs. Run `vnpu card-set {function.address} --vfs {function.max_vfs}`."
            )
        folders = {vf: survey.folder(vf) for vf in vfs if (survey.folder(vf) / _CREATABLE).exists()}
        if not folders:
            return None
        names: dict[int, str] = {}
        for folder in folders.values():
            names |= nvidia_smi.parse_creatable(sysfs.text(folder / _CREATABLE))
        gpu = survey.once(nvidia_smi.gpus).get(function.address) if tools.find("nvidia-smi") else None
        # A GPU in use lists only the size that it has begun with, and nvidia-smi leaves out what ECC takes.
        memory = max(*map(_frame_buffer, names.values()), round_up(gpu.memory if gpu else 0, 4 * _GIB), 1)
        templates = {
            number: Template(
                name.split()[-1],
                max(WHOLE * _frame_buffer(name) // memory, 1),
                _frame_buffer(name),
                (("VFs", 1),),
                details=(("type", number), ("vfs", len(vfs))),
            )
            for number, name in names.items()
        }
        made = {vf: number for vf, folder in folders.items() if (number := sysfs.number(folder / _CURRENT))}
        instances = tuple(
            (vf, templates.get(number, Template(str(number), 1, uses=(("VFs", 1),)))) for vf, number in made.items()
        )
        return Offer(self.via, tuple(templates.values()), (("VFs", len(folders)),), instances, tuple(folders), memory)

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        return (vf_count.setup(host, card, granted.grant.details["vfs"]),)

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        return (
            Step(
                "nvidia.vgpu", on_card(host, card) | {"vf": granted.grant.seat, "type": granted.grant.details["type"]}
            ),
        )
