"""The built-in workers for --model. Only a worker's process imports a runtime.

Start at `kinds`, the table of models. `keras`, `saved_model`, `onnx` and `torch_export` each load a
model as a function from arrays to arrays, which `rows` or `tiles` then feeds. deepsignal/ is a
model of its own.
"""
