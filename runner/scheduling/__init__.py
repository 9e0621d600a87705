"""Decide which worker gets which shard, and what happens after a failure.

The records themselves never pass through this package.

Read `slots` first: a slot is a place for one worker on one device. Then read `pool`, the loop that
keeps the slots busy. The pool relies on these modules:

- `claims` finds a shard that no other run is working on.
- `spans` decides how many consecutive shards a command takes in one start.
- `retries` decides whether a failure is the fault of the shard, the device or the worker.
- `stalls` decides how long a worker may be silent.
- `batch_limits` lowers the batch size when memory runs out.
- `channel` starts a worker and carries its messages.
- `observer` is the interface through which the pool reports what happens.

The scheduler needs to know little about the rest of gpushard:

- A worker receives a `Setup`, and then a `Request` for each shard. The worker replies `Ready` once
  it has loaded, `Progress` and `BatchSize` from time to time, and `Done` or `Failed` for each
  shard. The channel adds `Exited` when the worker ends, or `Lost` when the worker's node is gone.
- A shard is done once its receipt is in the result folder, no matter which run wrote it.
- A claim is a lease on a shard, that is, a file that its holder keeps renewing.
- `runner.causes` turns an exit status or the end of a log into a message.
"""
