"""A VF as a slice, with a NIC's settings for it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vnpu.drivers import vf_count, vfio
from vnpu.drivers.mechanism import CardRef, Mechanism, Probe, future_vfs, vfs_in
from vnpu.linux import sysfs
from vnpu.types.codec import to_plain
from vnpu.types.errors import BadInput, NotReady, VnpuError
from vnpu.types.host import Host
from vnpu.types.offer import Offer, Template
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Card, Grant, Slice
from vnpu.types.topology import PciFunction
from vnpu.types.units import WHOLE

# For each setting: netlink's attribute, its field there, and pyroute2's name for setting it.
_NETLINK = {
    "mac": ("IFLA_VF_MAC", "mac"),
    "vlan": ("IFLA_VF_VLAN", "vlan"),
    "spoof_check": ("IFLA_VF_SPOOFCHK", "spoofchk"),
    "trust": ("IFLA_VF_TRUST", "trust"),
}
NicSettings = dict[str, str | int]
_WITH_VFS = 1  # RTEXT_FILTER_VF


class ConfigureVf(Step, action="sriov.vf", summary="setting up its VF"):
    card: CardRef
    vf: str
    settings: NicSettings

    def observe(self) -> NicSettings:
        self._check_vf()
        return self._nic_settings() if self.settings else {}

    def do(self) -> None:
        self._check_vf()
        if self.settings:
            self._set_nic(self.settings)

    def undo(self, found: NicSettings) -> None:
        if found and self._exists():
            self._set_nic(found)

    def holds(self) -> bool:
        return self._exists() and (not self.settings or self._nic_settings() == self.settings)

    def _exists(self) -> bool:
        return not self.card.change() and self.vf in vfs_in(self.card.folder())

    def _check_vf(self) -> None:
        self.card.check()
        if not self._exists():
            raise NotReady(f"The card {self.card} has no VF {self.vf}. Set its count with `vnpu card-set --vfs`.")

    @contextlib.contextmanager
    def _link(self) -> Iterator[tuple[Any, int, int]]:
        """Netlink, the index of the card's interface, and the VF's number."""
        from pyroute2 import IPRoute, NetlinkError

        folder = self.card.folder()
        interfaces = sorted(folder.glob("net/*/ifindex"))
        if not interfaces or self.card.sysfs != sysfs.LIVE:
            raise BadInput(
                f"The card {self.card} has no network interface here. Leave out mac, vlan, spoof_check and trust."
            )
        try:
            with IPRoute() as netlink:
                yield netlink, int(sysfs.text(interfaces[0])), vfs_in(folder).index(self.vf)
        except NetlinkError as error:
            raise VnpuError(
                f"The driver of {self.card} refused a VF setting: {error.args[-1]}. Is its link up?"
            ) from error

    def _nic_settings(self) -> NicSettings:
        """The present value of each setting that the slice names."""
        with self._link() as (netlink, index, number):
            (link,) = netlink.link("get", index=index, ext_mask=_WITH_VFS)
            vf = link.get_attr("IFLA_VFINFO_LIST").get_attrs("IFLA_VF_INFO")[number]
            return {key: vf.get_attr(_NETLINK[key][0])[_NETLINK[key][1]] for key in self.settings}

    def _set_nic(self, settings: NicSettings) -> None:
        now = self._nic_settings()
        with self._link() as (netlink, index, number):
            for key, value in settings.items():
                if now[key] != value:
                    attribute, field = _NETLINK[key]
                    entry = {"attrs": [(attribute, {"vf": number, field: value})]}
                    netlink.link("set", index=index, IFLA_VFINFO_LIST={"attrs": [("IFLA_VF_INFO", entry)]})


class Sriov(Mechanism):
    via = "sriov"
    enforced_by = "card"
    serves = ("vm",)

    def offer(self, probe: Probe, function: PciFunction) -> Offer | None:
        # Their VFs do nothing without a vGPU on them, or a region's port.
        if not function.max_vfs or function.driver in ("nvidia", "dfl-pci"):
            return None
        if function.driver == "amdgpu":
            return Offer(self.via, obstacle="Its VFs come from AMD's GIM driver. Load that in place of amdgpu.")
        vfs = probe.vfs_of(function) or future_vfs(probe.folder(function.address), function.max_vfs)
        if not vfs:
            return Offer(self.via, obstacle=f"The card has no VFs. Run `vnpu card-set {function.address} --vfs COUNT`.")
        template = Template("vf", max(WHOLE // len(vfs), 1), uses=(("VFs", 1),), details=(("vfs", len(vfs)),))
        return Offer(self.via, (template,), (("VFs", len(vfs)),), vfs=tuple(vfs))

    def exists(self, offer: Offer, grant: Grant) -> bool:
        return True  # Its setups say whether its VF is there.

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        count = vf_count.setup(host, card, granted.grant.details["vfs"], for_vfio=True)
        return count, vfio.binding(host, card, str(granted.grant.instance), (count.key,))

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        vf, nic = str(granted.grant.instance), granted.grant.asked.nic if granted.grant.asked else None
        given = {key: value for key, value in (to_plain(nic) or {}).items() if value is not None}
        settings = {key: value if key == "mac" else int(value) for key, value in given.items()}
        ref = CardRef.of(host, card)
        return ConfigureVf(ref, vf, settings), vfio.AssignFunctions(ref, (vf,), granted.owner)
