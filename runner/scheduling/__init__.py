"""Which worker gets which shard, and what follows when one fails. No data pass through here.

Read `slots` first: a seat is a place for one worker on one device. `pool` is the loop that fills
the seats. It asks `claims` for a shard that no other run has, `spans` how many more a command
should take with it, `retries` whom to blame for a failure, `stalls` how long to wait, and
`batch_limits` what to do when memory runs out. `channel` starts a worker and carries its messages.

Little is needed from outside. A worker gets a `Setup` and then a `Request` for each shard. It
replies `Ready` once it has loaded, `Progress` and `BatchSize` now and then, and `Done` or `Failed`
for each shard. The channel adds `Exited` when the worker ends, or `Lost` when its node does. A
shard is done once its receipt is in the result folder, whoever put it there. A claim is a lease on
a shard: a file that its holder renews. `causes` puts an exit status or a log's end into words.
"""
