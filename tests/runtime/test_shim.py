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

binding.bind_input("x", "cpu", 0, 1, x.shape, x.ctypes.data)
session.run_with_iobinding(binding)
print(y, np.asarray(value), np.from_dlpack(value), value.element_type(), value.tensor_size_in_bytes())
print(session._model_path)
own, other = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.ones((4, 2), np.float32))
own.add_initializer("w", other)
own.add_free_dimension_override_by_name("n", 1)
own.add_session_config_entry("session.model_external_initializers_file_folder_path", ".")
changed = ort.InferenceSession("dense.onnx", own)
print(changed.run(None, {"x": x}), changed.get_inputs()[0].shape)
own = ort.SessionOptions()
own.add_session_config_entry("session.model_external_initializers_file_folder_path", str(pathlib.Path.cwd()))
print(ort.InferenceSession(open("external.onnx", "rb").read(), own).run(None, {"x": x}))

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
    onnx.save(dense, shared_host.folder / "external.onnx", save_as_external_data=True, size_threshold=0)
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


MEMBERS = """
import inspect, json, sys, numpy as np, onnxruntime as ort
from onnxruntime.capi import onnxruntime_inference_collection as collection
session = ort.InferenceSession("dense.onnx", providers=["CPUExecutionProvider"])
owners = [ort, session, session.io_binding(), session.get_inputs()[0], session.get_modelmeta(), ort.SessionOptions()]
owners += [ort.RunOptions(), ort.OrtValue.ortvalue_from_numpy(np.ones(1)), ort.OrtDevice.make("cpu", 0)]
if not sys.argv[1:]:
    is_api = lambda name, value: name[0] != "_" and value is not None and not inspect.ismodule(value)
    print(json.dumps([[name for name in dir(owner) if is_api(name, getattr(owner, name))] for owner in owners]))
for owner, names in zip(owners, json.loads(sys.argv[1]) if sys.argv[1:] else ()):
    for name in names:
        try:
            getattr(owner, name)
        except AttributeError as error:
            assert f"{name} is not available on a vnpu slice" in str(error), error
print(collection.InferenceSession is ort.InferenceSession, collection.OrtValue is ort.OrtValue, ort.package_name)
print(collection.get_ort_device_type("cpu"), ort.OrtDeviceVendorId.NVIDIA, ort.ExecutionMode.ORT_PARALLEL)
print(session._providers, session._provider_options, session._inputs_meta[0], session._outputs_meta[0])
"""


def test_each_public_member_of_onnx_runtime_is_there_or_refused_by_name(card):
    names, direct = subprocess.check_output([sys.executable, "-c", MEMBERS], text=True, cwd=card.folder).split("\n", 1)
    assert "run_with_iobinding" in names
    assert card.run("exec", "a", "--", sys.executable, "-c", MEMBERS, names, cwd=card.folder).stdout == direct


TOOLS = """
import importlib.util, pathlib
folder = pathlib.Path(importlib.util.find_spec("onnxruntime").submodule_search_locations[0])
print(any(folder.glob("capi/libonnxruntime.so*")))
import numpy as np, onnx, onnxruntime as ort, onnxruntime.transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
print(ort.OrtMemType.DEFAULT, ort.get_build_info())
options = ort.SessionOptions()
options.optimized_model_filepath = "optimized.onnx"
ort.InferenceSession("dense.onnx", options)
quantize_dynamic("optimized.onnx", "small.onnx")
pathlib.Path("optimized.onnx").unlink()
print(ort.InferenceSession("small.onnx").run(None, {"x": np.float32([[1, 2, 3, 4]])}))
"""


@pytest.mark.parametrize("setting", ["0", "1"])
def test_what_runs_no_model_comes_from_the_real_package(card, setting):
    direct = subprocess.check_output([sys.executable, "-c", TOOLS], text=True, cwd=card.folder)
    environment = os.environ | {"VNPU_SHIM": setting}
    assert card.run("exec", "a", "--", sys.executable, "-c", TOOLS, cwd=card.folder, env=environment).stdout == direct


def test_the_programs_own_sitecustomize_still_runs(card, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert card.run("exec", "a", "--", sys.executable, "-c", "", env=environment).stdout.endswith("mine\n")


DECODING = """
import os, sys, numpy as np, onnxruntime as ort
if "far" in sys.argv:  # As in a guest.
    from vnpu.runtime import connection
    connect = connection._connect
    connection._connect = lambda path: (channel := connect(path), setattr(channel, "is_near", False))[0]
session, seen = ort.InferenceSession("step.onnx"), np.zeros((1024, 1024), "f")
cache = ort.OrtValue.ortvalue_from_numpy(seen if "seen" in sys.argv else seen.copy())
for step in range(40):
    binding = session.io_binding()
    binding.bind_ortvalue_input("past", cache)
    binding.bind_cpu_input("new", np.float32([step]))
    binding.bind_output("score")
    binding.bind_ortvalue_output("now", cache) if "in-place" in sys.argv else binding.bind_output("now")
    session.run_with_iobinding(binding)
    score, cache = binding.get_outputs()[0], cache if "in-place" in sys.argv else binding.get_outputs()[1]
    print(score.numpy(), cache.shape(), cache.data_type(), seen[5, 5], flush=True)
    if step == 20:
        cache.numpy()[0, 0] = 1000
if os.fork():
    os.wait()
print(cache.numpy().sum())
"""


@pytest.mark.parametrize("how", [[], ["far"], ["in-place"], ["in-place", "far"], ["in-place", "seen"]], ids=" ".join)
def test_a_bound_cache_crosses_only_when_it_is_read(card, how):
    graph = "g (float[n, m] past, float[1] new) => (float score, float[n, m] now) "
    (card.folder / "step.onnx").write_bytes(
        models.parsed(graph + "{ now = Add(past, new) score = ReduceMax<keepdims = 0>(now) }")
    )
    direct = subprocess.check_output([sys.executable, "-c", DECODING, *how], text=True, cwd=card.folder)
    before = card.bytes_moved("a")
    assert card.run("exec", "a", "--", sys.executable, "-c", DECODING, *how, cwd=card.folder).stdout == direct
    # A buffer that the program can see must be kept up to date.
    assert (card.bytes_moved("a") - before < 48 << 20) == ("seen" not in how)


def test_an_option_that_is_not_followed_is_named(card):
    program = """
import onnxruntime as ort
options = ort.SessionOptions()
options.add_session_config_entry("ep.context_enable", "1")
ort.InferenceSession("dense.onnx", options)
options.add_provider("CUDAExecutionProvider", {})
"""
    said = card.run("exec", "a", "--", sys.executable, "-c", program, cwd=card.folder, status=1).stderr
    assert "does not follow these options: ep.context_enable" in said and "add_provider is not available" in said
