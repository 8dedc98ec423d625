"""Checks of what real cards need. On a host that has none, each passes and says so."""

import os
import resource

from vnpu.linux import machine, sysfs, tools
from vnpu.tools import units
from vnpu.types.layout import Layout
from vnpu.types.topology import PciFunction, Topology
from vnpu.types.units import format_size

_NO_CARDS = "not needed: there is no real card"


class Drawback(Exception):
    """Things work less well than they could."""


def _cards(topology: Topology) -> list[PciFunction]:
    functions = topology.functions.values()
    return [function for function in functions if function.is_accelerator or function.max_vfs or function.has_mdev]


def iommu(topology: Topology) -> str:
    groups = {function.iommu_group for function in topology.functions.values()} - {None}
    if not groups and _cards(topology):
        option = "the SMMU" if topology.arch == "aarch64" else "AMD-Vi" if topology.is_amd else "VT-d"
        boot = "" if topology.arch == "aarch64" or topology.is_amd else ", and boot with intel_iommu=on iommu=pt"
        raise Drawback(
            f"There is no IOMMU, so cards can go to containers only. Turn on {option} in the firmware{boot}."
        )
    return f"{len(groups)} groups" if groups else _NO_CARDS


def modules(layout: Layout, topology: Topology) -> str:
    if not _cards(topology):
        return _NO_CARDS
    for name in ("vfio_pci", "vfio_iommu_type1"):
        is_loaded = (layout.sysfs / "module" / name).exists()
        if not is_loaded and not (
            tools.find("modprobe") and tools.run("modprobe", "--dry-run", name, check=False).returncode == 0
        ):
            raise Drawback(f"The kernel lacks {name}, so cards cannot go to VMs. Install its full set of modules.")
    return "VFIO is there"


def groups(topology: Topology) -> str:
    for card in _cards(topology):
        own = topology.companions_of(card)
        if strangers := [other.address for other in topology.group_of(card) if other not in own]:
            raise Drawback(
                f"{card.address} shares IOMMU group {card.iommu_group} with {', '.join(strangers)}, so they can only "
                "go to a VM together. Turn on ACS in the firmware, or move the card to another slot."
            )
    return "each card has its group to itself" if _cards(topology) else _NO_CARDS


def memlock(topology: Topology) -> str:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    if not _cards(topology):
        return _NO_CARDS
    if machine.is_root():
        return "libvirt raises the limit for each VM"
    if limit != resource.RLIM_INFINITY and limit < (topology.memory or 0):
        raise Drawback(
            f"VFIO locks all of a VM's memory, and this user may lock {format_size(limit)}. Raise memlock in "
            "/etc/security/limits.conf, or run vnpu as root."
        )
    return "this user may lock enough memory"


def boot(layout: Layout, has_real_slices: bool) -> str:
    if not has_real_slices:
        return "no real card has anything to bring back"
    wanted = units.FOLDER / "multi-user.target.wants"
    if layout.sysfs == sysfs.LIVE and not all(os.path.lexists(wanted / name) for name in units.texts(layout)):
        raise Drawback(
            "Nothing brings slices back before VMs start. Run `vnpu install-units`, or `vnpu restore` at boot."
        )
    return "`vnpu restore` runs before libvirt"
