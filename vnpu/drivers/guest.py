"""A vNPU as its guest sees it: a card, whose slices the agent leases from the host."""

from collections.abc import Mapping

from vnpu.drivers.served import ServedDriver, make_daemon_folder
from vnpu.host import daemons, vnpu_devices
from vnpu.model.errors import BadInput
from vnpu.model.host import Host
from vnpu.model.layout import Layout
from vnpu.model.plan import Action, Args, Step
from vnpu.model.records import Attachment, Card, Grant, is_vm
from vnpu.model.topology import Topology
from vnpu.wire.window import MAX_LEASES


def _start_agent(args: Args) -> None:
    daemons.ensure(make_daemon_folder(args), "vnpu.agent.daemon", args["slices"], args["device"])


def cards(layout: Layout) -> list[Card]:
    return [
        Card(identity.name, "guest", identity.memory, MAX_LEASES, address=folder.name, numa_node=node)
        for folder, identity, node in vnpu_devices.find(layout.sysfs)
    ]


class GuestDriver(ServedDriver):
    enforced_by = "host"
    actions: Mapping[str, Action] = {
        **ServedDriver.actions,
        "guest.agent": Action("starting its agent", _start_agent),
    }

    def discover(self, layout: Layout, topology: Topology) -> list[Card]:
        return cards(layout)

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        if is_vm(owner):
            raise BadInput("A guest's vNPU cannot be handed on to a nested VM. Use a container.")
        return super().attachment(host, card, grant, name, owner)

    def card_steps(self, layout: Layout, card: Card) -> tuple[Step, ...]:
        args = {
            "folder": str(layout.card_folder(card.name)),
            "slices": str(layout.slices),
            "device": str(layout.sysfs / "bus/pci/devices" / str(card.address)),
        }
        return (Step("guest.agent", args),)
