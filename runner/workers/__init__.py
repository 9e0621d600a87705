"""The code that runs in a worker's process.

Start at `attempt`, the one routine that computes, checks and publishes a shard's result. `main`
calls that routine for each request, and `guardian` cleans up when the process ends.

`worker_table` lists the kinds of worker. A `command` is started again for each shard or span. A
model (`model_worker`) or a `python` worker is loaded once, and `loaded_worker` then calls it with
batches.
"""
