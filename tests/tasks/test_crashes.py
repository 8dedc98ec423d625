"""The pool's daemon is killed again and again, wherever it happens to be."""

import contextlib
import os
import random
import signal
import time

import pytest

from tests.support.task_pool import PoolRig

pytestmark = pytest.mark.long


@pytest.mark.timeout(900)
def test_every_task_runs_exactly_once_however_often_the_daemon_is_killed(host, tmp_path):
    host.card()
    rig, chance = PoolRig(host, tmp_path), random.Random(1)
    try:
        tasks = [
            rig.submit("sh", "-c", "echo $VNPU_TASK >> ran", share=chance.choice([10, 50, 100])) for _ in range(50)
        ]
        kills = 0
        while rig.pool.tasks(with_ended=False):  # This revives it.
            time.sleep(chance.random() * 0.4)
            with contextlib.suppress(ProcessLookupError):
                if pid := rig.daemon():
                    os.kill(pid, signal.SIGKILL)
                    kills += 1
        assert kills
        assert [(task.state, task.reason) for task in rig.pool.tasks()] == [("finished", None)] * len(tasks)
        assert sorted((tmp_path / "ran").read_text().split()) == sorted(task.name for task in tasks)
    finally:
        rig.clean_up()
