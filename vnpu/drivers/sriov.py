"""A VF as a slice, with a NIC's settings for it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import Any

from vnpu.drivers import vf_count, vfio
from vnpu.drivers.mechanism import (
    Mechanism,
    Survey,
    change_of_card,
    check_card,
    device_folder,
    on_card,
    vfs_in,
)
from vnpu.host import sysfs
from vnpu.model.codec import to_plain
from vnpu.model.errors import BadInput, NotReady, VnpuError
from vnpu.model.host import Host
from vnpu.model.offer import Offer, Template
from vnpu.model.plan import Action, Args, Resource, Step
from vnpu.model.records import Card, Slice
from vnpu.model.topology import PciFunction
from vnpu.model.units import WHOLE

# For each setting: netlink's attribute, its field there, and pyroute2's name for setting it.
_NETLINK = {
    "mac": ("IFLA_VF_MAC", "mac"),
    "vlan": ("IFLA_VF_VLAN", "vlan"),
    "spoof_check": ("IFLA_VF_SPOOFCHK", "spoofchk"),
    "trust": ("IFLA_VF_TRUST", "trust"),
}
_WITH_VFS = 1  # RTEXT_FILTER_VF


def _future_vfs(folder: Path, function: PciFunction) -> list[str]:
    """Where they will appear, from the routing ids that the card states."""
    offset, stride = sysfs.number(folder / "sriov_offset"), sysfs.number(folder / "sriov_stride")
    if offset is None or stride is None:
        return []
    domain, bus, rest = function.address.split(":")
    own = int(bus, 16) << 8 | int(rest[:2], 16) << 3 | int(rest[3])
    ids = (own + offset + stride * number for number in range(function.max_vfs))
    return [f"{domain}:{one >> 8:02x}:{one >> 3 & 31:02x}.{one & 7}" for one in ids]


@contextlib.contextmanager
def _link(args: Args) -> Iterator[tuple[Any, int, int]]:
    """Netlink, the index of the card's interface, and the VF's number."""
    from pyroute2 import IPRoute, NetlinkError

    folder = device_folder(args)
    interfaces = sorted(folder.glob("net/*/ifindex"))
    if not interfaces or Path(args["sysfs"]) != sysfs.LIVE:
        raise BadInput(
            f"The card {args['card']} has no network interface here. Leave out mac, vlan, spoof_check and trust."
        )
    try:
        with IPRoute() as netlink:
            yield netlink, int(sysfs.text(interfaces[0])), vfs_in(folder).index(args["vf"])
    except NetlinkError as error:
        raise VnpuError(
            f"The driver of {args['card']} refused a VF setting: {error.args[-1]}. Is its link up?"
        ) from error


def _nic_settings(args: Args) -> dict[str, Any]:
    """The present value of each setting that the slice names."""
    with _link(args) as (netlink, index, number):
        (link,) = netlink.link("get", index=index, ext_mask=_WITH_VFS)
        vf = link.get_attr("IFLA_VFINFO_LIST").get_attrs("IFLA_VF_INFO")[number]
        return {key: vf.get_attr(_NETLINK[key][0])[_NETLINK[key][1]] for key in args["settings"]}


def _set_nic(args: Args, settings: dict[str, Any]) -> None:
    now = _nic_settings(args)
    with _link(args) as (netlink, index, number):
        for key, value in settings.items():
            if now[key] != value:
                attribute, field = _NETLINK[key]
                entry = {"attrs": [(attribute, {"vf": number, field: value})]}
                netlink.link("set", index=index, IFLA_VFINFO_LIST={"attrs": [("IFLA_VF_INFO", entry)]})


def _exists(args: Args) -> bool:
    return not change_of_card(args) and args["vf"] in vfs_in(device_folder(args))


def _check_vf(args: Args) -> None:
    check_card(args)
    if not _exists(args):
        raise NotReady(f"The card {args['card']} has no VF {args['vf']}. Set its count with `vnpu card-set --vfs`.")


def _found(args: Args) -> dict[str, Any]:
    _check_vf(args)
    return _nic_settings(args) if args["settings"] else {}


def _configure(args: Args) -> None:
    _check_vf(args)
    if args["settings"]:
        _set_nic(args, args["settings"])


def _restore(args: Args, found: dict[str, Any]) -> None:
    if found and _exists(args):
        _set_nic(args, found)


def _holds(args: Args) -> bool:
    return _exists(args) and (not args["settings"] or _nic_settings(args) == args["settings"])


class Sriov(Mechanism):
    via = "sriov"
    enforced_by = "card"
    serves = ("vm",)
    actions = MappingProxyType(
        {**vf_count.ACTIONS, "sriov.vf": Action("setting up its VF", _configure, _restore, _found, _holds)}
    )

    def offer(self, survey: Survey, function: PciFunction) -> Offer | None:
        if not function.max_vfs or function.driver == "nvidia":  # Its VFs do nothing without a vGPU on them.
            return None
        vfs = survey.vfs_of(function) or _future_vfs(survey.folder(function.address), function)
        if not vfs:
            return Offer(self.via, obstacle=f"The card has no VFs. Run `vnpu card-set {function.address} --vfs COUNT`.")
        template = Template("vf", max(WHOLE // len(vfs), 1), uses=(("VFs", 1),), details=(("vfs", len(vfs)),))
        return Offer(self.via, (template,), (("VFs", len(vfs)),), vfs=tuple(vfs))

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        count = vf_count.setup(host, card, granted.grant.details["vfs"], for_vfio=True)
        return count, vfio.binding(host, card, str(granted.grant.seat), (count.key,))

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        vf, nic = str(granted.grant.seat), granted.grant.asked.nic if granted.grant.asked else None
        settings = {
            key: value if key == "mac" else int(value)
            for key, value in (to_plain(nic) or {}).items()
            if value is not None
        }
        return Step("sriov.vf", on_card(host, card) | {"vf": vf, "settings": settings}), vfio.tenancy(
            host, card, (vf,), granted.owner
        )
