"""`train`: processes that start and fail together, and the training loop that runs in them.

`gang` starts and watches the processes, for a user's script or for `trainer`. That trains a `Task`:
`supervised` on `records`, or `denoising` on `patches`. `folder` names their files.
"""
