"""Judging figures by the rules. It does nothing about what it finds. An alert's keys are public JSON fields."""

import copy
import os
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from vnpu.manager.reports import Row
from vnpu.model.alerts import BUILT_IN, AlertRule, matches

Key = tuple[str, str, str, str | None]


def in_force(users_rules: Iterable[AlertRule]) -> list[AlertRule]:
    return [rule for rule in (BUILT_IN | {rule.name: rule for rule in users_rules}).values() if rule.enabled]


def alert(name: str, time: float, about: Row, value: float | None, message: str) -> Row:
    row = {"alert": name, "state": "firing", "time": _as_text(time), "host": os.uname().nodename}
    return (
        row | {key: about.get(key) for key in ("kind", "card", "slice", "owner")} | {"value": value, "message": message}
    )


def findings(rules: Iterable[AlertRule], report: Row) -> Iterator[tuple[AlertRule, Row]]:
    """Whatever holds at this moment, however short a time it has."""
    for rule in rules:
        for row in (*report["cards"], *report["slices"]):
            about = {"kind": row["kind"], "card": row["card"], "slice": row["name"] if row["kind"] == "slice" else None}
            about["owner"] = row.get("owner")
            if matches(rule.match, about) and (finding := _finding(rule, row)):
                message = f"The {row['kind']} '{row['name']}': {finding}"
                yield rule, alert(rule.name, report["time"], about, row.get(rule.figure or ""), message)


class Alerts:
    def __init__(self) -> None:
        self.firing: dict[Key, Row] = {}
        self._holding_since: dict[Key, float] = {}

    def judge(self, rules: Iterable[AlertRule], report: Row, now: float) -> list[Row]:
        """Those that have just begun or ended."""
        found = {
            (rule.name, one["card"], one["slice"], one["owner"]): (rule, one) for rule, one in findings(rules, report)
        }
        self._holding_since = {key: self._holding_since.get(key, now) for key in found}
        firing = {key: one for key, (rule, one) in found.items() if now - self._holding_since[key] >= rule.lasting}
        ended = {"state": "resolved", "time": _as_text(report["time"])}
        news = [one | ended for key, one in self.firing.items() if key not in firing]
        news += [one for key, one in firing.items() if key not in self.firing]
        self.firing = firing
        return news


def _as_text(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds")


def _finding(rule: AlertRule, row: Row) -> str | None:
    if rule.check is not None:
        try:
            finding = rule.check(copy.deepcopy(row))
        except (Exception, SystemExit) as error:  # A check that cannot run must not pass for good news.
            return f"its check failed with {error!r}."
        return (finding if isinstance(finding, str) else "its check found a fault.") if finding else None
    value = row.get(rule.figure or "")
    if value is not None and rule.above is not None and value > rule.above:
        cause = (
            f" The last was {row['last_failure']}."
            if rule.figure == "new_worker_failures" and "last_failure" in row
            else ""
        )
        return f"{rule.figure} is {value:g}, above {rule.above:g}.{cause}"
    if value is not None and rule.below is not None and value < rule.below:
        return f"{rule.figure} is {value:g}, below {rule.below:g}."
    return None
