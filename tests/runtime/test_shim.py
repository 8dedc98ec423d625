"""An unmodified ONNX Runtime program prints the same on a slice as it does directly."""

import os
import subprocess
import sys

import onnx
import pytest
from onnx import TensorProto, helper

from tests.support import models

PROGRAM = """
import pathlib, threading
import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidProtobuf, NoSuchFile

ort.set_default_logger_severity(3)
options = ort.SessionOptions()
options.intra_op_num_threads, options.execution_mode = 2, ort.ExecutionMode.ORT_SEQUENTIAL
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
print(ort.__version__, ort.get_device(), "CPUExecutionProvider" in ort.get_available_providers())
providers = [("CPUExecutionProvider", {})]
session = ort.InferenceSession(pathlib.Path("dense.onnx"), sess_options=options, providers=providers)
print([(arg.name, arg.type, arg.shape) for arg in session.get_inputs() + session.get_outputs()])
meta = session.get_modelmeta()
print(session.get_providers(), meta.graph_name, meta.custom_metadata_map, session.get_overridable_initializers())
x = np.float32([[1, 2, 3, 4]])
print(session.run(["y"], {"x": x}, ort.RunOptions()), session.run([], {"x": x.tolist()}))
value = ort.OrtValue.ortvalue_from_numpy(x)
(result,) = session.run_with_ort_values(["y"], {"x": value})
print(result.numpy(), result.shape(), result.data_type(), session.run(None, {"x": value}))

binding, y = session.io_binding(), np.zeros((1, 2), np.float32)
binding.bind_cpu_input("x", x)
binding.bind_output("y")
session.run_with_iobinding(binding)
print(binding.copy_outputs_to_cpu(), binding.get_outputs()[0].numpy())
binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
x *= 2
session.run_with_iobinding(binding)
print(y)

done = threading.Event()
session.run_async(None, {"x": x}, lambda *given: print(given) or done.set(), "mine")
done.wait()
print(ort.InferenceSession(open("strings.onnx", "rb").read()).run(None, {"x": np.array(["a", "ü"])}))
for kind, mistake in [
    (InvalidArgument, lambda: session.run(None, {"x": x.astype(np.int8)})),
    (InvalidArgument, lambda: session.run(["nope"], {"x": x})),
    (ValueError, lambda: session.run(None, {})),
    (InvalidProtobuf, lambda: ort.InferenceSession(b"not a model")),
    (NoSuchFile, lambda: ort.InferenceSession("nope.onnx")),
]:
    try:
        mistake()
    except kind:
        print(kind.__name__)
"""


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card(a=(50, "128MiB"), b=(50, "128MiB"))
    dense = models.dense(4, 2)
    helper.set_model_props(dense, {"names": "{0: 'cat'}"})
    onnx.save(dense, shared_host.folder / "dense.onnx")
    (shared_host.folder / "strings.onnx").write_bytes(models.single("Identity", TensorProto.STRING))
    return shared_host


def test_an_unmodified_program_runs_on_its_slices(card):
    direct = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, cwd=card.folder, check=True
    )
    before = {name: card.usage(name)["busy_seconds"] for name in "ab"}
    assert card.run("exec", "a,b", "--", sys.executable, "-c", PROGRAM, cwd=card.folder).stdout == direct.stdout
    assert direct.stdout.endswith("NoSuchFile\n")
    assert all(card.usage(name)["busy_seconds"] > before[name] for name in "ab")


@pytest.mark.parametrize(("setting", "is_real"), [("1", False), ("0", True)])
def test_the_real_module_is_loaded_only_when_asked_for(card, setting, is_real):
    program = "import onnxruntime.capi; print('onnxruntime_pybind11_state.' in open('/proc/self/maps').read())"
    environment = os.environ | {"VNPU_SHIM": setting, "PYTHONPATH": os.path.dirname(onnx.__path__[0])}
    assert card.run("exec", "a", "--", sys.executable, "-c", program, env=environment).stdout == f"{is_real}\n"


def test_what_a_slice_cannot_do_is_named(card):
    said = card.run("exec", "a", "--", sys.executable, "-c", "import onnxruntime as o; o.LoraAdapter", status=1).stderr
    assert "LoraAdapter is not available on a vnpu slice. Set VNPU_SHIM=0" in said
