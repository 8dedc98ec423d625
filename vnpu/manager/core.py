"""The manager itself: what every front end calls."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from vnpu import planner, runtimes
from vnpu.drivers import DRIVERS
from vnpu.host import machine, sysfs
from vnpu.ledger.journal import Journal
from vnpu.ledger.store import Ledger
from vnpu.model.driver import Reading
from vnpu.model.errors import BadInput, NotFound, VnpuError
from vnpu.model.host import Host
from vnpu.model.layout import Layout
from vnpu.model.plan import Busy, Plan, Resource, State
from vnpu.model.records import Card, Record, Slice, Vm, describe, key_of
from vnpu.model.settings import Settings
from vnpu.model.spec import CardSpec, Spec
from vnpu.model.topology import Topology
from vnpu.runtimes import domains

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Record)
ACTIONS = runtimes.ACTIONS | {name: act for driver in DRIVERS.values() for name, act in driver.actions.items()}


class Manager:
    def __init__(
        self,
        layout: Layout,
        uri: str | None = None,
        dry_run: bool = False,
        load_settings: Callable[[], Settings] = Settings,
    ) -> None:
        """With `dry_run`, plans are returned and nothing on the machine is touched."""
        self.layout, self.uri, self.dry_run = layout, uri or machine.default_uri(), dry_run
        self._settings = functools.cache(load_settings)
        # This machine's libvirt says nothing of a host whose sysfs was captured, unless it is named.
        self._libvirt_applies = uri is not None or layout.sysfs == sysfs.LIVE
        # Nor does this machine's ledger say anything of a remote host.
        self.ledger = Ledger(None if domains.is_remote(self.uri) else layout.state, writable=not dry_run)
        self.journal = Journal(self.ledger, ACTIONS)

    @functools.cached_property
    def topology(self) -> Topology:
        if self._is_described_by_libvirt:
            return domains.topology_of(self.uri)
        return sysfs.read_topology(self.layout.sysfs)

    @functools.cached_property
    def found_cards(self) -> tuple[Card, ...]:
        layout = replace(self.layout, sysfs=Path(os.devnull)) if self._is_described_by_libvirt else self.layout
        found: dict[str | None, Card] = {}
        for card in (card for driver in DRIVERS.values() for card in driver.discover(layout, self.topology)):
            found.setdefault(card.address, card)
        return tuple(found.values())

    @property
    def _is_described_by_libvirt(self) -> bool:
        return self.layout.sysfs == sysfs.LIVE and domains.is_remote(self.uri)

    def records(self, kind: type[R]) -> list[R]:
        return [r.record for r in self.ledger.resources().values() if isinstance(r.record, kind)]

    def record(self, kind: type[R], name: str) -> R:
        for record in self.records(kind):
            if record.name == name:
                return record
        raise NotFound(f"There is no {describe(key_of(kind.kind, name))}. See `vnpu {kind.kind}-list`.")

    def cards(self) -> list[Card]:
        """The accelerators, and any other device while it has a slice."""
        sliced = {granted.card for granted in self.records(Slice)}
        return [*(card for card in self.found_cards if card.listed or card.name in sliced), *self.records(Card)]

    def readings(self) -> dict[str, Reading]:
        slices = self.records(Slice)
        return {
            card.name: DRIVERS[card.driver].read(self.layout, card, [s for s in slices if s.card == card.name])
            for card in self.cards()
        }

    def observe(self, ask_libvirt: bool | None) -> Host:
        """With None, libvirt is asked only if it happens to be running."""
        if ask_libvirt is None:
            ask_libvirt = self._libvirt_applies and (domains.is_remote(self.uri) or domains.is_running(self.uri))
        hypervisor = domains.observe(self.uri) if ask_libvirt else domains.assumed_hypervisor(self.uri)
        return Host(self.layout, self.topology, self.found_cards, self.ledger.resources(), hypervisor, self._settings())

    def recover(self) -> None:
        """Finish the plans of commands that died, and start again the daemons that did."""
        if not self.dry_run and not domains.is_remote(self.uri):
            self.journal.recover()
            self._tidy()
            self.revive()

    def revive(self, strict: bool = False) -> None:
        """Unless `strict`, a card that cannot be started is a warning, so that it can still be deleted."""
        for resource in self._lapsed():
            try:
                if resource.record in self.found_cards:
                    for step in resource.steps:
                        self.journal.do(resource.key, step)
                else:
                    self.journal.repeat(resource)
            except (VnpuError, OSError) as error:
                if strict:
                    raise
                log.warning("Cannot bring back the %s: %s", describe(resource.key), error)

    def apply(self, spec: Spec, prune: bool = False, only_new: bool = False, explain: bool = False) -> Plan:
        """Make the host match the spec, all or nothing. With `only_new`, nothing in it may exist."""

        def decide(host: Host) -> Plan:
            for key in planner.keys_named(spec):
                if only_new and key in host.resources:
                    if host.resources[key].plan is not None:
                        raise Busy(host.resources[key])
                    raise BadInput(f"The {describe(key)} exists already. Choose another name, or delete it.")
            return planner.plan_apply(host, DRIVERS, spec, prune, explain)

        _check_files(spec)
        # Other domains' pins and devices bear on a card or a real card's slice, but those can do without libvirt.
        bears = spec.cards or (spec.slices and any(card.listed and card.driver != "guest" for card in self.found_cards))
        return self.change(decide, ask_libvirt=True if spec.vms else None if bears else False)

    def change_card(self, name: str, change: Callable[[CardSpec], CardSpec]) -> Plan:
        def decide(host: Host) -> Plan:
            card = self.record(Card, name)
            spec = CardSpec(name, card.cpus, card.memory, str(card.policy), card.max_instances, card.sandbox)
            return planner.plan_apply(host, DRIVERS, Spec(cards=(change(spec),)))

        return self.change(decide, ask_libvirt=None)

    def delete(self, keys: Iterable[str], missing_ok: bool = False) -> Plan:
        keys = list(keys)
        for vm in self.records(Vm):
            if key_of("vm", vm.name) in keys and not self.dry_run:
                domains.connection(vm.uri)  # Refuse now, rather than quarantine it in a moment.
        return self.change(lambda host: planner.plan_delete(host, DRIVERS, keys, missing_ok))

    def change(self, decide: Callable[[Host], Plan], ask_libvirt: bool | None = False) -> Plan:
        def make_plan(host: Host) -> Plan:
            plan = decide(replace(host, resources=self.ledger.resources()))
            self._check_devices_are_real(plan)
            _warn(plan)
            return plan

        domains.check_local(self.uri)
        while True:
            # The machine is read outside the global lock, since libvirt can be slow, and the ledger again within it.
            attempt = functools.partial(make_plan, self.observe(ask_libvirt))
            try:
                if self.dry_run:
                    return attempt()
                plan = self.journal.carry_out(attempt)
                self._tidy()
                return plan
            except Busy as busy:
                if self.dry_run:
                    subject = describe(busy.resource.key)
                    raise VnpuError(
                        f"A command is changing the {subject}, or died doing so. See `vnpu tree`."
                    ) from None
                self.journal.wait_for(busy.resource)

    def _tidy(self) -> None:
        left = planner.leftovers(self.ledger.resources())
        if not left:
            return
        try:
            for vm in (resource.record for resource in left if isinstance(resource.record, Vm)):
                domains.connection(vm.uri)
            host = self.observe(ask_libvirt=False)
            self.journal.carry_out(lambda: planner.plan_tidy(replace(host, resources=self.ledger.resources()), DRIVERS))
        except VnpuError as error:
            log.warning("Cannot yet free what a VM has left behind: %s", error)

    def _check_devices_are_real(self, plan: Plan) -> None:
        if self.dry_run or self.layout.sysfs == sysfs.LIVE or self.uri.startswith("test:"):
            return
        for _, resource in plan.changes:
            granted = resource.record
            if (
                resource not in plan.delete
                and isinstance(granted, Slice)
                and granted.owner
                and granted.attachment.functions
            ):
                raise BadInput(
                    f"The card {granted.attachment.path} was read from {self.layout.sysfs}, and libvirt would take "
                    "whatever this machine has at that address. Use --dry-run or `vnpu domxml`."
                )

    def _lapsed(self) -> Iterator[Resource]:
        """Cards, then their slices, that should be working and are not."""
        # The ledger first: a slice that becomes ready after the reading would seem to have lapsed.
        ready = [r for r in self.ledger.resources().values() if r.state == State.READY]
        readings = self.readings()
        found = [
            Resource(card, DRIVERS[card.driver].card_steps(self.layout, card))
            for card in self.found_cards
            if card.listed
        ]
        for resource in (*found, *ready):
            record = resource.record
            if isinstance(record, Card) and record.name in readings and readings[record.name].problem:
                yield resource
            if (
                isinstance(record, Slice)
                and record.card in readings
                and record.name not in readings[record.card].slices
            ):
                yield resource


def _warn(plan: Plan) -> None:
    for warning in plan.warnings if plan.changes or plan.previews else ():
        log.warning("%s", warning)


def _check_files(spec: Spec) -> None:
    """Refuse a missing file before anything is started."""
    containers = [*spec.containers, *(container for vm in spec.vms for container in vm.containers)]
    volumes = [*(file for vm in spec.vms for file in vm.files), *(v for c in containers for v in c.volumes)]
    paths = [path for vm in spec.vms for path in (vm.image, vm.kernel, vm.initrd) if path]
    paths += [container.image.source for container in containers if container.image.kind != "name"]
    for path in (*paths, *(volume.source for volume in volumes if volume.is_path)):
        if not os.access(path, os.R_OK):
            raise BadInput(f"The spec names {path}, which is missing or unreadable. Paths are relative to the spec.")
