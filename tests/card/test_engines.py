"""Engines. OpenVINO and CUDA themselves have files of their own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import models
from tests.support.machine import CARD_CPU
from tests.support.models import NEGATE, assert_works
from tests.support.rig import CARD
from vnpu.drivers import emulated
from vnpu.linux import daemons
from vnpu.types.driver import Reading
from vnpu.types.errors import BadInput, DoesNotFit
from vnpu.wire import control


def test_a_missing_provider_is_an_error_and_the_card_keeps_its_engine(host):
    refusal = host.run("card-create", "npu0", "--cpus", CARD_CPU, "--memory", "1G", "--engine", "openvino", status=5)
    assert "no OpenVINOExecutionProvider. Run `pip install --target FOLDER onnxruntime-openvino`" in refusal.stderr
    assert "npu0" not in host.names("card-list")
    host.card(a=(100, "64MiB"))
    session = host.session("a", NEGATE)
    (host.folder / "broken").mkdir()
    (host.folder / "broken/onnxruntime.py").write_text("import missing_library")
    assert "missing_library" in host.run("card-set", "npu0", "--engine-path", host.folder / "broken", status=5).stderr
    assert session._replicas[0].connection.alive()
    info = host.json("card-info", "npu0")
    assert (info["engine"]["name"], info["engine"]["preemption_levels"], info["preemption_level"]) == (
        "cpu",
        [1, 2, 3],
        3,
    )


def test_a_card_of_several_cores_computes_on_them_all(host):
    cpus = sorted(os.sched_getaffinity(0))[-2:]
    host.run("card-create", "npu0", "--cpus", ",".join(map(str, cpus)), "--memory", "512M")
    host.run("slice-create", "a", "--share", "50", "--memory", "512M")
    model, feed = models.layers(8, 512), {"x": np.full((2048, 512), 1e-9, np.float32)}
    session = host.session("a", model)
    for _ in range(5):
        (y,) = session.run(None, feed)
    np.testing.assert_allclose(y, models.directly(model, feed)[0], rtol=1e-4)
    threads = list(Path(f"/proc/{host.usage('a')['worker_pid']}/task").iterdir())
    assert all(os.sched_getaffinity(int(thread.name)) == set(cpus) for thread in threads)
    ticks = sorted(int((thread / "stat").read_text().rpartition(")")[2].split()[11]) for thread in threads)
    assert ticks[-2] > 2
    assert_works(host.session("a", NEGATE))


ARENA_ON_THE_CPU = """
import numpy as np, onnxruntime as ort
from vnpu.card import backend, engine, small_models
from vnpu.types.engines import Engine
backend.arena_of(70 << 30)
memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
ort.create_and_register_allocator(memory, backend.arena_of(64 << 20))
class OnArena(backend.Backend):
    def options(self):
        options = super().options()
        options.add_session_config_entry("session.use_env_allocators", "1")
        return options
device, kept = OnArena(Engine(), 1, 64 << 20), []
device.tensor_home = "cpu"
try:
    while len(kept) < 20:
        kept.append(device.to_device(np.full(2 << 20, len(kept), ["float32", "int32"][len(kept) % 2])))
except Exception as error:
    print(len(kept), type(engine.explained("", error)).__name__, engine.from_device(kept[3])[0])
session, kept = device.open(small_models.unary("Neg", "float32"), device.options()), kept[:1]
for _ in range(20):  # A kept output must not hold on to the input of its call.
    kept.append(device.run_bound(session, ["y"], {"x": device.to_device(np.ones(2 << 20, "f"))}, ["y"], {}, None)[0])
    del kept[:-4]
"""


def test_one_arena_limits_all_of_a_devices_models_and_tensors():
    """The code that a GPU runs, with the CPU's memory as the device's."""
    assert subprocess.check_output([sys.executable, "-c", ARENA_ON_THE_CPU], text=True) == "8 MemoryError 3\n"


@pytest.fixture
def told(rig, monkeypatch):
    """What the card's daemon would be told, on a host with a GPU that does not exist."""
    rig.nvidia()
    rig.kernel.write(rig.proc / f"driver/nvidia/gpus/{CARD}", information="GPU UUID: \t GPU-12ab\nDevice Minor: \t 3")
    orders = {}
    monkeypatch.setattr(daemons, "ensure", lambda *_: None)
    monkeypatch.setattr(control, "call", lambda _, op, *__, **fields: orders.update({op: fields}) or {"slices": {}})
    monkeypatch.setattr(emulated.sandbox, "check", lambda: None)
    monkeypatch.setattr("vnpu.drivers.served.ServeSlice._list_cards", lambda *_: None)  # In the daemon's folder.
    return orders


def on_gpu(rig, name, cpu, *more):
    rig.run("card-create", name, "--cpus", cpu, "--memory", "1G", "--engine", "cuda", "--device", CARD, *more)


def test_an_engine_claims_the_card_beneath_it(rig, told):
    with pytest.raises(BadInput, match="cannot preempt at level 3 on a device"):
        on_gpu(rig, "gpu", 1, "--preemption-level", 3)
    on_gpu(rig, "gpu", 1)
    assert set(told["configure"]["device_nodes"]) == {"/dev/nvidia3", "/dev/nvidiactl", "/dev/nvidia-uvm"}
    assert told["configure"]["environment"] == {"CUDA_VISIBLE_DEVICES": "GPU-12ab"}
    assert rig.json("card-info", CARD)["held_by"] == "the card 'gpu'"
    assert rig.json("card-info", "gpu")["preemption_level"] == 1
    for claim in (lambda: on_gpu(rig, "second", 2), lambda: rig.cut("a", "--via", "passthrough"), rig.give):
        with pytest.raises(DoesNotFit, match="the card 'gpu' has"):
            claim()
    rig.run("card-delete", "gpu")
    rig.cut("a", "--via", "passthrough")
    with pytest.raises(DoesNotFit, match="the slice 'a' has"):
        on_gpu(rig, "gpu", 1)


def test_a_failing_card_is_reported_on_its_engines_slices(rig, told, monkeypatch):
    on_gpu(rig, "gpu", 1)
    rig.cut("a", "--share", 25, card="gpu")
    monkeypatch.setattr(emulated.EmulatedDriver, "read", lambda *_: Reading(slices={"a": {}}))
    assert rig.json("card-info", "gpu")["problem"] is None
    (rig.kernel.folder(CARD) / "config").write_bytes(b"\xff" * 64)
    for row in (rig.json("card-info", "gpu"), rig.json("slice-info", "a")):
        assert row["state"] == "unavailable" and f"Its engine's card, {CARD}" in row["problem"]


def test_a_real_cards_slice_refuses_what_only_a_vnpu_can_do(rig):
    rig.ascend()
    for option in (("--priority", "high"), ("--ceiling", 50), ("--policy", "fixed")):
        with pytest.raises(BadInput, match="scheduled by its own driver"):
            rig.cut("a", "--share", 25, *option)
    rig.cut("a", "--share", 25)
    with pytest.raises(BadInput, match="cannot resize"):
        rig.run("slice-resize", "a", "--share", 50)


@pytest.mark.parametrize("name", ["cann", "migraphx", "openvino"])
def test_an_engine_that_cannot_cap_memory_is_refused_unless_that_is_waived(rig, name):
    rig.kernel.add(CARD)
    create = ("card-create", "c", "--cpus", CARD_CPU, "--memory", "1G", "--engine", name, "--device", CARD, "--dry-run")
    with pytest.raises(BadInput, match="cannot hold a slice to its memory"):
        rig.run(*create)
    assert rig.json(*create, "--no-memory-cap")["changed"]
