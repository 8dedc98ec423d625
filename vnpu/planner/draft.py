"""A plan being drawn up: the host's resources as they will be, and the changes so far."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from vnpu.model.driver import Driver
from vnpu.model.errors import BadInput, NotFound, VnpuError
from vnpu.model.host import Host
from vnpu.model.plan import Busy, Plan, Resource, State
from vnpu.model.records import Card, Record, describe, key_of

R = TypeVar("R", bound=Record)


class Draft:
    def __init__(self, host: Host, drivers: Mapping[str, Driver], origin: str | None = None) -> None:
        self.host, self.drivers, self._origin = host, drivers, origin
        self._resources = dict(host.resources)
        self._wanted: dict[str, Resource] = {}
        self._removed: list[Resource] = []
        self.warnings: list[str] = []

    def records(self, kind: type[R]) -> list[R]:
        return [resource.record for resource in self._resources.values() if isinstance(resource.record, kind)]

    def cards(self) -> list[Card]:
        return [*self.host.found_cards, *self.records(Card)]

    def find(self, kind: type[R], name: str) -> R | None:
        """A record that the plan may build on or change."""
        resource = self._resources.get(key_of(kind.kind, name))
        if resource is None or not isinstance(resource.record, kind):
            return None
        _check_settled(resource)
        if resource.state == State.QUARANTINED:
            raise VnpuError(f"The {describe(resource.key)} is quarantined: {resource.problem} Delete it first.")
        return resource.record

    def put(self, resource: Resource) -> None:
        if resource.key in self._wanted:
            raise BadInput(f"The spec names the {describe(resource.key)} twice. Give each its own name.")
        old = self.host.resources.get(resource.key)
        # Whatever first made a resource remains the only spec that may prune it.
        resource = replace(resource, origin=old.origin if old else self._origin)
        self._resources[resource.key] = self._wanted[resource.key] = resource

    def remove(self, key: str) -> None:
        if key not in self._resources:
            raise NotFound(f"There is no {describe(key)}. See `vnpu {key.partition('/')[0]}-list`.")
        _check_settled(self._resources[key])
        self._removed.append(self._resources.pop(key))

    def plan(self) -> Plan:
        for removed in self._removed:
            users = [resource for resource in self._resources.values() if removed.key in resource.needs]
            for user in users:
                _check_settled(user)
            if users:
                names = ", ".join(describe(user.key) for user in users)
                raise VnpuError(f"The {describe(removed.key)} is in use by {names}. Delete that first.")
        before = self.host.resources
        return Plan(
            create=tuple(new for key, new in self._wanted.items() if key not in before),
            update=tuple(new for key, new in self._wanted.items() if key in before and new != before[key]),
            delete=tuple(self._removed),
            warnings=tuple(self.warnings),
        )


def _check_settled(resource: Resource) -> None:
    if resource.plan is not None:
        raise Busy(resource)
