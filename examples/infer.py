"""An ordinary ONNX Runtime program, with nothing of vnpu in it: `vnpu exec SLICE -- python3 examples/infer.py`.

It needs the `onnx` package, to make its model.
"""

import numpy as np
import onnx.parser
import onnxruntime

MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
square (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }
"""

session = onnxruntime.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())
(y,) = session.run(None, {"x": np.array([[1, 2], [3, 4]], np.float32)})
print(y.tolist())
