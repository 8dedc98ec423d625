"""Mediated devices: Ascend's vNPUs in VM mode, NVIDIA's older vGPUs, and any other parent's."""

import math
import re
import uuid
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vnpu.drivers import ascend, device_nodes, nvidia_vgpu, vf_count
from vnpu.drivers.mechanism import CardRef, Mechanism, Probe
from vnpu.linux import device_use, kernel, sysfs
from vnpu.types.errors import DoesNotFit, NotReady, VnpuError
from vnpu.types.host import Host
from vnpu.types.offer import Offer, Template
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Attachment, Card, Grant, Slice
from vnpu.types.topology import PciFunction
from vnpu.types.units import MIB, WHOLE

_TYPES = "mdev_supported_types"


class _Type(NamedTuple):
    label: str
    description: str
    parents: dict[str, int]  # How many more each would make.
    instances: list[str]

    @property
    def available(self) -> int:
        return sum(self.parents.values())


def _types(parents: Sequence[Path]) -> dict[str, _Type]:
    types: dict[str, _Type] = {}
    for folder in (folder for parent in parents for folder in sorted((parent / _TYPES).glob("*"))):
        if sysfs.text(folder / "device_api") in ("vfio-pci", ""):
            about = sysfs.text(folder / "name"), sysfs.text(folder / "description")
            found = types.setdefault(folder.name, _Type(*about, {}, []))
            found.parents[str(folder.parents[1])] = sysfs.number(folder / "available_instances") or 0
            found.instances.extend(sorted(path.name for path in (folder / "devices").glob("*")))
    return types


def _ascend_sizes(types: dict[str, _Type]) -> tuple[dict[str, Template], dict[str, int]]:
    """A type states what it takes. The totals are what is in use, plus the most that any type could still take."""
    uses = {name: ascend.described_uses(name, kind.description) for name, kind in types.items()}
    capacity = Counter[str]()
    for resource in {resource for use in uses.values() for resource in use}:
        capacity[resource] = max(own.get(resource, 0) * types[name].available for name, own in uses.items())
        capacity[resource] += sum(own.get(resource, 0) * len(types[name].instances) for name, own in uses.items())
    totals = ascend.checked(dict(sorted(capacity.items())))
    sizes = {name: ascend.template(name, own, totals) for name, own in uses.items()}
    return {name: size._replace(label=re.sub(r"^vnpu-(p[0-9]+_)?", "", name)) for name, size in sizes.items()}, totals


def _plain_sizes(types: dict[str, _Type]) -> dict[str, Template]:
    """A type's share is one in the number of it that an empty parent would make.

    NVIDIA states that number. Otherwise it follows from what is available and the part that is still free.
    """
    in_use = [offered for offered in types.values() if offered.instances]
    free = 1 / (1 + sum(len(offered.instances) / offered.available for offered in in_use if offered.available))
    sizes = {}
    for name, kind in types.items():
        stated, memory = (re.search(rf"{key}=([0-9]+)", kind.description) for key in ("max_instance", "framebuffer"))
        most = int(stated[1]) if stated else math.ceil(kind.available / free - 1e-9) or len(kind.instances)
        size = Template(name, max(WHOLE // max(most, 1), 1), int(memory[1]) * MIB if memory else 0)
        is_graphics = name.startswith("nvidia-") and not nvidia_vgpu.computes(kind.label)
        sizes[name] = size._replace(label=kind.label or None, computes=not is_graphics)
    return sizes


def offer_of(parents: Sequence[Path], vfs: int = 0) -> Offer | None:
    types = _types(parents)
    if not types:
        return None
    if all(name.startswith("vnpu-") and "aicore num" in kind.description for name, kind in types.items()):
        sizes, capacity = _ascend_sizes(types)
        memory = ascend.memory_of(sizes.values())
    else:
        sizes, capacity = _plain_sizes(types), {}
        memory = max(size.memory * (WHOLE // size.share) for size in sizes.values())
    templates = {
        name: sizes[name]._replace(available=kind.available, details=(("parents", kind.parents), ("vfs", vfs)))
        for name, kind in types.items()
    }
    instances = tuple((instance, templates[name]) for name, kind in types.items() for instance in kind.instances)
    return Offer(Mdev.via, tuple(templates.values()), tuple(capacity.items()), instances, memory=memory)


class CreateMdev(Step, action="mdev.create", summary="making its mdev"):
    card: CardRef
    parent: Path
    type: str
    uuid: str

    def do(self) -> None:
        self.card.check()
        if self.holds():
            return
        kind = Path(self.parent, _TYPES, self.type)
        if not kind.exists():
            raise NotReady(f"{self.parent.name} does not offer the mdev type {self.type} now. Load its driver.")
        if not sysfs.number(kind / "available_instances"):
            raise DoesNotFit(f"{self.parent.name} has no room for a {self.type} beside the mdevs that it has.")
        kernel.write(kind / "create", self.uuid)
        if not kernel.wait_until(lambda: self.holds()):
            raise NotReady(f"The mdev {self.uuid} has not appeared. See `dmesg`.")
        kernel.settle(self.card.sysfs)

    def undo(self, _: None) -> None:
        root, folder = self.card.sysfs, self._folder()
        if folder.exists():
            # The kernel would wait for its user, for ever.
            if not kernel.wait_until(lambda: not device_use.user_of(root, folder), device_nodes.LINGER):
                raise VnpuError(f"The mdev {self.uuid} is in use: {device_use.user_of(root, folder)}. End that first.")
            kernel.write(folder / "remove", 1)

    def holds(self) -> bool:
        return sysfs.link_name(self._folder() / "mdev_type") == self.type

    def _folder(self) -> Path:
        return self.card.sysfs / "bus/mdev/devices" / self.uuid


class Mdev(Mechanism):
    via = "mdev"
    enforced_by = "vendor driver"
    serves = ("vm",)

    def offer(self, probe: Probe, function: PciFunction) -> Offer | None:
        vfs = probe.vfs_of(function)
        offer = offer_of([probe.folder(address) for address in (function.address, *vfs)], len(vfs))
        return ascend.in_vm_mode(probe, function, offer or Offer(self.via)) if function.is_ascend else offer

    def pick_instance(
        self, host: Host, offer: Offer, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        # A VF that is a parent makes one mdev, and a sibling's may not have been made yet.
        taken = {sibling.details.get("parent") for sibling in siblings} if len(grant.details["parents"]) > 1 else set()
        parents = [path for path, room in grant.details["parents"].items() if room and path not in taken]
        if not parents:
            raise DoesNotFit(f"Every VF of the card has an mdev, so the slice '{name}' does not fit. Delete a slice.")
        # Made from names alone, so that it is the same after a reboot, and can be nobody else's.
        identity = uuid.uuid5(uuid.NAMESPACE_URL, f"vnpu:{host.layout.state}:slice:{name}")
        details = {key: value for key, value in grant.details.items() if key != "parents"}
        return replace(grant, instance=str(identity), details=details | {"parent": parents[0]})

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        return Attachment("mdev", str(grant.instance))

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        details = granted.grant.details
        mode = (ascend.mode_setup("vm"),) if details.get("needs_mode") else ()
        return *mode, *((vf_count.setup(host, card, details["vfs"]),) if details["vfs"] else ())

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        grant = granted.grant
        return (
            CreateMdev(CardRef.of(host, card), Path(grant.details["parent"]), str(grant.template), str(grant.instance)),
        )
