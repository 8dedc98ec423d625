"""The manager itself: what every front end calls."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from vnpu import planner
from vnpu.drivers import DRIVERS, guest
from vnpu.ledger.journal import Journal
from vnpu.ledger.store import Ledger
from vnpu.libvirt import booting, domains, emulators, image_store, payload  # noqa: F401  The ledger must know their steps.
from vnpu.linux import device_use, kvm, machine, resets, sysfs
from vnpu.manager import file_tree, hardware_claim, journeys, run_state, spec_files, state_folder, vm_storage, waking
from vnpu.manager.recovery import Recovery
from vnpu.planner import ownership, setups, tidy
from vnpu.types.driver import Reading
from vnpu.types.errors import BadInput, NotReady, VnpuError
from vnpu.types.host import Host
from vnpu.types.layout import Layout
from vnpu.types.plan import Busy, Plan, Resource, State, with_needs
from vnpu.types.records import Card, Record, Setup, Slice, Vm, describe, is_vm, key_of, missing
from vnpu.types.settings import Settings
from vnpu.types.spec import CardSpec, SliceSpec, Spec, VmSpec
from vnpu.types.storage import NOTHING, Discard
from vnpu.types.topology import Topology

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Record)


class _OutOfDate(Exception):
    """Another command changed a card while this one was reading it."""


class Manager:
    def __init__(
        self,
        layout: Layout,
        uri: str | None = None,
        dry_run: bool = False,
        load_settings: Callable[[], Settings] = Settings,
        options: Sequence[str] = (),
    ) -> None:
        """With `dry_run`, plans are returned and nothing on the machine is touched."""
        self.layout, self.uri, self.dry_run = layout, uri or machine.default_uri(), dry_run
        self.options = options  # With `--state-dir`, they make a vnpu command see the same host.
        self.settings = functools.cache(load_settings)
        # This machine's libvirt says nothing of a host whose sysfs was captured, unless it is named.
        self._libvirt_applies = uri is not None or layout.sysfs == sysfs.LIVE
        # Nor does this machine's ledger say anything of a remote host.
        self.ledger = Ledger(None if domains.is_remote(self.uri) else layout.state, writable=not dry_run)
        if not dry_run:
            state_folder.keep_private(layout)
        self.journal = Journal(self.ledger)
        self._setups_when_read: list[Resource] = []
        self.recovery = Recovery(layout, self.ledger, self.journal)

    @functools.cached_property
    def topology(self) -> Topology:
        self._setups_when_read = _setups(self.ledger.resources())
        if self._is_described_by_libvirt:
            return domains.topology_of(self.uri)
        topology = sysfs.read_topology(self.layout.sysfs)
        uses = device_use.used_by_host(sysfs.LIVE) if self.layout.sysfs == sysfs.LIVE else {}
        used = {at: replace(function, host_use=uses[at]) for at, function in topology.functions.items() if at in uses}
        functions = topology.functions | used
        for address, tenant in self.unreset_functions().items():
            if address in functions:
                functions[address] = replace(functions[address], unreset=resets.cause(address, tenant))
        return replace(topology, functions=functions)

    def unreset_functions(self) -> dict[str, str]:
        """Each with its last tenant, which has left."""
        in_vms = [granted for granted in self.records(Slice) if is_vm(granted.owner)]
        held = {address for granted in in_vms for address in granted.attachment.functions}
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
        raise missing(key_of(kind.kind, name))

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
        if card.device is None:
            return None
        problems = (other.problem for other in self.found_cards if other.address == card.device)
        problem = next(problems, "It is gone from the PCI bus.")
        beneath = "device" if card.platform else "engine's card"
        return problem and f"Its {beneath}, {card.device}: {problem}"

    def observe(self, ask_libvirt: bool | None) -> Host:
        """With None, libvirt is asked only if it happens to be running."""
        if ask_libvirt is None:
            ask_libvirt = self._libvirt_applies and (domains.is_remote(self.uri) or domains.is_running(self.uri))
        hypervisor = domains.observe(self.uri) if ask_libvirt else domains.assumed_hypervisor(self.uri)
        host = Host(
            self.layout, DRIVERS, self.topology, self.found_cards, self.ledger.resources(), hypervisor, self.settings()
        )
        folders = self.layout.vm_files.glob("vnpu-*") if ask_libvirt else ()
        return replace(host, vm_folders=frozenset(folder.name for folder in folders))

    def with_emulators(self, host: Host, vms: Collection[VmSpec]) -> Host:
        """With what the QEMUs of these VMs can do. Asking takes long, so it is never done under the ledger's lock."""
        hypervisor, is_here = host.hypervisor, self._libvirt_applies and not domains.is_remote(self.uri)
        vms = [vm for vm in vms if not _suits_any_qemu(host, vm)]
        existing = [domain for vm in vms if (domain := hypervisor.domain(vm.name))]
        paths = [vm.emulator or host.settings.emulator for vm in vms]
        paths += [facts.emulator_path for domain in existing for facts in domain.facts]
        named: dict[str, str | None] = {path: path for path in paths if path}
        if is_here:
            named |= {arch: emulators.default_for(arch) for arch in {vm.arch or host.topology.arch for vm in vms}}
        found = {name: emulators.probe(path) for name, path in named.items() if path}
        lacks_s2fwb = bool(vms) and is_here and kvm.lacks_s2fwb()
        return replace(host, hypervisor=replace(hypervisor, emulators=found, lacks_s2fwb=lacks_s2fwb))

    def recover(self, ask_libvirt: bool = True) -> None:
        """Finish the plans of commands that died, start again the daemons that did, and free what nobody has."""
        if self.dry_run or domains.is_remote(self.uri):
            return
        state_folder.check_is_no_copy(self.layout)
        self.journal.recover()
        try:
            if ask_libvirt:
                self._free_orphans()
                vm_storage.secure_bases(self.ledger.resources().values())
            self._tidy(ask_libvirt)
        except VnpuError as error:
            log.warning("Cannot yet free what is no longer used: %s", error)
        self.recovery.revive()
        if ask_libvirt:
            waking.wake_parked(self.layout, self.ledger.resources().values())
        self._mirror()

    def restore(self, keys: Collection[str], strict: bool = False) -> list[Resource]:
        """Bring back what these rest on, of real cards. Unless `strict`, a failure is a warning."""
        restored, failed = ([], {}) if self.dry_run else self.recovery.restore(keys)
        for key, problem in failed.items():
            if strict:
                raise NotReady(f"Cannot bring back the {describe(key)}: {problem}")
            log.warning("Cannot bring back the %s: %s", describe(key), problem)
        if restored:
            self.forget()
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
            found = vm_storage.of(host.resources[key] for key in going)
            host = self.with_emulators(host, spec.vms)
            return replace(host, storage=found, drifts=run_state.drifts(host, spec) if repair else {})

        def decide(host: Host) -> Plan:
            for key in (key for named in ownership.keys_named(spec) for key in (named, key_of("storage", named))):
                if only_new and key in host.resources:
                    if host.resources[key].plan is not None:
                        raise Busy(host.resources[key])
                    raise BadInput(f"The {describe(key)} exists already. Choose another name.")
            return planner.plan_apply(host, spec, prune, explain, discard, adopt)

        domains.check_local(self.uri)
        spec = spec_files.with_devices(
            spec_files.with_former_origins(spec, self.ledger.resources()), self.records(Card)
        )
        named = [*ownership.keys_named(spec), *(key_of("setup", setup.name) for setup in self.records(Setup))]
        restored = self.restore(named)
        plan = self.change(decide, True if spec.vms else None if self._domains_bear_on(spec) else False, wait, look)
        updated = {resource.key for resource in plan.update}
        return replace(plan, update=(*(resource for resource in restored if resource.key not in updated), *plan.update))

    def change_card(self, name: str, change: Callable[[CardSpec], CardSpec]) -> Plan:
        def decide(host: Host) -> Plan:
            for found in host.found_cards:
                if name in (found.name, found.address):
                    return self._change_found_card(host, found, change)
            card = self.record(Card, name)
            old = CardSpec(
                name, card.cpus, card.memory, str(card.policy), card.max_instances, card.sandbox, card.engine
            )
            spec = Spec(cards=(change(replace(old, hold_programs=card.hold_programs, platform=card.platform)),))
            spec_files.check(spec, {})
            return planner.plan_apply(host, spec)

        return self.change(decide, ask_libvirt=None)

    def resize_slice(self, name: str, change: Callable[[SliceSpec], SliceSpec]) -> Plan:
        spec_files.check(Spec(slices=(change(SliceSpec(name)),)), {})
        in_vm = is_vm(self.record(Slice, name).owner)  # Only libvirt knows which user its port is for.
        return self.change(lambda host: planner.plan_resize(host, name, change), ask_libvirt=in_vm)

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
            vm_storage.check_images_unused(self.uri, host.resources.values(), going)
            return replace(host, storage=vm_storage.of(going))

        keys = list(keys)
        return self.change(lambda host: planner.plan_delete(host, keys, missing_ok, discard), look=look)

    def change(
        self,
        decide: Callable[[Host], Plan],
        ask_libvirt: bool | None = False,
        wait: bool = True,
        look: Callable[[Host], Host] = lambda host: host,
        is_moving: bool = False,
    ) -> Plan:
        """`look` adds what only this change needs to know of the machine. Only a move may change a VM that moves."""

        def make_plan(host: Host) -> Plan:
            resources = self.ledger.resources()
            if _setups(resources) != self._setups_when_read:
                raise _OutOfDate
            plan = decide(replace(host, resources=resources))
            if not is_moving:
                journeys.check_untouched(self.layout, plan)
            if any(isinstance(resource.record, Card | Slice) for resource in (*plan.create, *plan.update)):
                state_folder.check_nothing_unknown(self.layout, resources)
            hardware_claim.claim(self.layout, () if self.dry_run else plan.create)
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
                self.forget()
                self._tidy(freed=with_needs((own.key for own in (*plan.delete, *plan.update)), host.resources))
                # A card that is back on its own driver has device nodes again, and so a CDI file.
                self.restore([resource.key for resource in plan.update])
                self._mirror()
                return plan
            except _OutOfDate:
                self.forget()
            except Busy as busy:
                if self.dry_run:
                    subject = describe(busy.resource.key)
                    raise VnpuError(
                        f"A command is changing the {subject}, or died doing so. See `vnpu tree`."
                    ) from None
                self.journal.wait_for(busy.resource)
                self.forget()

    def _change_found_card(self, host: Host, card: Card, change: Callable[[CardSpec], CardSpec]) -> Plan:
        if card.driver != "guest":
            raise BadInput(f"The card '{card.name}' is not emulated, so its own driver fixes its size and its policy.")
        blank = CardSpec(card.name, (), 0, policy="", max_instances=0)
        if replace(change(blank), policy="") != blank:
            raise BadInput(f"A guest can set only the policy of its vNPU '{card.name}'. The rest is up to the host.")
        return setups.plan_setup(host, guest.policy_setup(self.layout, card, change(blank).policy))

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

    def forget(self) -> None:
        """What was read of the machine is out of date."""
        for name in ("topology", "found_cards"):
            vars(self).pop(name, None)

    def _carry_out(self, decide: Callable[[Host], Plan]) -> Plan:
        host = self.observe(ask_libvirt=False)
        try:
            return self.journal.carry_out(lambda: decide(replace(host, resources=self.ledger.resources())))
        finally:
            self.forget()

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
            leaving = (State.MARKED, State.DELETING)
            going = [resource for resource in _setups(resources) if resource.key in freed and resource.state in leaving]
            if keys := [own.key for own in left if not (vm := ownership.vm_of(own)) or reachable(vm.uri)]:
                plan = self._carry_out(functools.partial(tidy.plan_tidy, keys=keys))
                changed += [resource.key for resource in plan.update]
            elif going:
                self.journal.wait_for(going[0])
                self.forget()
            else:
                break
        self.restore(changed)

    def _free_orphans(self) -> None:
        """Only when libvirt itself says that a domain does not exist. One that cannot be reached frees nothing."""
        vms = [(other, other.record) for other in self.ledger.resources().values() if other.state == State.READY]
        asked = [(other, vm) for other, vm in vms if isinstance(vm, Vm) and domains.is_running(vm.uri)]
        gone = [other for other, vm in asked if domains.find(vm.uri, vm.uuid) is None]
        if gone:
            with contextlib.suppress(Busy):
                self._carry_out(lambda host: tidy.plan_orphans(host, gone))
                for resource in gone:
                    log.warning("The domain of the %s was removed, so what it held is freed.", describe(resource.key))


def _setups(resources: dict[str, Resource]) -> list[Resource]:
    return [resource for resource in resources.values() if isinstance(resource.record, Setup)]


def _owned(spec: Spec, resources: dict[str, Resource]) -> dict[str, Resource]:
    return {name: resource for name, resource in resources.items() if ownership.owns(spec, resource)}


def _warn(plan: Plan) -> None:
    for warning in plan.warnings if plan.changes or plan.previews else ():
        log.warning("%s", warning)


def _suits_any_qemu(host: Host, vm: VmSpec) -> bool:
    is_new = key_of("vm", vm.name) not in host.resources and host.hypervisor.domain(vm.name) is None
    has_devices = vm.slices or vm.aliases or vm.resources or vm.transport
    return is_new and not has_devices and (vm.arch or host.topology.arch) == "x86_64"
