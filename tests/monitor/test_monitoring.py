"""`vnpu top`, `metrics` and `slice-info --measure`, on a real card."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import time
import urllib.request

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import models
from tests.support.machine import CHECKOUT, eventually, kill
from tests.support.monitoring import busy, parsed, running, spinners
from vnpu.api import Host
from vnpu.card import meter
from vnpu.manager.target import Target
from vnpu.monitor import figures, sampler
from vnpu.runtime import BadInput, DoesNotFit
from vnpu.types.codec import to_plain
from vnpu.wire import control


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card(a=(25, "256MiB"), b=(25, "256MiB"), idle=(10, "64MiB"), spare=(40, "256MiB"))
    return shared_host


def sampler_of(host, window=0):
    return sampler.Sampler(Target.of(None, host.layout.state, None, None), window)


def by_name(report):
    plain = to_plain(report)
    return {row["name"]: row for row in (*plain["cards"], *plain["slices"])}


def totals(host):
    item = sampler_of(host)
    return by_name(figures.between(*item.take()))


def test_calls_bytes_and_failures_are_counted_exactly(card):
    session, before = card.session("spare", models.NEGATE), totals(card)["spare"]
    for size in (10, 1000, 3 << 20):  # The last is larger than a ring.
        session.run(None, {"x": np.ones(size, np.float32)})
    after = totals(card)["spare"]
    assert [after[key] - before[key] for key in ("calls", "bytes_in", "bytes_out")] == [
        3,
        *[4 * (1010 + (3 << 20))] * 2,
    ]
    with pytest.raises(BadInput):
        session.run(None, {"x": np.ones(1, np.int8)})
    with pytest.raises(DoesNotFit):
        card.session("spare", models.filler()).run(None, {"count": [1 << 29]})
    after = totals(card)["spare"]
    assert [after[key] - before[key] for key in ("calls", "failed_calls", "memory_refusals")] == [3, 2, 1]


def test_busy_time_is_within_5_percent_of_what_the_client_measures(host):
    host.card(whole=(100, "256MiB"))
    (session,), feed = spinners(host, "whole"), {"rounds": np.array(models.rounds_for(0.05))}
    worker, item = host.usage("whole")["worker_pid"], sampler_of(host)

    def kept_waiting():
        """By other programs on this machine. The client sees that time too, and it is not the slice's."""
        paths = f"/proc/{worker}/schedstat", "/proc/thread-self/schedstat"
        return sum(int(open(path).read().split()[1]) for path in paths) / 1e9

    def agrees():
        before, waited, started = by_name(figures.between(*item.take()))["whole"], kept_waiting(), time.monotonic()
        for _ in range(10):
            session.run(None, feed)
        measured = time.monotonic() - started - (kept_waiting() - waited)
        reported = by_name(figures.between(*item.take()))["whole"]["busy_seconds"] - before["busy_seconds"]
        return reported == pytest.approx(measured, rel=0.05)

    eventually(agrees, 60)
    printed = parsed(host.run("metrics", "--interval", 0.1).stdout)["vnpu_slice_busy_seconds_total", "whole"]
    assert printed == pytest.approx(host.usage("whole")["busy_seconds"], abs=0.01)


def test_promised_stands_beside_delivered_and_the_unknown_is_absent(card):
    with busy(*spinners(card, "a", "b")):
        report = card.json("top")
        text = card.run("top", "--interval", 0.2).stdout
    rows = by_name(report)
    for row in (rows["a"], rows["b"]):
        assert (row["state"], row["promised_share"]) == ("in-use", 25) and 0 < row["measured_share"] < 40
        assert 0 < row["latency_p50_seconds"] <= row["latency_p99_seconds"] and row["calls_per_second"] > 0
    assert rows["npu0"]["measured_share"] == pytest.approx(
        rows["a"]["measured_share"] + rows["b"]["measured_share"], abs=1
    )
    assert (rows["idle"]["measured_share"], rows["idle"]["demand"]) == (0, 0)
    assert not {"latency_p50_seconds", "offset", "fluctuation", "temperature_celsius"} & set(rows["idle"])
    assert 0 < report["host"]["memory_used"] < report["host"]["memory"] and report["host"]["cpu_utilization"] > 0
    assert re.search(r"^├─ a +in-use +25.0% +[0-9.]+%", text, re.MULTILINE) and "└─ spare" in text


def test_a_call_that_waits_behind_a_stopped_worker_counts_that_wait(card):
    session, item = card.session("spare", models.NEGATE), sampler_of(card)
    worker, scheduler = card.usage("spare")["worker_pid"], card.json("card-info", "npu0")["scheduler_pid"]
    item.take()
    for pid in (scheduler, worker):
        os.kill(pid, signal.SIGSTOP)
    with subprocess.Popen(["sh", "-c", f"sleep 0.5; kill -CONT {worker} {scheduler}"]):
        started = time.monotonic()
        models.assert_works(session)
        seen = time.monotonic() - started
    assert seen / 2 < by_name(figures.between(*item.take()))["spare"]["latency_mean_seconds"] <= seen


