"""Programs that compute by themselves, on a slice of a CPU card."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.machine import CARD_CPU, eventually, kill
from tests.support.workloads import output_of
from vnpu.card import small_models
from vnpu.containers import cdi, podman
from vnpu.linux.program_groups import ProgramGroup
from vnpu.types.errors import NotReady

# Its grandchildren do the work, in a session of their own.
SPIN = """
import os, time
os.environ.clear()
os.sched_setaffinity(0, range(os.cpu_count()))
began = time.monotonic()
for _ in range(2):
    if not os.fork():
        os.setsid()
        while time.monotonic() < began + 4:
            pass
        os.write(1, f"{os.sched_getaffinity(0)}\\n".encode())
        os._exit(0)
os.wait(), os.wait()
print(sum(os.times()[2:4]) / (time.monotonic() - began))
"""


def assert_held(printed):
    *cpus, part = printed.splitlines()
    assert cpus == [str({CARD_CPU})] * 2 and 0.1 < float(part) < 0.33


@contextlib.contextmanager
def running(host, name, program):
    command = [*host.command, "exec", name, "--", sys.executable, "-uc", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_program_and_its_children_are_held_to_the_cpus_and_the_share(host):
    host.card(a=(25, "256MiB"))
    assert_held(host.run("exec", "a", "--", sys.executable, "-c", SPIN).stdout)
    assert 0.4 < host.usage("a")["busy_seconds"] < 1.5


def test_being_a_client_as_well_is_no_way_out(host):
    host.card(a=(25, "256MiB"))
    (model := host.folder / "model.onnx").write_bytes(small_models.unary("Neg", "float32", 1))
    client = f"import onnxruntime; session = onnxruntime.InferenceSession('{model}')"
    assert_held(host.run("exec", "a", "--", sys.executable, "-c", client + SPIN).stdout)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the host has no other CPU")
def test_a_mere_client_runs_beside_the_worker(host):
    host.card(a=(100, "256MiB"))
    (model := host.folder / "model.onnx").write_bytes(small_models.unary("Neg", "float32", 1))
    program = f"""
import os, numpy, onnxruntime
session, feed = onnxruntime.InferenceSession('{model}'), {{"x": numpy.ones(1, "float32")}}
while {CARD_CPU} in os.sched_getaffinity(0):
    session.run(None, feed)
print(all(session.run(None, feed) and {CARD_CPU} not in os.sched_getaffinity(0) for _ in range(5000)))
"""
    assert host.run("exec", "a", "--", sys.executable, "-c", program, timeout=60).stdout == "True\n"
    # One that starts quickly finds the first's credit still there.
    knocks = f"""
import os, socket, time
(client := socket.socket(socket.AF_UNIX)).connect(os.environ["VNPU_SLICE"])
while {CARD_CPU} in os.sched_getaffinity(0):
    time.sleep(0.1)
