"""Binding a PCI function to VFIO, resetting it between tenants, and giving it back to its own driver."""

import errno
import logging
from pathlib import Path
from typing import Any

from vnpu.drivers import device_nodes, vf_count
from vnpu.drivers.mechanism import change_of_card, check_card, device_folder, on_card
from vnpu.host import kernel, resets, sysfs
from vnpu.model.errors import NotReady, VnpuError
from vnpu.model.host import Host
from vnpu.model.plan import Action, Args, Resource, Step
from vnpu.model.records import Card, Setup
from vnpu.model.topology import is_vfio
from vnpu.model.units import parse_address

log = logging.getLogger(__name__)
DRIVER = "vfio-pci"
_HARMLESS_IN_A_GROUP = (None, "pci-stub", "pcieport")


def binding(host: Host, card: Card, address: str, needs: tuple[str, ...] = ()) -> Resource:
    """A VF is known by its card. Any other function is known by its own identity."""
    function = host.topology.functions.get(address)
    known_by = {"card": address, "identity": function.identity} if function and not function.parent else {}
    step = Step("vfio.bind", on_card(host, card) | known_by | {"address": address})
    return Resource(Setup(f"vfio-{address}", card.name, DRIVER), (step,), needs)


def tenancy(host: Host, card: Card, functions: tuple[str, ...], owner: str | None) -> Step:
    return Step("vfio.tenancy", on_card(host, card) | {"functions": list(functions), "owner": owner})


def _driver(folder: Path) -> str | None:
    return sysfs.link_name(folder / "driver")


def _override(folder: Path) -> str:
    return sysfs.text(folder / "driver_override").replace("(null)", "")


def _found(args: Args) -> dict[str, Any]:
    folder = device_folder(args, args["address"])
    return {"driver": _driver(folder), "override": _override(folder), "vfs": vf_count.current(folder)}


def _is_bound(args: Args) -> bool:
    return not change_of_card(args) and is_vfio(_driver(device_folder(args, args["address"])))


def _bind(args: Args) -> None:
    root, address = Path(args["sysfs"]), args["address"]
    folder = device_folder(args, address)
    check_card(args)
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


def _give_back(args: Args, found: dict[str, Any]) -> None:
    root, address = Path(args["sysfs"]), args["address"]
    folder = device_folder(args, address)
    if change_of_card(args) or not folder.exists() or is_vfio(found["driver"]):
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
            raise VnpuError(f"{found['driver']} did not take {address} back: {error.strerror}. See `dmesg`.") from error
        kernel.settle(root)
    if found["vfs"] and _driver(folder) and not vf_count.current(folder):
        vf_count.set_count(root, address, found["vfs"])


def _change_tenant(args: Args) -> None:
    if args["owner"] is None:
        _reset(args)
        return
    check_card(args)
    root = Path(args["sysfs"])
    for address in args["functions"]:
        folder, tenant = device_folder(args, address), resets.last_tenants(root).get(address)
        if tenant and tenant != args["owner"]:
            raise NotReady(f"The device {address} is not handed on: {resets.cause(address, tenant)}.")
        if not is_vfio(_driver(folder)):
            continue
        for other in (folder / "iommu_group/devices").glob("*"):
            is_bridge = sysfs.text(other / "class").startswith("0x06")
            if not (is_bridge or is_vfio(_driver(other)) or _driver(other) in _HARMLESS_IN_A_GROUP):
                raise VnpuError(
                    f"{address} shares its IOMMU group with {other.name}, which {_driver(other)} drives, and a "
                    "group can only be handed over whole. Move the card to a slot with ACS."
                )
        if _can_be_reset(folder) or address == args["functions"][0]:  # A card's audio function holds nothing.
            resets.mark(root, address, args["owner"])


def _can_be_reset(folder: Path) -> bool:
    return (folder / "reset").exists()


def _has_a_bus_to_itself(folder: Path) -> bool:
    """VFIO then resets that bus when the last of its functions is let go."""
    bridge = folder.resolve().parent
    siblings = (one for one in bridge.iterdir() if parse_address(one.name))
    return bool(parse_address(bridge.name)) and all(is_vfio(_driver(one)) for one in siblings)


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


def _reset(args: Args, _: None = None) -> None:
    """Only while VFIO has the function and no guest does. One that is not reset keeps its mark."""
    root = Path(args["sysfs"])
    for address in () if change_of_card(args) else args["functions"]:
        folder = device_folder(args, address)
        if is_vfio(_driver(folder)) and not device_nodes.user_of(root, address):
            try:
                reset(root, address)
            except NotReady as error:
                log.warning("%s", error)
        if tenant := resets.last_tenants(root).get(address):
            log.warning("%s is not handed on: %s.", address, resets.cause(address, tenant))


ACTIONS = {
    "vfio.bind": Action("binding it to VFIO", _bind, _give_back, _found, _is_bound),
    "vfio.tenancy": Action("readying it for its tenant", _change_tenant, _reset),
}