def test_no_total_goes_down_when_a_worker_is_killed_or_a_child_deleted(host):
    host.card(idle=(10, "64MiB"))
    api = Host(state_dir=host.layout.state)
    api.create_slice("child", parent="idle", share=100)
    (session,) = spinners(host, "child")
    worker, early = host.usage("child")["worker_pid"], totals(host)["child"]["busy_seconds"]
    session.run(None, {"rounds": np.array(models.rounds_for(0.1))})
    session.get_providers()  # A worker counts a call only after it has answered.
    kill(worker)
    eventually(lambda: totals(host)["child"]["worker_failures"] == 1)
    before = totals(host)
    assert before["child"]["busy_seconds"] > early + 0.03 and before["idle"]["calls"] == 1
    host.run("slice-delete", "child")
    after = totals(host)
    assert all(
        after[name][key] >= before[name][key] > 0 for name in ("idle", "npu0") for key in ("busy_seconds", "calls")
    )


def test_a_guest_is_given_its_own_slices_totals_and_no_others(card):
    folder = card.layout.card_folder("npu0")
    for root in ("idle", "spare"):
        eventually(lambda: card.usage(root)["sessions"] == 0)  # noqa: B023
        control.call(folder, "set_leases", root=root, leases=[{"name": f"in-{root}", "share": 500, "memory": 64 << 20}])
    try:
        models.assert_works(card.session("spare@in-spare", models.NEGATE))
        seen, rows = control.call(folder, "totals", root="spare"), totals(card)
    finally:
        for root in ("idle", "spare"):
            control.call(folder, "set_leases", root=root, leases=[])
    assert list(seen["slices"]) == ["in-spare"] and "idle" not in json.dumps(seen)
    assert [rows["spare@in-spare"][key] for key in ("parent", "promised_share", "calls")] == ["spare", 20, 1]


def test_served_metrics_are_on_loopback_and_have_all_that_the_dashboard_and_rules_ask_for(card):
    def scraped():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            found = parsed(reply.read().decode())
        return ("vnpu_card_fluctuation_ratio", "npu0") in found and found

    with busy(*spinners(card, "a", "b")), running(card, "metrics", "--listen", 0, "--interval", 0.2) as server:
        url = server.stdout.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        found = eventually(scraped)
        taken = card.run("metrics", "--listen", url.split("/")[2], status=5)
    assert "Choose another --listen" in taken.stderr and server.returncode == 0
    assert found["vnpu_slice_latency_seconds_bucket", "+Inf", "a"] == found["vnpu_slice_calls_total", "a"] > 0
    assert found["vnpu_slice_promised_share_ratio", "a"] == 0.25
    asked = {name for file in (CHECKOUT / "monitoring").iterdir() for name in re.findall(r"vnpu_\w+", file.read_text())}
    assert asked - {name for name, *_ in found} == {"vnpu_card_temperature_celsius"}  # Only a real card has one.


def test_top_redraws_on_a_terminal_and_gives_it_back(card):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "150", "LINES": "30"}
    with subprocess.Popen([*card.command, "top", "--interval", "0.1"], stdout=theirs, env=environment) as top:
        os.close(theirs)
        shown = b""
        while shown.count(b"Promised") < 3:
            shown += os.read(ours, 65536)
        top.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while more := os.read(ours, 65536):
                shown += more
    os.close(ours)
    assert top.returncode == 0 and b"\x1b[?1049l" in shown


def test_the_store_stays_bounded(card):
    item = sampler_of(card, window=3600)
    for _ in range(300):
        item.take()
    assert len(item.samples) == 120


def test_a_slice_is_measured_when_asked_and_that_lasts_until_it_is_resized(host, monkeypatch):
    from vnpu.manager import reports
    from vnpu.monitor import capability

    monkeypatch.setattr(capability, "_SECONDS", 0.05)
    host.card(spare=(40, "256MiB"))
    assert host.json("slice-info", "spare")["measured"] is None
    manager = Target.of(None, host.layout.state, None, None).manager()
    found = capability.measure(manager, reports.slice(manager, "spare"))
    assert {"float32", "int8"} <= set(found["precisions"]) and 1e7 < found["flops"] < 1e13
    assert min(found["upload_bytes_per_second"], found["download_bytes_per_second"]) > 1e6
    assert host.json("slice-info", "spare")["measured"] == found
    host.run("slice-resize", "spare", "--share", 39)
    assert "add --measure" in host.run("slice-info", "spare").stdout


@given(st.lists(st.integers(0, 1 << 47), min_size=1, max_size=50), st.sampled_from([0.5, 0.95, 0.99]))
def test_a_percentile_is_at_most_a_sixteenth_above_the_true_one(nanoseconds, part):
    memory = meter.new_memory()
    item = meter.Meter(memory)
    os.close(memory)
    for each in nanoseconds:
        item.count_call(each)
    buckets = sorted((end, count) for end, count in item.counts().items() if isinstance(end, int))
    true = min(np.quantile([each // 1000 for each in nanoseconds], part, method="inverted_cdf"), (1 << 36) - 1)
    assert true < round(figures.percentile(buckets, part) * 1e6) <= true * 17 / 16 + 1
