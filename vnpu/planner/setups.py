"""Settings of the host that slices rest on: a VF count, a binding, a vendor's mode, a card that is out of the pool."""

from dataclasses import replace

from vnpu.allocation import devices
from vnpu.drivers import ascend, vf_count
from vnpu.planner._draft import Draft, planned
from vnpu.planner.completion import check_vnpus
from vnpu.types.errors import DoesNotFit, NotReady
from vnpu.types.plan import Resource, State
from vnpu.types.records import Setup, describe, key_of


def need(draft: Draft, resource: Resource) -> str:
    """Share the one that exists, or else make it. It goes again with its last user. Returns its key."""
    wanted = resource.record
    assert isinstance(wanted, Setup)
    old = draft.find(Setup, wanted.name)
    if old is None:
        draft.put(resource)
    elif old.value != wanted.value:
        raise NotReady(
            f"The {describe(resource.key)} is {old.value} in the ledger, and the slice needs {wanted.value}. "
            "Change it with `vnpu card-set --vfs` or `vnpu host-mode`, or run `vnpu restore`."
        )
    return resource.key


def choose(draft: Draft, resource: Resource) -> None:
    """Set one as the user asks. It stays until they ask otherwise."""
    wanted = resource.record
    assert isinstance(wanted, Setup)
    old = draft.find(Setup, wanted.name)
    if old is not None and old.value == wanted.value:
        draft.update(wanted)
        return
    if users := [describe(key) for key in draft.users_of(resource.key) if key.startswith("slice/")]:
        raise DoesNotFit(
            f"The {describe(resource.key)} cannot change while it has {', '.join(users)}. Delete that first."
        )
    draft.put(resource)


@planned
def plan_setup(draft: Draft, setup: Resource) -> None:
    choose(draft, setup)
    check_vnpus(draft)


@planned
def plan_vfs(draft: Draft, name: str, count: int | None) -> None:
    """With no count, the card gets VFs when a slice needs one, and its own count back afterwards."""
    card, functions = draft.require_card(name), draft.host.topology.functions
    wanted = vf_count.setup(draft.host, card, count or 0, automatic=False)
    if count is None:
        if old := draft.find(Setup, wanted.record.name):
            draft.update(replace(old, automatic=True))
        return
    vfs = {function.address for function in functions.values() if function.parent == card.address}
    for address, holder in devices.holders(draft).items() if count != len(vfs) else ():
        if address == card.address or address in vfs:
            raise DoesNotFit(
                f"The VF count of {card.address} cannot change while {holder} has {address}. Free that first."
            )
    choose(draft, wanted)


@planned
def plan_host_mode(draft: Draft, mode: str, now: str) -> None:
    choose(draft, ascend.mode_setup(mode, automatic=False))
    for function in draft.host.topology.functions.values() if mode != now else ():
        card = draft.card(function.address) if function.is_ascend else None
        if made := card and [instance for offer in card.offers for instance, _ in offer.instances]:
            raise DoesNotFit(
                f"The card {function.address} has vNPUs in {now} mode: {', '.join(made)}. Remove them first."
            )


@planned
def plan_disable(draft: Draft, name: str) -> None:
    card = draft.require_card(name)
    draft.put(Resource(Setup(card.off_switch, card.name, "disabled", automatic=False), ()))


@planned
def plan_enable(draft: Draft, name: str) -> None:
    """Its quarantined settings are tried again too."""
    card = draft.require_card(name)
    for setup in draft.records(Setup):
        resource = draft.resources[key_of("setup", setup.name)]
        if setup.name == card.off_switch or (setup.card == card.name and resource.state == State.QUARANTINED):
            draft.remove(resource.key)
