"""Single changes to a VM, whoever made it: a slice more or less, a pin, a size, a mended placement."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec

from vnpu.allocation import claims, pools
from vnpu.allocation.claims import Claims
from vnpu.allocation.request import make_request
from vnpu.libvirt.domxml import edit, facts
from vnpu.planner._draft import Draft, planned
from vnpu.planner.completion import finish
from vnpu.planner.domain_config import check_balloon
from vnpu.planner.slices import hand_over
from vnpu.planner.transport import settle_lent
from vnpu.planner.vms import base_facts, put_vm
from vnpu.types.domain import Domain, DomainConfig, Facts
from vnpu.types.errors import BadInput, NotFound, VnpuError
from vnpu.types.host import Host
from vnpu.types.placement import Cpus, Placement
from vnpu.types.plan import Plan, Preview
from vnpu.types.records import Slice, Vm, describe, key_of
from vnpu.types.spec import Tuning, VmSpec
from vnpu.types.units import format_cpus

P = ParamSpec("P")


def _finishing(decide: Callable[Concatenate[Draft, P], None]) -> Callable[Concatenate[Host, P], Plan]:
    def decide_and_finish(draft: Draft, /, *arguments: P.args, **options: P.kwargs) -> None:
        decide(draft, *arguments, **options)
        finish(draft)

    return planned(decide_and_finish)


def _look_up(draft: Draft, name: str) -> tuple[Domain, Vm | None]:
    domain, vm = draft.require_domain(name)
    return domain, vm and draft.find(Vm, vm.name)


@_finishing
def attach(
    draft: Draft, name: str, slice_name: str, repin: bool = False, transport: str | None = None, explain: bool = False
) -> None:
    draft.notes.explanation = [] if explain else None
    (domain, vm), granted = _look_up(draft, name), draft.require(Slice, slice_name)
    key = key_of("vm", vm.name if vm else domain.name)
    if granted.owner not in (None, key):
        raise VnpuError(f"The slice '{slice_name}' belongs to the {describe(granted.owner or '')}. Detach it first.")
    if granted.owner is None:
        hand_over(draft, granted, key, domain.uuid)
        settle_lent(draft, draft.require(Slice, slice_name), vm, domain, transport)
    elif transport not in (None, granted.attachment.kind):
        raise VnpuError(f"The slice '{slice_name}' is attached by {granted.attachment.kind}. Detach it first.")
    if repin:
        _place_anew(draft, name)
    elif vm is None:
        put_vm(draft, VmSpec.untouched(domain.name))
    else:
        draft.update(vm)


@_finishing
def detach(draft: Draft, name: str, slice_name: str) -> None:
    (domain, vm), granted = _look_up(draft, name), draft.require(Slice, slice_name)
    if vm is None or granted.owner != key_of("vm", vm.name):
        raise NotFound(f"The VM '{domain.name}' does not have the slice '{slice_name}'. See `vnpu slice-list`.")
    for container in vm.spec.containers:
        if container.slice and container.slice.parent == slice_name:
            raise VnpuError(f"The container '{container.name}' runs on '{slice_name}'. Prune it from its spec first.")
    hand_over(draft, granted, None)
    spec = replace(vm.spec, slices=tuple(wanted for wanted in vm.spec.slices if wanted.name != slice_name))
    draft.update(replace(vm, spec=spec))


@_finishing
def release(draft: Draft, name: str) -> None:
    """Take every edit of vnpu's out of someone else's domain. Its slices are kept, and become free."""
    _, vm = _look_up(draft, name)
    if vm is None or not vm.spec.existing:
        raise BadInput(f"vnpu has {'created' if vm else 'not edited'} the VM '{name}', so there is nothing to undo.")
    for granted in draft.slices_of(key_of("vm", vm.name)):
        hand_over(draft, draft.require(Slice, granted.name), None)
    draft.update(replace(vm, spec=VmSpec.untouched(vm.name), placement=None))


@_finishing
def follow_rename(draft: Draft, old: Vm, name: str) -> None:
    """Its spec, if it has one, still owns it."""
    draft.origin = draft.resources[key_of("vm", old.name)].origin
    draft.succeed(key_of("vm", old.name), key_of("vm", name))
    put_vm(draft, replace(old.spec, name=name, start=False))


@_finishing
def mend(draft: Draft, name: str, explain: bool = False) -> None:
    draft.notes.explanation = [] if explain else None
    _place_anew(draft, name)


def _place_anew(draft: Draft, name: str) -> None:
    """Someone else's domain keeps the policy that its pins imply, and the shape that its guest knows."""
    domain, vm = _look_up(draft, name)
    spec = vm.spec if vm else VmSpec.untouched(domain.name)
    if vm is None or vm.placement is None:
        now = domain.facts[0]
        pinned = _pinned(draft, now)
        policy = "dedicated" if pinned >= set(now.enabled) else "mixed" if pinned else "shared"
        mask = format_cpus(pinned) if policy == "mixed" else None
        spec = replace(spec, pins="mend", cpu_policy=policy, tuning=Tuning(dedicated_mask=mask))
    put_vm(draft, spec, place_anew=True)


