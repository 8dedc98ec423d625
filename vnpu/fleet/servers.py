"""Servers, on this host alone or across a fleet. The keys of what is returned are public JSON fields."""

import functools
import logging
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from vnpu.fleet import demand, orders
from vnpu.fleet.claims import Claimer
from vnpu.fleet.errors import Unreachable
from vnpu.fleet.orders import Errand
from vnpu.fleet.placement import Placement, consumer_id
from vnpu.manager import servers
from vnpu.manager.core import Manager
from vnpu.manager.reports import Row
from vnpu.manager.servers import Order
from vnpu.model import signals
from vnpu.model.catalog import Flavor
from vnpu.model.errors import DoesNotFit, VnpuError
from vnpu.model.settings import Fleet
from vnpu.model.side_by_side import as_they_end
from vnpu.runtimes import domains

log = logging.getLogger(__name__)


def servers_of(manager: Manager, only_here: bool) -> "OneHost | WholeFleet":
    domains.check_local(manager.uri)
    fleet = manager.settings().fleet
    return OneHost(manager) if only_here or fleet is None else WholeFleet(manager, fleet)


class OneHost:
    def __init__(self, manager: Manager) -> None:
        fleet = manager.settings().fleet
        self._manager, self._uri = manager, fleet.uri if fleet else None

    def rows(self) -> list[Row]:
        return [row | {"host": self._uri} for row in servers.rows(self._manager)]

    def row(self, name: str) -> Row:
        return _named(self.rows(), name)

    def create(self, order: Order) -> Row:
        return self._change(Errand("create", order=order))

    def resize(self, name: str, flavor: Flavor, wait: bool) -> Row:
        return self._change(Errand("resize", (name,), flavor=flavor, wait=wait))

    def delete(self, names: Collection[str]) -> Row:
        return self._change(Errand("delete", tuple(names)))

    def _change(self, errand: Errand) -> Row:
        return _merged({self._uri: orders.carry_out(self._manager, errand)})


