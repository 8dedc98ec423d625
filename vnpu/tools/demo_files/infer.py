"""The demo's workload: runs the model on one input, on whatever slice it finds."""

import json
import sys

import numpy as np

from vnpu.runtime import InferenceSession

session = InferenceSession("/job/model.onnx")
(scores,) = session.run(None, {"image": np.load(f"/job/{sys.argv[1]}.npy")})
print(json.dumps(scores.tolist()))
