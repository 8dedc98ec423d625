"""Changing a domain: its definition, and as much of it as can change while it runs."""

import contextlib
import json
from typing import Any

from vnpu.libvirt import confinement, domains, plugging, storage, vm_folder
from vnpu.libvirt.domxml import edit, facts, xml
from vnpu.libvirt.domxml.skeleton import folder_of
from vnpu.types import vm_files
from vnpu.types.domain import DomainConfig, Facts
from vnpu.types.errors import VnpuError

_NO_QUOTA = -1


def apply(uri: str, uuid: str, config: DomainConfig, skeleton: str | None, formerly: str, inherited: bool) -> None:
    """Give a domain its config. With a skeleton, define the domain if it does not exist."""
    domain = (domains.find if skeleton else domains.require)(uri, uuid)
    if domain is None:
        text = edit.apply(storage.kept_definition(uri, skeleton) if inherited and skeleton else None, config, skeleton)
        confinement.admit(uri, uuid, config.devices, facts.read(text).emulator_path, is_running=False)
        domains.define(uri, text, validate=not inherited)
        return
    with domains.explained(f"change '{domain.name()}'"):
        before = domains.definition(domain)
        after = edit.apply(_starting_point(before, skeleton), config, skeleton, formerly)
        if domain.hasManagedSaveImage() and facts.read(before).marked_devices != facts.read(after).marked_devices:
            raise VnpuError(f"The VM '{domain.name()}' is saved with the devices that it has. Start it first.")
        changes = edit.Plugging({}, {})
        if domain.isActive():
            changes = edit.plugging(domain.XMLDesc(), config, plugging.vfio_user_devices(domain))
        plugging.unplug_all(domain, changes.unplug)
        confinement.admit(uri, uuid, config.devices, facts.read(after).emulator_path, domain.isActive())
        if after != before:
            domains.define(uri, after, validate=False)
        if skeleton and facts.read(before).skeleton != edit.digest_of(skeleton):
            pair = json.dumps([before, domains.definition(domain)])
            vm_folder.write_private(folder_of(skeleton) / vm_files.FORMER_DEFINITION, pair)
        if domain.isActive():
            has_its_pins = _retune(domain, facts.read(before), facts.read(after), config)
            # Marked before the device is there, so that a crash in between leaves none that is not known.
            _mark(domain, edit.live_mark(after, domain.XMLDesc(), has_its_pins))
            for unit, device in changes.plug.items():
                plugging.plug(domain, unit, device)


def disown(uri: str, uuid: str) -> None:
    """Take vnpu's slices, pins and mark out of a copy of one of its VMs."""
    with domains.using(uri, uuid, "change") as domain:
        domains.define(uri, edit.disowned(domains.definition(domain)), validate=False)


def is_marked(uri: str, uuid: str) -> bool:
    domain = domains.find(uri, uuid)
    with domains.explained("read the domain"):
        return domain is not None and facts.read(domains.definition(domain)).is_marked


def _starting_point(definition: str, skeleton: str | None) -> str:
    """Going back to the skeleton before, with nothing changed since, gives back the very definition of that time."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        if skeleton:
            before, after = json.loads((folder_of(skeleton) / vm_files.FORMER_DEFINITION).read_text())
            if after == definition and facts.read(before).skeleton == edit.digest_of(skeleton):
                return str(before)
    return definition


def retune(uri: str, uuid: str, config: DomainConfig) -> None:
    """A change that is the user's own, and so is in no ledger. If the running domain refuses it, none is made."""
    with domains.using(uri, uuid, "change") as domain:
        before = domains.definition(domain)
        after = edit.retune(before, config)
        domains.define(uri, after, validate=False)
        try:
            if domain.isActive():
                _retune(domain, facts.read(before), facts.read(after), config)
        except BaseException:
            domains.define(uri, before, validate=False)
            _retune(domain, facts.read(after), facts.read(before), DomainConfig())
            raise


def _mark(domain: Any, mark: str | None) -> None:
    libvirt = domains.bindings()
    kind, flags = libvirt.VIR_DOMAIN_METADATA_ELEMENT, libvirt.VIR_DOMAIN_AFFECT_LIVE
    domain.setMetadata(kind, mark, "vnpu", xml.VNPU.strip("{}"), flags)


def _retune(domain: Any, before: Facts, after: Facts, config: DomainConfig) -> bool:
    """Carry over what the config states or the edit changed. False if the domain runs with another shape."""
    live, now = facts.read(domain.XMLDesc()), domains.bindings().VIR_DOMAIN_AFFECT_LIVE
    has_its_shape = live.can_become(after)
    if has_its_shape:
        # Pins first, so that a new vCPU never runs anywhere else.
        _repin(domain, live, before if config.placement is None else live, after, set(config.pins))
        if (config.enabled or before.enabled != after.enabled) and len(live.enabled) != len(after.enabled):
            domain.setVcpusFlags(len(after.enabled), now)
    if (config.cpu_share or before.quota != after.quota) and live.quota != after.quota:
        quota = dict(zip(("vcpu_quota", "vcpu_period"), after.quota or (_NO_QUOTA,), strict=False))
        domain.setSchedulerParametersFlags(quota, now)
    ballooned = config.current_memory or before.current_memory != after.current_memory
    if ballooned and live.memory == after.memory and live.current_memory != after.current_memory:
        domain.setMemoryFlags(after.current_memory >> 10, now)
    return has_its_shape


def _repin(domain: Any, live: Facts, before: Facts, after: Facts, stated: set[int]) -> None:
    now = domains.bindings().VIR_DOMAIN_AFFECT_LIVE
    online = domain.connect().getCPUMap()[1]

    def mask(cpus: tuple[int, ...]) -> tuple[bool, ...]:
        return tuple(cpu in cpus if cpus else is_online for cpu, is_online in enumerate(online))

    for vcpu in range(after.max_vcpus):
        if after.cpus_of(vcpu) != (live if vcpu in stated else before).cpus_of(vcpu):
            domain.pinVcpuFlags(vcpu, mask(after.cpus_of(vcpu)), now)
    if (after.emulator or after.cpuset) != (before.emulator or before.cpuset):
        domain.pinEmulator(mask(after.emulator or after.cpuset), now)
    for thread in after.iothreads.keys() & live.iothreads.keys():
        if (after.iothreads[thread] or after.cpuset) != (before.iothreads.get(thread) or before.cpuset):
            domain.pinIOThread(thread, mask(after.iothreads[thread] or after.cpuset), now)
