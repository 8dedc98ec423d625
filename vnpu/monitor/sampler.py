"""Reading everything that figures are made from. It starts nothing, and never waits for a worker."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vnpu.drivers import hardware
from vnpu.drivers.vendor_output import Gauges
from vnpu.libvirt import domains
from vnpu.manager import reports
from vnpu.manager.core import Manager
from vnpu.manager.target import Target
from vnpu.types.codec import from_plain
from vnpu.types.errors import VnpuError
from vnpu.types.frozen import frozen
from vnpu.types.reports import CardReport, SliceReport
from vnpu.wire import control

_CACHE_LASTS = 5.0  # sysfs, libvirt and vendors' tools are slow, so they are asked only this often.
_MOST_SAMPLES = 120


@frozen
class Totals:
    """What a card or slice has done so far. A new `id` starts from nothing."""

    id: str
    age: float = 0
    part: float = 1  # Of the card.
    latencies: tuple[tuple[int, int], ...] = ()  # Calls, by the upper end of their bucket in microseconds.
    busy_microseconds: int = 0
    call_microseconds: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    failed_calls: int = 0
    memory_refusals: int = 0
    # These are of slices.
    parent: str | None = None
    memory: int | None = None
    memory_used: int | None = 0
    sessions: int | None = None
    active_seconds: float | None = None
    worker_failures: int | None = None
    last_failure: str | None = None


@frozen
class CardTotals:
    card: Totals
    slices: dict[str, Totals]


class HostTotals(NamedTuple):
    ticks: int
    idle_ticks: int
    memory: int
    memory_used: int


class Sample(NamedTuple):
    time: float
    monotonic: float
    cards: list[CardReport]
    slices: list[SliceReport]
    totals: dict[str, CardTotals]  # For the cards that vnpu itself schedules.
    gauges: dict[str, Gauges]  # By PCI address, from vendors' software.
    host: HostTotals


def take(manager: Manager) -> Sample:
    # That a command is at work on one is no fault, and must raise no alert.
    cards = [
        replace(card, state="available", problem=None) if card.is_changing else card for card in reports.cards(manager)
    ]
    slices = [
        replace(report, state="available", problem=None) if report.is_changing else report
        for report in reports.slices(manager)
    ]
    gauges = hardware.gauges(manager.layout.sysfs, manager.topology, (card.address or "" for card in cards))
    return _sample(manager, cards, slices, gauges)


class Sampler:
    """Keeps the samples of the last `window` seconds, and never more than a fixed number."""

    def __init__(self, target: Target, window: float = 0) -> None:
        domains.check_local(target.uri)
        target.manager().ledger.close()  # Like any command, it first starts the daemons that have died.
        self._target, self._window = target, window
        self._manager = target.manager(recover=False)
        self._cached: tuple[str, Sample] | None = None
        self.samples: deque[Sample] = deque(maxlen=_MOST_SAMPLES)

    def take(self) -> tuple[Sample, Sample]:
        """The oldest in the window, and a new one."""
        self.samples.append(new := self._read())
        while len(self.samples) > 2 and new.monotonic - self.samples[1].monotonic >= self._window:
            self.samples.popleft()
        return self.samples[0], new

    def every(self, interval: float) -> Iterator[tuple[Sample, Sample]]:
        self.take()
        while True:
            time.sleep(interval)
            yield self.take()

    def _read(self) -> Sample:
        stamp = self._manager.ledger.version_stamp()
        if self._cached and self._cached[0] == stamp:
            last = self._cached[1]
            if time.monotonic() - last.monotonic < _CACHE_LASTS:
                new = _sample(self._manager, last.cards, last.slices, last.gauges)
                if new.totals.keys() == last.totals.keys():  # Else a card has failed, or is back.
                    return new
        self._manager.ledger.close()
        domains.connection.cache_clear()  # libvirt may have been restarted.
        self._manager = self._target.manager(recover=False)
        self._cached = stamp, take(self._manager)
        return self._cached[1]


def _sample(manager: Manager, cards: list[CardReport], slices: list[SliceReport], gauges: dict[str, Gauges]) -> Sample:
    totals = {}
    for card in cards:
        if card.driver != "hardware":
            with contextlib.suppress(VnpuError):  # Its row has the problem.
                totals[card.name] = from_plain(
                    CardTotals, control.call(manager.layout.card_folder(card.name), "totals")
                )
    return Sample(time.time(), time.monotonic(), cards, slices, totals, gauges, _host())


def _host() -> HostTotals:
    with Path("/proc/stat").open() as lines:
        ticks = list(map(int, lines.readline().split()[1:9]))
    sizes = {name: int(size) << 10 for name, size, *_ in map(str.split, Path("/proc/meminfo").read_text().splitlines())}
    return HostTotals(sum(ticks), ticks[3] + ticks[4], sizes["MemTotal:"], sizes["MemTotal:"] - sizes["MemAvailable:"])
