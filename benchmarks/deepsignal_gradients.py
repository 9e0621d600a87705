"""Save the loss and gradients that the real deepsignal computes for one batch, without dropout.

Run with deepsignal's Python: GRAPH.meta CHECKPOINT BATCH.npz OUTPUT.npz. The graph is one that
`deepsignal train` has saved, so this script needs none of deepsignal's code.
"""

import sys

import numpy as np
import tensorflow as tf
import tensorflow.contrib.rnn  # This registers the operations of its LSTM.

graph_path, checkpoint, batch_path, output = sys.argv[1:]
saver = tf.train.import_meta_graph(graph_path)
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
with tf.Session() as session:
    saver.restore(session, checkpoint)
    found = session.run(wanted, feed)
    averages = {one.op.name: one for one in tf.global_variables() if "moving_" in one.op.name}
    found.update(session.run(averages))
found["modelembedding"] = np.zeros((1024, 128), np.float32)
found["modelembedding"][found.pop("embedding rows")] = found.pop("embedding gradients")
np.savez(output, **found)
