"""Making Placement agree with this host's ledger, which is the truth."""

import contextlib
import fcntl
import json
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from vnpu.fleet import inventory
from vnpu.fleet.demand import custom
from vnpu.fleet.inventory import HOST, Holdings, Stock
from vnpu.fleet.placement import HOST_TRAIT, Allocation, Claim, Conflict, Placement, consumer_id, provider_id
from vnpu.linux import machine
from vnpu.manager.core import Manager
from vnpu.types.catalog import DiskImage
from vnpu.types.errors import BadInput, VnpuError
from vnpu.types.plan import State

log = logging.getLogger(__name__)
GRACE = 300.0  # For a claim's order to arrive.
_ATTEMPTS = 5
_IN_LEDGER = 0.0  # In the place of the time at which a claim was first seen without its server.


def keep_published(manager: Manager, arrived: str | None = None) -> None:
    """After a change. It stands even if Placement is away, and `watch` makes up for that later."""
    fleet = manager.settings().fleet
    if fleet and fleet.uri and not manager.dry_run:
        try:
            publish(manager, arrived=arrived)
        except Conflict as error:
            log.info("Placement is left for the next change to correct, as other claims are under way. %s", error)
        except VnpuError as error:
            log.warning("Placement does not know of this yet; `vnpu fleet-publish` will tell it. %s", error)


def publish(manager: Manager, grace: float = GRACE, arrived: str | None = None) -> bool:
    """False if there was nothing to change. A server that has `arrived` takes its claim from its former host."""
    fleet = manager.settings().fleet
    if fleet is None or fleet.uri is None:
        raise BadInput("This host is in no fleet. Set `placement` and `uri` under `fleet` in its settings.")
    publisher = _Publisher(Placement(fleet), fleet.uri, manager.dry_run, arrived)
    with _notes(manager) as first_seen:
        for attempts_left in reversed(range(_ATTEMPTS)):
            host = manager.observe(ask_libvirt=None)
            ready = [resource.record for resource in host.resources.values() if resource.state == State.READY]
            traits = {HOST_TRAIT, *(custom("IMAGE", image.name) for image in ready if isinstance(image, DiskImage))}
            try:
                publisher.run(inventory.of_host(host, fleet.cpu_ratio), traits, first_seen, grace)
                break
            except Conflict:
                if not attempts_left:
                    raise
    return publisher.changed


@contextlib.contextmanager
def _notes(manager: Manager) -> Iterator[dict[str, float]]:
    """Their lock keeps an older reading of the ledger from being published after a newer one."""
    path = manager.layout.run / "fleet.json"
    if manager.dry_run:
        yield _parsed(path.read_text() if path.exists() else "")
        return
    machine.make_folder(path.parent, 0o711)
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        notes = _parsed(file.read())
        try:
            yield notes
        finally:
            file.truncate(0)
            json.dump(notes, file)


def _parsed(text: str) -> dict[str, float]:
    """Losing them only makes a stray claim last longer."""
    try:
        return dict(json.loads(text))
    except ValueError:
        return {}


