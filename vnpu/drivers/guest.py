"""A vNPU as its guest sees it: a card, whose slices the agent leases from the host."""

from collections.abc import Mapping
from pathlib import Path

from vnpu.drivers.served import ServedDriver, make_daemon_folder
from vnpu.host import daemons, services, vnpu_devices
from vnpu.model.errors import BadInput
from vnpu.model.host import Host
from vnpu.model.layout import Layout
from vnpu.model.plan import Action, Args, Resource, Step
from vnpu.model.records import Attachment, Card, Grant, Setup, is_vm
from vnpu.model.topology import Topology
from vnpu.sched import policies
from vnpu.wire import control
from vnpu.wire.window import MAX_LEASES


def _start_agent(args: Args) -> None:
    services.ensure(services.AGENT, make_daemon_folder(args), args["slices"], args["device"])


def _set_policy(args: Args) -> None:
    control.call(Path(args["folder"]), "set_policy", policy=args["policy"])


def _unset_policy(args: Args, _: None) -> None:
    if daemons.pid_of(Path(args["folder"])) is not None:
        _set_policy(args | {"policy": None})


def policy_setup(layout: Layout, card: Card, policy: str) -> Resource:
    policy = policies.built_in(policy)
    step = Step("guest.policy", {"folder": str(layout.card_folder(card.name)), "policy": policy})
    return Resource(Setup(card.policy_switch, card.name, policy, automatic=False), (step,))


def cards(layout: Layout) -> list[Card]:
    return [
        Card(
            identity.name,
            "guest",
            identity.memory,
            MAX_LEASES,
            vnpu_devices.known_policy(layout.card_folder(identity.name)),
            address=folder.name,
            numa_node=node,
        )
        for folder, identity, node in vnpu_devices.find(layout.sysfs)
    ]


class GuestDriver(ServedDriver):
    enforced_by = "host"
    actions: Mapping[str, Action] = {
        **ServedDriver.actions,
        "guest.agent": Action("starting its agent", _start_agent),
        "guest.policy": Action("setting its policy", _set_policy, _unset_policy),
    }

    def policy_named(self, value: str) -> str:
        return policies.built_in(value)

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
