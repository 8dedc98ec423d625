"""Pure decisions: a Host and what is wanted go in, and a Plan or a refusal comes out.

The modules about VMs are imported on first use, since they need lxml and a guest has none.
"""

from collections.abc import Callable, Iterable

from vnpu.allocation.templates import with_plain_slices
from vnpu.config import checks
from vnpu.planner import ownership, removal
from vnpu.planner._draft import Draft, planned
from vnpu.planner.completion import check_vnpus, finish
from vnpu.planner.containers import put_container
from vnpu.planner.emulated_cards import put_card
from vnpu.planner.slices import choose_templates, load, move, put_slice, resize
from vnpu.types.catalog import Flavor
from vnpu.types.errors import BadInput
from vnpu.types.plan import Resource
from vnpu.types.records import Card, Slice, Vm, describe, is_vm, key_of, name_of
from vnpu.types.spec import SliceSpec, Spec, VmSpec
from vnpu.types.storage import NOTHING, Discard


@planned
def plan_apply(
    draft: Draft,
    spec: Spec,
    prune: bool = False,
    explain: bool = False,
    discard: Discard = NOTHING,
    adopt: bool = False,
) -> None:
    """What makes the host match the spec. With `prune`, what it made and no longer names goes."""
    draft.origin, draft.notes.explanation = spec.origin, [] if explain else None
    spec = with_plain_slices(spec, draft.host.settings)
    checks.check_spec(spec)
    ownership.claim(draft, spec, adopt)
    for key in ownership.keys_named(spec):
        draft.drifts[key] += draft.host.drifts.get(key, ())
    if prune:
        removal.remove(draft, ownership.dropped(spec, draft.resources.values()), discard)
    for card in spec.cards:
        put_card(draft, card)
    choose_templates(draft, ownership.slices_named(spec))
    for wanted in spec.slices:
        put_slice(draft, wanted)
    # The hardest to place come first: those that name their cards, then those with CPUs of their own.
    for vm in sorted(
        spec.vms, key=lambda vm: (vm.cpu_policy == "shared", not any(wanted.card for wanted in vm.slices))
    ):
        from vnpu.planner.vms import put_vm

        put_vm(draft, vm, prune)
    for container in spec.containers:
        put_container(draft, container)
    finish(draft)


@planned
def plan_delete(draft: Draft, keys: Iterable[str], missing_ok: bool = False, discard: Discard = NOTHING) -> None:
    """Remove all of these resources, with the slices that they own, or none."""
    removal.remove(draft, [key for key in keys if key in draft.resources or not missing_ok], discard)


@planned
def plan_resize(draft: Draft, name: str, change: Callable[[SliceSpec], SliceSpec]) -> None:
    old = draft.require(Slice, name)
    resize(draft, old, change)
    check_vnpus(draft)
    if old.owner and is_vm(old.owner):
        from vnpu.planner.vms import check_containers

        check_containers(draft, draft.require(Vm, name_of(old.owner)).spec)


@planned
def plan_move(draft: Draft, name: str, card: str) -> None:
    move(draft, old := draft.require(Slice, name), draft.find(Card, card) or draft.require_card(card))
    (finish if is_vm(old.owner) or draft.users_of(key_of("slice", name)) else check_vnpus)(draft)


@planned
def plan_load(draft: Draft, name: str, bitstream: str) -> None:
    load(draft, draft.require(Slice, name), bitstream)


@planned
def plan_remake(draft: Draft, vm: VmSpec) -> None:
    """Give one VM another spec. Those of its own slices that this does not name go."""
    from vnpu.planner.vms import put_vm

    (vm,) = with_plain_slices(Spec(vms=(vm,)), draft.host.settings).vms
    checks.check_vm(vm)
    own = {granted.name for granted in draft.slices_of(key_of("vm", vm.name)) if not granted.lent}
    removal.remove(draft, [key_of("slice", name) for name in own - {wanted.name for wanted in vm.slices}])
    put_vm(draft, vm, prune=True)
    finish(draft)


@planned
def plan_entries(draft: Draft, entries: Iterable[Resource]) -> None:
    """Add flavors, images or keypairs."""
    for entry in entries:
        if draft.find(type(entry.record), entry.record.name) is not None:
            raise BadInput(f"The {describe(entry.key)} exists already. Choose another name, or delete it.")
        draft.put(entry)


@planned
def plan_flavor_change(draft: Draft, name: str, change: Callable[[Flavor], Flavor]) -> None:
    draft.update(change(draft.require(Flavor, name)))
