"""Servers, on this host alone or across a fleet."""

import functools
import logging
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from vnpu.fleet import calls, demand
from vnpu.fleet.calls import Answer, Call
from vnpu.fleet.claims import Claimer
from vnpu.fleet.placement import Placement, consumer_id
from vnpu.fleet.remote import Unreachable
from vnpu.libvirt import domains
from vnpu.linux import signals
from vnpu.linux.threads import as_they_end
from vnpu.manager import servers
from vnpu.manager.core import Manager
from vnpu.manager.servers import ServerOrder, ServerReport
from vnpu.types.catalog import Flavor
from vnpu.types.errors import DoesNotFit, VnpuError
from vnpu.types.records import key_of, missing
from vnpu.types.reports import Outcome
from vnpu.types.settings import Fleet

log = logging.getLogger(__name__)


def servers_of(manager: Manager, only_here: bool) -> "OneHost | WholeFleet":
    domains.check_local(manager.uri)
    fleet = manager.settings().fleet
    return OneHost(manager) if only_here or fleet is None else WholeFleet(manager, fleet)


class OneHost:
    def __init__(self, manager: Manager) -> None:
        fleet = manager.settings().fleet
        self._manager, self._uri = manager, fleet.uri if fleet else None

    def reports(self) -> list[ServerReport]:
        return [replace(server, host=self._uri) for server in servers.reports(self._manager)]

    def report(self, name: str) -> ServerReport:
        return _named(self.reports(), name)

    def create(self, order: ServerOrder) -> Outcome:
        return self._change(Call("create", order=order))

    def resize(self, name: str, flavor: Flavor, wait: bool) -> Outcome:
        return self._change(Call("resize", (name,), flavor=flavor, wait=wait))

    def delete(self, names: Collection[str]) -> Outcome:
        return self._change(Call("delete", tuple(names)))

    def migrate(self, call: Call) -> Outcome:
        self.report(call.names[0])
        return self._change(call)

    def _change(self, call: Call) -> Outcome:
        return _merged({self._uri: calls.carry_out(self._manager, call)})


class WholeFleet:
    def __init__(self, manager: Manager, fleet: Fleet) -> None:
        self._manager, self._own_uri, self._placement = manager, fleet.uri, Placement(fleet)

    def reports(self) -> list[ServerReport]:
        found: dict[str, Answer] = {}
        for uri, error in self._ask(dict.fromkeys(self._placement.hosts().values(), Call("list")), found).items():
            log.warning("The servers of %s are left out. %s", uri, error)
        return sorted(_listed(found), key=lambda server: server.name)

    def report(self, name: str) -> ServerReport:
        return _named(_listed(self._require({self._host_of(name): Call("list")})), name)

    def resize(self, name: str, flavor: Flavor, wait: bool) -> Outcome:
        return _merged(self._require({self._host_of(name): Call("resize", (name,), flavor=flavor, wait=wait)}))

    def delete(self, names: Collection[str]) -> Outcome:
        by_host = defaultdict(list)
        for name in names:
            by_host[self._host_of(name)].append(name)
        return _merged(self._require({uri: Call("delete", tuple(some)) for uri, some in by_host.items()}))

    def migrate(self, call: Call) -> Outcome:
        source = self._host_of(call.names[0])
        others = tuple(sorted(set(self._placement.hosts().values()) - {source}))
        return _merged(self._require({source: replace(call, destinations=call.destinations or others)}))

    def create(self, order: ServerOrder) -> Outcome:
        """A host that is away, or has less room than Placement thought, is passed over for another."""
        settings = self._manager.settings()
        wanted = demand.of_flavor(order.flavor, settings)
        claimer = Claimer(self._placement, wanted, order.image, settings.strategy, self._manager.dry_run)
        hosts: dict[str, str] = {}  # By server: those that have a claim.
        rounds: list[dict[str, Answer]] = []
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
                asks = {uri: Call("create", order=replace(order, names=tuple(some))) for uri, some in batches.items()}
                rounds.append({})
                for uri, error in self._ask(asks, rounds[-1]).items():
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

    def _take_back(self, claimer: Claimer, hosts: dict[str, str], rounds: list[dict[str, Answer]]) -> None:
        made = defaultdict(list)
        for change in [] if self._manager.dry_run else _merged(*rounds).changes:
            if (change.action, change.kind) == ("create", "vm"):
                made[str(change.host)].append(change.name)
        for uri, error in self._ask({uri: Call("delete", tuple(names)) for uri, names in made.items()}, {}).items():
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
        return str(_named(self.reports(), name).host)

    def _require(self, asks: Mapping[str, Call]) -> dict[str, Answer]:
        done: dict[str, Answer] = {}
        for error in self._ask(asks, done).values():
            for uri in done:
                log.warning("%s has done its part: %s", uri, ", ".join(asks[uri].names))
            raise error
        return done

    def _ask(self, asks: Mapping[str, Call], done: dict[str, Answer]) -> dict[str, VnpuError]:
        """Side by side. Returns the failures. Answers go into `done`, even if this is interrupted."""
        failures, cancelled = {}, threading.Event()
        ended = {uri: threading.Event() for uri in asks if uri != self._own_uri}

        def ask(uri: str) -> None:
            try:
                if uri == self._own_uri:
                    done[uri] = calls.carry_out(self._manager, asks[uri])
                else:
                    done[uri] = calls.send(uri, asks[uri], self._manager.dry_run, cancelled)
            except VnpuError as error:
                failures[uri] = error
            finally:
                ended.get(uri, threading.Event()).set()

        outcomes = as_they_end({uri: functools.partial(ask, uri) for uri in ended})
        try:
            if self._own_uri and self._own_uri in asks:
                ask(self._own_uri)  # In this thread, which has the ledger and gets the signals.
            for _, outcome in outcomes:
                outcome()
        finally:
            cancelled.set()
            with signals.deferred():
                for event in ended.values():
                    event.wait()
        return failures


def _listed(answers: Mapping[str, Answer]) -> list[ServerReport]:
    return [replace(server, host=uri) for uri, answer in answers.items() for server in answer.servers]


def _named(found: list[ServerReport], name: str) -> ServerReport:
    for server in found:
        if server.name == name:
            return server
    raise missing(key_of("server", name))


def _no_room(name: str, wanted: demand.Demand, refusals: dict[str, VnpuError]) -> VnpuError:
    reasons = "".join(f"\n  {error}" for error in refusals.values())
    is_full = not any(isinstance(error, Unreachable) for error in refusals.values())
    return (DoesNotFit if is_full else Unreachable)(
        f"No host {'' if is_full else 'that answers '}has room for the server '{name}', which needs {wanted}. "
        f"Nothing was made. See `vnpu fleet-list`.{reasons}"
    )


def _merged(*rounds: Mapping[Any, Answer]) -> Outcome:
    """Hosts' outcomes, as one."""
    found = [(uri, answer.outcome) for answers in rounds for uri, answer in answers.items() if answer.outcome]
    made = tuple(replace(change, host=uri) for uri, outcome in found for change in outcome.changes)
    names = ("warnings", "explanation", "kept", "removed")
    lists = {name: sum((getattr(outcome, name) for _, outcome in found), ()) for name in names}
    return Outcome(bool(made), made, diff="\n".join(outcome.diff for _, outcome in found if outcome.diff), **lists)
