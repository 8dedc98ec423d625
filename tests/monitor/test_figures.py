"""Figures from samples that are worked by hand, and from vendors' tools."""

from types import SimpleNamespace

import prometheus_client
from pytest import approx

from tests.support.monitoring import HOSTILE, parsed
from vnpu.cli import top_screen
from vnpu.monitor import figures
from vnpu.monitor.metrics import Metrics
from vnpu.monitor.sampler import CardTotals, HostTotals, Sample
from vnpu.types.codec import from_plain, to_plain


def totals(age, busy=0.0, active=0.0, calls=0, each=0.0, part=0.25, life="first"):
    row = dict.fromkeys(("failed_calls", "memory_refusals", "worker_failures", "sessions", "memory_used"), 0)
    row |= {"id": life, "age": age, "part": part, "parent": None, "memory": 100, "last_failure": None}
    row |= {"busy_microseconds": busy * 1e6, "active_seconds": active, "call_microseconds": calls * each * 1e6}
    return row | {"latencies": [(each * 1e6, calls)] * bool(calls), "bytes_in": 1000 * calls, "bytes_out": 10 * calls}


def sample(now, owner=None, **slices):
    well = {"state": "available", "problem": None}
    card = SimpleNamespace(name="npu0", driver="emulated", address=None, memory=400, free_share=0, **well)
    rows = [
        SimpleNamespace(name=name, card="npu0", parent=None, owner=owner, memory=100, specification=size, **well)
        for name, size in ((name, SimpleNamespace(share_of_card=100 * own["part"])) for name, own in slices.items())
    ]
    of_card = from_plain(CardTotals, {"card": totals(now, part=1), "slices": slices})
    return Sample(now, now, [card], rows, {"npu0": of_card}, {}, HostTotals(200 * now, 50 * now, 8, 2))


def test_ten_seconds_of_three_equal_slices():
    before = sample(100, a=totals(100, busy=7, active=9), b=totals(100), c=totals(100))
    after = sample(
        110,
        a=totals(110, busy=9.5, active=19, calls=100, each=0.1),
        b=totals(110, busy=2, active=10, calls=80, each=0.125),
        c=totals(110, busy=0.5, active=2, calls=2, each=1),
    )
    report = to_plain(figures.between(before, after))
    (card,), (a, b, c) = report["cards"], report["slices"]
    keys = "measured_share", "utilization", "demand", "offset", "shortfall", "calls_per_second", "bytes_in_per_second"
    assert [a[key] for key in keys] == [25, 100, 100, 0, 0, 10, 10_000]
    assert [b[key] for key in keys] == [20, 80, 100, 5, 20, 8, 8000]
    # It wanted no more than it got, so it has no offset, and its slow calls are no fluctuation.
    assert [c.get(key) for key in (*keys, "fluctuation")] == [5, 20, 20, None, None, 0.2, 200, None]
    assert (card["offset"], card["fluctuation"], card["promised_share"]) == (5, approx(1.25), 75)
    assert report["host"]["cpu_utilization"] == 75


def test_a_restart_counts_from_zero_and_a_missed_sample_gives_no_rates():
    before = sample(100, a=totals(100, busy=50))
    after = sample(110, a=totals(4, busy=1, life="second"), old=totals(900, busy=9) | {"worker_failures": 3})
    a, old = to_plain(figures.between(before, after))["slices"]
    assert a["measured_share"] == 25
    assert old["busy_seconds"] == 9 and not {"measured_share", "new_worker_failures"} & set(old)


def test_hostile_names_stay_text():
    pair = tuple(sample(now, owner=f"vm/{HOSTILE}", **{HOSTILE: totals(now, calls=now, each=1)}) for now in (1, 2))
    registry = prometheus_client.CollectorRegistry()
    registry.register(Metrics(pair))
    found = parsed(prometheus_client.generate_latest(registry).decode())
    assert found["vnpu_slice_info", "npu0", f"vm/{HOSTILE}", "", HOSTILE] == 1 and ("vnpu_forged",) not in found
    assert all(line.isprintable() for line in top_screen.lines(figures.between(*pair)))


def test_a_gpu_reports_what_its_tool_gives_and_nothing_for_the_rest(rig):
    rig.nvidia(mig=True)
    rig.cut("a", "--template", "1g.10gb")
    found, name = parsed(rig.run("metrics", "--interval", 0.1)), "pci_0000_01_00_0"
    assert [found[f"vnpu_card_{key}", name] for key in ("memory_used_bytes", "temperature_celsius", "power_watts")] == [
        100 << 20,
        41,
        70.25,
    ]
    assert ("vnpu_card_utilization_ratio", name) not in found
    of_slice = {key[0] for key in found if key[0].startswith("vnpu_slice")}
    assert of_slice == {f"vnpu_slice_{key}" for key in ("state", "info", "promised_share_ratio", "memory_bytes")}


def test_an_ascend_chip_reports_what_its_tool_gives(rig):
    rig.ascend()
    (card,) = rig.json("top", "--interval", 0.1)["cards"]
    assert (card["utilization"], card["memory_used"], card["temperature_celsius"]) == (0, 1848 << 20, 37)
    assert "power_watts" not in card
