"""deepsignal's network on TensorFlow 2: from its checkpoints and features to its calls.

Start at `caller`. It takes batches from `feeds`, and gives them to `network`, whose weights
`weights` has read from the checkpoint.
"""
