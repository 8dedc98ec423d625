"""A whole card: to a VM through VFIO, or to a container by its device nodes."""

from vnpu.drivers import vfio
from vnpu.drivers.device_nodes import CdiTarget, ExposeNodes
from vnpu.drivers.mechanism import CardRef, Mechanism, Probe, by_cdi
from vnpu.types.host import Host
from vnpu.types.offer import Offer, Template
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Attachment, Card, Grant, Slice, is_vm
from vnpu.types.topology import PciFunction
from vnpu.types.units import WHOLE


class Passthrough(Mechanism):
    via = "passthrough"
    enforced_by = "exclusive use"
    serves = ("vm", "container")

    def offer(self, probe: Probe, function: PciFunction) -> Offer:
        cause = "it is the host's console" if function.is_console else function.host_use
        obstacle = cause and f"The device {function.address} cannot be handed over: {cause}. Choose another."
        return Offer(self.via, (Template("whole", WHOLE),), obstacle=obstacle)

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        function = host.topology.functions[str(card.address)]
        if not is_vm(owner):
            return by_cdi(host, name, (function.address,))
        functions = tuple(other.address for other in host.topology.companions_of(function))
        return Attachment("pci", function.address, functions=functions)

    def exists(self, offer: Offer, grant: Grant) -> bool:
        return True

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        """The group is the unit, so each slice in it needs all of it bound."""
        if granted.attachment.kind != "pci":
            return ()
        topology = host.topology
        functions = [topology.functions[address] for address in granted.attachment.functions]
        group = {member.address for function in functions for member in topology.group_of(function)}
        return tuple(vfio.binding(host, card, address) for address in sorted(group))

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        ref = CardRef.of(host, card)
        companions = host.topology.companions_of(host.topology.functions[str(card.address)])
        assign = vfio.AssignFunctions(ref, tuple(function.address for function in companions), granted.owner)
        return assign, ExposeNodes(ref, CdiTarget.of(host, granted))
