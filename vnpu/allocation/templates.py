"""Nova's counts of devices, and the host's named templates, turned into plain slices."""

import re
from dataclasses import replace

from vnpu.types.errors import BadInput
from vnpu.types.settings import Settings
from vnpu.types.spec import ContainerSpec, DeviceMatch, SliceSpec, Spec, VmSpec
from vnpu.types.units import parse_name


def with_plain_slices(spec: Spec, settings: Settings) -> Spec:
    def containers(wanted: tuple[ContainerSpec, ...]) -> tuple[ContainerSpec, ...]:
        return tuple(
            replace(container, slice=container.slice and sized(container.slice, settings)) for container in wanted
        )

    def slices(wanted: tuple[SliceSpec, ...]) -> tuple[SliceSpec, ...]:
        return tuple(sized(asked, settings) for asked in wanted)

    vms = [_with_counted_slices(vm, settings) for vm in spec.vms]
    vms = [replace(vm, slices=slices(vm.slices), containers=containers(vm.containers)) for vm in vms]
    return replace(spec, slices=slices(spec.slices), vms=tuple(vms), containers=containers(spec.containers))


def sized(wanted: SliceSpec, settings: Settings) -> SliceSpec:
    """Any other template is a real card's own."""
    named = wanted.template and settings.all_templates.get(wanted.template)
    if not named:
        return wanted
    if wanted.share is not None or wanted.memory:
        raise BadInput(f"The template '{wanted.template}' is a size already. Leave out the share and the memory.")
    return replace(wanted, template=None, share=named.share, memory=named.memory)


def _with_counted_slices(vm: VmSpec, settings: Settings) -> VmSpec:
    units = [(name, count, alias_unit(name, settings)) for name, count in vm.aliases.items()]
    units += [(name, count, resource_unit(name, settings)) for name, count in vm.resources.items() if count]
    unnamed = [wanted for wanted in vm.slices if not wanted.name]
    units += [("vnpu", len(unnamed), unit) for unit in unnamed[:1]]
    named = [(f"{vm.name}-{name.lower()}-{number}", unit) for name, count, unit in units for number in range(count)]
    counted = [replace(unit, name=parse_name(re.sub(r"[^A-Za-z0-9_.-]", "_", name))) for name, unit in named]
    return replace(vm, slices=(*(wanted for wanted in vm.slices if wanted.name), *counted), aliases={}, resources={})


def alias_unit(name: str, settings: Settings) -> SliceSpec:
    if name not in settings.aliases:
        known = ", ".join(settings.aliases) or "none"
        raise BadInput(f"There is no PCI alias '{name}' (this host has: {known}). Add it to `aliases` in the settings.")
    return SliceSpec("", match=settings.aliases[name])


def resource_unit(name: str, settings: Settings) -> SliceSpec:
    if name in settings.resources:
        return settings.resources[name]
    if match := DeviceMatch.of_class(name):
        return SliceSpec("", match=match)
    raise BadInput(f"This host does not say what one {name} is. Add it to `resources` in the settings.")
