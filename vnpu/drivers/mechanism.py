"""What each way of dividing a real card must provide, and what their steps share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar, cast

from vnpu.host import sysfs
from vnpu.model.errors import DoesNotFit, NotReady, VnpuError
from vnpu.model.host import Host
from vnpu.model.offer import Offer
from vnpu.model.plan import Action, Args, Resource, Step
from vnpu.model.records import Attachment, Card, Grant, Slice
from vnpu.model.topology import PciFunction, Topology

T = TypeVar("T")


class Survey:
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
    actions: Mapping[str, Action] = MappingProxyType({})

    def offer(self, survey: Survey, function: PciFunction) -> Offer | None:
        """None if the card has no such mechanism. It only reads."""
        raise NotImplementedError

    def seat(
        self, host: Host, offer: Offer, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        """With the very instance that it will be. Others have the PCI functions that are `held`. Pure."""
        taken = {*held, *dict(offer.instances), *(sibling.seat for sibling in siblings)}
        free = next((vf for vf in offer.vfs if vf not in taken), None)
        if offer.vfs and free is None:
            raise DoesNotFit(f"All {len(offer.vfs)} VFs of the card are taken. Delete a slice, or choose another card.")
        return replace(grant, seat=free)

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        """A VM gets its VF, and a container a CDI device."""
        if "vm" in self.serves:
            return Attachment("pci", str(grant.seat), functions=(str(grant.seat),))
        return by_cdi(host, name)

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        """What the slice needs of the host and may share with others, each after those that it needs in turn."""
        return ()

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        raise NotImplementedError


def by_cdi(host: Host, name: str, functions: tuple[str, ...] = ()) -> Attachment:
    return Attachment("devices", str(host.layout.cdi_file(name)), f"{host.layout.cdi_kind}={name}", functions)


def vfs_in(folder: Path) -> list[str]:
    """The VFs whose links resolve, in the order of their numbers."""
    links = [folder / f"virtfn{number}" for number in sysfs.numbered(folder, "virtfn")]
    return [str(sysfs.link_name(link)) for link in links if link.exists()]


def on_card(host: Host, card: Card) -> dict[str, Any]:
    """The arguments by which a step finds its card, and knows that it is still the same one."""
    return {"sysfs": str(host.layout.sysfs), "card": card.address, "identity": card.identity}


def device_folder(args: Args, address: str | None = None) -> Path:
    return Path(args["sysfs"], "bus/pci/devices", address or args["card"])


def change_of_card(args: Args) -> str | None:
    """What has become of the card since the step was planned, if anything. Addresses move when one is added."""
    if args["card"] is None:
        return None
    now = sysfs.identity_at(device_folder(args))
    if now is None:
        return f"The card {args['card']} is gone from the PCI bus."
    if now != args["identity"]:
        return f"The device at {args['card']} is now {now}, and was {args['identity']}."
    return None


def check_card(args: Args) -> None:
    if change := change_of_card(args):
        raise NotReady(f"{change} vnpu leaves it alone. Put the card back, or delete its slices.")
    if args["card"] and sysfs.has_failed(device_folder(args)):
        raise NotReady(f"The card {args['card']} has failed: it reads as all ones. Try `vnpu card-enable`, or reboot.")
