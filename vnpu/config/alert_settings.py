"""Reading the `alerts` and `receivers` of a host's settings."""

import dataclasses
import math
import re

from vnpu.config import spec_values as read
from vnpu.config import user_code
from vnpu.config.spec_values import Keys
from vnpu.config.value import Value
from vnpu.types.alerts import BUILT_IN, FIGURES, AlertRule, Receiver

_MATCH: Keys = {"kind": read.one_of("card", "slice"), "card": Value.text, "slice": Value.text, "owner": Value.text}
_IN_BYTES = ("memory_used", "bytes_in_per_second", "bytes_out_per_second")


def rules(value: Value) -> tuple[AlertRule, ...]:
    found: dict[str, AlertRule] = {}
    for item in value.items():
        rule = _rule(item)
        if found.setdefault(rule.name, rule) is not rule:
            raise item.error(f"The alert '{rule.name}' is repeated. Give each a name of its own.")
    return tuple(found.values())


def receiver(value: Value) -> Receiver:
    keys: Keys = {"command": _command, "webhook": read.url("https?", "https://HOST/PATH", 2000), "alert": Value.text}
    fields = value.fields(keys | _MATCH)
    match = {key: fields.pop(key) for key in ("alert", *_MATCH) if key in fields}
    if len(fields) != 1:
        raise value.error("A receiver is a `command` or a `webhook`. Give one of the two.")
    return Receiver(**fields, match=match)


def _rule(value: Value) -> AlertRule:
    keys: Keys = {"name": read.name, "figure": read.one_of(*FIGURES), "above": _unread, "below": _unread}
    keys |= {"check": _check, "for": read.number(0, 86400), "enabled": read.boolean}
    fields = value.fields(keys | _MATCH, "name")
    has_condition = "figure" in fields or "check" in fields
    base = BUILT_IN[fields["name"]] if fields["name"] in BUILT_IN and not has_condition else AlertRule(fields["name"])
    match = {**base.match, **{key: fields.pop(key) for key in _MATCH if key in fields}}
    lasting = fields.pop("for", base.lasting)
    figure = fields.get("figure", base.figure)
    fields |= {key: _threshold(fields[key], figure) for key in ("above", "below") if key in fields}
    rule = dataclasses.replace(base, **fields, match=match, lasting=lasting)
    has_threshold = rule.above is not None or rule.below is not None
    if (rule.figure is not None, has_threshold) != (rule.check is None,) * 2:
        raise value.error("An alert needs a `figure` with `above` or `below`, or else a `check`. Give one of the two.")
    return rule


def _unread(value: Value) -> Value:
    return value


def _threshold(value: Value, figure: str | None) -> float:
    """Only bytes take a size's unit: on a time, `5m` must not pass for 5 MiB."""
    text, is_bytes = value.text().strip().removesuffix("%"), figure in _IN_BYTES
    if is_bytes and re.search(r"[kmgt](i?b)?$", text, re.IGNORECASE):
        return read.size(value)
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    like = "1000 or 2GiB" if is_bytes else "0.25 or 80, with no unit"
    raise value.error(f"'{value.text()}' is not a number. Write it like {like}.")


def _check(value: Value) -> object:
    return value.parsed(lambda text: user_code.load(user_code.anchored(text, value.folder)))


def _command(value: Value) -> tuple[str, ...]:
    if not value.is_list or not value.items():
        raise value.error("Write the command as a list, such as [logger, -t, vnpu]. No shell runs it.")
    program, *arguments = read.list_of(Value.text)(value)
    return (read.path(value, program) if "/" in program else program, *arguments)
