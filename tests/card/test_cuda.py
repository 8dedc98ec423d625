"""The CUDA engine on a real GPU, in the sandbox. VNPU_TEST_CUDA is a folder with onnxruntime-gpu."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from tests.support import models
from tests.support.machine import CARD_CPU, CHECKOUT
from tests.support.models import NEGATE, assert_works
from vnpu.runtime import DoesNotFit, InferenceSession
from vnpu.tools import sample_model

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]


def nvidia_smi(field):
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).split()[0]


@pytest.fixture(scope="module")
def card(shared_host):
    engine = ("--engine", "cuda", "--device", nvidia_smi("pci.bus_id"), "--engine-path", os.environ["VNPU_TEST_CUDA"])
    shared_host.run("card-create", "npu0", "--cpus", CARD_CPU, "--memory", "4G", *engine)
    for name, share in (("a", 10), ("b", 90)):
        shared_host.run("slice-create", name, "--card", "npu0", "--share", share, "--memory", "1G")
    return shared_host


def test_the_card_claims_its_gpu_and_is_level_1(card):
    info = card.json("card-info", "npu0")
    assert (info["preemption_level"], info["sandbox"]) == (1, True)
    assert card.json("card-info", info["engine"]["device"])["held_by"] == "the card 'npu0'"


def test_a_model_runs_on_the_gpu(card):
    session, images = card.session("b", sample_model.model()), sample_model.images(3)
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    np.testing.assert_allclose(session.run(None, {"image": images})[0], sample_model.run_directly(images), atol=1e-2)


def test_a_network_is_trained_with_its_tensors_on_the_gpu(card):
    printed = card.run("exec", "b", "--", sys.executable, CHECKOUT / "examples/train.py").stdout
    losses = [float(line.split()[-1]) for line in printed.splitlines()]
    assert losses[-1] < losses[0] / 50


def test_a_model_with_external_data_is_split_over_two_slices(card, tmp_path):
    model, feed = models.layers(8, 1024), {"x": np.full((64, 1024), 1e-3, "f")}
    onnx.save(onnx.load_from_string(model), tmp_path / "m.onnx", save_as_external_data=True)
    session = InferenceSession(tmp_path / "m.onnx", slice=[str(card.socket(name)) for name in "ab"], split=True)
    for _ in range(5):
        np.testing.assert_allclose(session.run(None, feed)[0], models.directly(model, feed)[0], rtol=1e-2)
    assert [len(card.usage(name)["models"]) for name in "ab"] == [1, 1]


BOUND = """
import sys, numpy as np, onnxruntime as ort
session = ort.InferenceSession(sys.argv[1])
cache = ort.OrtValue.ortvalue_from_numpy(np.zeros((1024, 1024), "f"), "cuda")
for step in range(100):
    binding = session.io_binding()
    binding.bind_ortvalue_input("past", cache)
    binding.bind_cpu_input("new", np.float32([step]))
    binding.bind_output("now", "cuda") if step % 2 else binding.bind_ortvalue_output("now", cache)
    session.run_with_iobinding(binding)
    (cache,) = binding.get_outputs()
print(cache.device_name(), *np.unique(cache.numpy()))
"""


def test_a_bound_cache_stays_on_the_gpu(card, tmp_path):
    path, before = tmp_path / "step.onnx", card.bytes_moved("b")
    path.write_bytes(models.parsed("g (float[n, m] past, float[1] new) => (float[n, m] now) { now = Add(past, new) }"))
    assert card.run("exec", "b", "--", sys.executable, "-c", BOUND, path).stdout == "cuda 4950.0\n"
    assert card.bytes_moved("b") - before < 24 << 20


def test_the_memory_limit_is_for_the_whole_slice(card):
    sessions, kept, block = [card.session("b", NEGATE) for _ in range(2)], [], np.ones(32 << 20, np.float32)
    before = int(nvidia_smi("memory.used"))
    assert before > 1024
    with pytest.raises(DoesNotFit):
        while len(kept) < 20:
            kept.append(sessions[len(kept) % 2].upload(block))
    assert 5 <= len(kept) <= 8
    assert int(nvidia_smi("memory.used")) - before < 100
    np.testing.assert_array_equal(kept[0].numpy(), block)
    assert "fixes its memory limit" in card.run("slice-resize", "b", "--memory", "2G", status=4).stderr
    assert_works(card.session("a", NEGATE))


@pytest.fixture(params=["fixed", "weighted"])
def policy(card, request):
    before = card.json("card-info", "npu0")["policy"]
    card.run("card-set", "npu0", "--policy", request.param)
    yield request.param
    card.run("card-set", "npu0", "--policy", before)


def test_one_to_nine_holds(card, policy):
    sessions = [card.session(name, models.layers(24, 1024)) for name in "ab"]
    feeds = [{"x": session.upload(np.zeros((16384, 1024), np.float32))} for session in sessions]

    def calls(session, feed):
        count = 0
        while time.monotonic() < deadline:
            count += len(session.run(None, feed, keep=["y"]))
        return count

    with ThreadPoolExecutor() as pool:
        for seconds in (5, 10):  # In the first round, the small slice pays for loading its model and CUDA's kernels.
            deadline = time.monotonic() + seconds
            small, large = pool.map(calls, sessions, feeds)
    print(f"{policy}: {small} calls and {large}, or 1:{large / small:.2f}")
    assert 8 < large / small < 10