class WholeFleet:
    def __init__(self, manager: Manager, fleet: Fleet) -> None:
        self._manager, self._own_uri, self._placement = manager, fleet.uri, Placement(fleet)

    def rows(self) -> list[Row]:
        found: dict[str, Any] = {}
        for uri, error in self._ask(dict.fromkeys(self._placement.hosts().values(), Errand("list")), found).items():
            log.warning("The servers of %s are left out. %s", uri, error)
        return sorted((row | {"host": uri} for uri in found for row in found[uri]), key=lambda row: row["name"])

    def row(self, name: str) -> Row:
        ((uri, rows),) = self._require({self._host_of(name): Errand("list")}).items()
        return _named(rows, name) | {"host": uri}

    def resize(self, name: str, flavor: Flavor, wait: bool) -> Row:
        return _merged(self._require({self._host_of(name): Errand("resize", (name,), flavor=flavor, wait=wait)}))

    def delete(self, names: Collection[str]) -> Row:
        by_host = defaultdict(list)
        for name in names:
            by_host[self._host_of(name)].append(name)
        return _merged(self._require({uri: Errand("delete", tuple(some)) for uri, some in by_host.items()}))

    def create(self, order: Order) -> Row:
        """A host that is away, or has less room than Placement thought, is passed over for another."""
        settings = self._manager.settings()
        wanted = demand.of_flavor(order.flavor, settings)
        claimer = Claimer(self._placement, wanted, order.image, settings.strategy, self._manager.dry_run)
        hosts: dict[str, str] = {}  # By server: those that have a claim.
        rounds: list[dict[str, Any]] = []
        refusals: dict[str, VnpuError] = {}
        try:
            while unplaced := [name for name in order.names if name not in hosts]:
                batches = defaultdict(list)
                for name in unplaced:
                    with signals.deferred():
                        if (uri := claimer.claim(name, but=refusals)) is None:
                            raise _no_room(name, wanted, refusals)
                        hosts[name] = uri
                    log.info("server '%s': goes to %s", name, uri)
                    batches[uri].append(name)
                errands = {
                    uri: Errand("create", order=replace(order, names=tuple(some))) for uri, some in batches.items()
                }
                rounds.append({})
                for uri, error in self._ask(errands, rounds[-1]).items():
                    if not isinstance(error, Unreachable | DoesNotFit):
                        raise error
                    log.info("%s is passed over. %s", uri, error)
                    refusals[uri] = error
                    for name in batches[uri]:
                        claimer.give_back(name)
                        del hosts[name]
        except BaseException:
            with signals.deferred():
                self._take_back(claimer, hosts, rounds)
            raise
        return _merged(*rounds)

    def _take_back(self, claimer: Claimer, hosts: dict[str, str], rounds: list[dict[str, Any]]) -> None:
        made = defaultdict(list)
        for change in [] if self._manager.dry_run else _merged(*rounds)["changes"]:
            if (change["action"], change["kind"]) == ("create", "vm"):
                made[change["host"]].append(change["name"])
        for uri, error in self._ask({uri: Errand("delete", tuple(names)) for uri, names in made.items()}, {}).items():
            log.warning("Run `vnpu server-delete %s`, which are left on %s. %s", " ".join(made[uri]), uri, error)
        # A host gives back the claims of what it deletes, and keeps those of what it could not.
        for name in set(hosts).difference(*made.values()):
            try:
                claimer.give_back(name)
            except VnpuError as error:
                log.warning("The claim of '%s' is left for its host to give back. %s", name, error)

    def _host_of(self, name: str) -> str:
        providers = self._placement.claim_of(consumer_id(name)).allocation
        for root, uri in self._placement.hosts().items():
            if root in providers:
                return uri
        # One that has lost its domain, or was made while Placement was away, has no claim.
        return str(_named(self.rows(), name)["host"])

    def _require(self, errands: Mapping[str, Errand]) -> dict[str, Any]:
        done: dict[str, Any] = {}
        for error in self._ask(errands, done).values():
            for uri in done:
                log.warning("%s has done its part: %s", uri, ", ".join(errands[uri].names))
            raise error
        return done

    def _ask(self, errands: Mapping[str, Errand], done: dict[str, Any]) -> dict[str, VnpuError]:
        """Side by side. Returns the failures. Answers go into `done`, even if this is interrupted."""
        failures, cancelled = {}, threading.Event()
        ended = {uri: threading.Event() for uri in errands if uri != self._own_uri}

        def ask(uri: str) -> None:
            try:
                if uri == self._own_uri:
                    done[uri] = orders.carry_out(self._manager, errands[uri])
                else:
                    done[uri] = orders.send(uri, errands[uri], self._manager.dry_run, cancelled)
            except VnpuError as error:
                failures[uri] = error
            finally:
                ended.get(uri, threading.Event()).set()

        outcomes = as_they_end({uri: functools.partial(ask, uri) for uri in ended})
        try:
            if self._own_uri and self._own_uri in errands:
                ask(self._own_uri)  # In this thread, which has the ledger and gets the signals.
            for _, outcome in outcomes:
                outcome.result()
        finally:
            cancelled.set()
            with signals.deferred():
                for event in ended.values():
                    event.wait()
        return failures


def _named(rows: list[Row], name: str) -> Row:
    for row in rows:
        if row["name"] == name:
            return row
    raise servers.missing(name)


def _no_room(name: str, wanted: demand.Demand, refusals: dict[str, VnpuError]) -> VnpuError:
    reasons = "".join(f"\n  {error}" for error in refusals.values())
    is_full = not any(isinstance(error, Unreachable) for error in refusals.values())
    return (DoesNotFit if is_full else Unreachable)(
        f"No host {'' if is_full else 'that answers '}has room for the server '{name}', which needs {wanted}. "
        f"Nothing was made. See `vnpu fleet-list`.{reasons}"
    )


def _merged(*rounds: Mapping[Any, Row]) -> Row:
    """Hosts' reports of their plans, as one."""
    reports = [(uri, report) for answers in rounds for uri, report in answers.items()]
    changes = [change | {"host": uri} for uri, report in reports for change in report["changes"]]
    keys = "warnings", "explanation", "kept", "removed"
    lists = {key: [line for _, report in reports for line in report.get(key, ())] for key in keys}
    diff = "\n".join(report["diff"] for _, report in reports if report["diff"])
    return {"changed": bool(changes), "changes": changes, **lists, "diff": diff}
