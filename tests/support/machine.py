"""Driving the real `vnpu` command in a temporary state folder, and finding what it leaves behind."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from vnpu.ledger.store import Ledger
from vnpu.linux.machine import default_uri, find_layout
from vnpu.manager import Manager
from vnpu.runtime import InferenceSession
from vnpu.types.storage import EVERYTHING

CARD_CPU = max(os.sched_getaffinity(0))
CHECKOUT = Path(__file__).resolve().parents[2]


def eventually(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not alive(pid))


def processes_naming(text):
    found = []
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if text.encode() in command_line.read_bytes():
                found.append(int(command_line.parent.name))
    return found


def affinities(vm):
    """The sets of CPUs that the threads of a VM's QEMU may run on."""
    (qemu,) = processes_naming(f"guest={vm},")
    return {frozenset(os.sched_getaffinity(int(thread))) for thread in os.listdir(f"/proc/{qemu}/task")}


def traces_of(layout):
    """Every process, file and cgroup that carries a state folder's id."""
    files = [layout.run] if layout.run.exists() else []
    files += [*layout.cdi.glob(f"*{layout.id}*"), *layout.vm_files.glob(f"*{layout.id}*")]
    groups = [folder for folder, _, _ in os.walk("/sys/fs/cgroup") if layout.id in folder]
    return [*processes_naming(layout.id), *files, *groups]


class TestHost:
    __test__ = False

    def __init__(self, folder):
        self.folder = folder
        self.layout = find_layout(folder / "state")
        self.command = [sys.executable, "-m", "vnpu", "--state-dir", str(self.layout.state)]

    def run(self, *arguments, status=0, **options):
        done = subprocess.run([*self.command, *map(str, arguments)], capture_output=True, text=True, **options)
        assert "Traceback" not in done.stderr or arguments[0] in ("exec", "guest-exec"), done.stderr
        assert status is None or done.returncode == status, done.stderr + done.stdout
        return done

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def names(self, command):
        return [row["name"] for row in self.json(command)]

    def spec(self, content, name="spec.yaml"):
        (self.folder / name).write_text(yaml.safe_dump(content))
        return self.folder / name

    def card(self, memory="2GiB", **slices):
        """A card `npu0`, with slices given as name=(share, memory)."""
        wanted = [{"name": name, "card": "npu0", "share": cut[0], "memory": cut[1]} for name, cut in slices.items()]
        self.run("apply", self.spec({"cards": [card_spec(memory)], "slices": wanted}, "card.yaml"))

    def socket(self, name):
        return self.layout.slices / name / "slice.sock"

    def session(self, name, model):
        return InferenceSession(model, slice=str(self.socket(name)))

    def usage(self, name):
        return self.json("slice-info", name)["usage"]

    def bytes_moved(self, name):
        (row,) = (row for row in self.json("top", "--once")["slices"] if row["name"] == name)
        return row["bytes_in"] + row["bytes_out"]

    def records(self):
        with contextlib.closing(Ledger(self.layout.state, writable=False)) as ledger:
            return {key: resource.record for key, resource in ledger.resources().items()}

    def delete_everything(self):
        manager = Manager(self.layout, default_uri())
        with contextlib.closing(manager.ledger):
            manager.journal.recover()
            manager.delete(manager.ledger.resources(), discard=EVERYTHING)


def card_spec(memory="2GiB"):
    return {"name": "npu0", "emulated": {"cpus": str(CARD_CPU), "memory": memory}}


@contextlib.contextmanager
def sandboxed_host():
    host = TestHost(Path(tempfile.mkdtemp(prefix="vnpu-test-")))
    try:
        yield host
    finally:
        host.delete_everything()
        shutil.rmtree(host.folder)
    assert traces_of(host.layout) == []
