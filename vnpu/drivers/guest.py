"""A vNPU as its guest sees it: a card, whose slices the agent leases from the host."""

from pathlib import Path

from vnpu.drivers.served import ServedDriver, make_daemon_folder
from vnpu.linux import daemons, services, vnpu_devices
from vnpu.sched import policies
from vnpu.types.errors import BadInput
from vnpu.types.host import Host
from vnpu.types.layout import Layout
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Attachment, Card, Grant, Setup, is_vm
from vnpu.types.topology import Topology
from vnpu.wire import control
from vnpu.wire.window import MAX_LEASES


class StartAgent(Step, action="guest.agent", summary="starting its agent"):
    folder: Path
    slices: Path
    device: Path

    def do(self) -> None:
        services.ensure(services.AGENT, make_daemon_folder(self.folder), str(self.slices), str(self.device))


class SetPolicy(Step, action="guest.policy", summary="setting its policy"):
    folder: Path
    policy: str

    def do(self) -> None:
        control.call(self.folder, "set_policy", policy=self.policy)

    def undo(self, _: None) -> None:
        if daemons.pid_of(self.folder) is not None:
            control.call(self.folder, "set_policy", policy=None)


def policy_setup(layout: Layout, card: Card, policy: str) -> Resource:
    policy = policies.built_in(policy)
    step = SetPolicy(layout.card_folder(card.name), policy)
    return Resource(Setup(card.policy_switch, card.name, policy, automatic=False), (step,))


def cards(layout: Layout) -> list[Card]:
    found = []
    for folder, identity, node in vnpu_devices.find(layout.sysfs):
        policy = vnpu_devices.known_policy(layout.card_folder(identity.name))
        found.append(
            Card(identity.name, "guest", identity.memory, MAX_LEASES, policy, address=folder.name, numa_node=node)
        )
    return found


class GuestDriver(ServedDriver):
    enforced_by = "host"

    def policy_named(self, value: str) -> str:
        return policies.built_in(value)

    def discover(self, layout: Layout, topology: Topology) -> list[Card]:
        return cards(layout)

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        if is_vm(owner):
            raise BadInput("A guest's vNPU cannot be handed on to a nested VM. Use a container.")
        return super().attachment(host, card, grant, name, owner)

    def card_steps(self, layout: Layout, card: Card) -> tuple[Step, ...]:
        device = layout.sysfs / "bus/pci/devices" / str(card.address)
        return (StartAgent(layout.card_folder(card.name), layout.slices, device),)
