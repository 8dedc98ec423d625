"""What each way of dividing a real card must provide, and what their steps share."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

from vnpu.drivers.vendor_output import Gauges
from vnpu.linux import sysfs
from vnpu.types.errors import DoesNotFit, NotReady, VnpuError
from vnpu.types.frozen import frozen
from vnpu.types.host import Host
from vnpu.types.offer import Offer
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Attachment, Card, Grant, Slice
from vnpu.types.topology import PciFunction, Topology

T = TypeVar("T")


class Probe:
    """One look at the machine. A vendor's tool is asked each question once, however many cards there are."""

    def __init__(self, root: Path, topology: Topology) -> None:
        self.root, self.topology = root, topology
        self._answers: dict[tuple[object, ...], object] = {}

    def folder(self, address: str) -> Path:
        return self.root / "bus/pci/devices" / address

    def vfs_of(self, function: PciFunction) -> list[str]:
        return vfs_in(self.folder(function.address)) if function.max_vfs else []

    def once(self, ask: Callable[..., T], *arguments: object) -> T:
        if (ask, *arguments) not in self._answers:
            try:
                self._answers[ask, *arguments] = ask(*arguments)
            except VnpuError as error:
                self._answers[ask, *arguments] = error
        answer = self._answers[ask, *arguments]
        if isinstance(answer, VnpuError):
            raise answer
        return cast(T, answer)


class Mechanism:
    via: str
    enforced_by: str
    serves: tuple[str, ...]  # The kinds of owner: "vm", "container".

    def offer(self, probe: Probe, function: PciFunction) -> Offer | None:
        """None if the card has no such mechanism. It only reads."""
        raise NotImplementedError

    def pick_instance(
        self, host: Host, offer: Offer, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        """With the very instance that it will be. Others have the PCI functions that are `held`. Pure."""
        taken = {*held, *dict(offer.instances), *(sibling.instance for sibling in siblings)}
        free = next((vf for vf in offer.vfs if vf not in taken), None)
        if offer.vfs and free is None:
            raise DoesNotFit(f"All {len(offer.vfs)} VFs of the card are taken. Delete a slice, or choose another card.")
        return replace(grant, instance=free)

    def exists(self, offer: Offer, grant: Grant) -> bool:
        """Whether the card still has what was granted."""
        return grant.instance in dict(offer.instances)

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        """A VM gets its VF, and a container a CDI device."""
        if "vm" in self.serves:
            return Attachment("pci", str(grant.instance), functions=(str(grant.instance),))
        return by_cdi(host, name)

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        """What the slice needs of the host and may share with others, each after those that it needs in turn."""
        return ()

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        raise NotImplementedError

    # These are for what only a vendor's software knows. Each says nothing of a card that is not that vendor's.

    def links(self, probe: Probe, function: PciFunction) -> tuple[str, ...]:
        return ()

    def health_problem(self, probe: Probe, function: PciFunction) -> str | None:
        return None

    def obstacle_to_containers(self, probe: Probe, function: PciFunction) -> str | None:
        """Why a container could not compute on the whole card as it is now, with the fix."""
        return None

    def gauges(self, probe: Probe, function: PciFunction) -> Gauges | None:
        return None

    def details(self, root: Path, card: Card) -> dict[str, object]:
        return {}


def by_cdi(host: Host, name: str, functions: tuple[str, ...] = ()) -> Attachment:
    return Attachment("devices", str(host.layout.cdi_file(name)), f"{host.layout.cdi_kind}={name}", functions)


def vfs_in(folder: Path) -> list[str]:
    """The VFs whose links resolve, in the order of their numbers."""
    links = [folder / f"virtfn{number}" for number in sysfs.numbered(folder, "virtfn")]
    return [str(sysfs.link_name(link)) for link in links if link.exists()]


def future_vfs(folder: Path, count: int) -> list[str]:
    """Where they will appear, from the routing ids that the card states."""
    offset, stride = sysfs.number(folder / "sriov_offset"), sysfs.number(folder / "sriov_stride")
    if offset is None or stride is None:
        return []
    domain, bus, rest = folder.name.split(":")
    own = int(bus, 16) << 8 | int(rest[:2], 16) << 3 | int(rest[3])
    ids = (own + offset + stride * number for number in range(count))
    return [f"{domain}:{vf >> 8:02x}:{vf >> 3 & 31:02x}.{vf & 7}" for vf in ids]


@frozen
class CardRef:
    """How a step finds its card, and knows that it is still the same one."""

    sysfs: Path
    address: str | None
    identity: str | None

    @classmethod
    def of(cls, host: Host, card: Card) -> "CardRef":
        return cls(host.layout.sysfs, card.address, card.identity)

    def __str__(self) -> str:
        return str(self.address)

    def folder(self, function: str | None = None) -> Path:
        return self.sysfs / "bus/pci/devices" / (function or str(self))

    def change(self) -> str | None:
        """What has become of it since the step was planned, if anything. Addresses move when a card is added."""
        now = self.address and sysfs.identity_at(self.folder())
        if self.address is None or now == self.identity:
            return None
        if now:
            return f"The device at {self} is now {now}, and was {self.identity}."
        return f"The card {self} is gone from the PCI bus."

    def check(self) -> None:
        if change := self.change():
            raise NotReady(f"{change} vnpu leaves it alone. Put the card back, or delete its slices.")
        if self.address and sysfs.has_failed(self.folder()):
            raise NotReady(f"The card {self} has failed: it reads as all ones. Try `vnpu card-enable`, or reboot.")
