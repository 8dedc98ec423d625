"""What the task commands refuse and report with no daemon, and the pool's files."""

import contextlib
import json
import sqlite3
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tests.support.machine import CHECKOUT
from vnpu.cli.main import cli
from vnpu.tasks import output, processes
from vnpu.tasks.store import FILE_NAME, Store
from vnpu.tasks.task import Held, Need, Request
from vnpu.types.errors import BadInput, DoesNotFit, NotFound, NotReady
from vnpu.types.spec import Image, Volume


@pytest.fixture(scope="module")
def run(shared_host):
    def run(*arguments):
        options = ["--state-dir", str(shared_host.layout.state), *arguments]
        return CliRunner().invoke(cli, options, standalone_mode=False, catch_exceptions=False).stdout

    shared_host.card("1GiB", mine=(50, "128MiB"))
    yield run
    assert not list(shared_host.layout.state.glob("tasks*")), "None of these may store anything."


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ("--share 10 --memory 2G true", DoesNotFit, "could never hold.*10% and 2GiB is needed.*Ask for less"),
        ("--cards 2 true", DoesNotFit, "needs 2 separate cards"),
        ("--share 10 --card npu9 true", DoesNotFit, "no such card"),
        ("--template tenth true", DoesNotFit, "no template 'tenth'"),
        ("true", BadInput, "Say how much"),
        ("--share 10 --template half true", BadInput, "either a share or a template"),
        ("--share 10", BadInput, "nothing to run"),
        ("--share 10 no-such-program", BadInput, "no such program"),
        ("--share 10 --env PATH=/nowhere true", BadInput, "no such program"),
        ("--share 10 --env A true", BadInput, "NAME=VALUE"),
        ("--share 10 --env =b true", BadInput, "NAME=VALUE"),
        ("--share 10 --name task-7 true", BadInput, "taken for a task's id"),
        ("--share 10 --owner \x1b[2J true", BadInput, "cannot be an owner"),
        ("--share 10 --volume /tmp:/t true", BadInput, "for a container"),
        ("--share 10 --image /tmp", BadInput, "no command of its own"),
        ("--share 10 --slice share=10 true", BadInput, "Move the other options"),
        ("--slice size=10 true", BadInput, "is not a slice"),
        ("--slice share=10,label=A true", BadInput, "cannot label"),
        ("--slice share=10,label=1 --slice share=10 true", BadInput, "Two slices have the label '1'"),
        ("--slice share=1 " * 17 + "true", BadInput, "from 1 to 16 slices"),
    ],
)
def test_a_bad_task_is_refused_at_once(run, arguments, error, words):
    with pytest.raises(error, match=words):
        run("task-submit", *arguments.split())


def test_a_dry_run_says_whether_a_task_would_start(run):
    assert run("task-submit", "--dry-run", "--share=50", "true").endswith("'task-1', which would start now on npu0\n")
    row = json.loads(run("task-submit", "--dry-run", "--json", "--cards=1", "true", "--json"))
    assert (row["changed"], row["state"], row["command"]) == (True, "waiting", ["true", "--json"])
    assert row["needs"] == [{"label": "0", "share": 100, "memory": None, "card": None, "template": None}]
    assert "it has 50% and 896MiB free" in row["reason"]


def test_an_empty_pool_has_nothing_to_report(run):
    assert run("task-list", "--all", "--json") == run("task-wait", "--json") == "[]\n"
    for command, name in [("task-info", "1"), ("task-logs", "\udcff"), ("task-cancel", "9" * 30), ("task-wait", "a")]:
        with pytest.raises(NotFound, match="task-list --all"):
            run(command, name)


def test_a_name_is_free_again_once_its_task_has_ended(tmp_path):
    with contextlib.closing(Store(tmp_path, create=True)) as store:
        request = Request((Need(),), name="nightly")
        first = store.add(request, 0)
        with pytest.raises(BadInput, match="is waiting already"):
            store.add(request, 1)
        store.change(first, state="cancelled")
        assert store.change(first, state="running") is None
        second = store.add(request, 2)
        assert (store.find("nightly"), store.find("task-1").state) == (second, "cancelled")
    assert (tmp_path / FILE_NAME).stat().st_mode & 0o777 == 0o600


def test_format_1_is_read_and_a_newer_one_is_left_alone(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as db:
        db.executescript((CHECKOUT / "tests/data/tasks-format-1.sql").read_text())
        with contextlib.closing(Store(tmp_path)) as store:
            failed, running, waiting = store.tasks()
            assert (failed.name, failed.exit_code, failed.ended) == ("task-1", 3, 30)
            assert (running.slices, running.grace) == ((Held("detect", "task-2-detect", "npu0", 250, 1 << 28),), 10)
            assert (running.request.image, running.request.volumes) == (Image("name", "app"), (Volume("/a", "/b"),))
            assert (waiting.request.needs, waiting.overtaken) == ((Need(), Need()), 60)
            assert (store.environment(waiting), store.next_id()) == ({"PATH": "/usr/bin"}, 4)
        db.execute("PRAGMA user_version = 2")
    before = (tmp_path / FILE_NAME).read_bytes()
    with pytest.raises(NotReady, match="format 2, and this vnpu knows up to 1"):
        Store(tmp_path, create=True)
    assert (tmp_path / FILE_NAME).read_bytes() == before


def test_a_damaged_store_is_named(tmp_path):
    (tmp_path / FILE_NAME).write_text("not a database" * 100)
    with pytest.raises(NotReady, match=r"tasks\.sqlite.*backup"):
        Store(tmp_path)


def test_following_output_loses_nothing_from_one_file_to_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "FILE_BYTES", 8)
    monkeypatch.setattr(output, "_PAUSE", 0)
    writer, lines = output.Writer(tmp_path), [b"%d\n" % n for n in range(95, 120)]
    unwritten = list(lines)

    def write_one():
        writer.write(unwritten.pop(0))
        return bool(unwritten)

    assert b"".join(output.read(tmp_path, write_one)) == b"".join(lines)
    assert len(list(tmp_path.iterdir())) == output.FILES_KEPT


def test_a_session_is_a_tasks_only_if_it_has_the_tasks_key():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=-1, env={"KEY": "12"}, start_new_session=True) as item:
        item.stdin.write(b"\n"), item.stdin.flush(), item.stdout.readline()
        assert [processes.has_variable(item.pid, setting) for setting in ("KEY=12", "KEY=1")] == [True, False]


def test_the_pool_needs_only_what_a_guest_has():
    modules = "{'libvirt', 'lxml', 'numpy', 'onnx', 'onnxruntime'}"
    check = f"import sys, vnpu.cli.tasks; print(sorted({modules} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "[]\n"
