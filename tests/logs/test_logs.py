"""The log: its fields, rotation, `vnpu logs` and `vnpu events`."""

import json
import logging
import multiprocessing
import os

from tests.support.machine import eventually
from tests.support.monitoring import HOSTILE, running
from vnpu.api import Host
from vnpu.logs import reading, writing


def test_every_level_and_field_of_the_standard(host):
    host.card(a=(25, "64MiB"))
    host.run("slice-delete", "a", env=os.environ | {"VNPU_DEBUG": "1"})
    host.run("slice-info", HOSTILE, status=3)
    os.kill(host.json("card-info", "npu0")["scheduler_pid"], 9)
    entries = eventually(lambda: host.json("logs", "--grep", "scheduler ended") and host.json("logs"))
    assert {entry["level"] for entry in entries} >= {"info", "event", "warning", "error"}
    assert all(entry[key] for entry in entries for key in ("time", "level", "module", "pid", "process", "message"))
    warning, error = sorted(host.json("logs", "--level", "warning"), key=lambda row: row["level"], reverse=True)
    assert (warning["process"], warning["pid"]) == (
        "vnpu-supervisor:npu0",
        host.json("card-info", "npu0")["supervisor_pid"],
    )
    assert (error["process"], HOSTILE in error["message"]) == ("vnpu-slice-info", True)
    text = host.run("logs").stdout
    assert len(text.splitlines()) == len(entries) and text.replace("\n", "").isprintable()

    host.run("slice-create", "b", "--card", "npu0", "--share", 5, env=os.environ | {"VNPU_DEBUG": "1"})
    assert {row["level"] for row in host.json("logs", "--about", "b")} == {"debug", "info", "event"}
    assert [row["event"] for row in host.json("logs", "--about", "a", "-n", 1)] == ["slice-deleted"]
    assert host.json("logs", "--since", "2999-01-01") == [] != host.json("logs", "--since", "1h")
    assert "like 90s" in host.run("logs", "--since", "yesterday", status=2).stderr
    export = "logs", "--level", "error", "--json", "--export", host.folder / "out.json"
    host.run(*export)
    assert "exists already" in host.run(*export, status=2).stderr
    assert json.loads((host.folder / "out.json").read_text())[0] == error


def test_events_stream_what_any_front_end_changes(host):
    host.card()
    api = Host(state_dir=host.layout.state)
    with running(host, "events", "--since", "1h", "--json") as stream:
        seen = [json.loads(stream.stdout.readline())]
        api.create_slice("a", card="npu0", share=10)
        api.resize_slice("a", share=20)
        host.run("slice-create", "b", "--card", "npu0", "--share", 95, status=4)
        host.run("slice-delete", "a")
        seen += [json.loads(stream.stdout.readline()) for _ in range(3)]
    assert [row["event"] for row in seen] == ["card-created", "slice-created", "slice-updated", "slice-deleted"]
    assert seen[1]["subject"] == {"card": "npu0", "slice": "a"} and stream.returncode == 0
    assert host.run("events", "--timeout", 0).stdout == ""


def test_reading_the_log_makes_no_state_folder(host):
    assert host.json("logs") == [] and host.run("logs", "--since", "x", status=2)
    assert not host.layout.state.exists()


def write(state, count):
    log = writing.logger_for(state, "vnpu.test")
    for number in range(count):
        log.log(logging.INFO, "%d", number)


def test_writers_side_by_side_lose_nothing_across_rotation(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MOST_BYTES", 60_000)
    writers = [multiprocessing.get_context("fork").Process(target=write, args=(tmp_path, 400)) for _ in range(3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    entries = list(reading.Reader(tmp_path).news())
    for writer in writers:
        assert [int(entry["message"]) for entry in entries if entry["pid"] == writer.pid] == list(range(400))
    assert (tmp_path / "logs/vnpu.log.2").exists()


def test_the_log_stays_bounded_and_a_follower_misses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MOST_BYTES", 2000)
    reader = reading.Reader(tmp_path)
    for _ in range(20):
        write(tmp_path, 30)
        assert [int(entry["message"]) for entry in reader.news()] == list(range(30))
    assert sum(file.stat().st_size for file in (tmp_path / "logs").iterdir()) < 5 * 2200
    reader.close()


def test_half_an_entry_and_foreign_lines_cost_no_other(tmp_path):
    write(tmp_path, 1)
    with (tmp_path / "logs/vnpu.log").open("ab") as file:
        file.write(b'\xff\n[1]\n{"time": 5}\n{"time": "2026-01-')
    reader = reading.Reader(tmp_path)
    assert len(list(reader.news())) == 1
    write(tmp_path, 2)
    assert [entry["message"] for entry in reader.news()] == ["0", "1"]
