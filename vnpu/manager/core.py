"""The manager itself: what every front end calls."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from vnpu import planner, runtimes
from vnpu.drivers import DRIVERS, guest
from vnpu.host import device_use, emulators, kvm, machine, resets, sysfs
from vnpu.ledger.journal import Journal
from vnpu.ledger.store import Ledger
from vnpu.manager import belongings, file_tree, home, lapses, one_ledger, spec_files
from vnpu.manager.upkeep import Upkeep
from vnpu.model.belongings import NOTHING, Discard
from vnpu.model.driver import Reading
from vnpu.model.errors import BadInput, NotFound, NotReady, VnpuError
from vnpu.model.host import Host
from vnpu.model.layout import Layout
from vnpu.model.plan import Busy, Plan, Resource, State, with_needs
from vnpu.model.records import Card, Record, Setup, Slice, Vm, describe, is_vm, key_of
from vnpu.model.settings import Settings
from vnpu.model.spec import CardSpec, SliceSpec, Spec
from vnpu.model.topology import Topology
from vnpu.planner import ownership, tidy
from vnpu.runtimes import domains

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Record)
ACTIONS = runtimes.ACTIONS | {name: act for driver in DRIVERS.values() for name, act in driver.actions.items()}


class _OutOfDate(Exception):
    """Another command changed a card while this one was reading it."""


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
        self.settings = functools.cache(load_settings)
        # This machine's libvirt says nothing of a host whose sysfs was captured, unless it is named.
        self._libvirt_applies = uri is not None or layout.sysfs == sysfs.LIVE
        # Nor does this machine's ledger say anything of a remote host.
        self.ledger = Ledger(None if domains.is_remote(self.uri) else layout.state, writable=not dry_run)
        if not dry_run:
            home.keep_private(layout)
        self.journal = Journal(self.ledger, ACTIONS)
        self._setups_when_read: list[Resource] = []
        self.upkeep = Upkeep(layout, self.ledger, self.journal, ACTIONS)

    @functools.cached_property
    def topology(self) -> Topology:
        self._setups_when_read = _setups(self.ledger.resources())
        if self._is_described_by_libvirt:
            return domains.topology_of(self.uri)
        topology = sysfs.read_topology(self.layout.sysfs)
        uses = device_use.lifelines(sysfs.LIVE) if self.layout.sysfs == sysfs.LIVE else {}
        used = {at: replace(one, host_use=uses[at]) for at, one in topology.functions.items() if at in uses}
        functions = topology.functions | used
        for address, tenant in self.unreset_functions().items():
            if address in functions:
                functions[address] = replace(functions[address], unreset=resets.cause(address, tenant))
        return replace(topology, functions=functions)

    def unreset_functions(self) -> dict[str, str]:
        """Each with its last tenant, which has left."""
        held = {address for one in self.records(Slice) if is_vm(one.owner) for address in one.attachment.functions}
        return {at: tenant for at, tenant in resets.last_tenants(self.layout.sysfs).items() if at not in held}

    @functools.cached_property
    def found_cards(self) -> tuple[Card, ...]:
        layout = replace(self.layout, sysfs=Path(os.devnull)) if self._is_described_by_libvirt else self.layout
        found: dict[str, Card] = {}
        for card in (card for driver in DRIVERS.values() for card in driver.discover(layout, self.topology)):
            found.setdefault(card.address or card.name, card)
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
        """The accelerators, and any other device while vnpu has a use for it."""
        sliced = {granted.card for granted in self.records(Slice)} | {setup.card for setup in self.records(Setup)}
        return [*(card for card in self.found_cards if card.listed or card.name in sliced), *self.records(Card)]

    def readings(self) -> dict[str, Reading]:
        slices = self.records(Slice)
        found = {}
        for card in self.cards():
            reading = DRIVERS[card.driver].read(self.layout, card, [s for s in slices if s.card == card.name])
            found[card.name] = replace(reading, problem=self._problem_beneath(card) or reading.problem)
        return found

    def _problem_beneath(self, card: Card) -> str | None:
        if card.engine.device is None:
            return None
        problems = (one.problem for one in self.found_cards if one.address == card.engine.device)
        problem = next(problems, "It is gone from the PCI bus.")
        return problem and f"Its engine's card, {card.engine.device}: {problem}"

    def observe(self, ask_libvirt: bool | None) -> Host:
        """With None, libvirt is asked only if it happens to be running."""
        if ask_libvirt is None:
            ask_libvirt = self._libvirt_applies and (domains.is_remote(self.uri) or domains.is_running(self.uri))
        hypervisor = domains.observe(self.uri) if ask_libvirt else domains.assumed_hypervisor(self.uri)
        if self._libvirt_applies and not domains.is_remote(self.uri):
            hypervisor = replace(hypervisor, default_emulator=emulators.default_for, lacks_s2fwb=kvm.lacks_s2fwb)
            hypervisor = replace(hypervisor, lacks_ivshmem=emulators.lacks_ivshmem)
        hypervisor = replace(hypervisor, has_vfio_user=emulators.has_vfio_user, emulator_version=emulators.version_of)
        host = Host(self.layout, self.topology, self.found_cards, self.ledger.resources(), hypervisor, self.settings())
        folders = self.layout.vm_files.glob("vnpu-*") if ask_libvirt else ()
        return replace(host, vm_folders=frozenset(folder.name for folder in folders))

    def recover(self, ask_libvirt: bool = True) -> None:
        """Finish the plans of commands that died, start again the daemons that did, and free what nobody has."""
        if self.dry_run or domains.is_remote(self.uri):
            return
        home.check_is_no_copy(self.layout)
        self.journal.recover()
        try:
            if ask_libvirt:
                self._free_orphans()
                belongings.secure_bases(self.ledger.resources().values())
            self._tidy(ask_libvirt)
        except VnpuError as error:
            log.warning("Cannot yet free what is no longer used: %s", error)
        self.upkeep.revive()
        self._mirror()

    def restore(self, keys: Collection[str], strict: bool = False) -> list[Resource]:
        """Bring back what these rest on, of real cards. Unless `strict`, a failure is a warning."""
        restored, failed = ([], {}) if self.dry_run else self.upkeep.restore(keys)
        for key, problem in failed.items():
            if strict:
                raise NotReady(f"Cannot bring back the {describe(key)}: {problem}")
            log.warning("Cannot bring back the %s: %s", describe(key), problem)
        if restored:
            self._forget()
        return restored

    def apply(
        self,
        spec: Spec,
        prune: bool = False,
        only_new: bool = False,
        explain: bool = False,
        wait: bool = True,
        discard: Discard = NOTHING,
        adopt: bool = False,
        repair: bool = True,
    ) -> Plan:
        """Make the host match the spec, all or nothing. With `only_new`, nothing in it may exist."""

        def look(host: Host) -> Host:
            earlier = ownership.earlier_vms(host, spec)
            spec_files.check(spec, earlier)
            spec_files.follow_moved(spec, earlier if adopt else _owned(spec, earlier), self.dry_run)
            going = ownership.dropped(spec, host.resources.values()) if prune else ()
            found = belongings.of(host.resources[key] for key in going)
            return replace(host, belongings=found, lapses=lapses.of(host, spec) if repair else {})

        def decide(host: Host) -> Plan:
            for key in (one for named in ownership.keys_named(spec) for one in (named, key_of("storage", named))):
                if only_new and key in host.resources:
                    if host.resources[key].plan is not None:
                        raise Busy(host.resources[key])
                    raise BadInput(f"The {describe(key)} exists already. Choose another name.")
            return planner.plan_apply(host, DRIVERS, spec, prune, explain, discard, adopt)

        domains.check_local(self.uri)
        spec = spec_files.with_former_origins(spec, self.ledger.resources())
        named = [*ownership.keys_named(spec), *(key_of("setup", setup.name) for setup in self.records(Setup))]
        restored = self.restore(named)
        plan = self.change(decide, True if spec.vms else None if self._domains_bear_on(spec) else False, wait, look)
        updated = {resource.key for resource in plan.update}
        return replace(plan, update=(*(one for one in restored if one.key not in updated), *plan.update))

    def change_card(self, name: str, change: Callable[[CardSpec], CardSpec]) -> Plan:
        def decide(host: Host) -> Plan:
            for found in host.found_cards:
                if name in (found.name, found.address):
                    return self._change_found_card(host, found, change)
            card = self.record(Card, name)
            old = CardSpec(
                name, card.cpus, card.memory, str(card.policy), card.max_instances, card.sandbox, card.engine
            )
            spec = Spec(cards=(change(old),))
            spec_files.check(spec, {})
            return planner.plan_apply(host, DRIVERS, spec)

        return self.change(decide, ask_libvirt=None)

    def resize_slice(self, name: str, change: Callable[[SliceSpec], SliceSpec]) -> Plan:
        spec_files.check(Spec(slices=(change(SliceSpec(name)),)), {})
        in_vm = is_vm(self.record(Slice, name).owner)  # Only libvirt knows which user its port is for.
        return self.change(lambda host: planner.plan_resize(host, DRIVERS, name, change), ask_libvirt=in_vm)

    def delete_spec(self, spec: Spec, discard: Discard = NOTHING) -> Plan:
        """Only what it made, with those of its VMs' slices that have since been detached."""
        resources = self.ledger.resources()
        spec = spec_files.with_former_origins(spec, resources)
        keys, warnings = ownership.to_delete(spec, resources, discard.remove_all_storage)
        for warning in warnings:
            log.warning("%s", warning)
        return replace(self.delete(keys, missing_ok=True, discard=discard), warnings=tuple(warnings))

    def delete(self, keys: Iterable[str], missing_ok: bool = False, discard: Discard = NOTHING) -> Plan:
        def look(host: Host) -> Host:
            going = [host.resources[key] for key in keys if key in host.resources]
            belongings.check_images_unused(self.uri, host.resources.values(), going)
            return replace(host, belongings=belongings.of(going))

        keys = list(keys)
        return self.change(lambda host: planner.plan_delete(host, DRIVERS, keys, missing_ok, discard), look=look)

    def change(
        self,
        decide: Callable[[Host], Plan],
        ask_libvirt: bool | None = False,
        wait: bool = True,
        look: Callable[[Host], Host] = lambda host: host,
    ) -> Plan:
        """`look` adds what only this change needs to know of the machine."""

        def make_plan(host: Host) -> Plan:
            resources = self.ledger.resources()
            if _setups(resources) != self._setups_when_read:
                raise _OutOfDate
            plan = decide(replace(host, resources=resources))
            if any(isinstance(one.record, Card | Slice) for one in (*plan.create, *plan.update)):
                home.check_nothing_unknown(self.layout, resources)
            one_ledger.claim(self.layout, () if self.dry_run else plan.create)
            _warn(plan)
            return plan

        domains.check_local(self.uri)
        while True:
            # The machine is read outside the global lock, since libvirt can be slow, and the ledger again within it.
            host = look(self.observe(ask_libvirt))
            attempt = functools.partial(make_plan, host)
            try:
                if self.dry_run:
                    return attempt()
                plan = self.journal.carry_out(attempt, wait)
                self._forget()
                self._tidy(freed=with_needs((one.key for one in (*plan.delete, *plan.update)), host.resources))
                # A card that is back on its own driver has device nodes again, and so a CDI file.
                self.restore([resource.key for resource in plan.update])
                self._mirror()
                return plan
            except _OutOfDate:
                self._forget()
            except Busy as busy:
                if self.dry_run:
                    subject = describe(busy.resource.key)
                    raise VnpuError(
                        f"A command is changing the {subject}, or died doing so. See `vnpu tree`."
                    ) from None
                self.journal.wait_for(busy.resource)
                self._forget()

    def _change_found_card(self, host: Host, card: Card, change: Callable[[CardSpec], CardSpec]) -> Plan:
        if card.driver != "guest":
            raise BadInput(f"The card '{card.name}' is not emulated, so its own driver fixes its size and its policy.")
        blank = CardSpec(card.name, (), 0, policy="", max_instances=0)
        if replace(change(blank), policy="") != blank:
            raise BadInput(f"A guest can set only the policy of its vNPU '{card.name}'. The rest is up to the host.")
        return planner.plan_setup(host, DRIVERS, guest.policy_setup(self.layout, card, change(blank).policy))

    def _domains_bear_on(self, spec: Spec) -> bool:
        """Their pins matter to an emulated card, and their devices to a real card's slice."""
        named = {wanted.card for wanted, _ in ownership.slices_named(spec)}
        real = [card for card in self.found_cards if card.offers]
        may_choose = None in named and any(card.listed for card in real)
        return bool(spec.cards) or may_choose or any(named & {card.name, card.address or card.name} for card in real)

    def _mirror(self) -> None:
        try:
            file_tree.update(self.layout, self.ledger, self.cards)
        except (OSError, VnpuError) as error:
            log.warning("Cannot bring the tree of files up to date: %s", error)

    def _forget(self) -> None:
        """What was read of the machine is out of date."""
        for name in ("topology", "found_cards"):
            vars(self).pop(name, None)

    def _carry_out(self, decide: Callable[[Host], Plan]) -> Plan:
        host = self.observe(ask_libvirt=False)
        try:
            return self.journal.carry_out(lambda: decide(replace(host, resources=self.ledger.resources())))
        finally:
            self._forget()

    def _tidy(self, ask_libvirt: bool = True, freed: Collection[str] = ()) -> None:
        """In rounds, since each may leave the next without a user: a VM, its slice, a binding, a VF count.

        Another command may get to a setting that this one has `freed` first, and is then waited for.
        """

        def reachable(uri: str) -> bool:
            return ask_libvirt and domains.is_running(uri)

        changed = []
        while True:
            resources = self.ledger.resources()
            left = tidy.leftovers(resources)
            going = [
                one for one in _setups(resources) if one.key in freed and one.state in (State.MARKED, State.DELETING)
            ]
            if keys := [one.key for one in left if not (vm := ownership.vm_of(one)) or reachable(vm.uri)]:
                plan = self._carry_out(functools.partial(tidy.plan_tidy, drivers=DRIVERS, keys=keys))
                changed += [resource.key for resource in plan.update]
            elif going:
                self.journal.wait_for(going[0])
                self._forget()
            else:
                break
        self.restore(changed)

    def _free_orphans(self) -> None:
        """Only when libvirt itself says that a domain does not exist. One that cannot be reached frees nothing."""
        vms = [(one, one.record) for one in self.ledger.resources().values() if one.state == State.READY]
        gone = [
            one
            for one, vm in vms
            if isinstance(vm, Vm) and domains.is_running(vm.uri) and domains.find(vm.uri, vm.uuid) is None
        ]
        if gone:
            with contextlib.suppress(Busy):
                self._carry_out(lambda host: tidy.plan_orphans(host, DRIVERS, gone))
                for one in gone:
                    log.warning("The domain of the %s was removed, so what it held is freed.", describe(one.key))


def _setups(resources: dict[str, Resource]) -> list[Resource]:
    return [resource for resource in resources.values() if isinstance(resource.record, Setup)]


def _owned(spec: Spec, resources: dict[str, Resource]) -> dict[str, Resource]:
    return {name: one for name, one in resources.items() if ownership.owns(spec, one)}


def _warn(plan: Plan) -> None:
    for warning in plan.warnings if plan.changes or plan.previews else ():
        log.warning("%s", warning)
