"""Choosing a host for a server, and claiming its room in Placement."""

import random
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from vnpu.allocation import card_choice
from vnpu.allocation.ranking import strategy_sign
from vnpu.fleet.demand import Demand, custom
from vnpu.fleet.placement import HOST_TRAIT, Allocation, Claim, Conflict, Placement, consumer_id
from vnpu.types.errors import BadInput, NotFound, NotReady

_ATTEMPTS = 30
_MOST_PAUSE = 0.2


class Claimer:
    """For servers of one flavor and image."""

    def __init__(self, placement: Placement, demand: Demand, image: str, strategy: str, dry_run: bool) -> None:
        self._placement, self._demand, self._dry_run = placement, demand, dry_run
        self._strategy = strategy
        self._trait = custom("IMAGE", image)
        self._pretended: dict[str, Allocation] = {}
        self.hosts = placement.hosts()
        if not self.hosts:
            raise NotReady("No host has published itself to Placement. Run `vnpu fleet-publish` on each.")
        if not (placement.has_trait(self._trait) and placement.providers(required=self._trait)):
            raise NotFound(f"No host of the fleet has an image '{image}'. Run `vnpu image-create` on each.")
        self._is_offered = placement.resource_classes().issuperset(name for card in demand.cards for name in card)

    def claim(self, name: str, but: Collection[str]) -> str | None:
        """Returns the URI of its host, or None if no host has room."""
        consumer = consumer_id(name)
        for _ in range(_ATTEMPTS):
            if self._placement.claim_of(consumer).allocation:
                raise BadInput(f"The server '{name}' exists already in the fleet. Choose another name, or delete it.")
            choices = {uri: choice for uri, choice in self._candidates().items() if uri not in but}
            if not choices:
                return None
            uri = min(choices, key=lambda uri: (strategy_sign(self._strategy) * choices[uri][0], uri))
            if self._dry_run:
                self._pretended[name] = choices[uri][1]
                return uri
            try:
                self._placement.write({consumer: Claim(choices[uri][1])})
                return uri
            except Conflict:
                time.sleep(random.uniform(0, _MOST_PAUSE))
        raise NotReady(f"Other commands kept taking the room for '{name}' first. Try again.")

    def give_back(self, name: str) -> None:
        self._pretended.pop(name, None)
        if not self._dry_run:
            self._placement.call("DELETE", f"/allocations/{consumer_id(name)}")

    def _candidates(self) -> dict[str, tuple[float, Allocation]]:
        """By URI: how much of the host is free, and what to claim there."""
        if not self._is_offered:
            return {}
        # Placement would list every way of spreading equal slices over the cards, so it is asked for one of each.
        kinds = list({_listed(card): None for card in self._demand.cards})
        query = {f"resources{number}": kind for number, kind in enumerate(kinds, 1)}
        query |= {"resources": _listed(self._demand.host), "root_required": f"{HOST_TRAIT},{self._trait}"}
        found = self._placement.call("GET", "/allocation_candidates", group_policy="none", **query)
        trees: dict[str, dict[str, Counter[str]]] = defaultdict(dict)
        sizes = {}
        for provider, summary in found["provider_summaries"].items():
            trees[summary["root_provider_uuid"]][provider] = self._free(provider, summary["resources"])
            sizes[provider] = Counter({name: row["capacity"] for name, row in summary["resources"].items()})
        candidates = {}
        for root, free in trees.items():
            # Cards are the scarce part, so they decide where a flavor has any.
            names = {name for card in self._demand.cards for name in card} or set(self._demand.host)
            room = sum(
                sum(counts[name] for counts in free.values()) / (sum(sizes[p][name] for p in free) or 1)
                for name in names
            )
            if root in self.hosts and (allocation := self._fitted(root, free)):
                candidates[self.hosts[root]] = room, allocation
        return candidates

    def _free(self, provider: str, resources: dict[str, Any]) -> Counter[str]:
        free = Counter({name: row["capacity"] - row["used"] for name, row in resources.items()})
        for allocation in self._pretended.values():
            free.subtract(allocation.get(provider, {}))
        return free

    def _fitted(self, root: str, free: dict[str, Counter[str]]) -> Allocation:
        """The host has the last word on which cards, and then corrects the claim."""
        wants = [(self._demand.host, [root]), *((card, sorted(set(free) - {root})) for card in self._demand.cards)]
        taken: dict[str, Counter[str]] = defaultdict(Counter)
        for provider, (amounts, _) in zip(card_choice.by_amounts(wants, free, self._strategy), wants, strict=False):
            taken[provider].update(amounts)
        return {provider: dict(amounts) for provider, amounts in taken.items()}


def _listed(amounts: dict[str, int]) -> str:
    return ",".join(f"{name}:{amount}" for name, amount in amounts.items())
