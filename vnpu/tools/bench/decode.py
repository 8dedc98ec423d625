"""An ordinary program that decodes with a model of onnxruntime-genai's builder. Usage: decode.py MODEL

It takes orders as load.py does: `seconds` to decode for, the `context` to start from, and `bound` for IOBinding.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime


def step(session: Any, feed: dict[str, Any], is_bound: bool) -> list[Any]:
    if not is_bound:
        return list(session.run(None, feed))
    binding = session.io_binding()
    for name, value in feed.items():
        (binding.bind_cpu_input if isinstance(value, np.ndarray) else binding.bind_ortvalue_input)(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name)
    session.run_with_iobinding(binding)
    logits, *cache = binding.get_outputs()
    return [logits.numpy(), *cache]


def decode(session: Any, head_size: int, seconds: float, context: int, bound: bool = False) -> dict[str, float]:
    """The cache starts as zeros, since reading a prompt that long would take most of the time."""
    names = [output.name.replace("present", "past_key_values") for output in session.get_outputs()[1:]]
    heads = session.get_outputs()[1].shape[1]
    cache = [np.zeros((1, heads, context, head_size), np.float32) for _ in names]
    token, count, started = 1, -4, 0.0  # The first tokens take the cache to the card, and warm it.
    while count < 1 or time.monotonic() - started < seconds:
        started, context = started if count else time.monotonic(), context + 1
        feed = {"input_ids": np.array([[token]]), "attention_mask": np.ones((1, context), np.int64)}
        logits, *cache = step(session, feed | dict(zip(names, cache, strict=True)), bound)
        token, count = int(logits[0, -1].argmax()), count + 1
    return {"rate": count / (time.monotonic() - started)}


def main(model: str) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    head_size = json.loads(Path(model).with_name("genai_config.json").read_bytes())["model"]["decoder"]["head_size"]
    for order in map(json.loads, sys.stdin):
        print(json.dumps(decode(session, head_size, **{"context": 1} | order)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
