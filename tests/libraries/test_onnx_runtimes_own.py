"""ONNX Runtime's own tests of its Python API, from Debian's source package.

Debian leaves their models out. Three come with the wheel, and the simple ones are written anew here.
"""

import hashlib
import re
import shutil
import tarfile
import urllib.request

import onnx
import onnx.parser
import onnxruntime.datasets
import pytest

from vnpu.linux.machine import find_layout
from vnpu.tools.images import mirror

pytestmark = pytest.mark.libraries

SOURCE = "pool/main/o/onnxruntime/onnxruntime_1.21.0+dfsg.orig.tar.xz"
SHA256 = "32df1f82bd6b07b18372c0f387133214905cbde7a586b3ad83f0ed0075f80273"
SUITES = [f"onnxruntime_test_python{part}.py" for part in ("", "_iobinding", "_backend", "_nested_control_flow_op")]
MODELS = {
    "identity_string": 'g (string[2, 2] "input:0") => (string[2, 2] "output:0") { "output:0" = Identity("input:0") }',
    "logicaland": 'g (bool[2, 2] "input1:0", bool[2, 2] "input:0") => (bool[2, 2] "output:0") '
    '{ "output:0" = And("input1:0", "input:0") }',
    "matmul_1": "g (float[3, 2] X) => (float[3, 1] Y) <float[2, 1] W = {1, 2}> { Y = MatMul(X, W) }",
    "matmul_2": "g (float[None, 2] X) => (float[None, 1] Y) <float[2, 1] W = {1, 2}> { Y = MatMul(X, W) }",
    "abs_free_dimensions": "g (float[Dim1, Dim2, 5] x) => (float[Dim1, Dim2, 5] y) { y = Abs(x) }",
    "sequence_length": "g (seq(float[2, 3]) X) => (int64 Y) { Y = SequenceLength(X) }",
}
# onnx has dropped a table that one suite imports, and its newest opset is ahead of ONNX Runtime's.
CONFTEST = """
import sys, types, onnx
onnx.defs.onnx_opset_version = lambda: 21
kinds = {n: types.SimpleNamespace(np_dtype=onnx.helper.tensor_dtype_to_np_dtype(n)) for n in range(1, 23)}
sys.modules["onnx.mapping"] = types.SimpleNamespace(TENSOR_TYPE_MAP=kinds)
"""
# What passes only directly, and why. docs/runtime.md has the count.
KNOWN = {
    "test_adater_export_read": "LoRA is refused",
    "test_bind_onnx_types_supported_by_numpy": "it reaches for the compiled session",
    "test_ort_value": "it reaches for the compiled session",
    "test_profiler_get_start_time_ns": "a slice writes no profile",
    "test_profiler_with_session_options": "a slice writes no profile",
    "test_sparse_tensor_coo_format": "sparse tensors are refused",
    "test_sparse_tensor_csr_format": "sparse tensors are refused",
}


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    archive, folder = find_layout().cache / SOURCE.rpartition("/")[2], tmp_path_factory.mktemp("suite")
    if not archive.exists() or hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
        urllib.request.urlretrieve(f"{mirror()[0].rstrip('/')}/{SOURCE}", archive)
    assert hashlib.sha256(archive.read_bytes()).hexdigest() == SHA256
    with tarfile.open(archive, "r|xz") as source:
        for member in source:
            if member.isfile() and (name := re.fullmatch(r"[^/]+/onnxruntime/test/python/(\w+\.py)", member.name)):
                (folder / name[1]).write_bytes(source.extractfile(member).read())
    (folder / "conftest.py").write_text(CONFTEST)
    for name in ("mul_1", "sigmoid", "logreg_iris"):
        shutil.copy(onnxruntime.datasets.get_example(f"{name}.onnx"), folder)
    for name, graph in MODELS.items():
        onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}'), folder / f"{name}.onnx")
    return folder


def named(outcome, report):
    """Each one's place and name, since two suites have a test of the same name."""
    return set(re.findall(rf"^{outcome} (\S+)::(\w+)", report, re.MULTILINE))


def test_what_passes_directly_passes_on_a_slice(suite, both_ways):
    printed = both_ways("-m", "pytest", "-q", "-rA", "--tb=short", *SUITES, folder=suite, status=None)
    direct, on_slice = (named("PASSED", text) - named("SUBFAILED.*", text) for text in printed)
    assert sorted(name for _, name in direct - on_slice) == sorted(KNOWN), printed[1]
    assert len(direct) == 60
