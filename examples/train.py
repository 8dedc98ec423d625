"""Trains a small network on a slice: `vnpu exec SLICE -- python3 examples/train.py`. It needs the `onnx` package.

One ONNX graph does a whole step: forward, backward and update. The data and the weights stay on the device,
so each step sends nothing, and brings back one number.
"""

import numpy as np
import onnx.parser

from vnpu.runtime import InferenceSession

STEP = """
<ir_version: 10, opset_import: ["" : 21]>
step (float[n, 2] x, float[n, 1] wanted, float[2, 16] w1, float[16] b1, float[16, 1] w2)
    => (float loss, float[2, 16] next_w1, float[16] next_b1, float[16, 1] next_w2)
<float one = {1}, float rate = {0.001}, int64[1] rows = {0}>
{
    summed = Gemm(x, w1, b1)
    hidden = Tanh(summed)
    guess = MatMul(hidden, w2)
    error = Sub(guess, wanted)
    squared = Mul(error, error)
    loss = ReduceMean<keepdims = 0>(squared)

    push = Mul(error, rate)
    w2_change = Gemm<transA = 1>(hidden, push)
    hidden_push = Gemm<transB = 1>(push, w2)
    hidden_squared = Mul(hidden, hidden)
    slope = Sub(one, hidden_squared)
    summed_push = Mul(hidden_push, slope)
    w1_change = Gemm<transA = 1>(x, summed_push)
    b1_change = ReduceSum<keepdims = 0>(summed_push, rows)

    next_w1 = Sub(w1, w1_change)
    next_b1 = Sub(b1, b1_change)
    next_w2 = Sub(w2, w2_change)
}
"""


def main() -> None:
    random = np.random.default_rng(0)
    session = InferenceSession(onnx.parser.parse_model(STEP).SerializeToString())
    x = random.uniform(-1, 1, (128, 2)).astype(np.float32)
    data = {"x": session.upload(x), "wanted": session.upload(4 * x[:, :1] * x[:, 1:])}
    shapes = {"w1": (2, 16), "b1": (16,), "w2": (16, 1)}
    weights = {name: session.upload(random.normal(0, 0.7, shape).astype(np.float32)) for name, shape in shapes.items()}
    for step in range(2001):
        loss, *updated = session.run(None, data | weights, keep=[f"next_{name}" for name in weights])
        weights = dict(zip(weights, updated, strict=True))
        if step % 400 == 0:
            print(f"step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
