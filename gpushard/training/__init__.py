"""The `train` command: a gang of processes that start and fail together, and the training loop.

`gang` starts and monitors the processes. They run either the user's script (`scripts`) or the
built-in trainer, which `builtin` sets up and `trainer` implements.

The built-in trainer trains a `task.Task`. `supervised` trains a Keras model on the batches from
`tables` and `records`, and `denoising` trains a U-Net on the batches from `patches`. `steps` runs
one step on all devices, and `folder` names the files of a training.
"""
