"""A frozen snapshot of a machine, which is all that the planner sees of it."""

from dataclasses import dataclass

from vnpu.model.layout import Layout
from vnpu.model.plan import Resource
from vnpu.model.records import Card


@dataclass(frozen=True)
class Domain:
    name: str
    uuid: str
    state: str

    @property
    def running(self) -> bool:
        return self.state != "shut off"


@dataclass(frozen=True)
class Hypervisor:
    uri: str
    kvm: bool
    qemu_user: tuple[int, int]  # Its user and group ids.
    domains: tuple[Domain, ...] = ()


@dataclass(frozen=True)
class Host:
    layout: Layout
    arch: str
    cpus: tuple[int, ...]
    memory: int
    found_cards: tuple[Card, ...]  # Emulated cards are not found but made, so they are resources.
    resources: dict[str, Resource]
    hypervisor: Hypervisor
