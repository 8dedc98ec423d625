"""Judging figures by the rules. It does nothing about what it finds. An alert's fields are public."""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime

from vnpu.monitor.figures import Figures, Period, SliceFigures
from vnpu.types.alerts import BUILT_IN, AlertRule, matches
from vnpu.types.codec import to_plain
from vnpu.types.frozen import frozen

Key = tuple[str, str | None, str | None, str | None]


def in_force(users_rules: Iterable[AlertRule]) -> list[AlertRule]:
    return [rule for rule in (BUILT_IN | {rule.name: rule for rule in users_rules}).values() if rule.enabled]


@frozen
class Alert:
    alert: str
    state: str
    time: str
    host: str
    kind: str | None
    card: str | None
    slice: str | None
    owner: str | None
    value: float | None
    message: str

    @classmethod
    def firing(cls, name: str, time: float, row: Figures | None, value: float | None, message: str) -> "Alert":
        kind, card = (row.kind, row.card) if row else (None, None)
        held, owner = (row.name, row.owner) if isinstance(row, SliceFigures) else (None, None)
        return cls(name, "firing", _as_text(time), os.uname().nodename, kind, card, held, owner, value, message)


def findings(rules: Iterable[AlertRule], period: Period) -> Iterator[tuple[AlertRule, Alert]]:
    """Whatever holds at this moment, however short a time it has."""
    for rule, row in itertools.product(rules, [*period.cards, *period.slices]):
        alert = Alert.firing(rule.name, period.time, row, getattr(row, rule.figure or "", None), "")
        if matches(rule.match, vars(alert)) and (finding := _finding(rule, row, alert.value)):
            yield rule, replace(alert, message=f"The {row.kind} '{row.name}': {finding}")


class Alerts:
    def __init__(self) -> None:
        self.firing: dict[Key, Alert] = {}
        self._holding_since: dict[Key, float] = {}

    def judge(self, rules: Iterable[AlertRule], period: Period, now: float) -> list[Alert]:
        """Those that have just begun or ended."""
        found = {
            (rule.name, alert.card, alert.slice, alert.owner): (rule, alert) for rule, alert in findings(rules, period)
        }
        self._holding_since = {key: self._holding_since.get(key, now) for key in found}
        firing = {key: alert for key, (rule, alert) in found.items() if now - self._holding_since[key] >= rule.lasting}
        ended = [alert for key, alert in self.firing.items() if key not in firing]
        news = [replace(alert, state="resolved", time=_as_text(period.time)) for alert in ended]
        news += [alert for key, alert in firing.items() if key not in self.firing]
        self.firing = firing
        return news


def _as_text(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds")


def _finding(rule: AlertRule, row: Figures, value: float | None) -> str | None:
    if rule.check is not None:
        try:
            finding = rule.check(to_plain(row))
        except (Exception, SystemExit) as error:  # A check that cannot run must not pass for good news.
            return f"its check failed with {error!r}."
        return (finding if isinstance(finding, str) else "its check found a fault.") if finding else None
    if value is not None and rule.above is not None and value > rule.above:
        last = getattr(row, "last_failure", None) if rule.figure == "new_worker_failures" else None
        return f"{rule.figure} is {value:g}, above {rule.above:g}." + f" The last was {last}." * bool(last)
    if value is not None and rule.below is not None and value < rule.below:
        return f"{rule.figure} is {value:g}, below {rule.below:g}."
    return None
