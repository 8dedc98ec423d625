"""Settings of the host that slices rest on: a VF count, a binding, a vendor's mode, a card that is out of the pool."""

from dataclasses import replace

from vnpu.model.errors import DoesNotFit, NotReady
from vnpu.model.plan import Resource
from vnpu.model.records import Card, Setup, describe, key_of
from vnpu.planner import claims
from vnpu.planner.draft import Draft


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
        draft.put(replace(draft.resource(resource.key), record=wanted))
        return
    if users := [describe(key) for key in draft.users_of(resource.key) if key.startswith("slice/")]:
        raise DoesNotFit(
            f"The {describe(resource.key)} cannot change while it has {', '.join(users)}. Delete that first."
        )
    draft.put(resource)


def check_vfs_free(draft: Draft, card: Card) -> None:
    functions = draft.host.topology.functions
    for address, holder in (claims.domain_holders(draft) | claims.slice_holders(draft)).items():
        if address == card.address or (address in functions and functions[address].parent == card.address):
            raise DoesNotFit(
                f"The VF count of {card.address} cannot change while {holder} has {address}. Free that first."
            )


def let_go(draft: Draft, name: str) -> None:
    """Make one automatic, so that the host gets back what it had once no slice needs it."""
    if (old := draft.find(Setup, name)) is not None:
        draft.put(replace(draft.resource(key_of("setup", name)), record=replace(old, automatic=True)))


def disable(draft: Draft, card: Card) -> None:
    draft.put(Resource(Setup(card.off_switch, card.name, "disabled", automatic=False), ()))
