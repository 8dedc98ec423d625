"""`vnpu profile`, on a slice that is at work."""

import json
import subprocess
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support import models
from tests.support.monitoring import HOSTILE, busy, spinners
from vnpu.monitor import profile, recording
from vnpu.monitor.recording import Operator, Recording, Request
from vnpu.types.codec import to_plain


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card(a=(40, "128MiB"), neighbour=(40, "128MiB"))
    return shared_host


def while_profiled(host, call, *options):
    output = host.folder / "trace.json"
    command = [*host.command, "profile", "a", "--seconds", "1", "-o", output, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            call()
        assert process.returncode == 0
        return process.stdout.read(), json.loads(output.read_text())["traceEvents"]


def test_the_timeline_has_calls_turns_and_operators_and_the_tenant_loses_nothing(card):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"], name=HOSTILE), helper.make_node("Neg", ["h"], ["y"])]
    ends = [[(name, TensorProto.FLOAT, [400, 400]) for name in side] for side in ("xw", "y")]
    session = card.session("a", models.build(nodes, *ends).SerializeToString())
    x = np.random.default_rng(0).random((400, 400), np.float32)
    kept = session.upload(np.eye(400, dtype=np.float32))

    def call():
        np.testing.assert_array_equal(session.run(None, {"x": x, "w": kept})[0], -x)

    with busy(*spinners(card, "neighbour")):
        printed, events = while_profiled(card, call, "--json")
    summary, spans = json.loads(printed), [event for event in events if event["ph"] == "X"]
    assert [(operator["type"], operator["count"]) for operator in summary["operators"]] == [("MatMul", 10), ("Neg", 10)]
    assert summary["input_bytes"] == summary["calls"] * x.nbytes and summary["complete"]
    assert summary["output_bytes"] == 0  # They are large, and so are lent.
    assert summary["input_bytes_per_second"] > 0 and summary["waiting_for_turn_seconds"] > 0
    names = {"run", "load", "queueing", "input", "compute", "output", "turn", "waiting", "MatMul", "Neg"}
    assert {row["name"] for row in spans} == names and "neighbour" not in json.dumps(events)

    def within(inner, outer, slack):
        return outer["ts"] - slack <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"] + slack

    computing = [row for row in spans if row["name"] == "compute"]
    assert all(any(within(row, outer, 500) for outer in computing) for row in spans if row["cat"] == "operator")
    ends = defaultdict(float)
    for span in spans:  # Perfetto drops a span that overlaps another without lying inside it.
        assert span["ts"] >= ends[span["tid"], span["cat"]] - 1.01
        ends[span["tid"], span["cat"]] = span["ts"] + span["dur"]

    assert all(line.isprintable() for line in while_profiled(card, call)[0].splitlines())
    assert not [row for row in while_profiled(card, call, "--no-operators")[1] if row["name"] in ("load", "MatMul")]
    output = Path(f"/proc/{card.usage('a')['worker_pid']}/root/output")
    assert (list(output.iterdir()), output.stat().st_mode & 0o777) == ([], 0o500)


def test_a_slice_without_room_to_load_a_model_twice_keeps_the_one_that_it_has(host):
    host.card(a=(40, "100MiB"))
    session, x = host.session("a", models.layers(7, 1024)), np.ones((1, 1024), np.float32)
    ballast = [session.upload(np.ones(8 << 20, np.uint8)) for _ in range(9)]
    printed, _ = while_profiled(host, lambda: session.run(None, {"x": x}))
    assert "lacks the memory" in printed and ballast[0].numpy().all()


def test_refusals(card):
    assert "no slice 'a@x'" in card.run("profile", "a@x", "-o", card.folder / "x", status=3).stderr
    assert "Choose another --output" in card.run("profile", "a", "-o", card.folder / "no/x", status=2).stderr
    assert not (card.folder / "x").exists()


def test_the_summary_leaves_out_waits_for_a_turn():
    s = 10**9
    request = Request("run", 1, (0, 2 * s, 3 * s, 9 * s, 11 * s), 500, 100, False)
    turns = [("waiting", 0, s), ("turn", s, 4 * s), ("waiting", 4 * s, 7 * s), ("turn", 7 * s, 11 * s)]
    operators = [Operator("stopped", "Neg", 3 * s, 4 * s, 0, 0, 0), Operator("hot", "Conv", 7 * s, 2 * s, 0, 0, 0)]
    row = to_plain(profile.summary({"a": Recording([request], turns, operators, True)}))
    assert [row[f"{key}_seconds"] for key in ("queueing", "input", "compute", "output", "waiting_for_turn")] == [
        1,
        1,
        3,
        2,
        4,
    ]
    assert (row["input_bytes_per_second"], row["output_bytes_per_second"], row["turns"]) == (500, 50, 2)
    assert [(operator["name"], operator["percent"]) for operator in row["operators"]] == [
        ("hot", 66.7),
        ("stopped", 33.3),
    ]


def test_what_a_worker_wrote_is_taken_only_in_the_expected_shape(tmp_path):
    good = {"op": "run", "session": 1, "times": [1, 2, 3, 4, 5], "bytes": [1, 2], "failed": False}
    bad = [
        [],
        {},
        good | {"times": [1]},
        good | {"bytes": "x"},
        good | {"session": 1e999},
        {"operators": "..", "started": 0},
    ]
    (tmp_path / "calls.jsonl").write_text("\n".join([*map(json.dumps, [*bad, good]), "[" * 9999, "{"]))
    read = recording._read(tmp_path, 9)
    assert (len(read.requests), read.operators, read.is_whole) == (1, [], False)
