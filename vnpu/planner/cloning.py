"""A new VM that is a copy of another."""

from dataclasses import replace

from vnpu.libvirt.steps import DefineDomain, folder_of
from vnpu.libvirt.vm_folder import MakeDisk, Original
from vnpu.planner._draft import Draft, planned
from vnpu.planner.completion import finish
from vnpu.planner.vms import put_vm
from vnpu.types.errors import BadInput
from vnpu.types.plan import Step
from vnpu.types.records import Vm, describe, key_of
from vnpu.types.spec import ContainerSpec, SliceSpec, VmSpec
from vnpu.types.units import parse_name


@planned
def plan_clone(draft: Draft, original: Vm, name: str, slices: tuple[SliceSpec, ...]) -> None:
    """It gets `slices` under names of its own, and is left shut off."""
    key, old = key_of("vm", name), draft.resources[key_of("vm", draft.require(Vm, original.name).name)]
    spec = _renamed(original.spec, name, slices)
    needed = {key, key_of("storage", key), *(key_of("slice", own.name) for own in spec.slices)}
    for taken in sorted(needed.intersection(draft.resources)):
        raise BadInput(f"The {describe(taken)} exists already. Choose another name.")

    def copying(step: Step) -> Step:
        if isinstance(step, MakeDisk):
            return replace(step, copy_of=Original(original.uuid, folder_of(old)))
        return replace(step, inherited=True) if isinstance(step, DefineDomain) else step

    put_vm(draft, spec)
    draft.revise(replace(draft.resources[key], steps=tuple(map(copying, draft.resources[key].steps))))
    finish(draft)


def _renamed(spec: VmSpec, name: str, slices: tuple[SliceSpec, ...]) -> VmSpec:
    names = {own.name: parse_name(f"{name}-{own.name.removeprefix(f'{spec.name}-')}") for own in slices}

    def on_its_own(container: ContainerSpec) -> ContainerSpec:
        cut = container.slice
        return replace(container, slice=cut and replace(cut, parent=names.get(cut.parent or "", cut.parent)))

    return replace(
        spec,
        name=name,
        start=False,
        autostart=None,
        slices=tuple(replace(own, name=names[own.name], nic=own.nic and replace(own.nic, mac=None)) for own in slices),
        containers=tuple(map(on_its_own, spec.containers)),
        networks=tuple(replace(network, mac=None) for network in spec.networks),
        aliases={},
        resources={},
    )
