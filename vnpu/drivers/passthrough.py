"""A whole card: to a VM through VFIO, or to a container by its device nodes."""

from pathlib import Path
from types import MappingProxyType

from vnpu.drivers import device_nodes, vfio
from vnpu.drivers.mechanism import Mechanism, Survey, by_cdi
from vnpu.model.host import Host
from vnpu.model.offer import Offer, Template
from vnpu.model.plan import Resource, Step
from vnpu.model.records import Attachment, Card, Grant, Slice, is_vm
from vnpu.model.topology import PciFunction
from vnpu.model.units import WHOLE


class Passthrough(Mechanism):
    via = "passthrough"
    enforced_by = "exclusive use"
    serves = ("vm", "container")
    actions = MappingProxyType(
        {
            **vfio.ACTIONS,
            "passthrough.cdi": device_nodes.cdi_action(
                lambda args: device_nodes.whole_card(Path(args["sysfs"]), args["card"])
            ),
        }
    )

    def offer(self, survey: Survey, function: PciFunction) -> Offer:
        cause = "it is the host's console" if function.is_console else function.host_use
        obstacle = cause and f"The device {function.address} cannot be handed over: {cause}. Choose another."
        return Offer(self.via, (Template("whole", WHOLE),), obstacle=obstacle)

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        function = host.topology.functions[str(card.address)]
        if not is_vm(owner):
            return by_cdi(host, name, (function.address,))
        functions = tuple(one.address for one in host.topology.companions_of(function))
        return Attachment("pci", function.address, functions=functions)

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        """The group is the unit, so each slice in it needs all of it bound."""
        if granted.attachment.kind != "pci":
            return ()
        topology = host.topology
        group = {
            one.address for own in granted.attachment.functions for one in topology.group_of(topology.functions[own])
        }
        return tuple(vfio.binding(host, card, address) for address in sorted(group))

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        functions = tuple(
            one.address for one in host.topology.companions_of(host.topology.functions[str(card.address)])
        )
        return vfio.tenancy(host, card, functions, granted.owner), device_nodes.step(
            "passthrough.cdi", host, card, granted
        )
