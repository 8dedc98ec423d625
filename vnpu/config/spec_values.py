"""Readers for the kinds of value that specs and settings share."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from vnpu.config import checks, user_code
from vnpu.config.value import MAX_VALUES, Value
from vnpu.types import units
from vnpu.types.spec import PRIORITIES, VIAS, Nic, SliceSpec

T = TypeVar("T")
Reader = Callable[[Value], T]
Keys = dict[str, Reader[object]]
_MOST_ENGINES = 256
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def list_of(read: Reader[T], most: int = MAX_VALUES) -> Reader[tuple[T, ...]]:
    def read_all(value: Value) -> tuple[T, ...]:
        if len(items := value.items()) > most:
            raise value.error(f"This list has over {most} entries. Split the file.")
        return tuple(map(read, items))

    return read_all


def one_of(*choices: str) -> Reader[str]:
    def read(value: Value) -> str:
        if value.text().strip().lower() not in choices:
            raise value.error(f"'{value.text()}' is not one of {', '.join(choices)}.")
        return value.text().strip().lower()

    return read


def number(least: int, most: int) -> Reader[int]:
    def read(value: Value) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", value.text().strip()) or not least <= int(value.text()) <= most:
            raise value.error(f"'{value.text()}' is not a whole number from {least} to {most}.")
        return int(value.text())

    return read


def name(value: Value) -> str:
    return value.parsed(units.parse_name)


def size(value: Value) -> int:
    return value.parsed(units.parse_size)


def share(value: Value) -> int:
    return value.parsed(units.parse_share)


def cpus(value: Value) -> tuple[int, ...]:
    if not value.is_list:
        return value.parsed(units.parse_cpus)
    if not value.items():
        raise value.error("The CPU list is empty. Name at least one.")
    return value.blamed(units.parse_cpus, ",".join(item.text() for item in value.items()))


def boolean(value: Value) -> bool:
    return _BOOLEANS[one_of(*_BOOLEANS)(value)]


def path(value: Value, text: str | None = None) -> str:
    return os.path.abspath(value.folder / os.path.expanduser(text or value.text()))


def url(scheme: str, example: str, longest: int = 180) -> Reader[str]:
    def read(value: Value) -> str:
        if not re.fullmatch(rf"{scheme}://[^/\s]\S{{0,{longest}}}", value.text()):
            raise value.error(f"'{value.text()}' will not do here. Write it like {example}.")
        return value.text()

    return read


def policy(value: Value) -> str:
    return user_code.anchored(value.text(), value.folder)


_RESIZABLE: Keys = {
    "share": lambda share: share.parsed(units.parse_share_or_zero),
    "memory": size,
    "priority": one_of(*PRIORITIES),
    "ceiling": lambda ceiling: None if ceiling.text() == "none" else share(ceiling),
    "policy": policy,
}


def slice_change(value: Value) -> Callable[[SliceSpec], SliceSpec]:
    if not (fields := value.fields(_RESIZABLE)):
        raise value.error(f"There is nothing to change. Give one of these: {', '.join(_RESIZABLE)}.")
    return lambda spec: replace(spec, **fields)


def slice_spec(value: Value, *required: str) -> SliceSpec:
    keys: Keys = {
        "name": name,
        "card": lambda card: units.parse_address(card.text()) or card.text(),
        "from": name,
        **_RESIZABLE,
        "via": one_of(*VIAS),
        "template": Value.text,
        "decoders": number(0, _MOST_ENGINES),
        "encoders": number(0, _MOST_ENGINES),
        "bitstream": path,
        "mac": lambda mac: mac.parsed(units.parse_mac),
        "vlan": number(0, 4094),
        "spoof_check": boolean,
        "trust": boolean,
    }
    fields = value.fields(keys, *required)
    sizes = {"share", "from", "via", "template", "decoders", "encoders", "bitstream"}
    if not sizes & set(fields) and not units.parse_address(fields.get("card", "")):
        raise value.error(
            "The slice has no size. Give it a `share` or a `template`, or `via: passthrough` for a whole card."
        )
    if nic := {key: fields.pop(key) for key in ("mac", "vlan", "spoof_check", "trust") if key in fields}:
        fields["nic"] = Nic(**nic)
    spec = SliceSpec(name=fields.pop("name", ""), parent=fields.pop("from", None), **fields)
    value.blamed(checks.check_slice, spec)
    return spec
