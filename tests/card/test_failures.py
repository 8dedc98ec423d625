"""kill -9 of each of a card's processes."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import models, workloads
from tests.support.machine import alive, card_spec, eventually, is_stopped, kill
from tests.support.models import NEGATE, assert_works
from vnpu.runtime import NotFound, NotReady, connection

FOR_EVER = {"rounds": np.array(1 << 40)}


@pytest.fixture
def card(host):
    host.card(a=(20, "256MiB"), b=(50, "256MiB"))
    return host


def test_a_killed_worker_fails_only_the_call_in_flight(card):
    busy, resting, neighbour = (card.session(*pair) for pair in [("a", models.spinner()), ("a", NEGATE), ("b", NEGATE)])
    worker = card.usage("a")["worker_pid"]
    with ThreadPoolExecutor() as pool:
        in_flight = pool.submit(busy.run, None, FOR_EVER)
        eventually(lambda: is_stopped(worker))
        kill(worker)
        with pytest.raises(NotReady, match="ended during this call"):
            in_flight.result(20)
    assert neighbour._replicas[0].connection.alive()
    assert_works(resting)
    assert busy.run(None, {"rounds": np.array(0)})[0][0] == 1
    usage = card.usage("a")
    assert (usage["worker_failures"], usage["last_failure"]) == (1, "killed by signal 9")


def test_a_killed_scheduler_fails_no_call_and_caps_hold_again(card):
    session, feed = card.session("a", models.spinner()), {"rounds": np.array(30_000)}
    worker, scheduler = card.usage("a")["worker_pid"], card.json("card-info", "npu0")["scheduler_pid"]

    def frozen_with_the_gate_shut():
        os.kill(scheduler, signal.SIGCONT)
        eventually(lambda: is_stopped(worker))
        os.kill(scheduler, signal.SIGSTOP)
        eventually(lambda: is_stopped(scheduler))
        return is_stopped(worker)

    with ThreadPoolExecutor() as pool:
        in_flight = pool.submit(session.run, None, feed)
        eventually(frozen_with_the_gate_shut)
        kill(scheduler)
        np.testing.assert_array_equal(in_flight.result(60)[0], models.directly(models.spinner(), feed)[0])
        eventually(lambda: not is_stopped(worker))
        endless = pool.submit(session.run, None, FOR_EVER)
        eventually(lambda: is_stopped(worker))
        assert card.usage("a")["worker_pid"] == worker
        card.run("slice-delete", "a")
        assert isinstance(endless.exception(20), NotReady)
    with pytest.raises(NotFound, match="deleted"):
        session.run(None, feed)


def test_a_killed_supervisor_takes_its_processes_along_and_any_command_revives_it(card, monkeypatch):
    session = card.session("a", NEGATE)
    worker, daemon = card.usage("a")["worker_pid"], card.json("card-info", "npu0")
    os.kill(worker, signal.SIGSTOP)
    kill(daemon["supervisor_pid"])
    eventually(lambda: not alive(worker) and not alive(daemon["scheduler_pid"]))
    monkeypatch.setattr(connection, "_TIMEOUT", 0.2)
    with pytest.raises(NotReady, match="vnpu slice-list"):
        assert_works(session)
    assert [row["state"] for row in card.json("slice-list")] == ["available"] * 2
    assert_works(session)


def test_after_a_reboot_everything_is_rebuilt_from_the_ledger(card):
    kill(card.json("card-info", "npu0")["supervisor_pid"])
    shutil.rmtree(card.layout.run)
    cdi_files = list(card.layout.cdi.glob(f"*{card.layout.id}*"))
    for file in cdi_files:
        file.unlink()
    with ThreadPoolExecutor() as pool:
        assert [done.stderr for done in pool.map(card.run, ["card-list"] * 4)] == [""] * 4
    assert_works(card.session("b", NEGATE))
    assert [file.exists() for file in cdi_files] == [True, True]


@pytest.mark.parametrize("level", [1, 2, 3])
def test_an_endless_call_ends_with_its_client(host, level):
    card = card_spec()
    card["emulated"]["engine"] = {"name": "cpu", "preemption_level": level}
    host.run("apply", host.spec({"cards": [card], "slices": [{"name": "a", "card": "npu0", "share": 50}]}))
    job, other = workloads.write_job(host.folder / "job"), host.session("a", NEGATE)
    before, program = host.usage("a"), workloads.PROGRAMS["spin.py"].replace("/job", str(job))
    with subprocess.Popen([*host.command, "exec", "a", "--", sys.executable, "-c", program]) as client:
        eventually(lambda: host.usage("a")["busy_seconds"] > before["busy_seconds"] + 0.2)
        client.kill()
    assert_works(other)
    assert host.usage("a")["worker_pid"] == before["worker_pid"]
