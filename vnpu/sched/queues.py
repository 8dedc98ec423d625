"""XSched's preemptible queue: all that scheduling knows of whatever does a slice's work, on any kind of device."""

import enum
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from vnpu.sched.turns import AUDIT, Turns

PATIENCE = 1.0  # Seconds that launched work may keep the next slice waiting.


class Order(enum.IntEnum):
    SUSPEND = 0
    PREEMPT = 1  # As DRAIN, with a high priority waiting.
    DRAIN = 2  # What has been launched may end, and no more may be.
    RUN = 3  # Also for a slice that has no work, so that it can say when some comes.


class Company(NamedTuple):
    """What a queue needs to know to bound its work in flight."""

    cap: float | None
    has_rivals: bool  # Another slice has work.
    has_urgent_rivals: bool  # One with a high priority may come at any time.


class Queue(Protocol):
    has_work: bool
    is_launched: bool  # It has work that cannot be interrupted.
    next_look: float  # When it must be looked at again, even if it says nothing.

    def look(self, now: float) -> None:
        """Bring those three up to date."""

    def follow(self, order: Order, company: Company, now: float) -> None: ...

    def take_time_used(self) -> float:
        """Seconds of the whole card, since the last call."""

    def close(self) -> None: ...


class Dispatcher:
    """Has each slice's queues follow its turns."""

    def __init__(self, now: float) -> None:
        self.turns = Turns(now)
        self.working: list[str] = []
        self._queues: dict[str, dict[str, Queue]] = {}  # By slice, and then by kind.
        self._reported: dict[str, tuple[bool, bool]] = {}  # A divided slice's account has its children's.
        self._audited_at = now

    def add(self, name: str, kind: str, queue: Queue) -> None:
        self._queues.setdefault(name, {})[kind] = queue

    def remove(self, name: str, kind: str) -> Queue | None:
        if (queue := self._queues.get(name, {}).pop(kind, None)) is not None:
            self.report(name)
            if not self._queues[name]:
                del self._queues[name]
                self._reported.pop(name, None)
        return queue

    def has_work(self, name: str) -> bool:
        return any(queue.has_work for queue in self._of(name))

    def report(self, name: str) -> bool:
        """True if that was news."""
        state = self.has_work(name), any(queue.is_launched for queue in self._of(name))
        is_news = state != self._reported.get(name, (False, False))
        if is_news:
            self._reported[name] = state
            self.turns.report(name, *state)
        return is_news

    def step(self, now: float) -> float | None:
        """Returns the seconds after which to step again, unless a queue has news before."""
        self._settle(now)
        decision, accounts = self.turns.decide(), self.turns.accounts
        busy = [name for name in self._queues if self.has_work(name)]
        urgent = [name for name in self._queues if (own := accounts[name].allowance) and own.may_preempt]
        self.working = [name for name in busy if name in decision.running]
        pause = decision.pause
        # Shut before opening, so that two turns never overlap.
        for name in sorted(self._queues, key=decision.running.__contains__):
            order = Order.RUN if name in decision.running else Order.SUSPEND
            if name in decision.draining:
                order = Order.PREEMPT if name in decision.in_the_way else Order.DRAIN
            cap = (allowance := accounts[name].allowance) and allowance.cap
            company = Company(cap, len(busy) > (name in busy), len(urgent) > (name in urgent))
            for queue in self._of(name):
                queue.follow(order, company, now)
                pause = min(pause, queue.next_look - now)
            if name in busy and self.report(name) and order != Order.RUN:
                pause = 0.0
        return pause if self._queues else None

    def _of(self, name: str) -> Iterable[Queue]:
        return self._queues.get(name, {}).values()

    def _settle(self, now: float) -> None:
        is_audit = now - self._audited_at >= AUDIT
        self._audited_at = now if is_audit else self._audited_at
        used = {}
        for name, queues in self._queues.items():
            if is_audit or name in self.working or any(queue.next_look <= now for queue in queues.values()):
                for queue in queues.values():
                    queue.look(now)
                used[name] = sum(queue.take_time_used() for queue in queues.values())
                self.report(name)
        self.turns.settle(now, used)
