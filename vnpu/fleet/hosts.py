"""The hosts that Placement knows."""

from typing import NamedTuple

from vnpu.fleet.demand import CARD_MEMORY, DEDICATED_CPUS, MEMORY, SHARE, SHARED_CPUS
from vnpu.fleet.placement import Claim, Placement, provider_id
from vnpu.types.errors import NotFound
from vnpu.types.units import MIB, percent


class CardRoom(NamedTuple):
    name: str
    free_share: float
    free_memory: int | None


class HostRoom(NamedTuple):
    """What Placement has free on a host. The fields are public."""

    host: str
    servers: int
    free_vcpus: int
    free_dedicated_cpus: int
    free_memory: int
    cards: list[CardRoom]


def rooms(placement: Placement) -> list[HostRoom]:
    return sorted(_room_on(placement, root, uri) for root, uri in placement.hosts().items())


def _room_on(placement: Placement, root: str, uri: str) -> HostRoom:
    own, cards = placement.free_on(root), []
    for provider, name in sorted(placement.providers(in_tree=root).items(), key=lambda pair: pair[1]):
        if provider != root:
            free = placement.free_on(provider)
            memory = free[CARD_MEMORY] * MIB if CARD_MEMORY in free else None
            cards.append(CardRoom(name.removeprefix(f"{uri} "), percent(free.get(SHARE, 0)), memory))
    cpus = own.get(SHARED_CPUS, 0), own.get(DEDICATED_CPUS, 0)
    return HostRoom(uri, len(placement.claims_on(root)), *cpus, own.get(MEMORY, 0) * MIB, cards)


def forget(placement: Placement, uri: str, dry_run: bool) -> None:
    """Take a host out of Placement, with its cards and its servers' claims."""
    if uri not in placement.hosts().values():
        raise NotFound(f"There is no host {uri} in Placement. See `vnpu fleet-list`.")
    if dry_run:
        return
    root = provider_id(uri)
    placement.write({consumer: Claim({}, claim.generation) for consumer, claim in placement.claims_on(root).items()})
    for provider in sorted(placement.providers(in_tree=root), key=lambda provider: provider == root):
        placement.call("DELETE", f"/resource_providers/{provider}")
