"""What a hostile client, or a worker that a model has taken over, can and cannot do."""

import errno
import gc
import json
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.machine import CARD_CPU, eventually, kill, processes_naming
from tests.support.models import NEGATE, assert_works
from tests.support.tenant import RawClient
from vnpu.card import meter
from vnpu.card.children import MAX_SESSIONS, WorkerProcess
from vnpu.linux import sandbox
from vnpu.runtime import DoesNotFit
from vnpu.types.engines import CardSettings
from vnpu.types.errors import NotReady
from vnpu.wire.messages import MAGIC, PREFIX
from vnpu.wire.ring import HEADER_SIZE


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card(a=(70, "256MiB"), b=(30, "256MiB"))
    return shared_host


@pytest.fixture(scope="module")
def bystanders(card):
    return [card.session("a", NEGATE), card.session("b", NEGATE)]


def framed(document, *parts):
    body = json.dumps({"parts": [len(part) for part in parts], **document}).encode()
    return PREFIX.pack(MAGIC, len(body)) + body + b"".join(parts)


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=5,
)
tensors = st.fixed_dictionaries(
    {
        "name": st.just("x") | anything,
        "dtype": st.sampled_from(["float32", "bool", "int4", "object", "complex64", "composite"]) | anything,
        "shape": st.lists(st.integers(-1, 3) | st.integers(), max_size=4) | anything,
    },
    optional={"handle": anything},
)
requests = st.fixed_dictionaries(
    {
        "op": st.sampled_from(["run", "run", "load", "move", "describe"]) | anything,
        "inputs": st.lists(tensors, min_size=1, max_size=1) | anything,
        "outputs": st.just([]) | anything,
        "external": st.just([]) | anything,
    },
    optional={
        "parts": anything,
        "keep": st.just(["x"]) | st.just(["y"]) | anything,
        "free": anything,
        "optimization": anything,
    },
)
parts = st.sampled_from([b"", bytes(4), bytes(8), NEGATE]) | anything.map(json.dumps).map(
    lambda tree: struct.pack("<Q", len(tree)) + tree.encode()
)
streams = st.binary(max_size=200) | st.builds(framed, requests, parts)
scribbles = st.lists(st.tuples(st.sampled_from([0, 64, 128, 192, 256]), st.integers(0, 2**64 - 1)), max_size=2)


@given(loaded=st.booleans(), stream=streams, scribbles=scribbles)
def test_garbage_in_a_queue_harms_only_its_writer(card, bystanders, loaded, stream, scribbles):
    stream = framed({"op": "load", "external": []}, NEGATE) * loaded + stream
    with RawClient(card.socket("a")) as client:
        client.memory[HEADER_SIZE : HEADER_SIZE + len(stream)] = stream
        for offset, value in [(0, len(stream)), *scribbles]:
            struct.pack_into("<Q", client.memory, offset, value)
        client.ring()
        for session in bystanders * 3:  # The worker takes clients in turn, so it has met the garbage by the end.
            assert session._replicas[0].connection.alive()
            assert_works(session)


def test_a_client_that_stops_half_way_holds_nobody_up(card, bystanders):
    with RawClient(card.socket("a")) as client:
        stream = framed({"op": "load", "external": []}, NEGATE)[:-5]
        client.memory[HEADER_SIZE : HEADER_SIZE + len(stream)] = stream
        struct.pack_into("<Q", client.memory, 0, len(stream))
        client.ring()
        for session in bystanders * 3:
            assert_works(session)


def test_a_client_cannot_resize_its_queue(card):
    with RawClient(card.socket("a")) as client:
        for size in (0, 1 << 30):
            with pytest.raises(PermissionError):
                os.ftruncate(client.memfd, size)


def test_sessions_are_limited_per_slice(card, bystanders):
    sessions = [card.session("a", NEGATE) for _ in range(MAX_SESSIONS - 1)]
    with pytest.raises(DoesNotFit, match="64 sessions"):
        card.session("a", NEGATE)
    assert_works(card.session("b", NEGATE))
    sessions.pop().close()
    assert_works(card.session("a", NEGATE))


