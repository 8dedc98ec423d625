"""An ordinary ONNX Runtime program: the same one runs directly and on a slice. Usage: load.py MODEL

Each line of input is a JSON order: `seconds` to call for, a mean `gap` to rest between calls, or a
`manner` of misbehaving. Each is answered with a line: when the calls started and ended.
"""

import contextlib
import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime


def open_model(path: str | Path) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    (first,) = session.get_inputs()
    feed = {first.name: np.random.default_rng(0).random(first.shape, np.float32)}
    return lambda: session.run(None, feed)


def misbehaviour(manner: str, call: Callable[[], object], folder: Path) -> Callable[[], object]:
    def call_whatever_happens() -> None:
        with contextlib.suppress(Exception):
            call()

    if manner == "floods":
        return open_model(folder / "empty.onnx")
    return (lambda: open_model(folder / "vgg19.onnx")) if manner == "loads" else call_whatever_happens


def carry_out(call: Callable[[], object], seconds: float, gap: float) -> dict[str, Any]:
    call()  # The other contender has had the caches.
    starts, ends, now = [], [], time.monotonic()
    deadline = now + seconds
    while now < deadline:
        if gap:
            time.sleep(random.uniform(0.5, 1.5) * gap)
            now = time.monotonic()
        starts.append(now)
        call()
        now = time.monotonic()
        ends.append(now)
    return {"rate": len(ends) / (now - starts[0]), "starts": starts[:5000], "ends": ends[:5000]}


def main(model: str) -> None:
    random.seed(0)
    call = open_model(model)
    for order in map(json.loads, sys.stdin):
        own = misbehaviour(order["manner"], call, Path(model).parent) if "manner" in order else call
        print(json.dumps(carry_out(own, order["seconds"], order.get("gap", 0))), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
