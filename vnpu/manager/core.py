"""The manager itself: what every front end calls."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from vnpu import planner, runtimes
from vnpu.drivers import DRIVERS
from vnpu.host import machine
from vnpu.ledger.journal import Journal
from vnpu.ledger.store import Ledger
from vnpu.model.driver import Reading
from vnpu.model.errors import BadInput, NotFound, VnpuError
from vnpu.model.host import Host
from vnpu.model.layout import Layout
from vnpu.model.plan import Busy, Plan, Resource, State
from vnpu.model.records import Card, Container, Record, Slice, Vm, describe, key_of
from vnpu.model.spec import CardSpec, Spec
from vnpu.runtimes import domains, podman

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Record)
ACTIONS = runtimes.ACTIONS | {name: act for driver in DRIVERS.values() for name, act in driver.actions.items()}


class Manager:
    def __init__(self, layout: Layout, uri: str, dry_run: bool = False) -> None:
        """With `dry_run`, plans are returned and nothing on the machine is touched."""
        self.layout, self.uri, self.dry_run = layout, uri, dry_run
        self.ledger = Ledger(layout.state, writable=not dry_run)
        self.journal = Journal(self.ledger, ACTIONS)

    @functools.cached_property
    def found_cards(self) -> tuple[Card, ...]:
        return tuple(card for driver in DRIVERS.values() for card in driver.discover(self.layout))

    def records(self, kind: type[R]) -> list[R]:
        return [r.record for r in self.ledger.resources().values() if isinstance(r.record, kind)]

    def record(self, kind: type[R], name: str) -> R:
        for record in self.records(kind):
            if record.name == name:
                return record
        raise NotFound(f"There is no {describe(key_of(kind.kind, name))}. See `vnpu {kind.kind}-list`.")

    def cards(self) -> list[Card]:
        return [*self.found_cards, *self.records(Card)]

    def readings(self) -> dict[str, Reading]:
        slices = self.records(Slice)
        return {
            card.name: DRIVERS[card.driver].read(self.layout, card, [s for s in slices if s.card == card.name])
            for card in self.cards()
        }

    def observe(self, ask_libvirt: bool) -> Host:
        return Host(
            layout=self.layout,
            arch=os.uname().machine,
            cpus=machine.online_cpus(self.layout.sysfs),
            memory=machine.total_memory(),
            found_cards=self.found_cards,
            resources=self.ledger.resources(),
            hypervisor=(domains.observe if ask_libvirt else domains.assumed_hypervisor)(self.uri),
        )

    def recover(self) -> None:
        """Finish the plans of commands that died, and start again the daemons that did."""
        if not self.dry_run:
            self.journal.recover()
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

    def apply(self, spec: Spec, prune: bool = False, only_new: bool = False) -> Plan:
        """Make the host match the spec, all or nothing. With `only_new`, nothing in it may exist."""

        def decide(host: Host) -> Plan:
            for key in planner.keys_named(spec):
                if only_new and key in host.resources:
                    if host.resources[key].plan is not None:
                        raise Busy(host.resources[key])
                    raise BadInput(f"The {describe(key)} exists already. Choose another name, or delete it.")
            return planner.plan_apply(host, DRIVERS, spec, prune)

        _check_files(spec)
        return self._change(decide, ask_libvirt=bool(spec.vms))

    def change_card(self, name: str, change: Callable[[CardSpec], CardSpec]) -> Plan:
        def decide(host: Host) -> Plan:
            card = self.record(Card, name)
            spec = CardSpec(name, card.cpus, card.memory, str(card.policy), card.max_instances, card.sandbox)
            return planner.plan_apply(host, DRIVERS, Spec(cards=(change(spec),)))

        return self._change(decide)

    def delete(self, keys: Iterable[str], missing_ok: bool = False) -> Plan:
        keys = list(keys)
        for vm in self.records(Vm):
            if key_of("vm", vm.name) in keys and not self.dry_run:
                domains.connection(vm.uri)  # Refuse now, rather than quarantine it in a moment.
        return self._change(lambda host: planner.plan_delete(host, DRIVERS, keys, missing_ok))

    def domain_xml(self, spec: Spec) -> str:
        """The XML of the spec's one VM, worked out without libvirt or any other daemon."""
        if len(spec.vms) != 1:
            raise BadInput(f"The spec has {len(spec.vms)} VMs, and domxml prints one. Put it in a spec of its own.")
        host, key = self.observe(ask_libvirt=False), key_of("vm", spec.vms[0].name)
        # As for a new VM: what may not change in one that exists is no bar to printing it.
        others = {k: replace(r, plan=None) for k, r in host.resources.items() if k != key}
        plan = planner.plan_apply(replace(host, resources=others), DRIVERS, spec)
        _warn(plan)
        (vm,) = (resource for resource in plan.create if resource.key == key)
        return next(str(step.args["xml"]) for step in vm.steps if step.action == "vm.define")

    def start_container(self, name: str) -> None:
        podman.start(self.record(Container, name).podman_name)

    def _change(self, decide: Callable[[Host], Plan], ask_libvirt: bool = False) -> Plan:
        def make_plan(host: Host) -> Plan:
            plan = decide(replace(host, resources=self.ledger.resources()))
            _warn(plan)
            return plan

        domains.check_local(self.uri)
        while True:
            # The machine is read outside the global lock, since libvirt can be slow, and the ledger again within it.
            attempt = functools.partial(make_plan, self.observe(ask_libvirt))
            try:
                return attempt() if self.dry_run else self.journal.carry_out(attempt)
            except Busy as busy:
                if self.dry_run:
                    subject = describe(busy.resource.key)
                    raise VnpuError(
                        f"A command is changing the {subject}, or died doing so. See `vnpu tree`."
                    ) from None
                self.journal.wait_for(busy.resource)

    def _lapsed(self) -> Iterator[Resource]:
        """Cards, then their slices, that should be working and are not."""
        # The ledger first: a slice that becomes ready after the reading would seem to have lapsed.
        ready = [r for r in self.ledger.resources().values() if r.state == State.READY]
        readings = self.readings()
        found = [Resource(card, DRIVERS[card.driver].card_steps(self.layout, card)) for card in self.found_cards]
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
    for warning in plan.warnings if plan.changes else ():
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
