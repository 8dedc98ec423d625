"""The built-in workload: an ordinary ONNX Runtime program, the same with a slice and without.

Usage: workload.py MODEL_FOLDER INPUTS_FILE MODEL PHASE SECONDS

It is copied into containers and guests, so it imports nothing of vnpu.
"""

import itertools
import json
import os
import select
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

LABEL, LOSS, NEXT = "step/label", "step/loss", "step/next/"
_LEAD_IN = 0.3  # Spends what a slice saved up while it waited.
_LONGEST_TAIL = 60
Feed = dict[str, Any]


def open_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    options.log_severity_level = 3
    provider, settings = json.loads(os.environ.get("VNPU_PROVIDER", '["CPUExecutionProvider", {}]'))
    if provider == "CUDAExecutionProvider":
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(str(path), options, providers=[(provider, settings)])
    if "VNPU_PROVIDER" in os.environ and session.get_providers()[0] != provider:
        sys.exit(f"{provider} did not load, so the baseline would be the CPU's.")
    return session


def trainer(session: Any) -> Callable[[Feed], float]:
    """Each call is a step, and gives its loss. The weights stay on the device."""
    kept = [output.name for output in session.get_outputs() if output.name != LOSS]
    classes = next(source.shape[1] for source in session.get_inputs() if source.name == LABEL)
    home = {"CUDAExecutionProvider": "cuda", "CANNExecutionProvider": "cann"}.get(session.get_providers()[0], "cpu")
    weights: Feed = {}

    def run_directly(feed: Feed) -> list[Any]:
        binding = session.io_binding()
        for name, value in feed.items():
            (binding.bind_ortvalue_input if name in weights else binding.bind_cpu_input)(name, value)
        for name in (LOSS, *kept):
            binding.bind_output(name, "cpu" if name == LOSS else home)
        session.run_with_iobinding(binding)
        loss, *updated = binding.get_outputs()
        return [loss.numpy(), *updated]

    def step(batch: Feed) -> float:
        first = next(iter(batch.values()))
        label = np.zeros((len(first), classes), np.float32)
        label[:, int(abs(first.flat[0]) * 1e4) % classes] = 1  # Arbitrary, but always the same for one sample.
        feed = batch | weights | {LABEL: label}
        loss, *updated = (
            session.run([LOSS, *kept], feed, keep=kept) if hasattr(session, "upload") else run_directly(feed)
        )
        weights.update(zip((name.removeprefix(NEXT) for name in kept), updated, strict=True))
        return float(loss)

    return step


def batches_in(path: Path, session: Any) -> list[Feed]:
    names = [source.name for source in session.get_inputs() if source.name != LABEL]
    with np.load(path) as stored:
        return [dict(zip(names, batch, strict=True)) for batch in zip(*stored.values(), strict=True)]


def _count(call: Callable[[], object], seconds: float) -> tuple[int, float]:
    """Whole calls, and the time that they really took."""
    calls, started = 0, time.monotonic()
    while (taken := time.monotonic() - started) < seconds or not calls:
        call()
        calls += 1
    return calls, taken


def _say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def main(folder: str, inputs: str, model: str, phase: str, seconds: str) -> None:
    path = Path(folder, f"{phase}.onnx")
    if not path.exists():
        _say(unsupported=f"The supplied {model} has no Gemm layer of floats for the built-in workload to train.")
        return
    session = open_session(path)
    run = trainer(session) if phase == "training" else lambda feed: session.run(None, feed)
    batches = batches_in(Path(inputs), session)
    in_turn = itertools.cycle(batches)
    _say(ready=True)
    sys.stdin.readline()
    _count(lambda: run(next(in_turn)), _LEAD_IN)
    calls, taken = _count(lambda: run(next(in_turn)), float(seconds))
    _say(samples=calls * len(next(iter(batches[0].values()))), seconds=taken)
    deadline = time.monotonic() + _LONGEST_TAIL
    while time.monotonic() < deadline and not select.select([sys.stdin], [], [], 0)[0]:
        run(next(in_turn))  # Its neighbours are still being measured.


if __name__ == "__main__":
    main(*sys.argv[1:])
