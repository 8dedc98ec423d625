"""Who is using a device: the host, for its disks and its network, or a process that has it open."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from vnpu.linux.sysfs import link_name, text
from vnpu.types.units import parse_address

PROC = Path("/proc")
_LINK_LOCAL = ("fe80", "ff")  # Every interface that is up has these IPv6 routes.


def used_by_host(root: Path) -> dict[str, str]:
    """The PCI functions that this host lives on, each with the reason."""
    found = {address: reason for name, reason in _routed() for address in _under_interface(root / "class/net" / name)}
    return found | {address: reason for folder, reason in _used_disks(root) for address in _under_disk(folder)}


def nodes_of(device: Path) -> dict[str, tuple[str, int]]:
    """The device nodes that its driver has made, by path, each with its kind (c or b) and number."""
    nodes = {}
    for folder, children, files in os.walk(device.resolve()):
        # An mdev or a bridge's child is a device of its own.
        children[:] = [
            name for name in children if not parse_address(name) and not Path(folder, name, "mdev_type").exists()
        ]
        name = re.search(r"^DEVNAME=(.+)$", text(f"{folder}/uevent"), re.MULTILINE) if "dev" in files else None
        if name and (number := _number(f"{folder}/dev")) is not None:
            nodes[f"/dev/{name[1]}"] = ("b" if link_name(f"{folder}/subsystem") == "block" else "c", number)
    return nodes


def user_of(root: Path, device: Path, more_nodes: Iterable[str] = ()) -> str | None:
    """What has the device open: by a node of its own, by its VFIO group, or by one of `more_nodes`."""
    nodes = nodes_of(device)
    group = link_name(device / "iommu_group")
    if (number := _number(root / f"class/vfio/{group}/dev")) is not None:
        nodes[f"/dev/vfio/{group}"] = ("c", number)
    for path in more_nodes:
        with contextlib.suppress(OSError):
            nodes[path] = ("c", os.stat(path).st_rdev)
    names = {identity: path for path, identity in nodes.items()}
    for pid, identity in _open_devices() if names else ():
        if identity in names:
            return f"process {pid} ({text(PROC / pid / 'comm')}) has {names[identity]} open"
    return next((f"the kernel is using {path}" for path, node in nodes.items() if _is_claimed(path, node)), None)


def _number(path: Path | str) -> int | None:
    match = re.fullmatch(r"([0-9]+):([0-9]+)", text(path))
    return os.makedev(int(match[1]), int(match[2])) if match else None


def _open_devices() -> Iterator[tuple[str, tuple[str, int]]]:
    for pid in filter(str.isdecimal, os.listdir(PROC)):
        with contextlib.suppress(OSError), os.scandir(PROC / pid / "fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    # Only these are examined, since a file on a dead network mount would block.
                    if os.readlink(descriptor).startswith("/dev/"):
                        found = descriptor.stat()
                        yield pid, ("b" if stat.S_ISBLK(found.st_mode) else "c", found.st_rdev)


def _is_claimed(path: str, node: tuple[str, int]) -> bool:
    """ZFS, and a mount in another namespace, show only in that the disk cannot be had exclusively."""
    try:
        if node[0] == "b" and os.stat(path).st_rdev == node[1]:
            os.close(os.open(path, os.O_RDONLY | os.O_EXCL | os.O_NONBLOCK))
    except OSError as error:
        return error.errno == errno.EBUSY
    return False


def _lines(name: str) -> list[list[str]]:
    try:
        return [line.split() for line in (PROC / name).read_text(errors="replace").splitlines()]
    except OSError:
        return []


def _routed() -> Iterator[tuple[str, str]]:
    """Default routes last, so that theirs is the reason given."""
    routes = [(row[0], not int(row[7], 16)) for row in _lines("net/route")[1:]]
    routes += [(row[-1], row[1] == "00") for row in _lines("net/ipv6_route") if not row[0].startswith(_LINK_LOCAL)]
    for name, is_default in sorted(set(routes), key=lambda route: route[1]):
        yield name, f"it carries {'the default route' if is_default else 'a route'} of the host, through {name}"


def _used_disks(root: Path) -> Iterator[tuple[Path, str]]:
    uses = {row[0]: "it holds the host's swap" for row in _lines("swaps")[1:]}
    for row in reversed(_lines("self/mountinfo")):
        # By number, and by source too, since btrfs shows a number of its own making.
        uses |= dict.fromkeys((row[2], row[row.index("-") + 2]), f"it holds the disk mounted at {row[4]}")
    for folder in (root / "class/block").glob("*"):
        holders = os.listdir(folder / "holders") if (folder / "holders").is_dir() else []
        reason = uses.get(text(folder / "dev")) or uses.get(f"/dev/{folder.name}")
        if reason or holders:
            yield folder, reason or f"its disk {folder.name} is part of {holders[0]}"


def _nearest_function(path: Path) -> list[str]:
    return [part for part in path.resolve().parts if parse_address(part) == part][-1:]


def _under_disk(folder: Path) -> list[str]:
    """A multipath NVMe disk hangs from its subsystem, which links to each controller."""
    subsystems = [parent for parent in folder.resolve().parents if parent.name.startswith("nvme-subsys")][:1]
    links = [link for subsystem in subsystems for link in subsystem.glob("nvme*") if link.is_symlink()]
    return [address for path in (folder, *links) for address in _nearest_function(path)]


def _under_interface(folder: Path) -> list[str]:
    """Down through bridges, bonds and VLANs."""
    beneath = [device for lower in folder.glob("lower_*") for device in _under_interface(lower)]
    return [*_nearest_function(folder), *beneath]
