"""A program asking about its own slice."""

import json
import os
import signal
import socket

import pytest

from tests.support.machine import eventually, kill
from tests.support.models import NEGATE, assert_works
from vnpu.api import Host
from vnpu.runtime import BadInput, NotFound, query, slice_info
from vnpu.wire import sockets


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card(mine=(25, "256MiB"), neighbour=(50, "256MiB"))
    return shared_host


def about(host, name="mine", **how):
    return slice_info(str(host.socket(name)), **how)


def test_a_tenant_learns_nothing_of_its_neighbours(host):
    host.card(mine=(25, "256MiB"), neighbour=(50, "256MiB"))
    api, before = Host(state_dir=host.layout.state), about(host)
    assert before["specification"].items() >= {"share": 25, "memory": 256 << 20, "engine": "cpu", "cores": 1}.items()
    assert (before["name"], before["state"], before["topology"]["card"]) == ("mine", "available", "npu0")
    assert api.slice("mine").usage.memory_used == 0  # Asking started no worker.
    assert "neighbour" not in json.dumps(before)

    session = host.session("neighbour", NEGATE)
    assert_works(session)
    busy = about(host, "neighbour")
    assert (busy["state"], busy["usage"]["sessions"]) == ("in-use", 1) and busy["usage"]["busy_seconds"] > 0
    api.resize_slice("neighbour", share=60, priority="high")
    api.create_slice("third", share=10)
    assert about(host) == before

    kill(host.usage("neighbour")["worker_pid"])
    eventually(lambda: about(host, "neighbour")["faults"]["worker_failures"] == 1)
    assert about(host, "neighbour")["faults"]["last_failure"] == "killed by signal 9"
    assert about(host) == before


def test_clients_that_never_read_hold_nobody_up(card):
    idle = [sockets.connect(card.socket("mine").with_name("info.sock"), 5) for _ in range(20)]
    assert about(card)["state"] == "available"
    assert json.loads(idle[0].recv(4096, socket.MSG_WAITALL)) == about(card)
    for client in idle:
        client.close()


def test_a_card_that_hangs_makes_its_slice_unavailable(card):
    supervisor = card.json("card-info", "npu0")["supervisor_pid"]
    os.kill(supervisor, signal.SIGSTOP)
    try:
        hung = about(card, timeout=0.1)
    finally:
        os.kill(supervisor, signal.SIGCONT)
    assert hung["state"] == "unavailable" and "does not answer (timed out)" in hung["faults"]["problem"]
    assert about(card)["state"] == "available"


def test_the_slice_is_found_as_a_session_finds_it(card, monkeypatch):
    monkeypatch.setenv("VNPU_SLICE", str(card.socket("mine")))
    assert slice_info()["name"] == "mine"
    monkeypatch.setenv("VNPU_SLICE", f"{card.socket('mine')},{card.socket('neighbour')}")
    with pytest.raises(BadInput, match="one of: mine, neighbour"):
        slice_info()
    assert slice_info("neighbour")["name"] == "neighbour"
    with pytest.raises(NotFound, match="may have been deleted"):
        about(card, "gone")


def test_a_real_cards_slice_tells_its_state(tmp_path, monkeypatch):
    monkeypatch.setattr(query, "DEVICES_FOLDER", tmp_path)
    (tmp_path / "gpu").mkdir()
    assert (slice_info()["name"], slice_info()["state"]) == ("gpu", "available")
    (tmp_path / "gpu/state").write_text("unavailable: Its card is gone.\n")
    assert (slice_info("gpu")["state"], slice_info()["faults"]) == ("unavailable", {"problem": "Its card is gone."})
