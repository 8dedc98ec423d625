"""A task pool on real emulated cards, and tasks that end when a test says so."""

import contextlib
import os

from tests.support.machine import alive, eventually, processes_naming
from vnpu.linux import daemons
from vnpu.manager.target import Target
from vnpu.tasks import runs
from vnpu.tasks.pool import Pool
from vnpu.tasks.task import Need, Request
from vnpu.types.records import Slice

# Notes its own pid and a child's, and exits with the status that it is sent.
_HELD = 'sleep 1000 & echo $$ $! >> "$VNPU_TASK.pids"; read status < "$VNPU_TASK.gate"; exit $status'


class PoolRig:
    def __init__(self, host, folder):
        self.host, self.folder = host, folder
        self.target = Target.of(None, host.layout.state, None, folder / "settings.yaml")
        self.pool = Pool(self.target)

    def submit(self, *command, share=25, **more):
        return self.pool.submit(Request((Need(share * 10),), command, directory=str(self.folder), **more))

    def hold(self, name, share=25, first="", **more):
        os.mkfifo(self.folder / f"{name}.gate")
        return self.submit("sh", "-c", first + _HELD, share=share, name=name, **more)

    def pids(self, name):
        """Of a held task, once it runs. Had it run twice there would be four."""
        path = self.folder / f"{name}.pids"
        return list(map(int, eventually(lambda: path.exists() and path.read_text().split())))

    def release(self, name, status=0):
        (self.folder / f"{name}.gate").write_text(f"{status}\n")

    def ended(self, name):
        return self.pool.wait([name], timeout=60)[0]

    def reason(self, name):
        return eventually(lambda: self.pool.find(name).reason)

    def output(self, name):
        return b"".join(self.pool.output(name)).decode()

    def slices(self):
        manager = self.target.manager(dry_run=True)
        with contextlib.closing(manager.ledger):
            return [granted.name for granted in manager.records(Slice)]

    def daemon(self):
        return daemons.pid_of(runs.pool_folder(self.host.layout))

    def keeper(self, task):
        return daemons.pid_of(runs.folder_of(self.host.layout, task.id))

    def check_gone(self, name):
        assert not any(map(alive, self.pids(name)))

    def clean_up(self):
        self.pool.cancel([task.id for task in self.pool.tasks(with_ended=False)], grace=0)
        eventually(lambda: not processes_naming(str(runs.pool_folder(self.host.layout))))
        assert not [name for name in self.slices() if name.startswith("task-")]