@_finishing
def pin(draft: Draft, name: str, vcpu: int, cpus: Cpus) -> None:
    domain, vm = _look_up(draft, name)
    if vcpu >= (count := domain.facts[0].max_vcpus):
        raise BadInput(f"The VM '{name}' has vCPUs 0-{count - 1}, and no vCPU {vcpu}.")
    _claims(draft, domain, vm).check_free(cpus)
    if vm is None or vm.placement is None:
        return _edit_directly(draft, domain, DomainConfig(pins={vcpu: cpus}))
    pins = tuple(cpus if number == vcpu else old for number, old in enumerate(vm.placement.pins))
    idle = tuple(cpu for cpu in vm.placement.idle if cpu not in cpus)
    draft.update(replace(vm, placement=replace(vm.placement, pins=pins, idle=idle)))
    return None


@_finishing
def set_vcpus(draft: Draft, name: str, count: int) -> None:
    domain, vm = _look_up(draft, name)
    if count > (maximum := min(facts.max_vcpus for facts in domain.facts)):
        raise BadInput(
            f"The VM '{name}' can have {maximum} vCPUs at most. Raise `max_vcpus` in its spec, or its maximum with "
            "`virsh setvcpus --maximum --config`, and start it again."
        )
    others = _claims(draft, domain, vm)
    if vm is not None and vm.placement is not None:
        spec = replace(vm.spec, vcpus=count, max_vcpus=maximum)
        request = make_request(spec, base_facts(spec, domain))
        draft.update(
            replace(vm, spec=spec, placement=pools.resized(draft.host.topology, others, request, vm.placement))
        )
        return None
    now = domain.facts[0]
    policy = "dedicated" if _pinned(draft, now) >= set(now.enabled) else "shared"
    request = make_request(VmSpec(name, count, max_vcpus=now.max_vcpus, cpu_policy=policy), now)
    pins = pools.resized(draft.host.topology, others, request, _as_placement(draft, now)).pins
    new = {vcpu: cpus for vcpu, cpus in enumerate(pins) if cpus and vcpu not in now.pins}
    return _edit_directly(draft, domain, DomainConfig(enabled=request.enabled, pins=new))


@_finishing
def set_memory(draft: Draft, name: str, size: int) -> None:
    _setting(draft, name, lambda now: check_balloon(name, replace(now, current_memory=size)), current_memory=size)


@_finishing
def set_share(draft: Draft, name: str, share: int) -> None:
    _setting(draft, name, lambda _: None, cpu_share=share)


def _setting(draft: Draft, name: str, check: Callable[[Facts], None], **change: Any) -> None:
    domain, vm = _look_up(draft, name)
    for now in domain.facts:
        make_request(VmSpec(name, **change), now)
        check(now)
    if vm is None or vm.placement is None:
        return _edit_directly(draft, domain, DomainConfig(**change))
    draft.update(replace(vm, spec=replace(vm.spec, **change)))
    return None


def _edit_directly(draft: Draft, domain: Domain, config: DomainConfig) -> None:
    """For a domain whose pins and sizes are not the ledger's to keep."""
    after = edit.retune(domain.xml, config)
    if domain.running and not domain.facts[-1].can_become(facts.read(after)):
        draft.notes.warnings.append(
            f"The VM '{domain.name}' runs with another shape, so this applies at its next start."
        )
    draft.previews.append(Preview(domain.name, domain.xml, after))
    draft.direct_edits[domain.uuid] = config


def _claims(draft: Draft, domain: Domain, vm: Vm | None) -> Claims:
    return Claims(draft, key_of("vm", vm.name) if vm else "", domain.uuid)


def _pinned(draft: Draft, now: Facts) -> set[int]:
    owned = claims.cpus_owned_by(now, draft.host.topology)
    return {vcpu for vcpu, cpus in now.pins.items() if owned.issuperset(cpus) and vcpu < now.max_vcpus}


def _as_placement(draft: Draft, now: Facts) -> Placement:
    """A domain's own pins. Each cell is on the node where its pinned vCPUs are."""
    cells = []
    for cell in now.cells:
        nodes = draft.host.topology.nodes_of(tuple(cpu for vcpu in cell.vcpus for cpu in now.pins.get(vcpu, ())))
        cells.append(replace(cell, node=min(nodes) if len(nodes) == 1 else cell.node))
    pins = tuple(now.pins.get(vcpu, ()) for vcpu in range(now.max_vcpus))
    helpers = tuple(claims.cpus_owned_by(now, draft.host.topology))
    return Placement(tuple(cells), pins, now.threads or 1, idle=helpers)
