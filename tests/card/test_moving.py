"""A slice moves to another card while programs use it."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import crash_matrix, models
from tests.support.machine import CARD_CPU, eventually
from tests.support.models import ADD, NEGATE, assert_works
from tests.support.tenant import RawClient
from vnpu.drivers import served
from vnpu.manager import Manager, parking
from vnpu.runtime import NotReady

OTHER_CPU = min(os.sched_getaffinity(0) - {CARD_CPU})


@pytest.fixture
def cards(host):
    host.card("1GiB", a=(60, "256MiB"))
    host.run("card-create", "npu1", "--cpus", OTHER_CPU, "--memory", "1GiB")
    return host


def assert_is_on(host, card):
    info = host.json("slice-info", "a")
    assert (info["card"], info["state"] != "unavailable") == (card, True)
    assert os.sched_getaffinity(info["usage"]["worker_pid"]) == {CARD_CPU if card == "npu0" else OTHER_CPU}
    assert [row["slices"] for row in host.json("card-list") if row["name"] != card] == [[]]


def test_no_call_fails_and_no_tensor_is_lost(cards):
    session, idle, is_done = cards.session("a", ADD), cards.session("a", NEGATE), threading.Event()
    kept_by_idle = idle.upload(np.float32([5]))

    def count(keep):
        value, calls = np.zeros(1 << 16, "f"), 0
        while not is_done.is_set():
            (value,), calls = session.run(None, {"x": value, "step": np.float32([1])}, keep=keep), calls + 1
        return set(value.numpy() if keep else value), calls

    with ThreadPoolExecutor() as pool:
        counters = [pool.submit(count, keep) for keep in ([], ["y"], ["y"])]
        try:
            for card in ("npu1", "npu0") * 2 + ("npu1",):
                assert cards.json("slice-move", "a", "--card", card)["changed"]
                eventually(lambda: cards.usage("a")["worker_pid"])
                assert_is_on(cards, card)
        finally:
            is_done.set()
    assert all(values == {calls} and calls > 5 for values, calls in (counter.result() for counter in counters))
    assert idle.run(None, {"x": kept_by_idle})[0] == -5
    assert not cards.json("slice-move", "a", "--card", "npu1")["changed"]
    cards.run("card-delete", "npu0")
    assert_works(idle)


def test_a_long_call_ends_first(cards):
    session, feed = cards.session("a", models.spinner()), {"rounds": np.array(models.rounds_for(2))}
    with ThreadPoolExecutor() as pool:
        call = pool.submit(session.run, None, feed)
        cards.run("slice-move", "a", "--card", "npu1")
    np.testing.assert_array_equal(call.result()[0], models.directly(models.spinner(), feed)[0])


def test_its_children_and_its_programs_go_along(cards):
    cards.run("slice-create", "inner", "--from", "a", "--share", 50)
    assert "Move that" in cards.run("slice-move", "inner", "--card", "npu1", status=2).stderr
    with subprocess.Popen([*cards.command, "exec", "inner", "--", sys.executable, "-c", "while True: pass"]) as program:
        try:
            eventually(lambda: os.sched_getaffinity(program.pid) == {CARD_CPU})
            cards.run("slice-move", "a", "--card", "npu1")
            eventually(lambda: os.sched_getaffinity(program.pid) == {OTHER_CPU})
        finally:
            program.send_signal(signal.SIGKILL)
    assert {row["card"] for row in cards.json("slice-list")} == {"npu1"}
    assert_works(cards.session("inner", NEGATE))


def test_it_stays_if_it_does_not_fit_or_a_session_does_not_pause(cards, monkeypatch):
    session = cards.session("a", NEGATE)
    cards.run("slice-create", "b", "--card", "npu1", "--share", 50)
    cards.run("slice-move", "a", "--card", "npu1", status=4)
    cards.run("slice-delete", "b")
    monkeypatch.setattr(served, "PAUSE_TIMEOUT", 0.5)
    with RawClient(cards.socket("a")), pytest.raises(NotReady, match="1 of its sessions did not pause"):
        parking.move_slice(Manager(cards.layout), "a", "npu1")
    assert_works(session)
    assert_is_on(cards, "npu0")


def test_kill_9_at_each_step_leaves_it_on_one_card(cards):
    session, point, found = cards.session("a", NEGATE), 0, []
    kept = session.upload(np.float32([5]))
    while crash_matrix.crashed(cards, point, "slice-move", "a", "--card", "npu1"):
        found.append(cards.json("slice-info", "a")["card"])
        assert session.run(None, {"x": kept})[0] == -5
        assert_is_on(cards, found[-1])
        point += 1
        if found[-1] == "npu1":
            break
    assert found == ["npu0"] * 3 + ["npu1"]
