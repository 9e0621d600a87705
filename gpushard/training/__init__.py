"""The `train` command: a gang of processes that start and fail together, and the training loop.

`gang` starts and monitors the processes. They run either the user's script (`scripts`) or the
built-in trainer, which `builtin` sets up and `trainer` implements.

The built-in trainer trains a `task.Task`, of one of the kinds in `task_table`. `supervised` trains
a Keras model on the batches from `tables` and `records`, `denoising` trains a U-Net on the batches
from `patches`, and `deepsignal/` trains deepsignal's network. `steps` runs one step on all devices,
and `folder` names the files of a training.
"""
