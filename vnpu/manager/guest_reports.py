"""What guests say of themselves. The keys are public JSON fields.

A guest may lie, so only known keys are passed on, each with its type checked and its size bounded.
"""

import functools
import logging
from collections.abc import Iterable
from typing import Any

from vnpu.model.errors import ProtocolError, VnpuError
from vnpu.model.records import Vm
from vnpu.model.transports import TRANSPORTS
from vnpu.runtimes.guest import Guest

log = logging.getLogger(__name__)
Row = dict[str, Any]
PATIENCE = 60.0
_MOST_ROWS, _LONGEST_TEXT = 1000, 300
_WHOLE, _NUMBER, _TEXT = (int,), (int, float), (str,)
_KEYS: dict[str, dict[str, tuple[type, ...]]] = {
    "card": dict.fromkeys(("name", "address", "state", "problem", "transport", "wakeup", "policy"), _TEXT)
    | {"memory": _WHOLE, "free_share": _NUMBER, "protocol": _WHOLE},
    "slice": dict.fromkeys(("name", "card", "parent", "state", "problem", "owner"), _TEXT)
    | {"share": _NUMBER, "memory": _WHOLE},
    "container": dict.fromkeys(("name", "slice", "state", "podman_name"), _TEXT)
    | {"exit_code": _WHOLE, "finished": (bool,)},
}


def listed(guest: Guest, kind: str) -> list[Row]:
    rows = guest.report(f"{kind}-list")
    if len(rows) > _MOST_ROWS:
        raise ProtocolError(f"The VM '{guest.name}' reports over {_MOST_ROWS} {kind}s.")
    return [{key: _checked(guest, key, row.get(key), types) for key, types in _KEYS[kind].items()} for row in rows]


def containers(guest: Guest) -> list[Row]:
    return [{"vm": guest.name} | row for row in listed(guest, "container")] if guest.running else []


def containers_of_all(vms: Iterable[Vm], patience: float) -> list[Row]:
    """All are asked at once, so those that do not answer cost one time-out between them, and a warning each."""
    from vnpu.model.side_by_side import as_they_end

    def ask(vm: Vm) -> list[Row]:
        return containers(Guest(vm.uri, vm.uuid, patience))

    found = {}
    for name, outcome in as_they_end({vm.name: functools.partial(ask, vm) for vm in vms}):
        try:
            found[name] = outcome.result()
        except VnpuError as error:
            log.warning("Cannot list the containers of '%s': %s", name, error)
    return [row for name in sorted(found) for row in found[name]]


def info(guest: Guest, given: list[Row]) -> Row:
    """`given` are the host's rows for the VM's slices, which the guest's word is set against."""
    report = {f"{kind}s": listed(guest, kind) for kind in _KEYS}
    seen = {card["name"] for card in report["cards"]}
    problems = [f"The slice '{one['name']}' on the host: {one['problem']}" for one in given if one["problem"]]
    problems += [
        f"The guest does not see the vNPU '{one['name']}'."
        for one in given
        if one["topology"]["attachment"] in TRANSPORTS and one["name"] not in seen
    ]
    problems += [
        f"The {kind} '{one['name']}' in the guest: {one['problem']}"
        for kind in ("card", "slice")
        for one in report[f"{kind}s"]
        if one["problem"]
    ]
    problems += [
        f"The container '{one['name']}' exited with status {one['exit_code']}."
        for one in report["containers"]
        if one["exit_code"]
    ]
    return {"name": guest.name, "health": "degraded" if problems else "ok", "problems": problems, **report}


def _checked(guest: Guest, key: str, value: Any, types: tuple[type, ...]) -> Any:
    if value is None:
        return None
    if type(value) not in types or (not isinstance(value, str) and not -(1 << 63) < value < 1 << 63):
        raise ProtocolError(f"The VM '{guest.name}' reports a '{key}' that cannot be right. Update vnpu in it.")
    return "".join(filter(str.isprintable, value[:_LONGEST_TEXT])) if isinstance(value, str) else value
