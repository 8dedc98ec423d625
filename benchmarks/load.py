"""Runs a model for a while on each line of input, and prints the calls per second.

Usage: load.py direct|slice MODEL SECONDS
"""

import sys
import time
from typing import Any

import numpy as np


def open_session(where: str, model: str) -> Any:
    if where == "slice":
        from vnpu.runtime import InferenceSession

        return InferenceSession(model)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


session, seconds = open_session(sys.argv[1], sys.argv[2]), float(sys.argv[3])
(first,) = session.get_inputs()
feed = {first.name: np.random.default_rng(0).random(first.shape, np.float32)}
for _ in sys.stdin:
    session.run(None, feed)  # The other contender has had the caches.
    calls, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        session.run(None, feed)
        calls += 1
    print(calls / (time.perf_counter() - started), flush=True)
