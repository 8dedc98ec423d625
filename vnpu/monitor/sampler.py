"""Reading everything that figures are made from. It starts nothing, and never waits for a worker."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vnpu.host import npu_smi, nvidia_smi, tools
from vnpu.host.vendor_output import Gauges
from vnpu.manager import reports
from vnpu.manager.core import Manager
from vnpu.manager.reports import Row
from vnpu.manager.target import Target
from vnpu.model.errors import VnpuError
from vnpu.model.topology import is_vfio
from vnpu.runtimes import domains
from vnpu.wire import control

log = logging.getLogger(__name__)
_SURVEY_LASTS = 5.0  # sysfs, libvirt and vendors' tools are slow, so they are asked only this often.
_MOST_SAMPLES = 120


class Sample(NamedTuple):
    time: float
    monotonic: float
    cards: list[Row]
    slices: list[Row]
    totals: dict[str, Row]  # By card, for those that vnpu itself schedules.
    gauges: dict[str, Gauges]  # By PCI address, from vendors' tools.
    host: Row


def take(manager: Manager) -> Sample:
    cards, slices = reports.cards(manager), reports.slices(manager)
    for row in (*cards, *slices):
        if (row["problem"] or "").startswith(reports.AT_WORK):  # That is no fault, and must raise no alert.
            row |= {"state": "available", "problem": None}
    return _sample(manager, cards, slices, _vendor_gauges(cards))


class Sampler:
    """Keeps the samples of the last `window` seconds, and never more than a fixed number."""

    def __init__(self, target: Target, window: float = 0) -> None:
        domains.check_local(target.uri)
        target.manager().ledger.close()  # Like any command, it first starts the daemons that have died.
        self._target, self._window = target, window
        self._manager = target.manager(recover=False)
        self._surveyed: tuple[str, Sample] | None = None
        self.samples: deque[Sample] = deque(maxlen=_MOST_SAMPLES)

    def take(self) -> tuple[Sample, Sample]:
        """The oldest in the window, and a new one."""
        self.samples.append(new := self._read())
        while len(self.samples) > 2 and new.monotonic - self.samples[1].monotonic >= self._window:
            self.samples.popleft()
        return self.samples[0], new

    def _read(self) -> Sample:
        stamp = self._manager.ledger.version_stamp()
        if self._surveyed and self._surveyed[0] == stamp:
            last = self._surveyed[1]
            if time.monotonic() - last.monotonic < _SURVEY_LASTS:
                new = _sample(self._manager, last.cards, last.slices, last.gauges)
                if new.totals.keys() == last.totals.keys():  # Else a card has failed, or is back.
                    return new
        self._manager.ledger.close()
        domains.connection.cache_clear()  # libvirt may have been restarted.
        self._manager = self._target.manager(recover=False)
        self._surveyed = stamp, take(self._manager)
        return self._surveyed[1]


def _sample(manager: Manager, cards: list[Row], slices: list[Row], gauges: dict[str, Gauges]) -> Sample:
    totals = {}
    for card in cards:
        if card["driver"] != "hardware":
            with contextlib.suppress(VnpuError):  # Its row has the problem.
                totals[card["name"]] = control.call(manager.layout.card_folder(card["name"]), "totals")
    return Sample(time.time(), time.monotonic(), cards, slices, totals, gauges, _host())


def _vendor_gauges(cards: list[Row]) -> dict[str, Gauges]:
    driven = {(one["pci_id"] or "")[:4] for one in cards if one["host_driver"] and not is_vfio(one["host_driver"])}
    readers: dict[tuple[str, str], Callable[[], dict[str, Gauges]]] = {
        ("10de", "nvidia-smi"): nvidia_smi.gauges,
        ("19e5", "npu-smi"): lambda: {one.address: one.gauges for one in npu_smi.parse_info(npu_smi.run("info"))},
    }
    found: dict[str, Gauges] = {}
    for (vendor, tool), read in readers.items():
        try:
            found |= read() if vendor in driven and tools.find(tool) else {}
        except VnpuError as error:
            log.debug("%s gives no figures. %s", tool, error)
    return found


def _host() -> Row:
    with Path("/proc/stat").open() as lines:
        ticks = list(map(int, lines.readline().split()[1:9]))
    sizes = {name: int(size) << 10 for name, size, *_ in map(str.split, Path("/proc/meminfo").read_text().splitlines())}
    memory = {"memory": sizes["MemTotal:"], "memory_used": sizes["MemTotal:"] - sizes["MemAvailable:"]}
    return {"ticks": sum(ticks), "idle_ticks": ticks[3] + ticks[4]} | memory
