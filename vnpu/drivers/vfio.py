"""Binding a PCI function to VFIO, resetting it between tenants, and giving it back to its own driver."""

import errno
import logging
from pathlib import Path
from typing import TypedDict

from vnpu.drivers import device_nodes, vf_count
from vnpu.drivers.mechanism import CardRef
from vnpu.linux import kernel, resets, sysfs
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.host import Host
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Card, Setup
from vnpu.types.topology import PciFunction, is_vfio
from vnpu.types.units import parse_address

log = logging.getLogger(__name__)
DRIVER = "vfio-pci"
_HARMLESS_IN_A_GROUP = (None, "pci-stub", "pcieport")


def binding(host: Host, card: Card, address: str, needs: tuple[str, ...] = ()) -> Resource:
    """A VF is known by its card. Any other function is known by its own identity."""
    function = host.topology.functions.get(address)
    own = CardRef(host.layout.sysfs, address, function.identity) if function and not function.parent else None
    step = BindVfio(own or CardRef.of(host, card), address)
    return Resource(Setup(f"vfio-{address}", card.name, DRIVER), (step,), needs)


def _driver(folder: Path) -> str | None:
    return sysfs.link_name(folder / "driver")


def _override(folder: Path) -> str:
    return sysfs.text(folder / "driver_override").replace("(null)", "")


class _Found(TypedDict):
    driver: str | None
    override: str
    vfs: int


class BindVfio(Step, action="vfio.bind", summary="binding it to VFIO"):
    card: CardRef
    address: str

    def observe(self) -> _Found:
        folder = self.card.folder(self.address)
        return {"driver": _driver(folder), "override": _override(folder), "vfs": vf_count.current(folder)}

    def do(self) -> None:
        root, address = self.card.sysfs, self.address
        folder = self.card.folder(address)
        self.card.check()
        if not (folder / "iommu_group").exists():
            raise NotReady(f"The device {address} is in no IOMMU group. Turn the IOMMU on; `vnpu doctor` says how.")
        device_nodes.check_unused(root, address)
        if is_vfio(_driver(folder)):
            return
        for module in ("vfio_pci", "vfio_iommu_type1"):
            kernel.load_module(root, module)
        if not (root / "bus/pci/drivers" / DRIVER).exists():
            raise NotReady(f"The kernel has no {DRIVER} driver. Install its modules, and run `modprobe {DRIVER}`.")
        vf_count.set_count(root, address, 0)  # Unbinding would take them away unasked, and unchecked.
        # First, so that no other driver can take the device once it is free.
        kernel.write(folder / "driver_override", DRIVER)
        if _driver(folder):
            kernel.write(folder / "driver/unbind", address)
        kernel.write(root / "bus/pci/drivers_probe", address)
        if _driver(folder) != DRIVER:
            raise VnpuError(f"{DRIVER} did not take the device {address}. `dmesg` has the kernel's reason.")
        kernel.settle(root)

    def undo(self, found: _Found) -> None:
        root, address = self.card.sysfs, self.address
        folder = self.card.folder(address)
        if self.card.change() or not folder.exists() or is_vfio(found["driver"]):
            return
        if _override(folder) != found["override"]:
            kernel.write(folder / "driver_override", found["override"])
        if _driver(folder) == DRIVER:
            device_nodes.check_unused(root, address)
            kernel.write(folder / "driver/unbind", address)
        if found["driver"] and not _driver(folder) and not sysfs.has_failed(folder):
            try:
                kernel.write(root / "bus/pci/drivers" / found["driver"] / "bind", address)
            except OSError as error:
                raise VnpuError(
                    f"{found['driver']} did not take {address} back: {error.strerror}. See `dmesg`."
                ) from error
            kernel.settle(root)
        if found["vfs"] and _driver(folder) and not vf_count.current(folder):
            vf_count.set_count(root, address, found["vfs"])

    def holds(self) -> bool:
        return not self.card.change() and is_vfio(_driver(self.card.folder(self.address)))


class AssignFunctions(Step, action="vfio.assign", summary="readying it for its tenant"):
    card: CardRef
    functions: tuple[str, ...]
    owner: str | None

    def do(self) -> None:
        if self.owner is None:
            self.undo()
            return
        self.card.check()
        root = self.card.sysfs
        for address in self.functions:
            folder, tenant = self.card.folder(address), resets.last_tenants(root).get(address)
            if tenant and tenant != self.owner:
                raise NotReady(f"The device {address} is not handed on: {resets.cause(address, tenant)}.")
            if not is_vfio(_driver(folder)):
                continue
            for other in (folder / "iommu_group/devices").glob("*"):
                is_bridge = PciFunction(other.name, sysfs.number(other / "class")).is_bridge
                if not (is_bridge or is_vfio(_driver(other)) or _driver(other) in _HARMLESS_IN_A_GROUP):
                    raise VnpuError(
                        f"{address} shares its IOMMU group with {other.name}, which {_driver(other)} drives, and a "
                        "group can only be handed over whole. Move the card to a slot with ACS."
                    )
            if _can_be_reset(folder) or address == self.functions[0]:  # A card's audio function holds nothing.
                resets.mark(root, address, self.owner)

    def undo(self, _: None = None) -> None:
        """Only while VFIO has the function and no guest does. One that is not reset keeps its mark."""
        root = self.card.sysfs
        for address in () if self.card.change() else self.functions:
            folder = self.card.folder(address)
            if is_vfio(_driver(folder)) and not device_nodes.user_of(root, address):
                try:
                    reset(root, address)
                except NotReady as error:
                    log.warning("%s", error)
            if tenant := resets.last_tenants(root).get(address):
                log.warning("%s is not handed on: %s.", address, resets.cause(address, tenant))


def _can_be_reset(folder: Path) -> bool:
    return (folder / "reset").exists()


def _has_a_bus_to_itself(folder: Path) -> bool:
    """VFIO then resets that bus when the last of its functions is let go."""
    bridge = folder.resolve().parent
    siblings = (path for path in bridge.iterdir() if parse_address(path.name))
    return bool(parse_address(bridge.name)) and all(is_vfio(_driver(path)) for path in siblings)


def _reset_by_itself(folder: Path) -> bool:
    """False if it has no reset of its own. A card's first function seems to have one, being found before the rest."""
    try:
        if _can_be_reset(folder):
            kernel.write(folder / "reset", 1)
            return True
    except OSError as error:
        if error.errno != errno.ENOTTY:
            raise NotReady(
                f"The kernel cannot reset {folder.name}: {error.strerror}. See `dmesg`, or reboot."
            ) from None
    return False


def reset(root: Path, address: str, on_trust: bool = False) -> None:
    """Raises if the kernel tries and fails. One that cannot be reset keeps its mark, unless it is taken `on_trust`."""
    folder = root / "bus/pci/devices" / address
    if not (_reset_by_itself(folder) or _has_a_bus_to_itself(folder) or on_trust):
        return
    if sysfs.has_failed(folder):
        raise NotReady(f"{address} did not survive its reset. Try `vnpu card-enable {address}`, or reboot.")
    resets.mark(root, address, None)
