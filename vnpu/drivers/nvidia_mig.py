"""NVIDIA's MIG instances, for containers. An instance is known by its profile and where it sits."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from vnpu.drivers import device_nodes, nvml
from vnpu.drivers.device_nodes import CdiTarget, Edits, ExposeNodes
from vnpu.drivers.mechanism import CardRef, Mechanism, Probe
from vnpu.drivers.vendor_output import Gauges
from vnpu.linux import device_use
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.host import Host
from vnpu.types.offer import Offer, Template, Video
from vnpu.types.plan import Step
from vnpu.types.records import Card, Grant, Slice
from vnpu.types.topology import PciFunction
from vnpu.types.units import WHOLE


def _instance_id(card: CardRef, profile: int, start: int) -> int | None:
    made = nvml.instances(str(card)) if not card.change() and nvml.mig_mode(str(card)) else ()
    return next((instance.id for instance in made if (instance.profile, instance.start) == (profile, start)), None)


class CreateInstance(Step, action="nvidia.mig", summary="making its MIG instance"):
    card: CardRef
    profile: int
    start: int

    def observe(self) -> None:
        if self.holds():
            raise VnpuError(f"Someone else has just made a MIG instance in that place on {self.card}. Try again.")

    def do(self) -> None:
        self.card.check()
        if not nvml.mig_mode(address := str(self.card)):
            nvml.enable_mig(address)  # It was on when the slice was cut, and some GPUs forget that at a reboot.
        width = next(profile.width for profile in nvml.profiles(address) if profile.id == self.profile)
        nvml.create(address, self.profile, range(self.start, self.start + width))

    def undo(self, _: None) -> None:
        if self.holds():
            nvml.destroy(str(self.card), self.profile, self.start)

    def holds(self) -> bool:
        return _instance_id(self.card, self.profile, self.start) is not None


class ExposeInstance(ExposeNodes, action="nvidia.cdi", summary=ExposeNodes.summary):
    profile: int
    start: int

    def prepare(self) -> None:
        super().prepare()
        instance, minor = _instance_id(self.card, self.profile, self.start), device_nodes.nvidia_minor(str(self.card))
        if not all(map(os.path.exists, self.edits().nodes.values())):
            folder = device_use.PROC / f"driver/nvidia/capabilities/gpu{minor}/mig/gi{instance}"
            for access in ("access", "ci0/access"):
                device_nodes.nvidia_modprobe("-f", str(folder / access))

    def edits(self) -> Edits:
        """The GPU's nodes, and the capabilities that open this instance and no other."""
        instance, minor = _instance_id(self.card, self.profile, self.start), device_nodes.nvidia_minor(str(self.card))
        table = device_use.PROC / "driver/nvidia-caps/mig-minors"
        if instance is None or minor is None or not table.exists():
            return Edits({})
        caps = re.findall(rf"^gpu{minor}/gi{instance}/(?:ci0/)?access ([0-9]+)$", table.read_text(), re.MULTILINE)
        nodes = {
            f"/dev/nvidia-caps/nvidia-cap{cap}": str(device_nodes.DEV / f"nvidia-caps/nvidia-cap{cap}") for cap in caps
        }
        whole = super().edits().nodes
        return Edits({path: node for path, node in whole.items() if path.startswith("/dev/nvidia")} | nodes)


class NvidiaMig(Mechanism):
    via = "mig"
    enforced_by = "card"
    serves = ("container",)

    def offer(self, probe: Probe, function: PciFunction) -> Offer | None:
        address = function.address
        is_on = nvml.mig_mode(address) if function.driver == "nvidia" else None
        if is_on is None:
            return None
        if not is_on:
            raise NotReady(f"MIG is off. Turn it on with `nvidia-smi -i {address} -mig 1`.")
        profiles = nvml.profiles(address)
        whole = max(profile.compute_slices for profile in profiles)
        templates = {
            (profile.id, start): Template(
                profile.name,
                WHOLE * profile.compute_slices // whole,
                profile.memory,
                (*((f"memory slice {n}", 1) for n in range(start, start + profile.width)), (profile.name, 1)),
                details=(("profile", profile.id), ("start", start)),
                video=Video(*profile.video),
            )
            for profile in profiles
            # From the end, since the largest profiles can start only at the beginning.
            for start in reversed(profile.starts)
        }
        capacity = {key: 1 for size in templates.values() for key, _ in size.uses} | {p.name: p.most for p in profiles}
        made = [(instance.profile, instance.start) for instance in nvml.instances(address)]
        instances = tuple((f"{key[0]}:{key[1]}", templates.get(key, Template("unknown", WHOLE))) for key in made)
        return Offer(
            self.via, tuple(templates.values()), tuple(capacity.items()), instances, memory=nvml.memory(address)
        )

    def pick_instance(
        self, host: Host, offer: Offer, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        return replace(grant, instance=f"{grant.details['profile']}:{grant.details['start']}")

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        ref, place = CardRef.of(host, card), granted.grant.details
        return CreateInstance(ref, **place), ExposeInstance(ref, CdiTarget.of(host, granted), **place)

    def links(self, probe: Probe, function: PciFunction) -> tuple[str, ...]:
        gpus = {at for at, other in probe.topology.functions.items() if other.driver == "nvidia" and not other.parent}
        others = sorted(gpus - {function.address})
        return nvml.linked(function.address, *others) if function.address in gpus and others else ()

    def health_problem(self, probe: Probe, function: PciFunction) -> str | None:
        cause = nvml.failure(function.address) if function.driver == "nvidia" else None
        return cause and f"NVIDIA's driver says: {cause}. Look for its Xid in `dmesg`, and reset it or reboot."

    def obstacle_to_containers(self, probe: Probe, function: PciFunction) -> str | None:
        at = function.address
        if function.driver != "nvidia":
            return None
        if function.has_mdev or probe.vfs_of(function):
            return "It is driven by NVIDIA's vGPU manager, which has no CUDA for this host. Give it to a VM."
        try:
            has_mig, is_forbidden = nvml.mig_mode(at), nvml.forbids_compute(at)
        except NotReady as error:  # Such as after an upgrade without a reboot, where CUDA would fail as NVML does.
            return str(error) if nvml.is_installed() else None
        if has_mig:
            return f"MIG is on, so CUDA would find no GPU. Ask for `via: mig`, or run `nvidia-smi -i {at} -mig 0`."
        return f"Its compute mode is Prohibited. Run `nvidia-smi -i {at} -c 0`." if is_forbidden else None

    def gauges(self, probe: Probe, function: PciFunction) -> Gauges | None:
        return nvml.gauges(function.address) if function.driver == "nvidia" else None

    def details(self, root: Path, card: Card) -> dict[str, object]:
        is_cut = any(offer.via == self.via and offer.instances for offer in card.offers)
        return {"mig_devices": nvml.mig_devices(str(card.address))} if is_cut else {}
