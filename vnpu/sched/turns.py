"""Whose turn it is on a card: the one mechanism under every policy. Times are passed in.

Among siblings that have work and are within their caps, the one that is furthest behind by its weight
goes next. A divided slice passes its turn down to its children by the same rule.
"""

import enum
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from vnpu.sched.account import QUANTUM, Account
from vnpu.sched.allowances import Allowance

AUDIT = 0.250  # The longest that a worker which claims to be idle can run uncharged.
SAFE_TURN = 0.004  # A slice that wakes cuts no turn shorter than this, unless it has a high priority.


@dataclass
class Decision:
    running: set[str] = field(default_factory=set)  # Idle ones too, or they could never say that work has come.
    draining: set[str] = field(default_factory=set)  # Of those, the ones that may only end what they have launched.
    in_the_way: set[str] = field(default_factory=set)  # Of those, the ones that a high priority is waiting for.
    pause: float = AUDIT  # Seconds after which to decide again.


class _Turn(enum.IntEnum):
    OPEN = 0
    ENDING = 1  # It waits only for launched calls, so no more may be launched.
    PREEMPTED = 2  # The same, with a high priority waiting.


@dataclass
class _Family:
    members: list[Account] = field(default_factory=list)
    holder: Account | None = None
    is_running: bool = False  # Its parent has the turn.
    went_first: bool = False
    turn_used: float = 0.0
    turn_length: float = 0.0
    contenders: list[Account] = field(default_factory=list)


class Turns:
    def __init__(self, now: float) -> None:
        self.accounts: dict[str, Account] = {}
        self._families: dict[str | None, _Family] = defaultdict(_Family)
        self._settled_at = now
        self._woken: set[str] = set()

    def put(self, name: str, parent: str | None, allowance: Allowance | None) -> None:
        """An account keeps its debts, so that neither a crash nor a resize clears them."""
        if name not in self.accounts:
            self.accounts[name] = Account(name, parent, allowance)
            self._families[parent].members.append(self.accounts[name])
        self.accounts[name].allowance = allowance

    def forget(self, name: str) -> None:
        self.report(name, has_work=False)
        account = self.accounts.pop(name)
        family = self._families[account.parent]
        family.members.remove(account)
        family.contenders = [other for other in family.contenders if other is not account]
        if not family.members:
            del self._families[account.parent]

    def report(self, name: str, has_work: bool, launched: bool = False) -> None:
        account = self.accounts[name]
        children = self._families[name].members if name in self._families else ()
        has_work = has_work or any(child.has_work for child in children)
        launched = launched or any(child.launched for child in children)
        while True:
            if has_work and not account.has_work:
                self._woken.add(account.name)
            account.has_work, account.launched = has_work, launched
            if account.parent not in self.accounts:
                return
            siblings = self._families[account.parent].members
            has_work = any(account.has_work for account in siblings)
            launched = any(account.launched for account in siblings)
            account = self.accounts[account.parent]

    def settle(self, now: float, used: Mapping[str, float]) -> None:
        """Account for the time since the last decision. `used` is what the kernel saw each worker use."""
        self._settle(self._families[None], now - self._settled_at, used)
        self._settled_at = now

    def decide(self) -> Decision:
        decision = Decision()
        self._decide(self._families[None], decision, is_running=True, turn=_Turn.OPEN)
        self._woken.clear()
        return decision

    def _settle(self, family: _Family, elapsed: float, used: Mapping[str, float]) -> float:
        total = 0.0
        for account in family.members:
            own = used.get(account.name, 0.0)
            if account.name in self._families:
                own += self._settle(self._families[account.name], elapsed, used)
            account.settle(elapsed, own, family.is_running and account is family.holder, family.went_first)
            total += own
        family.turn_used += elapsed * family.is_running
        _level(family)
        return total

    def _can_run(self, account: Account) -> bool:
        return account.has_work and (account.launched or not account.repaid_in) and self._has_runnable_child(account)

    def _has_runnable_child(self, account: Account) -> bool:
        return account.name not in self._families or any(map(self._can_run, self._families[account.name].members))

    def _decide(self, family: _Family, decision: Decision, is_running: bool, turn: _Turn) -> None:
        family.is_running = is_running
        family.contenders = [
            member for member in family.members if member.allowance and member.has_work and self._can_run(member)
        ]
        if is_running:
            turn = max(turn, self._pass_turn(family, decision))
        for account in family.members:
            has_turn = is_running and (account is family.holder or account.allowance is None)
            has_turn = has_turn and (turn == _Turn.OPEN or account.launched)
            if account.repaid_in:
                decision.pause = min(decision.pause, max(account.repaid_in, QUANTUM if family.holder else SAFE_TURN))
            if not has_turn and _has_overdrawn(account, family):
                self._suspend(account)
                decision.pause = min(decision.pause, AUDIT if account.repaid_in else QUANTUM)
            elif account.name in self._families:
                self._decide(self._families[account.name], decision, has_turn, turn)
            elif has_turn or not account.has_work:
                decision.running.add(account.name)
                if account.launched and turn != _Turn.OPEN:
                    decision.draining.add(account.name)
                if account.launched and turn == _Turn.PREEMPTED:
                    decision.in_the_way.add(account.name)

    def _pass_turn(self, family: _Family, decision: Decision) -> _Turn:
        holder, best = family.holder, min(family.contenders, key=lambda account: account.rank, default=None)
        if best is None:
            family.holder = None
            return _Turn.OPEN
        preempts = best.is_urgent and best is not holder and not family.went_first
        if best.name in self._woken and best is not holder:
            family.turn_length = min(family.turn_length, SAFE_TURN)
        goes_on = holder is not None and holder.allowance and holder.has_work and self._has_runnable_child(holder)
        if preempts or not goes_on or family.turn_used >= family.turn_length:
            if holder is not None and holder.launched and (best is not holder or holder.repaid_in):
                return _Turn.PREEMPTED if preempts else _Turn.ENDING
            family.holder, family.went_first = best, best.is_urgent
            family.turn_used, family.turn_length = 0.0, best.turn_length
        if len(family.contenders) > 1 or (family.holder and family.holder.allowance and family.holder.allowance.cap):
            decision.pause = min(decision.pause, family.turn_length - family.turn_used)
        return _Turn.OPEN

    def _suspend(self, account: Account) -> None:
        if account.name in self._families:
            self._families[account.name].is_running = False
            for child in self._families[account.name].members:
                self._suspend(child)


def _has_overdrawn(account: Account, family: _Family) -> bool:
    """By more than a turn explains. It would have to wait if it had work, so it is stopped even if it claims none."""
    return account.credit < -QUANTUM or (
        account.lead > 2 * QUANTUM and bool(family.contenders) and not account.is_urgent
    )


def _level(family: _Family) -> None:
    """Measure leads from the contender that is furthest behind. Resting earns no more than a turn."""
    for spare in (False, True):
        allowed = [(member, member.allowance) for member in family.members if member.allowance]
        tier = [(member, allowance.weight) for member, allowance in allowed if allowance.spare == spare]
        contending = set(family.contenders)
        passed = min((rival.lead / weight for rival, weight in tier if rival in contending), default=None)
        has_rivals = any(rival.allowance and rival.allowance.spare <= spare for rival in contending)
        for account, weight in tier:
            if passed is not None:
                account.lead = max(account.lead - max(passed, 0.0) * weight, -QUANTUM)
            elif not has_rivals and not account.has_work:
                account.lead = min(account.lead, 0.0)  # It took the time from nobody.
