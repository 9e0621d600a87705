"""Save the loss and gradients that the real deepsignal computes for one batch, without dropout.

Run with deepsignal's Python: CHECKPOINT BATCH.npz float32|float64 OUTPUT.npz. The graph is the one
that `deepsignal train` has saved beside the checkpoint, so this script needs none of deepsignal's
code.

For float64, every type in that graph is widened. TensorFlow 1's batch norm has no float64 kernel,
so the two functions below then take the place of that operation and of its gradient.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.function import Defun

FLOAT32, FLOAT64 = tf.float32.as_datatype_enum, tf.float64.as_datatype_enum
MAP_AXES = [0, 1, 2]
EPSILON = 0.001
#: The operations that give a flow, and the suffix that names that output.
FLOW_OUTPUTS = {
    "TensorArrayV3": ":1",
    "TensorArrayGradV3": ":1",
    "TensorArrayWriteV3": "",
    "TensorArrayScatterV3": "",
}


@Defun(*[tf.float64] * 5)
def batch_norm(x, gamma, beta, moving_mean, moving_variance):
    mean, variance = tf.nn.moments(x, MAP_AXES)
    count = tf.cast(tf.size(x) // tf.size(mean), tf.float64)
    y = (x - mean) * tf.rsqrt(variance + EPSILON) * gamma + beta
    return y, mean, variance * count / (count - 1), mean, variance


@Defun(*[tf.float64] * 5)
def batch_norm_gradient(by_y, x, gamma, mean, variance):
    inverse = tf.rsqrt(variance + EPSILON)
    normal = (x - mean) * inverse
    centred = by_y - tf.reduce_mean(by_y, MAP_AXES)
    by_x = gamma * inverse * (centred - normal * tf.reduce_mean(by_y * normal, MAP_AXES))
    by_gamma = tf.reduce_sum(by_y * normal, MAP_AXES)
    return by_x, by_gamma, tf.reduce_sum(by_y, MAP_AXES), mean, variance


def widen(graph_def):
    replacements = {"FusedBatchNorm": batch_norm, "FusedBatchNormGrad": batch_norm_gradient}
    graph_def.library.function.extend(function.definition for function in replacements.values())
    for node in graph_def.node:
        if node.op in replacements:
            node.op = replacements[node.op].name
            node.attr.clear()
        for attribute in node.attr.values():
            if node.op in ("SaveV2", "RestoreV2"):
                types = attribute.list.type
                types[:] = [FLOAT64 if one == FLOAT32 else one for one in types]
            if attribute.type == FLOAT32:
                attribute.type = FLOAT64
            elif attribute.tensor.dtype == FLOAT32:
                value = tf.make_ndarray(attribute.tensor).astype(np.float64)
                attribute.tensor.CopyFrom(tf.make_tensor_proto(value))
    keep_flows_narrow(graph_def)


def keep_flows_narrow(graph_def):
    """Add casts around each TensorArray's flow, a dummy value that has to be float32."""

    def cast(tensor, name, source, target):
        node = graph_def.node.add(name=name, op="Cast", input=[tensor])
        node.attr["SrcT"].type, node.attr["DstT"].type = source, target
        return name

    nodes = list(graph_def.node)
    widened = {}
    for node in nodes:
        if node.op in FLOW_OUTPUTS:
            flow = node.name + FLOW_OUTPUTS[node.op]
            widened[flow] = cast(flow, f"{node.name}/wide", FLOAT32, FLOAT64)
    for node in nodes:
        node.input[:] = [widened.get(name, name) for name in node.input]
        if node.op.startswith("TensorArray") and node.op != "TensorArrayV3":
            last = sum(not name.startswith("^") for name in node.input) - 1
            node.input[last] = cast(node.input[last], f"{node.name}/narrow", FLOAT64, FLOAT32)


checkpoint, batch_path, precision, output = sys.argv[1:]
graph_def = tf.MetaGraphDef.FromString(Path(f"{checkpoint}.meta").read_bytes()).graph_def
if precision == "float64":
    widen(graph_def)
tf.import_graph_def(graph_def, name="")
graph = tf.get_default_graph()
batch = np.load(batch_path)
inputs = [batch["bases"], *np.moveaxis(batch["events"], 2, 0), batch["signals"], batch["label"]]
suffixes = ["", "_1", "_2", "_3", "_4", "_5"]
feed = {f"modelinput/Placeholder{suffixes[n]}:0": array for n, array in enumerate(inputs)}
learning_rate, keep_prob, is_training = (
    f"modelinput_params/Placeholder{s}:0" for s in suffixes[:3]
)
feed.update({learning_rate: 0, keep_prob: 1, is_training: True})

wanted = {"loss": graph.get_tensor_by_name("modeltrain_opts/Mean:0")}
for operation in graph.get_operations():
    if operation.type.endswith("ApplyAdam"):  # Its first input is a variable, its last a gradient.
        wanted[operation.inputs[0].op.name] = operation.inputs[-1]
    elif operation.name.endswith("update_modelembedding/UnsortedSegmentSum"):
        wanted["embedding gradients"] = operation.outputs[0]
        wanted["embedding rows"] = operation.name.replace("UnsortedSegmentSum", "Unique:0")
reader = tf.train.load_checkpoint(checkpoint)
names = [name for name in reader.get_variable_to_shape_map() if "Adam" not in name]
assignments = {name: graph.get_operation_by_name(f"{name}/Assign") for name in names}
with tf.Session() as session:
    values = {assign.inputs[1]: reader.get_tensor(name) for name, assign in assignments.items()}
    session.run(assignments, values)
    found = session.run(wanted, feed)
    found.update(session.run({name: f"{name}:0" for name in names if "moving_" in name}))
found["modelembedding"] = np.zeros((1024, 128))
found["modelembedding"][found.pop("embedding rows")] = found.pop("embedding gradients")
np.savez(output, **found)