"""
    host.run("exec", "a", "--", sys.executable, "-S", "-c", knocks, timeout=30)


def test_memory_is_shown_and_is_a_limit(host):
    host.card(a=(100, "256MiB"))
    with running(host, "a", "held = b'1' * (150 << 20); print()\nwhile True: pass") as process:
        process.stdout.readline()
        (row,) = json.loads(host.run("top", "--once", "--json").stdout)["slices"]
        assert 150 <= row["memory_used"] >> 20 < 200 and row["measured_share"] > 10 and row["state"] == "in-use"
        assert "is using" in host.run("slice-resize", "a", "--memory", "128M", status=4).stderr
    host.run("exec", "a", "--", sys.executable, "-c", "b'1' * (300 << 20)", status=-signal.SIGKILL)
    eventually(lambda: "more than 256MiB" in (host.usage("a")["last_failure"] or ""))


@pytest.mark.parametrize("end", ["daemons", "slice"])
def test_a_frozen_program_goes_on_when_its_card_or_slice_is_gone(host, end):
    host.card(a=(1, "64MiB"))
    card = host.json("card-info", "npu0")
    with running(host, "a", "import time\nwhile time.process_time() < 3: pass") as process:
        eventually(lambda: host.usage("a")["busy_seconds"])
        if end == "slice":
            host.run("slice-delete", "a")
        else:
            os.kill(card["supervisor_pid"], signal.SIGSTOP)
            kill(card["scheduler_pid"])
            kill(card["supervisor_pid"])
        assert process.wait(60) == 0


def test_a_daemon_that_a_held_program_starts_is_not_held_with_it(host):
    host.card(a=(25, "256MiB"))
    script = f'kill -9 {host.json("card-info", "npu0")["supervisor_pid"]}; sleep 1; "$@" card-info npu0 --json'
    card = json.loads(host.run("exec", "a", "--", "sh", "-c", script, "sh", *host.command, timeout=60).stdout)
    assert "vnpu_" not in Path(f"/proc/{card['scheduler_pid']}/cgroup").read_text()
    assert os.sched_getaffinity(card["scheduler_pid"]) >= os.sched_getaffinity(0) - {CARD_CPU}
    assert_held(host.run("exec", "a", "--", sys.executable, "-c", SPIN, timeout=60).stdout)


def test_a_task_is_held(host):
    host.card()
    host.run("task-submit", "--name", "job", "--share", 25, "--", sys.executable, "-c", SPIN)
    host.run("task-wait", "job")
    assert_held(host.run("task-logs", "job").stdout)


@pytest.mark.vm
def test_a_container_is_held(host, images):
    host.card()
    own = {"name": "spin", "image": str(images.container_root), "command": ["python3", "-c", SPIN]}
    host.run("apply", host.spec({"containers": [own | {"slice": {"card": "npu0", "share": 25}}]}))
    assert_held(output_of(host, "spin"))


@contextlib.contextmanager
def started_by_hand(host, images, program, *options):
    """Yields its first program's output, and a function that runs another in it."""
    engine, name = ["podman", *podman.global_options()], f"by-hand-{host.layout.id}"
    options = [f"--name={name}", f"--device={host.layout.cdi_kind}=a", "--network=none", *options]
    run = [*engine, "run", *podman.limit_options(), *options, "--rootfs", f"{images.container_root}:O"]

    def beside(other):
        late = f"import time; time.sleep(1)\n{other}"  # In the hybrid layout, the card has yet to find it.
        return subprocess.run([*engine, "exec", name, "python3", "-c", late], stdout=subprocess.PIPE, text=True)

    with subprocess.Popen([*run, "python3", "-uc", f"{program}time.sleep(600)"], stdout=subprocess.PIPE) as container:
        try:
            yield b"".join(container.stdout.readline() for _ in range(3)).decode(), beside
        finally:
            subprocess.run([*engine, "rm", "--force", "--time=0", name], check=True)


@pytest.mark.vm
def test_a_container_that_an_engine_starts_is_held_and_keeps_its_own_limits(host, images):
    host.card(a=(25, "256MiB"))
    with started_by_hand(host, images, SPIN, "--memory=400m", "--memory-swap=400m") as (printed, beside):

        def fits(*sizes):
            return [beside(f"b'1' * ({size} << 20)").returncode == 0 for size in sizes]

        assert_held(printed)
        assert host.usage("a")["busy_seconds"] > 0.4
        kill(host.json("card-info", "npu0")["supervisor_pid"])
        host.run("slice-list")
        assert_held(beside(SPIN).stdout)
        assert fits(200, 300) == [True, False]
        host.run("slice-resize", "a", "--memory", "512MiB")
        assert fits(300, 450) == [True, False]
        host.run("slice-resize", "a", "--memory", "128MiB")
        host.run("slice-delete", "a")
        assert fits(300) == [True]


def test_a_container_without_a_cgroup_of_its_own_is_refused(host):
    host.card(a=(25, "256MiB"))
    (hook,) = cdi.read(host.layout.cdi_file("a"))["devices"][0]["containerEdits"]["hooks"]
    state, before = json.dumps({"pid": os.getpid()}), Path("/proc/self/cgroup").read_text()
    done = subprocess.run(hook["args"], input=state, capture_output=True, text=True, env={})
    assert done.returncode == 1 and "has no cgroup of its own. Give it --cgroup-parent=" in done.stderr
    assert Path("/proc/self/cgroup").read_text() == before
    host.run("card-set", "npu0", "--no-hold-programs")
    subprocess.run(hook["args"], input=state, text=True, env={}, check=True)


def test_where_no_cgroup_can_be_made_a_program_is_refused_unless_the_card_trusts_it(host, monkeypatch):
    host.card(a=(25, "256MiB"))
    host.run("card-set", "npu0", "--no-hold-programs")
    assert "vnpu_" not in host.run("exec", "a", "cat", "/proc/self/cgroup").stdout
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(NotReady, match=r"no systemd.*--no-hold-programs"):
        ProgramGroup(host.layout.slices / "a").limit(1 << 30)