class _Publisher:
    def __init__(self, placement: Placement, uri: str, dry_run: bool, arrived: str | None) -> None:
        self._placement, self._uri, self._root, self._dry_run = placement, uri, provider_id(uri), dry_run
        self._arrived, self.changed = arrived, False

    def run(self, found: Holdings, traits: set[str], first_seen: dict[str, float], grace: float) -> None:
        claims = self._placement.claims_on(self._root)
        held = self._held(found, claims)
        for consumer in set(first_seen).difference(claims):
            del first_seen[consumer]
        now = time.time()
        strays = [claim for claim in claims if claim not in held and now - first_seen.setdefault(claim, now) >= grace]
        self._write({consumer: Claim({}, claims.pop(consumer).generation) for consumer in strays})
        for consumer in strays:
            del first_seen[consumer]
        first_seen.update(dict.fromkeys(held, _IN_LEDGER))

        known = self._placement.providers(in_tree=self._root)
        cards = {HOST, *found.stocks, *(card for server in found.servers.values() for card in server)}
        names = {provider_id(self._name(card)): card for card in sorted(cards)}
        used, claimed = _sums(list(held.values())), _sums([claim.allocation for claim in claims.values()])
        for provider in [*names, *(provider for provider in known if provider not in names)]:
            if provider not in known:
                parent = None if provider == self._root else self._root
                body = {"uuid": provider, "name": self._name(names[provider]), "parent_provider_uuid": parent}
                self._change("POST", "/resource_providers", body)
            if provider not in names and not claimed[provider]:
                self._change("DELETE", f"/resource_providers/{provider}")
                continue
            # A class that is claimed cannot be taken away, but none of it need be free.
            stocks = dict.fromkeys((*claimed[provider], *used[provider]), Stock(0, 0))
            stocks |= found.stocks.get(names[provider], {}) if provider in names else {}
            self._put_stocks(provider, {name: _entry(stock, used[provider][name]) for name, stock in stocks.items()})
        self._put_traits(traits)
        old = {consumer: claims.get(consumer, Claim({})) for consumer in held}
        changed = {consumer: new for consumer, new in held.items() if new != old[consumer].allocation}
        self._write({consumer: Claim(new, old[consumer].generation) for consumer, new in changed.items()})

    def _name(self, card: str) -> str:
        return f"{self._uri} {card}" if card else self._uri

    def _held(self, found: Holdings, claims: dict[str, Claim]) -> dict[str, Allocation]:
        held = {}
        for server, cards in found.servers.items():
            consumer = consumer_id(server)
            if server == self._arrived:
                claims[consumer] = self._placement.claim_of(consumer)
            if consumer in claims or not self._placement.claim_of(consumer).allocation:
                held[consumer] = {provider_id(self._name(card)): amounts for card, amounts in cards.items()}
            else:
                log.warning("Another host has a server '%s' too, so this host's is known only with --here.", server)
        return held

    def _put_stocks(self, provider: str, wanted: dict[str, dict[str, float]]) -> None:
        path = f"/resource_providers/{provider}/inventories"
        old = self._placement.call("GET", path)
        if old is not None and old["inventories"] != wanted:
            for name in set(wanted).difference(old["inventories"]):
                if name.startswith("CUSTOM_"):
                    self._change("PUT", f"/resource_classes/{name}")
            self._change("PUT", path, old | {"inventories": wanted})

    def _put_traits(self, wanted: set[str]) -> None:
        """Those that an operator gave it stay."""
        path = f"/resource_providers/{self._root}/traits"
        old = self._placement.call("GET", path)
        if old is not None:
            wanted = wanted | {name for name in old["traits"] if not name.startswith("CUSTOM_VNPU_")}
            for name in wanted.difference(old["traits"]):
                self._change("PUT", f"/traits/{name}")
            if wanted != set(old["traits"]):
                self._change("PUT", path, old | {"traits": sorted(wanted)})

    def _write(self, claims: dict[str, Claim]) -> None:
        self.changed |= bool(claims)
        if not self._dry_run:
            self._placement.write(claims)

    def _change(self, method: str, path: str, body: object = None) -> None:
        self.changed = True
        if not self._dry_run:
            self._placement.call(method, path, body)


def _sums(allocations: list[Allocation]) -> dict[str, Counter[str]]:
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    for allocation in allocations:
        for provider, amounts in allocation.items():
            sums[provider].update(amounts)
    return sums


def _entry(stock: Stock, held_by_servers: int) -> dict[str, float]:
    """Whatever is neither free nor a server's is reserved."""
    capacity = max(stock.free, 0) + held_by_servers
    total = max(stock.total, capacity, 1)
    units = {"min_unit": 1, "max_unit": total, "step_size": 1}
    return {"total": total, "reserved": total - capacity, "allocation_ratio": 1.0, **units}
