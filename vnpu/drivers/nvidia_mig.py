"""NVIDIA's MIG instances, for containers. An instance is known by its profile and where it sits."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from vnpu.drivers import device_nodes
from vnpu.drivers.device_nodes import Edits
from vnpu.drivers.mechanism import Mechanism, Survey, change_of_card, check_card, on_card
from vnpu.host import device_use, nvidia_smi, tools
from vnpu.model.errors import NotReady, VnpuError
from vnpu.model.host import Host
from vnpu.model.offer import Offer, Template
from vnpu.model.plan import Action, Args, Step
from vnpu.model.records import Card, Grant, Slice
from vnpu.model.topology import PciFunction
from vnpu.model.units import WHOLE


def linked(survey: Survey, function: PciFunction) -> tuple[str, ...]:
    addresses = {gpu.number: address for address, gpu in survey.once(nvidia_smi.gpus).items()}
    pairs = nvidia_smi.parse_links(survey.once(nvidia_smi.run, "topo", "-m"))
    return tuple(sorted(addresses[b] for a, b in pairs if addresses.get(a) == function.address and b in addresses))


def uuids(address: str) -> list[str]:
    """For CUDA_VISIBLE_DEVICES."""
    devices = nvidia_smi.parse_devices(nvidia_smi.run("-L"))
    return [f"{profile} {uuid}" for profile, uuid in devices.get(nvidia_smi.gpus()[address].number, ())]


def _instance(args: Args) -> int | None:
    if change_of_card(args) or getattr(nvidia_smi.gpus().get(args["card"]), "mig", None) != "Enabled":
        return None
    found = nvidia_smi.instances(args["card"])
    return next((one.id for one in found if (one.profile, one.start) == (args["profile"], args["start"])), None)


def _check_absent(args: Args) -> None:
    if _instance(args) is not None:
        raise VnpuError(f"Someone else has just made a MIG instance in that place on {args['card']}. Try again.")


def _create(args: Args) -> None:
    check_card(args)
    if _instance(args) is None:
        if getattr(nvidia_smi.gpus().get(args["card"]), "mig", None) == "Disabled":
            # It was on when the slice was cut, and some GPUs forget that at a reboot.
            nvidia_smi.run("-i", args["card"], "-mig", 1, check=True)
        nvidia_smi.run("mig", "-i", args["card"], "-cgi", f"{args['profile']}:{args['start']}", "-C", check=True)


def _destroy(args: Args, _: None) -> None:
    if (instance := _instance(args)) is not None:
        nvidia_smi.run("mig", "-i", args["card"], "-gi", instance, "-dci")  # A crash may have left it none.
        nvidia_smi.run("mig", "-i", args["card"], "-gi", instance, "-dgi", check=True)


def _edits(args: Args) -> Edits:
    """The GPU's nodes, and the capabilities that open this instance and no other."""
    instance, minor = _instance(args), device_nodes.nvidia_minor(args["card"])
    table = device_use.PROC / "driver/nvidia-caps/mig-minors"
    if instance is None or minor is None or not table.exists():
        return Edits({})
    caps = re.findall(rf"^gpu{minor}/gi{instance}/(?:ci0/)?access ([0-9]+)$", table.read_text(), re.MULTILINE)
    nodes = {
        f"/dev/nvidia-caps/nvidia-cap{cap}": str(device_nodes.DEV / f"nvidia-caps/nvidia-cap{cap}") for cap in caps
    }
    whole = device_nodes.whole_card(Path(args["sysfs"]), args["card"]).nodes
    return Edits({path: node for path, node in whole.items() if path.startswith("/dev/nvidia")} | nodes)


class NvidiaMig(Mechanism):
    via = "mig"
    enforced_by = "card"
    serves = ("container",)
    actions = MappingProxyType(
        {
            "nvidia.mig": Action(
                "making its MIG instance", _create, _destroy, _check_absent, lambda args: _instance(args) is not None
            ),
            "nvidia.cdi": device_nodes.cdi_action(_edits),
        }
    )

    def offer(self, survey: Survey, function: PciFunction) -> Offer | None:
        if function.driver != "nvidia" or not tools.find("nvidia-smi"):
            return None
        address, gpu = function.address, survey.once(nvidia_smi.gpus).get(function.address)
        if gpu is None or gpu.mig not in ("Enabled", "Disabled"):
            return None
        if gpu.mig == "Disabled":
            raise NotReady(f"MIG is off. Turn it on with `nvidia-smi -i {address} -mig 1`.")
        profiles = nvidia_smi.parse_profiles(nvidia_smi.run("mig", "-i", address, "-lgip"))
        places = nvidia_smi.parse_placements(nvidia_smi.run("mig", "-i", address, "-lgipp"))
        units = {profile.id: int(profile.name.partition("g")[0]) for profile in profiles}
        templates = {
            (profile.id, place.start): Template(
                profile.name,
                WHOLE * units[profile.id] // max(units.values()),
                profile.memory,
                (*((f"memory slice {n}", 1) for n in place), (profile.name, 1)),
                details=(("profile", profile.id), ("start", place.start)),
            )
            for profile in profiles
            # From the end, since the largest profiles can start only at the beginning.
            for place in reversed(places.get(profile.id, ()))
        }
        capacity = {key: 1 for one in templates.values() for key, _ in one.uses} | {p.name: p.most for p in profiles}
        made = [(one.profile, one.start) for one in nvidia_smi.instances(address)]
        instances = tuple((f"{key[0]}:{key[1]}", templates.get(key, Template("unknown", WHOLE))) for key in made)
        return Offer(self.via, tuple(templates.values()), tuple(capacity.items()), instances, memory=gpu.memory)

    def seat(
        self, host: Host, offer: Offer, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        return replace(grant, seat=f"{grant.details['profile']}:{grant.details['start']}")

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        place = granted.grant.details
        return Step("nvidia.mig", on_card(host, card) | place), device_nodes.step(
            "nvidia.cdi", host, card, granted, **place
        )