def test_clients_that_leave_take_their_queues_and_descriptors_along(card, bystanders):
    worker = Path(f"/proc/{card.usage('b')['worker_pid']}")

    def held():
        return [
            (len(os.listdir(p / "fd")), (p / "maps").read_text().count("vnpu-queue"))
            for p in (worker, Path("/proc/self"))
        ]

    gc.collect()
    before = held()
    for _ in range(20):
        assert_works(card.session("b", NEGATE))
    eventually(lambda: held() == before)


def test_a_real_worker_is_confined(card, bystanders):
    worker = Path(f"/proc/{card.usage('b')['worker_pid']}")
    for namespace in ("user", "mnt", "pid", "net"):
        assert (worker / "ns" / namespace).readlink() != Path("/proc/self/ns", namespace).readlink()
    for thread in (worker / "task").iterdir():
        status = dict(line.split(":\t") for line in (thread / "status").read_text().splitlines() if ":\t" in line)
        assert (status["Seccomp"], int(status["CapEff"], 16)) == ("2", 0)
        assert status["Cpus_allowed_list"] == str(CARD_CPU)
    limit = next(line for line in (worker / "limits").read_text().splitlines() if "data size" in line)
    assert 256 << 20 < int(limit.split()[3]) < 512 << 20
    assert not (worker / "root/etc/passwd").exists()
    mounts = [line.split()[4:6] for line in (worker / "mountinfo").read_text().splitlines()]
    assert {place for place, options in mounts if "ro" not in options.split(",")} == {"/dev/null", "/output"}
    assert (worker / "root/output").stat().st_mode & 0o222 == 0
    assert not (worker / "root" / card.layout.run.relative_to("/")).exists()


ESCAPES = """
import gc
import json, mmap, os, resource, socket, sys, threading
from vnpu.card import seccomp
seccomp.confine()
attempts = {
    "open": lambda: open(sys.executable, "rb"),
    "socket": lambda: socket.socket(socket.AF_UNIX),
    "fork": lambda: os.fork() or os._exit(0),
    "exec": lambda: os.execv(sys.executable, [sys.executable, "-V"]),
    "memfd": lambda: os.memfd_create("x"),
    "shared mapping": lambda: mmap.mmap(-1, 4096, mmap.MAP_SHARED),
    "growing mapping": lambda: mmap.mmap(-1, 4096, mmap.MAP_PRIVATE | 0x100),
    "limit": lambda: resource.prlimit(0, resource.RLIMIT_DATA, (-1, -1)),
    "affinity": lambda: os.sched_setaffinity(0, {0}),
    "signal": lambda: os.kill(os.getpid(), 0),
}
errors = {}
for name, attempt in attempts.items():
    try:
        errors[name] = attempt() and None
    except OSError as error:
        errors[name] = error.errno
threading.Thread(target=print, args=[json.dumps(errors)]).start()
"""


def test_the_filter_denies_every_way_out_and_allows_threads():
    done = subprocess.run([sys.executable, "-c", ESCAPES], capture_output=True, text=True, check=True)
    errors = json.loads(done.stdout)
    assert len(errors) == 10
    assert errors == dict.fromkeys(errors, errno.EPERM)


def test_without_a_sandbox_a_card_takes_an_explicit_option(host, tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create a namespace' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(NotReady):
        sandbox.check()
    create = ("card-create", "npu0", "--cpus", CARD_CPU, "--memory", "1G")
    refusal = host.run(*create, status=5).stderr
    assert "No permissions" in refusal
    assert "--no-sandbox" in refusal
    host.run(*create, "--no-sandbox")
    host.run("slice-create", "a", "--share", "100")
    assert_works(host.session("a", NEGATE))


def test_a_worker_that_is_ended_while_its_sandbox_is_made_leaves_no_process(tmp_path):
    unread = meter.new_memory()
    for step in range(100):
        worker = WorkerProcess(CardSettings("unused", (CARD_CPU,)), "early", 1 << 28, unread, tmp_path)
        time.sleep(step * 50e-6)
        worker.end()
    os.close(unread)
    try:
        eventually(lambda: not processes_naming(str(tmp_path)))
    finally:
        for pid in processes_naming(str(tmp_path)):
            kill(pid)
