"""Nova's counts of devices, turned into slices."""

import re
from dataclasses import replace

from vnpu.model.errors import BadInput
from vnpu.model.settings import Settings
from vnpu.model.spec import DeviceMatch, SliceSpec, VmSpec
from vnpu.model.units import parse_name

_PCI_CLASS = re.compile(r"CUSTOM_PCI_([0-9A-F]{4})_([0-9A-F]{4})")  # Nova's class for a device that is given none.


def with_counted_slices(vm: VmSpec, settings: Settings) -> VmSpec:
    units = [(name, count, _alias(name, settings)) for name, count in vm.aliases.items()]
    units += [(name, count, _resource(name, settings)) for name, count in vm.resources.items() if count]
    counted = [
        replace(unit, name=parse_name(re.sub(r"[^A-Za-z0-9_.-]", "_", f"{vm.name}-{name.lower()}-{number}")))
        for name, count, unit in units
        for number in range(count)
    ]
    return replace(vm, slices=(*vm.slices, *counted), aliases={}, resources={})


def _alias(name: str, settings: Settings) -> SliceSpec:
    if name not in settings.aliases:
        known = ", ".join(settings.aliases) or "none"
        raise BadInput(f"There is no PCI alias '{name}' (this host has: {known}). Add it to `aliases` in the settings.")
    return SliceSpec("", match=settings.aliases[name])


def _resource(name: str, settings: Settings) -> SliceSpec:
    if name in settings.resources:
        return settings.resources[name]
    if ids := _PCI_CLASS.fullmatch(name):
        return SliceSpec("", match=DeviceMatch(int(ids[1], 16), int(ids[2], 16)))
    raise BadInput(f"This host does not say what one {name} is. Add it to `resources` in the settings.")
