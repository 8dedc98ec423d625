"""What `vnpu metrics --serve` costs a busy slice, sampling and being scraped once a second."""

import signal
import subprocess
import time
import urllib.request
from collections.abc import Iterator

from vnpu.card.gate import cpu_seconds
from vnpu.tools.bench.figures import Figure, interleaved, median_of
from vnpu.tools.bench.rig import Setting, rig_with
from vnpu.tools.bench.speed import WHOLE_CARD

_ROUND = 1.0


def monitored(setting: Setting) -> Iterator[Figure]:
    with rig_with(setting, slices=[WHOLE_CARD]) as rig:
        load, direct = rig.on_slice("a", setting.model), urllib.request.build_opener(urllib.request.ProxyHandler({}))
        server = rig.spawn(setting.other_cpus, *rig.command, "metrics", "--listen", "0", stdout=subprocess.PIPE)
        assert server.stdout is not None
        url, costs = server.stdout.readline().split()[-1], []
        watchers = server.pid, rig.status()["supervisor_pid"]

        def watched() -> float:
            used, started = sum(map(cpu_seconds, watchers)), time.monotonic()
            load.start(_ROUND)
            time.sleep(_ROUND / 2)
            server.send_signal(signal.SIGCONT)  # Its next sample is overdue, so each round has exactly one.
            direct.open(url).read()
            rate = float(load.result()["rate"])
            costs.append(100 * (sum(map(cpu_seconds, watchers)) - used) / (time.monotonic() - started))
            return rate

        def unwatched() -> float:
            server.send_signal(signal.SIGSTOP)
            return load.rate(_ROUND)

        ratios = interleaved(watched, unwatched, setting.rounds(61))
    yield median_of(f"{setting.model} while monitored", "of unmonitored", ratios)
    yield median_of("monitoring's CPU time", "% of a core", costs)
