"""A card's number of VFs."""

import errno
from pathlib import Path
from typing import TypedDict

from vnpu.drivers import device_nodes
from vnpu.drivers.mechanism import CardRef, vfs_in
from vnpu.linux import kernel, sysfs, tools
from vnpu.types.errors import BadInput, NotReady, VnpuError
from vnpu.types.host import Host
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Card, Setup

NVIDIA_SCRIPT = Path("/usr/lib/nvidia/sriov-manage")


def setup(host: Host, card: Card, count: int, automatic: bool = True, for_vfio: bool = False) -> Resource:
    """VFs that are made `for_vfio` get no host driver, which would only have to be unbound again."""
    function = host.topology.functions.get(card.address or "")
    if function is None or not function.max_vfs:
        raise BadInput(f"The card '{card.name}' has no SR-IOV. If it should, turn that on in its firmware.")
    if count > function.max_vfs or (count not in (0, function.max_vfs) and function.driver == "nvidia"):
        allowed = f"{'0 or' if function.driver == 'nvidia' else 'at most'} {function.max_vfs}"
        raise BadInput(f"The card {card.address} can have {allowed} VFs, not {count}.")
    step = SetVfCount(CardRef.of(host, card), count, not for_vfio)
    return Resource(Setup(f"vfs-{card.address}", card.name, str(count), automatic), (step,))


def current(folder: Path) -> int:
    return sysfs.number(folder / "sriov_numvfs") or 0


def set_count(root: Path, address: str, count: int) -> None:
    folder = root / "bus/pci/devices" / address
    driver = sysfs.link_name(folder / "driver")
    if current(folder) != count:
        if driver is None:
            raise NotReady(f"The card {address} has no driver, and only its driver can make VFs. Load that first.")
        for vf in vfs_in(folder):
            _check_idle(root, vf)
        # The kernel goes from one count to another only by way of 0.
        for step in [0] * bool(current(folder) and count) + [count]:
            _write(folder, driver, step)
    if not kernel.wait_until(lambda: len(vfs_in(folder)) == count):
        raise NotReady(f"Only {len(vfs_in(folder))} of {count} VFs of {address} have appeared. See `dmesg`.")


def _check_idle(root: Path, vf: str) -> None:
    folder = root / "bus/pci/devices" / vf
    device_nodes.check_unused(root, vf)
    if any(folder.glob("mdev_supported_types/*/devices/*")) or sysfs.number(folder / "nvidia/current_vgpu_type"):
        raise VnpuError(f"The VF {vf} has a vGPU or mdev on it, so its card's VF count cannot change. Remove that.")


def _write(folder: Path, driver: str, count: int) -> None:
    if driver == "nvidia":
        if not NVIDIA_SCRIPT.exists():
            raise NotReady(f"NVIDIA's VFs are made by {NVIDIA_SCRIPT}, which is missing. Install the vGPU manager.")
        tools.run(str(NVIDIA_SCRIPT), "-e" if count else "-d", folder.name, timeout=kernel.WRITE_TIMEOUT)
        return
    try:
        kernel.write(folder / "sriov_numvfs", count)
    except OSError as error:
        causes = {
            errno.ENOENT: f"its driver, {driver}, has no SR-IOV support",
            errno.ENOMEM: "the firmware left too little address space; boot with pci=realloc",
        }
        raise NotReady(
            f"The card {folder.name} cannot have {count} VFs: {causes.get(error.errno or 0, error.strerror)}."
        ) from error


class _Found(TypedDict):
    count: int
    probe: int | None


class SetVfCount(Step, action="sriov.count", summary="setting its number of VFs"):
    card: CardRef
    count: int
    probe: bool  # Whether the host's drivers may take the VFs.

    def observe(self) -> _Found:
        folder = self.card.folder()
        return {"count": current(folder), "probe": sysfs.number(folder / "sriov_drivers_autoprobe")}

    def do(self) -> None:
        self.card.check()
        if not self.holds():
            if not self.probe:
                self._set_probing(0)
            set_count(self.card.sysfs, str(self.card), self.count)
            kernel.settle(self.card.sysfs)

    def undo(self, found: _Found) -> None:
        if not self.card.change():
            self._set_probing(found["probe"])
            # A count that is not ours is someone else's doing. 0 is where a change that failed half way leaves it.
            if found["count"] != self.count and current(self.card.folder()) in (self.count, 0):
                set_count(self.card.sysfs, str(self.card), found["count"])

    def holds(self) -> bool:
        return not self.card.change() and len(vfs_in(self.card.folder())) == self.count

    def _set_probing(self, value: int | None) -> None:
        switch = self.card.folder() / "sriov_drivers_autoprobe"
        if value is not None and sysfs.number(switch) not in (None, value):
            kernel.write(switch, value)
