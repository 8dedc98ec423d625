"""ONNX's own backend node tests. Whatever passes on ONNX Runtime directly must pass on a slice."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from vnpu.runtime import shim

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


def as_fed(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def failure_of(case, open_session):
    try:
        session = open_session(case.model.SerializeToString())
        for inputs, expected in case.data_sets:
            feed = {arg.name: as_fed(value) for arg, value in zip(case.model.graph.input, inputs, strict=False)}
            Runner.assert_similar_outputs(list(map(as_fed, expected)), session.run(None, feed), case.rtol, case.atol)
    except Exception as error:
        return repr(error)[:300]
    return None


def test_every_node_test_that_passes_directly_passes_on_a_slice(host):
    host.card(a=(100, "1GiB"))
    onnxruntime.set_default_logger_severity(4)
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    passing = [case for case in cases if failure_of(case, onnxruntime.InferenceSession) is None]
    failures = {
        case.name: failure
        for case in passing
        if (failure := failure_of(case, lambda model: shim.InferenceSession(model, slice=str(host.socket("a")))))
    }
    print(f"Of {len(cases)} node tests, {len(passing)} pass directly, and {len(passing) - len(failures)} on a slice.")
    assert len(passing) > 1000
    assert failures == {}
    assert host.usage("a")["worker_failures"] == 0
