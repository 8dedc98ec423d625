"""A host's cards and resources, indexed, so that placing a slice costs the same however many there are."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import TypeVar, cast

from vnpu.allocation.free import Free
from vnpu.types.domain import Domain
from vnpu.types.errors import BadInput, NotFound
from vnpu.types.host import Host
from vnpu.types.plan import Resource
from vnpu.types.records import Card, Record, Slice, Vm
from vnpu.types.units import WHOLE, parse_address

R = TypeVar("R", bound=Record)


class Inventory:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.resources: dict[str, Resource] = {}
        self.held_functions: dict[str, Slice] = {}
        self._records: dict[str, dict[str, Record]] = defaultdict(dict)
        self._by_owner: dict[str | None, dict[str, Slice]] = defaultdict(dict)
        self._by_card: dict[str, dict[str, Slice]] = defaultdict(dict)
        self._shares, self._memory = Counter[str](), Counter[str]()
        self._found = {name: card for card in host.found_cards for name in (card.name, card.address) if name}
        self._listed = [card for card in host.found_cards if card.listed]
        for resource in host.resources.values():
            self._enter(resource)

    def records(self, kind: type[R]) -> list[R]:
        return cast(list[R], list(self._records[kind.kind].values()))

    def cards(self) -> list[Card]:
        """Those that may be chosen unasked."""
        return [*self._listed, *self.records(Card)]

    def card(self, name_or_address: str) -> Card | None:
        made = cast(Card | None, self._records["card"].get(name_or_address))
        return made or self._found.get(name_or_address) or self._found.get(parse_address(name_or_address) or "")

    def require_card(self, name_or_address: str) -> Card:
        if card := self.card(name_or_address):
            return card
        if name_or_address in self.host.topology.functions:
            raise BadInput(f"{name_or_address} is a PCI bridge, which stays with the host. Name a device behind it.")
        known = ", ".join(card.address or card.name for card in self.cards())
        fix = f"The cards are: {known}." if known else "Make one with `vnpu card-create`."
        raise NotFound(f"There is no card {name_or_address!r}. {fix}")

    def require_domain(self, name: str) -> tuple[Domain, Vm | None]:
        domain = self.host.hypervisor.domain(name)
        if domain is None:
            raise NotFound(f"There is no VM '{name}' at {self.host.hypervisor.uri}. See `vnpu list --all`.")
        return domain, next((vm for vm in self.records(Vm) if vm.uuid == domain.uuid), None)

    def slices_on(self, card: Card) -> Collection[Slice]:
        return self._by_card[card.name].values()

    def slices_of(self, owner: str) -> list[Slice]:
        return sorted(self._by_owner[owner].values(), key=lambda granted: granted.name)

    def ungranted(self, card: Card) -> Free:
        """By the ledger alone."""
        instances = card.max_instances - len(self._by_card[card.name])
        return Free(WHOLE - self._shares[card.name], card.memory - self._memory[card.name], (), instances)

    def _enter(self, resource: Resource) -> None:
        record = resource.record
        if old := self.resources.get(resource.key):
            self._count(old.record, -1)
        self.resources[resource.key] = resource
        self._records[record.kind][record.name] = record
        self._count(record, 1)

    def _leave(self, key: str) -> Resource:
        resource = self.resources.pop(key)
        self._count(resource.record, -1)
        del self._records[resource.record.kind][resource.record.name]
        return resource

    def _count(self, record: Record, sign: int) -> None:
        if not isinstance(record, Slice):
            return
        if record.parent is None:
            self._shares[record.card] += sign * record.grant.share
            self._memory[record.card] += sign * record.grant.memory
        if sign > 0:
            self._by_owner[record.owner][record.name] = self._by_card[record.card][record.name] = record
            # Never taken out again: what a plan deletes goes only after what it creates has come.
            self.held_functions.update(dict.fromkeys(record.attachment.functions, record))
        else:
            del self._by_owner[record.owner][record.name], self._by_card[record.card][record.name]
