"""The built-in workers for --model. Only a worker's process ever imports a runtime.

Start at `model_table`, which lists the kinds of model. `keras`, `saved_model`, `onnx` and
`torch_export` each load a model as a function from arrays to arrays. `rows` then feeds that
function with batches of records, or `tiles` feeds it with tiles. care/ and deepsignal/ implement
particular published models, each with its own engine.
"""
