"""What guests say of themselves. The fields are public.

A guest may lie, so only known fields are passed on, each with its type checked and its size bounded.
"""

import functools
import logging
import typing
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from vnpu.libvirt.guest_agent import Guest
from vnpu.linux.threads import as_they_end
from vnpu.types.errors import ProtocolError, VnpuError
from vnpu.types.frozen import frozen
from vnpu.types.records import Vm
from vnpu.types.reports import ContainerReport, SliceReport
from vnpu.types.transports import TRANSPORTS

log = logging.getLogger(__name__)
TIMEOUT = 60.0
_MOST_ROWS, _LONGEST_TEXT = 1000, 300


R = TypeVar("R")


@frozen
class GuestCard:
    name: str
    address: str | None = None
    state: str | None = None
    problem: str | None = None
    transport: str | None = None
    wakeup: str | None = None
    policy: str | None = None
    memory: int | None = None
    free_share: int | float | None = None
    protocol: int | None = None


@frozen
class GuestCut:
    name: str
    card: str | None = None
    parent: str | None = None
    state: str | None = None
    problem: str | None = None
    owner: str | None = None
    share: int | float | None = None
    memory: int | None = None


@frozen
class GuestReport:
    name: str
    health: str
    problems: list[str]
    cards: list[GuestCard]
    slices: list[GuestCut]
    containers: list[ContainerReport]


def listed(guest: Guest, noun: str, kind: type[R]) -> list[R]:
    rows, types = guest.report(f"{noun}-list"), typing.get_type_hints(kind)
    if len(rows) > _MOST_ROWS:
        raise ProtocolError(f"The VM '{guest.name}' reports over {_MOST_ROWS} {noun}s.")
    return [kind(**{key: _checked(guest, key, row.get(key), wanted) for key, wanted in types.items()}) for row in rows]


def containers(guest: Guest) -> list[ContainerReport]:
    found = listed(guest, "container", ContainerReport) if guest.running else []
    return [replace(container, vm=guest.name) for container in found]


def containers_of_all(vms: Iterable[Vm], timeout: float) -> list[ContainerReport]:
    """All are asked at once, so those that do not answer cost one time-out between them, and a warning each."""

    def ask(vm: Vm) -> list[ContainerReport]:
        return containers(Guest(vm.uri, vm.uuid, timeout))

    found = {}
    for name, outcome in as_they_end({vm.name: functools.partial(ask, vm) for vm in vms}):
        try:
            found[name] = outcome()
        except VnpuError as error:
            log.warning("Cannot list the containers of '%s': %s", name, error)
    return [row for name in sorted(found) for row in found[name]]


def info(guest: Guest, given: list[SliceReport]) -> GuestReport:
    """`given` are the VM's slices as the host sees them, which the guest's word is set against."""
    cards, slices = listed(guest, "card", GuestCard), listed(guest, "slice", GuestCut)
    inner, seen = listed(guest, "container", ContainerReport), {card.name for card in cards}
    vnpus = [report.name for report in given if report.topology.attachment in TRANSPORTS]
    problems = [
        *(f"The slice '{report.name}' on the host: {report.problem}" for report in given if report.problem),
        *(f"The guest does not see the vNPU '{name}'." for name in vnpus if name not in seen),
        *(f"The card '{card.name}' in the guest: {card.problem}" for card in cards if card.problem),
        *(f"The slice '{cut.name}' in the guest: {cut.problem}" for cut in slices if cut.problem),
        *(
            f"The container '{container.name}' exited with status {container.exit_code}."
            for container in inner
            if container.exit_code
        ),
    ]
    return GuestReport(guest.name, "degraded" if problems else "ok", problems, cards, slices, inner)


def _checked(guest: Guest, key: str, value: Any, wanted: Any) -> Any:
    is_text = isinstance(value, str)
    if type(value) not in (typing.get_args(wanted) or [wanted]) or not (is_text or abs(value or 0) < 1 << 63):
        raise ProtocolError(f"The VM '{guest.name}' reports a '{key}' that cannot be right. Update vnpu in it.")
    return "".join(filter(str.isprintable, value[:_LONGEST_TEXT])) if is_text else value
