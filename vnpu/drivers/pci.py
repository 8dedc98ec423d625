"""A real card, passed through whole. libvirt binds it to VFIO when its VM starts."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from vnpu.model.driver import Reading
from vnpu.model.errors import BadInput
from vnpu.model.host import Host
from vnpu.model.layout import Layout
from vnpu.model.plan import Action, Step
from vnpu.model.records import Attachment, Card, Grant, Slice, is_vm
from vnpu.model.spec import SliceSpec
from vnpu.model.topology import Topology
from vnpu.model.units import WHOLE


class PciDriver:
    actions: Mapping[str, Action] = MappingProxyType({})

    def discover(self, layout: Layout, topology: Topology) -> list[Card]:
        """Any endpoint can be asked for by its address. Only accelerators are listed."""
        return [
            Card(
                name="pci_" + function.address.replace(":", "_").replace(".", "_"),  # As in `virsh nodedev-list`.
                driver="pci",
                memory=0,
                max_instances=1,
                address=function.address,
                numa_node=function.numa_node,
                listed=function.is_accelerator and function.parent is None,
            )
            for function in topology.functions.values()
            if not function.is_bridge
        ]

    def carve(self, card: Card, request: SliceSpec, whole_memory: int) -> Grant:
        asked_whole = request.via == "passthrough" or (request.via is None and request.card is not None)
        if not asked_whole or request.parent or request.memory or request.share not in (None, WHOLE):
            raise BadInput(f"The card {card.address} can only be given whole. Ask for `via: passthrough`.")
        return Grant(WHOLE, 0, "passthrough", "iommu")

    def attachment(self, host: Host, card: Card, name: str, owner: str | None) -> Attachment:
        function = host.topology.functions[str(card.address)]
        if function.is_console:
            raise BadInput(f"The device {card.address} is the host's console. Choose another card.")
        if owner is not None and not is_vm(owner):
            raise BadInput(f"The card {card.address} can only go to a VM.")
        functions = tuple(one.address for one in host.topology.companions_of(function))
        return Attachment("pci", function.address, functions=functions)

    def card_steps(self, layout: Layout, card: Card) -> tuple[Step, ...]:
        return ()

    def slice_steps(self, host: Host, granted: Slice) -> tuple[Step, ...]:
        return ()

    def read(self, layout: Layout, card: Card, slices: Sequence[Slice]) -> Reading:
        return Reading(slices={granted.name: {} for granted in slices})
