"""Mediated devices: Ascend's vNPUs in VM mode, NVIDIA's older vGPUs, and any other parent's."""

import math
import re
import uuid
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from vnpu.drivers import ascend, device_nodes, vf_count
from vnpu.drivers.mechanism import Mechanism, Survey, check_card, on_card
from vnpu.host import device_use, kernel, sysfs
from vnpu.model.errors import DoesNotFit, NotReady, VnpuError
from vnpu.model.host import Host
from vnpu.model.offer import Offer, Template
from vnpu.model.plan import Action, Args, Resource, Step
from vnpu.model.records import Attachment, Card, Grant, Slice
from vnpu.model.topology import PciFunction
from vnpu.model.units import MIB, WHOLE

_TYPES = "mdev_supported_types"


class _Type(NamedTuple):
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
            found = types.setdefault(folder.name, _Type(sysfs.text(folder / "description"), {}, []))
            found.parents[str(folder.parents[1])] = sysfs.number(folder / "available_instances") or 0
            found.instances.extend(sorted(one.name for one in (folder / "devices").glob("*")))
    return types


def _ascend_sizes(types: dict[str, _Type]) -> tuple[dict[str, Template], dict[str, int]]:
    """A type states what it takes. The totals are what is in use, plus the most that any type could still take."""
    uses = {name: ascend.described_uses(name, one.description) for name, one in types.items()}
    capacity = Counter[str]()
    for resource in {resource for own in uses.values() for resource in own}:
        capacity[resource] = max(own.get(resource, 0) * types[name].available for name, own in uses.items())
        capacity[resource] += sum(own.get(resource, 0) * len(types[name].instances) for name, own in uses.items())
    return {name: ascend.template(name, own, capacity) for name, own in uses.items()}, dict(sorted(capacity.items()))


def _plain_sizes(types: dict[str, _Type]) -> dict[str, Template]:
    """A type's share is one in the number of it that an empty parent would make.

    NVIDIA states that number. Otherwise it follows from what is available and the part that is still free.
    """
    in_use = [one for one in types.values() if one.instances]
    free = 1 / (1 + sum(len(one.instances) / one.available for one in in_use if one.available))
    sizes = {}
    for name, one in types.items():
        stated, memory = (re.search(rf"{key}=([0-9]+)", one.description) for key in ("max_instance", "framebuffer"))
        most = int(stated[1]) if stated else math.ceil(one.available / free - 1e-9) or len(one.instances)
        sizes[name] = Template(name, max(WHOLE // max(most, 1), 1), int(memory[1]) * MIB if memory else 0)
    return sizes


def offer_of(parents: Sequence[Path], vfs: int = 0) -> Offer | None:
    types = _types(parents)
    if not types:
        return None
    if all(name.startswith("vnpu-") and "aicore num" in one.description for name, one in types.items()):
        sizes, capacity = _ascend_sizes(types)
        memory = ascend.memory_of(capacity)
    else:
        sizes, capacity = _plain_sizes(types), {}
        memory = max(size.memory * (WHOLE // size.share) for size in sizes.values())
    templates = {
        name: sizes[name]._replace(available=one.available, details=(("parents", one.parents), ("vfs", vfs)))
        for name, one in types.items()
    }
    instances = tuple((instance, templates[name]) for name, one in types.items() for instance in one.instances)
    return Offer(Mdev.via, tuple(templates.values()), tuple(capacity.items()), instances, memory=memory)


def _folder(args: Args) -> Path:
    return Path(args["sysfs"], "bus/mdev/devices", args["uuid"])


def _exists(args: Args) -> bool:
    return sysfs.link_name(_folder(args) / "mdev_type") == str(args["type"])


def _create(args: Args) -> None:
    check_card(args)
    if _exists(args):
        return
    kind = Path(args["parent"], _TYPES, args["type"])
    if not kind.exists():
        raise NotReady(f"{Path(args['parent']).name} does not offer the mdev type {args['type']} now. Load its driver.")
    if not sysfs.number(kind / "available_instances"):
        raise DoesNotFit(f"{Path(args['parent']).name} has no room for a {args['type']} beside the mdevs that it has.")
    kernel.write(kind / "create", args["uuid"])
    if not kernel.wait_until(lambda: _exists(args)):
        raise NotReady(f"The mdev {args['uuid']} has not appeared. See `dmesg`.")
    kernel.settle(Path(args["sysfs"]))


def _remove(args: Args, _: None) -> None:
    root, folder = Path(args["sysfs"]), _folder(args)
    if folder.exists():
        # The kernel would wait for its user, for ever.
        if not kernel.wait_until(lambda: not device_use.user_of(root, folder), device_nodes.LINGER):
            raise VnpuError(f"The mdev {args['uuid']} is in use: {device_use.user_of(root, folder)}. End that first.")
        kernel.write(folder / "remove", 1)


class Mdev(Mechanism):
    via = "mdev"
    enforced_by = "vendor driver"
    serves = ("vm",)
    actions = MappingProxyType({"mdev.create": Action("making its mdev", _create, _remove, holds=_exists)})

    def offer(self, survey: Survey, function: PciFunction) -> Offer | None:
        vfs = survey.vfs_of(function)
        offer = offer_of([survey.folder(address) for address in (function.address, *vfs)], len(vfs))
        return ascend.in_vm_mode(survey, function, offer or Offer(self.via)) if function.is_ascend else offer

    def seat(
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
        return replace(grant, seat=str(identity), details=details | {"parent": parents[0]})

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        return Attachment("mdev", str(grant.seat))

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        details = granted.grant.details
        mode = (ascend.mode_setup("vm"),) if details.get("needs_mode") else ()
        return *mode, *((vf_count.setup(host, card, details["vfs"]),) if details["vfs"] else ())

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        grant = granted.grant
        instance = {"parent": grant.details["parent"], "type": grant.template, "uuid": grant.seat}
        return (Step("mdev.create", on_card(host, card) | instance),)
