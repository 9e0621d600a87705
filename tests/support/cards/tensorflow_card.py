"""A simulated card for TensorFlow, in the test's own process.

The CPU does the computing. But PyPI's TensorFlow is built for CUDA, so its table of kernels shows
whether each traced operation could run on a GPU.
"""

from functools import cache
from types import SimpleNamespace

from gpushard.models.runtimes.tensorflow import tf


class Card:
    def __init__(self):
        self.functions = []

    @property
    def graphs(self):
        traces = (function._list_all_concrete_functions() for function in self.functions)
        return [trace.graph for function_traces in traces for trace in function_traces]

    def operations_without_a_kernel(self):
        assert self.graphs
        operations = (operation for graph in self.graphs for operation in graph.get_operations())
        return {operation.type for operation in operations if not has_gpu_kernel(operation)}


def install(monkeypatch):
    card = Card()
    make_function = tf.function

    def recording(*arguments, **options):
        card.functions.append(make_function(*arguments, **options))
        return card.functions[-1]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _kind: ["GPU:0"])
    monkeypatch.setattr(tf, "function", recording)
    return card


def has_gpu_kernel(operation):
    def allows(constraint):
        attribute = operation.node_def.attr[constraint.name]
        used_types = set(attribute.list.type or [attribute.type])
        return used_types <= set(constraint.allowed_values.list.type)

    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(allows, kernel.constraint))
        for kernel in _kernels_of(operation.type)
    )


@cache
def _kernels_of(operation_type):
    from tensorflow.python.framework import kernels

    return kernels.get_registered_kernels_for_op(operation_type).kernel


def cudnn_lstm(*, input, input_h, input_c, params, is_training):
    """Stand in for `tf.raw_ops.CudnnRNN`, with the layout of weights that Keras gives it."""
    assert not is_training
    features = input.shape[2]
    units = input_h.shape[2]
    sizes = [4 * units * features, 4 * units * units, 4 * units, 4 * units]
    kernel, recurrent, first_bias, second_bias = tf.split(params, sizes)
    kernel = tf.reshape(kernel, [4 * units, features])
    recurrent = tf.reshape(recurrent, [4 * units, units])
    hidden = input_h[0]
    cell = input_c[0]
    outputs = []
    for step in tf.unstack(input):
        gates = step @ tf.transpose(kernel) + hidden @ tf.transpose(recurrent)
        entry, forget, candidate, output = tf.split(gates + first_bias + second_bias, 4, axis=1)
        cell = tf.sigmoid(forget) * cell + tf.sigmoid(entry) * tf.tanh(candidate)
        hidden = tf.sigmoid(output) * tf.tanh(cell)
        outputs.append(hidden)
    return SimpleNamespace(output=tf.stack(outputs))
