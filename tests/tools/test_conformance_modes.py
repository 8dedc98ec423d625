"""`vnpu conformance` with the real networks, in every mode. Speeds are not judged here."""

import json

import numpy as np
import onnxruntime
import pytest

from tests.support.machine import eventually, processes_naming
from vnpu.tools.conformance.networks import NETWORKS
from vnpu.tools.conformance.settings import MODES

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
TINY = ("--model", "mobilenet", "--phase", "inference", "--test", "isolation", "--ratio", "25,50", "--seconds", 1)


def certified(host, *options):
    host.run("conformance", "--output", host.folder / "out", *options)
    assert not [*host.json("slice-list"), *(card for card in host.json("card-list") if card["cpus"])]
    assert processes_naming(str(host.layout.state / "conformance")) == []
    return json.loads((host.folder / "out/report.json").read_text())


@pytest.mark.parametrize("name", NETWORKS)
def test_a_networks_scores_are_finite_and_follow_its_input(name):
    session = onnxruntime.InferenceSession(NETWORKS[name]().model().SerializeToString())
    (declared,), random = session.get_inputs(), np.random.default_rng(0)
    drawn = random.integers(0, 1000, (2, *declared.shape))
    inputs = drawn if name == "transformer" else (drawn / 250 - 2).astype(np.float32)
    first, second = (session.run(None, {"input": item})[0] for item in inputs)
    assert first.sum() == pytest.approx(1, abs=1e-3) and 0 < first.min() < first.max() < 1
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode(host, mode):
    baseline, case = certified(host, "--mode", mode, *TINY)["cases"]
    assert (baseline["status"], case["status"], case["started_together"]) == ("done", "done", True)
    assert [task["share"] for task in case["tasks"]] == [25, 50]
    assert processes_naming(f"conformance-{host.layout.id}") == []


def test_the_quick_profile(host):
    report = certified(host)
    assert {case["test"] for case in report["cases"]} == {"baseline", *report["settings"]["tests"]}
    assert [row["status"] for row in report["scheduling"]] == ["done"] * 9
    for case in report["cases"]:
        # Only the card's memory may stand in the way, and how often depends on the host's.
        assert case["status"] == "done" or "has" in case["reason"].partition("needs")[2]
    assert {case["models"][0] for case in report["cases"] if case["throughput"]} == set(NETWORKS)
    assert (host.folder / "out/report.html").read_text().count("<img") == 5


@pytest.mark.parametrize("mode", ["host", "container"])
def test_a_period_in_real_time(host, mode):
    tests = ("--test", "scheduling", "--load", "mixed", "--arrival", "uniform", "--clock", "real", "--period", 25)
    report = certified(host, "--mode", mode, *tests, "--model", "mobilenet", "--phase", "inference", "--seconds", 0.5)
    (row,) = report["scheduling"]
    assert (row["status"], row["requests"], len(row["timeline"])) == ("done", 5, 25)
    assert row["finished"] and 0 < row["cluster_utilization"] <= row["occupied_card_utilization"]
    eventually(lambda: not processes_naming(str(host.folder)))
