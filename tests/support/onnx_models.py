"""Small ONNX models, written in ONNX's text format."""

from pathlib import Path

import onnx
import onnxruntime
from onnx import numpy_helper, parser


def model(text, path="model.onnx", external=None, opset=17, **weights):
    """Save a graph, and give a function that calls it unsharded."""
    opsets = f'["": {opset}, "ai.onnx.ml": 3]'
    made = parser.parse_model(f"<ir_version: 8, opset_import: {opsets}> g {text}")
    made.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    session = onnxruntime.InferenceSession(made.SerializeToString())
    Path(path).parent.mkdir(exist_ok=True)
    apart = {"save_as_external_data": bool(external), "location": external, "size_threshold": 0}
    onnx.save(made, path, "protobuf", **apart)
    return lambda **inputs: session.run(None, inputs)
