"""OpenVINO on the CPU, from its makers' own build of ONNX Runtime, in the sandbox."""

import subprocess
import sys

import numpy as np
import pytest

from tests.support import models
from tests.support.machine import card_spec
from tests.support.models import NEGATE, assert_works
from vnpu.runtime import DoesNotFit
from vnpu.tools import sample_model

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def card(shared_host):
    build = shared_host.folder / "openvino"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", build, "onnxruntime-openvino"], check=True
    )
    wanted = card_spec()
    wanted["emulated"]["engine"] = {"name": "openvino", "path": "openvino"}
    shared_host.run(
        "apply", shared_host.spec({"cards": [wanted], "slices": [{"name": "a", "share": 50, "memory": "256M"}]})
    )
    return shared_host


def test_a_model_runs_on_openvino(card):
    session, images = card.session("a", sample_model.model()), sample_model.images(3)
    assert session.get_providers()[0] == "OpenVINOExecutionProvider"
    np.testing.assert_allclose(session.run(None, {"image": images})[0], sample_model.run_directly(images), atol=1e-4)
    with open(f"/proc/{card.usage('a')['worker_pid']}/maps") as maps:
        assert "libopenvino_intel_cpu_plugin" in maps.read()
    assert card.json("card-info", "npu0")["engine"]["preemption_levels"] == [1, 3]


@pytest.mark.parametrize("layers", [20, 34, 50, 70])
def test_its_memory_is_the_slices(card, layers):
    bystander = card.session("a", NEGATE)
    with pytest.raises(DoesNotFit):
        card.session("a", models.layers(layers, 1024))
    assert bystander._replicas[0].connection.alive()
    assert_works(bystander)


def test_a_device_that_openvino_lacks_is_an_error(card):
    assert "cannot start" in card.run("card-set", "npu0", "--engine-option", "device_type=NPU", status=5).stderr
    assert_works(card.session("a", NEGATE))
