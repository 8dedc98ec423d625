"""What one slice has had and may still have. Times are seconds of the whole card."""

from __future__ import annotations

from dataclasses import dataclass

from vnpu.sched.allowances import Allowance

QUANTUM = 0.020  # Shorter turns lose throughput to cold caches, and longer ones keep others waiting.
BURST = 0.200  # A slice at rest saves up its cap for this long.
WINDOW = 2.0  # The time over which shares hold, whatever a high priority does within it.
_SHORTEST_TURN = 0.002
_LONGEST_REST = 0.400  # A small cap has short turns, so that they come at least this often.


@dataclass(eq=False)
class Account:
    name: str
    parent: str | None
    allowance: Allowance | None
    has_work: bool = False
    launched: bool = False  # It has a call on an engine that cannot be interrupted.
    lead: float = 0.0  # How much more it has had than its weight earns it.
    credit: float = 0.0  # The token bucket of its cap.
    urgency: float = 0.0  # The token bucket from which it pays for going first.
    prepaid: float = 0.0  # Charged as part of a turn, and not yet seen on its CPU clock.

    @property
    def is_urgent(self) -> bool:
        return self.allowance is not None and self.allowance.may_preempt > 0 and self.urgency >= 0

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """The lowest goes next."""
        assert self.allowance is not None
        return not self.is_urgent, self.allowance.spare, self.lead / self.allowance.weight

    @property
    def turn_length(self) -> float:
        cap = self.allowance and self.allowance.cap
        return min(QUANTUM, max(cap * _LONGEST_REST, _SHORTEST_TURN)) if cap else QUANTUM

    @property
    def repaid_in(self) -> float:
        """Seconds until its cap lets it run again."""
        cap = self.allowance and self.allowance.cap
        return -self.credit / cap if cap and self.credit < 0 else 0.0

    def settle(self, elapsed: float, used: float, held: bool, went_first: bool) -> None:
        """Credit the time that has passed, and charge what the kernel saw it use.

        A turn that it `held` kept the others off the card, so all of that is charged, however few cores it used.
        A running process's CPU clock lags by up to a tick, and that time must not be charged again.
        """
        if self.allowance is None:
            return
        unpaid = used - self.prepaid
        charge = max(unpaid, elapsed if held else 0.0)
        self.prepaid = min(charge - unpaid, QUANTUM)
        self.lead += charge
        _, cap, may_preempt, _ = self.allowance
        ahead = may_preempt * (1 - may_preempt) * WINDOW  # Lasts until the others have missed their part of WINDOW.
        self.urgency = min(self.urgency + may_preempt * elapsed - charge * (went_first or not held), ahead)
        if cap is None:
            self.credit = 0.0
        else:
            # What it misses while it waits for others is kept for it.
            most = cap * WINDOW if self.has_work else min(max(cap * BURST, ahead, self.credit), cap * WINDOW)
            self.credit = min(self.credit + cap * elapsed - charge, most)
