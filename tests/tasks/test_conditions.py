"""A task runs under its own submitter's conditions, and its outcome survives a full disk."""

import errno
import json
import shlex
import subprocess

import pytest

from tests.support.machine import CARD_CPU, eventually, processes_naming
from vnpu.linux import files
from vnpu.tasks import keeper

PROBE = "umask; nice; ulimit -v; ulimit -Sn; ulimit -Hn; grep Cpus_allowed_list /proc/self/status"
CONFINED = f"umask 077; ulimit -v 8000000; ulimit -n 500; exec nice -n 15 taskset -c {CARD_CPU}"


@pytest.mark.parametrize("shells", [(CONFINED, "exec"), ("exec", CONFINED)], ids=["confined-first", "free-first"])
def test_each_task_gets_what_its_own_shell_has(host, shells):
    def printed(shell, *command):
        return subprocess.check_output(["sh", "-c", f"{shell} {shlex.join(command)}"], text=True)

    host.card()
    host.run("card-set", "npu0", "--no-hold-programs")  # Else it has the card's CPUs.
    submit = [*host.command, "task-submit", "--share", "10", "--"]
    printed(shells[0], *submit, "sleep", "600")
    eventually(lambda: host.json("task-info", 1)["state"] == "running")
    try:
        printed(shells[1], *submit, "sh", "-c", PROBE)
        host.run("task-wait", 2)
        assert host.run("task-logs", 2).stdout == printed(shells[1], "sh", "-c", PROBE)
        assert host.json("task-info", 1)["state"] == "running"
    finally:
        host.run("task-cancel", 1)
        eventually(lambda: not processes_naming(str(host.layout.state / "tasks")))


def test_a_task_is_never_placed_by_another_submitters_settings(host):
    host.card()
    (host.folder / "mine.yaml").write_text("strategy: spread")
    submit, mine = ("task-submit", "--share", 100, "--", "sleep", 600), ("--settings", host.folder / "mine.yaml")
    host.run(*submit)
    eventually(lambda: host.json("task-info", 1)["state"] == "running")
    try:
        host.run(*mine, *submit)
        assert "mine.yaml" in host.run(*submit, status=5).stderr
        assert [row["state"] for row in host.json("task-list")] == ["running", "waiting"]
    finally:
        host.run("task-cancel", 1, 2)
        eventually(lambda: not processes_naming(str(host.layout.state / "tasks")))


def test_a_keeper_waits_for_room_to_say_how_its_task_ended(tmp_path, monkeypatch):
    write, refusals = files.replace, [OSError(errno.ENOSPC, "full"), OSError(errno.EDQUOT, "full")]

    def once_there_is_room(*arguments):
        if refusals:
            raise refusals.pop()
        write(*arguments)

    monkeypatch.setattr(files, "replace", once_there_is_room)
    monkeypatch.setattr(keeper, "_ROOM_PAUSE", 0)
    with pytest.raises(SystemExit):
        keeper.leave(tmp_path, keeper.Outcome(1.0, 0, None))
    assert json.loads((tmp_path / keeper.OUTCOME).read_text())[1] == 0
