"""Policies, priorities and resizing, on real workers."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support import models
from vnpu.device.gate import cpu_seconds


def test_real_workers_are_held_to_their_part_of_the_card(host):
    """Only what a slow machine cannot upset is checked here. The benchmark measures how close they come."""
    host.card(quarter=(25, "256MiB"), half=(50, "512MiB"))
    host.run("slice-create", "inner", "--from", "half", "--share", "20")
    caps = {"quarter": 0.25, "inner": 0.10}
    sessions = [host.session(name, models.spinner()) for name in caps]
    workers = {name: host.usage(name)["worker_pid"] for name in caps}

    def parts(seconds):
        started, before = time.monotonic(), {name: cpu_seconds(pid) for name, pid in workers.items()}
        time.sleep(seconds)
        return {name: (cpu_seconds(pid) - before[name]) / (time.monotonic() - started) for name, pid in workers.items()}

    with ThreadPoolExecutor() as pool:
        try:
            for session in sessions:
                pool.submit(session.run, None, {"rounds": np.array(1 << 40)})
            time.sleep(0.3)
            capped = parts(2)
            host.run("card-set", "npu0", "--policy", "native")
            uncapped = parts(0.5)
        finally:
            for pid in workers.values():
                os.kill(pid, 9)
    for name, cap in caps.items():
        assert cap / 3 < capped[name] < cap * 1.25
    assert uncapped["inner"] / uncapped["quarter"] > 0.7
