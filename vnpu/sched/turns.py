"""Whose turn it is on a card. Times are seconds of the whole card, and are passed in.

Each capped slice has a token bucket. Credit grows at the rate of its cap, up to BURST seconds'
worth, and all the time that it uses is charged, so an overrun is paid back later. At 25%, a slice
that has rested may run for 50 ms of saved credit, and then gets one 10 ms turn in every 40 ms.
"""

from dataclasses import dataclass

QUANTUM = 0.010  # Shorter turns lose throughput to cold caches.
BURST = 0.200
AUDIT = 0.250  # The longest that a worker which claims to be idle can run uncharged.


@dataclass
class Account:
    cap: float | None
    credit: float = 0.0
    has_work: bool = False
    prepaid: float = 0.0  # Charged as part of a turn, and not yet seen on its CPU clock.

    @property
    def solvent(self) -> bool:
        return self.cap is None or self.cap >= 1 or self.credit >= 0


class Turns:
    def __init__(self, now: float) -> None:
        self.accounts: dict[str, Account] = {}
        self._settled_at = now
        self._holder: str | None = None
        self._turn_ends = now

    def settle(self, now: float, used: dict[str, float]) -> None:
        """Credit the time that has passed, and charge what each slice used in it.

        A turn keeps the others off the card, so all of it is charged, however few cores it kept busy.
        A running process's CPU clock lags by up to a tick, and that time must not be charged again.
        """
        elapsed = now - self._settled_at
        for name, account in self.accounts.items():
            if account.cap is not None:
                unpaid = used.get(name, 0.0) - account.prepaid
                charge = max(unpaid, elapsed if name == self._holder else 0.0)
                account.prepaid = min(charge - unpaid, QUANTUM)
                account.credit = min(account.credit + account.cap * elapsed - charge, account.cap * BURST)
        self._settled_at = now

    def decide(self, now: float) -> tuple[set[str], float]:
        """The slices that may run, and the seconds after which to decide again.

        An idle slice with credit is left running, or it could never say that work has come.
        """
        waiting = {
            name: account.credit / account.cap
            for name, account in self.accounts.items()
            if account.cap is not None and account.has_work and account.solvent
        }
        holder = self.accounts.get(self._holder or "")
        if holder is None or not holder.has_work or now >= self._turn_ends:
            self._holder = max(waiting, key=waiting.__getitem__, default=None)
            self._turn_ends = now + QUANTUM
        running = {name for name, account in self.accounts.items() if account.solvent} - waiting.keys()
        if self._holder is not None:
            whole_card = (self.accounts[self._holder].cap or 0) >= 1 and len(self.accounts) == 1
            return running | {self._holder}, AUDIT if whole_card else self._turn_ends - now
        repaid_in = [-a.credit / a.cap for a in self.accounts.values() if a.cap and not a.solvent]
        return running, min([AUDIT, *repaid_in])
