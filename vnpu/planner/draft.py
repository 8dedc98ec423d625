"""A plan being drawn up: the host's resources as they will be, and the changes so far."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar, cast

from vnpu.model.driver import Driver
from vnpu.model.errors import BadInput, NotFound, VnpuError
from vnpu.model.host import Host
from vnpu.model.plan import Busy, Lapse, Plan, Preview, Resource, State
from vnpu.model.records import Card, Grant, Record, Setup, Slice, Storage, describe, key_of
from vnpu.model.units import WHOLE, parse_address
from vnpu.planner.free import Free

R = TypeVar("R", bound=Record)


class Draft:
    def __init__(
        self, host: Host, drivers: Mapping[str, Driver], origin: str | None = None, explain: bool = False
    ) -> None:
        self.host, self.drivers, self.origin, self.explain = host, drivers, origin, explain
        self.warnings: list[str] = []
        self.explanation: list[str] = []
        self.previews: list[Preview] = []
        self.held_functions: dict[str, Slice] = {}
        self.chosen_grants: dict[str, Grant] = {}  # By slice, where one was chosen together with others.
        self.taken_over: set[str] = set()  # The keys of resources that get this plan's origin.
        self.lapses: dict[str, list[Lapse]] = defaultdict(list)
        self.keeps: list[str] = []
        self.loses: list[str] = []
        self._forgotten: list[Resource] = []
        self._predecessors: dict[str, Resource] = {}
        self._moved: dict[str, Resource] = {}
        self._resources: dict[str, Resource] = {}
        self._wanted: dict[str, Resource] = {}
        self._removed: list[Resource] = []
        # Indexes and running totals, so that placing a slice costs the same however many there are.
        self._records: dict[str, dict[str, Record]] = defaultdict(dict)
        self._owned: dict[str | None, dict[str, Slice]] = defaultdict(dict)
        self._shares, self._memory, self._counts = Counter[str](), Counter[str](), Counter[str]()
        self._found = {name: card for card in host.found_cards for name in (card.name, card.address) if name}
        self._listed = [card for card in host.found_cards if card.listed]
        for resource in host.resources.values():
            self._enter(resource)

    def records(self, kind: type[R]) -> list[R]:
        return cast(list[R], list(self._records[kind.kind].values()))

    def resource(self, key: str) -> Resource:
        return self._resources[key]

    def resources(self) -> list[Resource]:
        return list(self._resources.values())

    def is_wanted(self, key: str) -> bool:
        return key in self._wanted

    def cards(self) -> list[Card]:
        """Those that the planner may choose unasked."""
        return [*self._listed, *self.records(Card)]

    def card(self, name_or_address: str) -> Card | None:
        made = cast(Card | None, self._records["card"].get(name_or_address))
        return made or self._found.get(name_or_address) or self._found.get(parse_address(name_or_address) or "")

    def free_on(self, card: Card) -> Free:
        return Free(WHOLE - self._shares[card.name], card.memory - self._memory[card.name])

    def count_on(self, card: Card) -> int:
        return self._counts[card.name]

    def slices_on(self, card: Card) -> list[Slice]:
        return [granted for granted in self.records(Slice) if granted.card == card.name]

    def users_of(self, key: str) -> list[str]:
        return [resource.key for resource in self._resources.values() if key in resource.needs]

    def slices_of(self, owner: str) -> list[Slice]:
        return sorted(self._owned[owner].values(), key=lambda granted: granted.name)

    def find(self, kind: type[R], name: str) -> R | None:
        """A record that the plan may build on or change."""
        resource = self._resources.get(key_of(kind.kind, name))
        if resource is None or not isinstance(resource.record, kind):
            return None
        _check_settled(resource)
        if resource.state == State.QUARANTINED:
            raise VnpuError(f"The {describe(resource.key)} is quarantined: {resource.problem} Then {resource.retry}.")
        return resource.record

    def require(self, kind: type[R], name: str) -> R:
        found = self.find(kind, name)
        if found is None:
            raise _missing(key_of(kind.kind, name))
        return found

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
        if resource.key in self._resources:
            self._count(self._resources[resource.key].record, -1)
        self._wanted[resource.key] = resource
        self._enter(resource)

    def remove(self, key: str) -> None:
        self._removed.append(self._take_out(key))

    def forget(self, key: str) -> Resource:
        """For what another resource takes over as it is."""
        self._forgotten.append(self._take_out(key))
        return self._forgotten[-1]

    def predecessor(self, key: str) -> Resource | None:
        """The VM that this one was before a rename, or the storage that it left."""
        return self._predecessors.get(key)

    def earlier(self, key: str) -> Resource | None:
        return self.host.resources.get(key) or self.predecessor(key)

    def succeed(self, former: str, key: str) -> None:
        self._predecessors[key] = self.forget(former)
        for granted in self.slices_of(former):
            self.find(Slice, granted.name)
            moved = replace(self._resources[key_of("slice", granted.name)], record=replace(granted, owner=key))
            self._count(granted, -1)
            self._enter(moved)
            self._moved[moved.key] = moved

    def _take_out(self, key: str) -> Resource:
        if key not in self._resources:
            raise _missing(key)
        _check_settled(self._resources[key])
        removed = self._resources.pop(key)
        self._count(removed.record, -1)
        del self._records[removed.record.kind][removed.record.name]
        return removed

    def plan(self) -> Plan:
        users = defaultdict(list)
        for resource in self._resources.values() if self._removed else ():
            for key in resource.needs:
                users[key].append(resource)
        for removed in self._removed:
            for user in users[removed.key]:
                _check_settled(user)
            if users[removed.key]:
                names = ", ".join(describe(user.key) for user in users[removed.key])
                raise VnpuError(f"The {describe(removed.key)} is in use by {names}. It can go once nothing uses it.")
        before, wanted = self.host.resources, self._moved | self._wanted
        lapses = {key: found for key, found in self.lapses.items() if found and key in before}
        return Plan(
            create=tuple(new for key, new in self._wanted.items() if key not in before),
            update=tuple(new for key, new in wanted.items() if key in before and (new != before[key] or key in lapses)),
            delete=tuple(self._removed),
            kept=tuple(key for key in self._wanted if key in before),
            warnings=tuple(dict.fromkeys(self.warnings)),
            explanation=tuple(self.explanation),
            previews=tuple(self.previews),
            replaced=tuple(before[key] for key in wanted if key in before),
            forget=tuple(self._forgotten),
            lapses=lapses,
            keeps=tuple(self.keeps),
            loses=tuple(self.loses),
        )

    def _enter(self, resource: Resource) -> None:
        record = resource.record
        self._resources[resource.key] = resource
        self._records[record.kind][record.name] = record
        self._count(record, 1)

    def _count(self, record: Record, sign: int) -> None:
        if not isinstance(record, Slice):
            return
        self._counts[record.card] += sign
        if record.parent is None:
            self._shares[record.card] += sign * record.grant.share
            self._memory[record.card] += sign * record.grant.memory
        if sign > 0:
            self._owned[record.owner][record.name] = record
            # Never taken out again: what a plan deletes goes only after what it creates has come.
            self.held_functions.update(dict.fromkeys(record.attachment.functions, record))
        else:
            del self._owned[record.owner][record.name]


def _missing(key: str) -> NotFound:
    kind = key.partition("/")[0]
    return NotFound(f"There is no {describe(key)}. See `vnpu {'list --all' if kind == 'vm' else kind + '-list'}`.")


def _check_settled(resource: Resource) -> None:
    if resource.plan is not None:
        raise Busy(resource)
