"""Bringing back what the ledger says should exist, after a crash or a reboot."""

import logging
from collections.abc import Collection, Iterator

from vnpu.drivers import DRIVERS, guest
from vnpu.ledger.journal import Journal
from vnpu.ledger.store import Ledger
from vnpu.manager import hardware_claim, state_folder
from vnpu.types.errors import VnpuError
from vnpu.types.layout import Layout
from vnpu.types.plan import Resource, State, with_needs
from vnpu.types.records import RECORD_TYPES, Card, Setup, Slice, describe

log = logging.getLogger(__name__)


class Recovery:
    """It never calls libvirt, so that it can run before libvirt starts."""

    def __init__(self, layout: Layout, ledger: Ledger, journal: Journal) -> None:
        self._layout, self._ledger, self._journal = layout, ledger, journal

    def revive(self, strict: bool = False) -> None:
        """Start vnpu's own daemons again. Unless `strict`, a failure only warns, so that the card can be deleted."""
        state_folder.check_is_no_copy(self._layout)
        state_folder.retire_outdated(self._layout)
        for resource in self.without_daemons():
            try:
                self.bring_back(resource)
            except (VnpuError, OSError) as error:
                if strict:
                    raise
                log.warning("Cannot bring back the %s: %s", describe(resource.key), error)

    def restore(self, keys: Collection[str] | None = None) -> tuple[list[Resource], dict[str, str]]:
        """Make real cards as the ledger says: all, or what `keys` rest on. Returns what came back, and what did not."""
        restored, failed = [], dict[str, str]()
        wanted = self.on_hardware(keys)
        hardware_claim.claim(self._layout, wanted)
        for resource in wanted:
            try:
                if blocked := [key for key in resource.needs if key in failed]:
                    failed[resource.key] = failed[blocked[0]]
                elif not self.holds(resource):
                    self._journal.repeat(resource)
                    restored.append(resource)
            except (VnpuError, OSError) as error:
                failed[resource.key] = str(error)
        return restored, failed

    def holds(self, resource: Resource) -> bool:
        return all(step.holds() for step in resource.steps)

    def bring_back(self, resource: Resource) -> None:
        if isinstance(resource.record, Card) and resource.record.driver == "guest":  # Found, and so in no ledger.
            for step in resource.steps:
                self._journal.do(resource.key, step)
        else:
            self._journal.repeat(resource)

    def on_hardware(self, keys: Collection[str] | None = None) -> list[Resource]:
        """In the order in which they must come back: the host's mode, then each card's settings, then slices."""
        if keys is not None and not keys:
            return []
        resources = self._ledger.resources()
        wanted = with_needs(resources if keys is None else keys, resources)
        kinds = list(RECORD_TYPES)
        ready = [
            resource for resource in resources.values() if resource.key in wanted and resource.state == State.READY
        ]
        found = [resource for resource in ready if resource.is_on_hardware]
        return sorted(found, key=lambda own: (kinds.index(own.record.kind), bool(getattr(own.record, "card", None))))

    def without_daemons(self) -> Iterator[Resource]:
        """Emulated cards and a guest's vNPUs, then their slices, that should be working and are not."""
        # The ledger first: a slice that becomes ready after the reading would seem to have lapsed.
        ready = [resource for resource in self._ledger.resources().values() if resource.state == State.READY]
        found = [
            Resource(card, DRIVERS[card.driver].card_steps(self._layout, card)) for card in guest.cards(self._layout)
        ]
        slices = [(resource.record, resource) for resource in ready if isinstance(resource.record, Slice)]
        for resource in (*found, *ready):
            card = resource.record
            if isinstance(card, Card):
                own = [pair for pair in slices if pair[0].card == card.name]
                reading = DRIVERS[card.driver].read(self._layout, card, [granted for granted, _ in own])
                yield from [resource] * bool(reading.problem)
                for other in ready:
                    if isinstance(switch := other.record, Setup) and switch.name == card.policy_switch:
                        yield from [other] * (switch.value != reading.details.get("policy"))
                yield from (resource for granted, resource in own if granted.name not in reading.slices)
