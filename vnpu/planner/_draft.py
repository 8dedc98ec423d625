"""A plan being drawn up: the host's resources as they will be, and the changes so far."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar

from vnpu.allocation.inventory import Inventory
from vnpu.allocation.ranking import Notes
from vnpu.types.domain import DomainConfig
from vnpu.types.errors import BadInput, NotReady, VnpuError
from vnpu.types.host import Host
from vnpu.types.plan import Busy, Drift, Plan, Preview, Resource, State, Step
from vnpu.types.records import Grant, Record, Setup, Slice, Storage, describe, key_of, missing

R = TypeVar("R", bound=Record)
P = ParamSpec("P")


class Draft(Inventory):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.origin: str | None = None
        self.notes = Notes()
        self.previews: list[Preview] = []
        self.direct_edits: dict[str, DomainConfig] = {}
        self.chosen_grants: dict[str, Grant] = {}  # By slice, where one was chosen together with others.
        self.taken_over: set[str] = set()  # The keys of resources that get this plan's origin.
        self.drifts: dict[str, list[Drift]] = defaultdict(list)
        self.already_done: tuple[type[Step], ...] = ()
        self.keeps: list[str] = []
        self.loses: list[str] = []
        self._forgotten: list[Resource] = []
        self._predecessors: dict[str, Resource] = {}
        self._moved: dict[str, Resource] = {}
        self._wanted: dict[str, Resource] = {}
        self._removed: list[Resource] = []

    def is_wanted(self, key: str) -> bool:
        return key in self._wanted

    def users_of(self, key: str) -> list[str]:
        return [resource.key for resource in self.resources.values() if key in resource.needs]

    def find(self, kind: type[R], name: str) -> R | None:
        """A record that the plan may build on or change."""
        resource = self.resources.get(key_of(kind.kind, name))
        if resource is None or not isinstance(resource.record, kind):
            return None
        _check_settled(resource)
        if resource.state == State.QUARANTINED:
            raise VnpuError(f"The {describe(resource.key)} is quarantined: {resource.problem} Then {resource.retry}.")
        return resource.record

    def require(self, kind: type[R], name: str) -> R:
        found = self.find(kind, name)
        if found is None:
            raise missing(key_of(kind.kind, name))
        return found

    def refuse(self, problem: str) -> None:
        """For what this host cannot run. A preview of the XML only warns."""
        if not self.host.hypervisor.is_preview:
            raise NotReady(problem)
        self.notes.warnings.append(problem)

    def put(self, resource: Resource) -> None:
        if resource.key in self._wanted:
            raise BadInput(f"The spec names the {describe(resource.key)} twice. Give each its own name.")
        self.revise(resource)

    def revise(self, resource: Resource) -> None:
        old = self.host.resources.get(resource.key)
        if any(resource.key == removed.key for removed in self._removed):
            raise BadInput(
                f"The {describe(resource.key)} would go with its owner, and is named again. To rename a VM with its "
                "disk and slices, run `virsh domrename` first. Otherwise prune in one step, and apply in the next."
            )
        # Whatever first made a resource remains the only spec that may remove it.
        if old is not None and resource.key not in self.taken_over:
            resource = replace(resource, origin=old.origin)
        elif not isinstance(resource.record, Setup | Storage):
            resource = replace(resource, origin=self.origin)
        self._wanted[resource.key] = resource
        self._enter(resource)

    def update(self, record: Record) -> None:
        """Its steps stay as they are."""
        self.revise(replace(self.resources[key_of(record.kind, record.name)], record=record))

    def remove(self, key: str) -> None:
        self._removed.append(self._take_out(key))

    def forget(self, key: str) -> Resource:
        """For what another resource takes over as it is."""
        self._forgotten.append(self._take_out(key))
        return self._forgotten[-1]

    def earlier(self, key: str) -> Resource | None:
        """The resource as it was, the VM that it was before a rename, or the storage that it left."""
        return self.host.resources.get(key) or self._predecessors.get(key)

    def inherit(self, key: str, predecessor: Resource) -> None:
        """From one that is in another host's ledger."""
        self._predecessors[key] = predecessor

    def succeed(self, former: str, key: str) -> None:
        self._predecessors[key] = self.forget(former)
        for granted in self.slices_of(former):
            self.find(Slice, granted.name)
            moved = replace(self.resources[key_of("slice", granted.name)], record=replace(granted, owner=key))
            self._enter(moved)
            self._moved[moved.key] = moved

    def _take_out(self, key: str) -> Resource:
        if key not in self.resources:
            raise missing(key)
        _check_settled(self.resources[key])
        return self._leave(key)

    def plan(self) -> Plan:
        users = defaultdict(list)
        for resource in self.resources.values() if self._removed else ():
            for key in resource.needs:
                users[key].append(resource)
        for removed in self._removed:
            for user in users[removed.key]:
                _check_settled(user)
            if users[removed.key]:
                names = ", ".join(describe(user.key) for user in users[removed.key])
                raise VnpuError(f"The {describe(removed.key)} is in use by {names}. It can go once nothing uses it.")
        before, wanted = self.host.resources, self._moved | self._wanted
        drifts = {key: found for key, found in self.drifts.items() if found and key in before}
        return Plan(
            create=tuple(new for key, new in self._wanted.items() if key not in before),
            update=tuple(new for key, new in wanted.items() if key in before and (new != before[key] or key in drifts)),
            delete=tuple(self._removed),
            kept=tuple(key for key in self._wanted if key in before),
            warnings=tuple(dict.fromkeys(self.notes.warnings)),
            explanation=tuple(self.notes.explanation or ()),
            previews=tuple(self.previews),
            replaced=tuple(before[key] for key in wanted if key in before),
            forget=tuple(self._forgotten),
            drifts=drifts,
            direct_edits=self.direct_edits,
            keeps=tuple(self.keeps),
            loses=tuple(self.loses),
            already_done=self.already_done,
        )


def planned(decide: Callable[Concatenate[Draft, P], None]) -> Callable[Concatenate[Host, P], Plan]:
    """Turn a function that changes a Draft into one that takes a Host, and returns the Plan."""

    @functools.wraps(decide)
    def make_plan(host: Host, /, *arguments: P.args, **options: P.kwargs) -> Plan:
        decide(draft := Draft(host), *arguments, **options)
        return draft.plan()

    return make_plan


def _check_settled(resource: Resource) -> None:
    if resource.plan is not None:
        raise Busy(resource)
