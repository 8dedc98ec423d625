"""The task pool, with a real emulated card and real processes."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support import models
from tests.support.machine import alive, eventually, kill
from tests.support.task_pool import PoolRig
from vnpu.tasks import daemon, output
from vnpu.tasks.store import Store
from vnpu.tasks.task import Held, Need, Request
from vnpu.types.spec import SliceSpec, Spec
from vnpu.types.units import MIB

TWO_MODELS = """
import os, numpy as np, onnxruntime
from vnpu.runtime import InferenceSession, slice_info
x = {"x": np.float32([4])}
for label, model in (("FIRST", "negate"), ("SECOND", "root"), ("FIRST", "root")):
    socket = os.environ["VNPU_SLICE_" + label]
    share = slice_info(socket)["specification"]["share"]
    print(share, InferenceSession(model + ".onnx", slice=socket).run(None, x)[0][0])
print(onnxruntime.InferenceSession("negate.onnx").run(None, x)[0][0], os.environ["FROM_SHELL"], os.environ["GIVEN"])
"""


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card("1GiB")
    return shared_host


@pytest.fixture
def rig(card, tmp_path):
    made = PoolRig(card, tmp_path)
    yield made
    made.clean_up()


def test_a_task_runs_each_model_on_a_slice_of_its_own_and_swaps_one_for_another(rig, card, tmp_path):
    (tmp_path / "negate.onnx").write_bytes(models.NEGATE)
    (tmp_path / "root.onnx").write_bytes(models.single("Sqrt"))
    slices = ["--slice=label=first,share=30,memory=128M", "--slice=label=second,template=half"]
    how = ["--name=two", "--owner=alice", "--env=GIVEN=a=b", *slices, "--", sys.executable, "-c", TWO_MODELS]
    done = card.run("task-submit", *how, cwd=tmp_path, env=os.environ | {"FROM_SHELL": "secret-word"})
    assert done.stdout == "Submitted task 'two'\n"
    assert card.run("task-logs", "two", "--follow").stdout == "30 -4.0\n50 2.0\n30 2.0\n-4.0 secret-word a=b\n"
    (row,) = card.json("task-wait", "two")
    assert (row["state"], row["exit_code"], row["owner"], row["cards"]) == ("finished", 0, "alice", ["npu0"])
    assert all(held.pop("busy_seconds") > 0 and held.pop("peak_memory") < MIB for held in row["slices"])
    assert row["slices"] == [
        {"label": "first", "name": f"task-{row['id']}-first", "card": "npu0", "share": 30, "memory": 128 * MIB},
        {"label": "second", "name": f"task-{row['id']}-second", "card": "npu0", "share": 50, "memory": 512 * MIB},
    ]
    assert row["submitted"] < row["started"] < row["ended"]
    assert rig.slices() == []
    assert not any(b"secret-word" in path.read_bytes() for path in card.layout.state.glob("tasks/*/order*"))
    assert b"secret-word" not in (card.layout.state / "tasks.sqlite").read_bytes()


def test_a_finished_task_keeps_its_peak_memory(rig, card, tmp_path):
    (tmp_path / "m.onnx").write_bytes(models.layers(8, 1024))
    program = sys.executable, "-c", "import onnxruntime; onnxruntime.InferenceSession('m.onnx')"
    card.run("task-submit", "--name=heavy", "--slice=share=50,memory=128M", "--", *program, cwd=tmp_path)
    card.run("task-wait", "heavy")
    eventually(lambda: not card.names("slice-list"))
    assert 32 * MIB <= card.json("task-info", "heavy")["slices"][0]["peak_memory"] < 48 * MIB


def test_a_task_says_why_it_waits_and_starts_when_a_slice_is_deleted(rig, card):
    card.run("slice-create", "mine", "--share=60")
    rig.submit("true", share=50, name="next")
    assert "npu0: it has 40% and 410MiB free, and 50% and 512MiB is needed" in rig.reason("next")
    assert rig.reason("next") in card.run("task-list").stdout
    assert "still waiting" in card.run("task-wait", "--timeout=0", status=5).stderr
    card.run("slice-delete", "mine")
    assert rig.ended("next").state == "finished"


def test_priority_and_then_fairness_decide_who_is_next(rig, tmp_path):
    rig.hold("first", 100, owner="alice")
    rig.pids("first")
    later = [("a", "alice", 0), ("b", "bob", 0), ("urgent", "alice", 1)]
    for name, owner, priority in later:
        rig.submit("sh", "-c", "echo $VNPU_TASK >> order", share=100, name=name, owner=owner, priority=priority)
    rig.release("first")
    rig.ended("a")
    assert (tmp_path / "order").read_text().split() == ["urgent", "b", "a"]


def test_a_failure_is_told_and_takes_its_children_along(rig, card):
    rig.hold("bad", first="echo out; echo err >&2; ")
    rig.pids("bad")
    rig.release("bad", 3)
    assert "It exited with status 3." in card.run("task-wait", "bad", status=1).stdout
    rig.check_gone("bad")
    assert rig.output("bad") == "out\nerr\n"
    assert card.run("task-logs", "bad", "--tail=1").stdout == "err\n"
    assert "Exit code:            3" in card.run("task-info", "bad").stdout


def test_a_program_that_has_gone_by_its_turn_fails(rig, tmp_path):
    rig.hold("first", 100)
    (tmp_path / "job").symlink_to("/bin/true")
    task = rig.submit("./job")
    (tmp_path / "job").unlink()
    rig.release("first")
    task = rig.ended(task.id)
    assert (task.state, task.exit_code, task.reason) == (
        "failed",
        127,
        "Cannot run it: ./job: No such file or directory.",
    )


def test_cancelling_asks_first_and_then_kills(rig, card, caplog):
    caplog.set_level(logging.INFO)
    rig.hold("polite", 50, first="trap 'touch saved; exit' TERM; ")
    rig.hold("deaf", 50, first="trap '' TERM; ")
    rig.hold("never")
    rig.pids("polite"), rig.pids("deaf")
    card.run("task-cancel", "never", "nobody", status=3)
    assert card.run("task-cancel", "never", "--dry-run").stdout == "Would cancel task 'never'\n"
    polite, never = rig.pool.cancel(["never", "polite"], grace=1000)
    assert (never.state, never.started, polite.state, (rig.folder / "saved").exists()) == (
        "cancelled",
        None,
        "cancelled",
        True,
    )
    (deaf,) = card.json("task-cancel", "deaf", "--time=0")["tasks"]
    assert (deaf["state"], deaf["exit_code"], rig.slices()) == ("cancelled", 137, [])
    rig.check_gone("polite"), rig.check_gone("deaf")
    assert rig.pool.cancel(["deaf"]) == []
    events = [record.event for record in caplog.records if getattr(record, "subject", {}).get("task") == "never"]
    assert events == ["task-queued", "task-cancelled"]


@pytest.mark.parametrize(
    ("victim", "number", "exit_code", "reason"),
    [
        ("program", signal.SIGKILL, 137, "killed by signal 9"),
        ("keeper", signal.SIGKILL, None, "keeper was killed"),
        ("keeper", signal.SIGTERM, 0, "stopped from outside"),
    ],
)
def test_a_killed_task_leaves_nothing(rig, victim, number, exit_code, reason):
    task = rig.hold("victim", first="trap 'exit 0' TERM; ")
    program, _ = rig.pids("victim")
    os.kill(program if victim == "program" else rig.keeper(task), number)
    task = rig.ended("victim")
    assert (task.state, task.exit_code, rig.slices()) == ("failed", exit_code, [])
    assert reason in task.reason
    rig.check_gone("victim")


def test_a_task_that_kills_its_keeper_at_once_leaves_no_child(rig):
    for name in map("quick{}".format, range(5)):
        rig.submit("sh", "-c", 'sleep 1000 & echo $! > "$VNPU_TASK.pids"; kill -9 $PPID; wait', name=name)
        assert "keeper was killed" in rig.ended(name).reason
        rig.check_gone(name)


def test_tasks_and_the_queue_outlive_the_daemon(rig):
    ends, _ = rig.hold("ends", 50), rig.hold("stays", 50)
    rig.submit("true", share=50, name="queued")
    rig.pids("ends"), rig.pids("stays")
    kill(rig.daemon())
    rig.release("ends", 7)
    eventually(lambda: rig.keeper(ends) is None)
    assert (rig.ended("ends").exit_code, rig.ended("queued").state) == (7, "finished")
    assert list(map(alive, rig.pids("stays"))) == [True, True]
    rig.release("stays")
    assert rig.ended("stays").state == "finished"


def test_after_a_reboot_restore_fails_what_ran_and_starts_what_waited(rig, card, tmp_path):
    ran = rig.hold("ran", 100)
    rig.submit("touch", "done", name="waited")
    _, child = rig.pids("ran")
    for pid in (rig.daemon(), rig.keeper(ran), child, card.json("card-info", "npu0")["supervisor_pid"]):
        kill(pid)
    card.run("restore")
    eventually((tmp_path / "done").exists)
    assert "machine restarted" in rig.ended("ran").reason
    assert len(rig.pids("ran")) == 2


@pytest.mark.parametrize("state", ["waiting", "running", "cancelled"])
def test_a_daemon_that_died_while_starting_a_task_leaks_nothing_and_runs_it_once(rig, card, state):
    with contextlib.closing(Store(card.layout.state, create=True)) as store:
        task = store.add(Request((Need(),), ("/bin/echo", "ran")), 0)
        manager, name = rig.target.manager(), task.slice_name("0")
        with contextlib.closing(manager.ledger):
            manager.apply(Spec(task.origin, slices=(SliceSpec(name),)))
        slices = (Held("0", name, "npu0", 1000, MIB),) * (state == "running")
        store.change(task, state=state, slices=slices, ended=time.time() if state == "cancelled" else None)
    rig.ended(task.id)
    eventually(lambda: not rig.slices())
    assert rig.output(task.id) == "ran\n" * (state != "cancelled")


def test_each_start_and_end_is_announced_with_its_slices_and_cards(rig, card, caplog):
    caplog.set_level(logging.INFO)
    with contextlib.closing(Store(card.layout.state, create=True)) as store, pytest.raises(daemon._Empty):
        good, bad = (store.add(Request((Need(),), (program,)), 0) for program in ("/bin/true", "/bin/false"))
        (card.layout.state / "tasks").mkdir(exist_ok=True)
        here = daemon._Daemon(rig.target, store)
        while True:
            here.step()
    told = [
        (record.event, record.subject) for record in caplog.records if getattr(record, "event", "").startswith("task-")
    ]
    first, second = ({"task": item.name, "slices": [item.slice_name("0")], "cards": ["npu0"]} for item in (good, bad))
    assert told == [
        ("task-started", first),
        ("task-finished", first | {"exit_code": 0}),
        ("task-started", second),
        ("task-failed", second | {"exit_code": 1}),
    ]


def test_a_slice_that_cannot_be_given_back_keeps_its_task_running(rig, card, request):
    card.run("card-set", "npu0", "--no-hold-programs")  # Else its slice could not be divided under it.
    request.addfinalizer(lambda: card.run("card-set", "npu0", "--hold-programs"))
    task = rig.hold("lender")
    rig.pids("lender")
    card.run("slice-create", "child", "--from", task.slice_name("0"), "--share=50")
    rig.release("lender")
    assert "in use by slice 'child'" in rig.reason("lender")
    assert rig.pool.find("lender").state == "running"
    card.run("slice-delete", "child")
    assert (rig.ended("lender").state, rig.ended("lender").reason) == ("finished", None)


def test_the_hosts_rule_is_read_anew_and_a_broken_one_loses_no_task(rig, tmp_path):
    (tmp_path / "rule.py").write_text("def judge(candidate): return 'not ' + candidate.name")
    rig.target.settings_file.write_text("rule: rule.py:judge")
    rig.submit("true", name="ruled")
    assert "your rule says: not ruled" in rig.reason("ruled")
    rig.target.settings_file.write_text("rule: [")
    kill(rig.daemon())
    eventually(lambda: "not valid YAML" in rig.reason("ruled"))
    rig.target.settings_file.unlink()
    rig.submit("true")
    assert rig.ended("ruled").state == "finished"


def test_output_and_ended_tasks_stay_bounded(rig, card):
    with contextlib.closing(Store(card.layout.state, create=True)) as store, store.transaction():
        rows = [(json.dumps({"needs": []}), n) for n in range(daemon.ENDED_KEPT)]
        store._db.executemany("INSERT INTO tasks (request, submitted, state, ended) VALUES (?, 0, 'failed', ?)", rows)
        oldest = card.layout.state / f"tasks/{store.next_id() - daemon.ENDED_KEPT}"
    oldest.mkdir(parents=True)
    task = rig.ended(rig.submit("seq", "1000000").id)
    whole = subprocess.check_output(["seq", "1000000"], text=True)
    assert whole.endswith(rig.output(task.id))
    assert output.FILE_BYTES <= len(rig.output(task.id)) <= output.FILES_KEPT * output.FILE_BYTES
    eventually(lambda: rig.daemon() is None)
    assert (len(rig.pool.tasks()), oldest.exists()) == (daemon.ENDED_KEPT, False)
