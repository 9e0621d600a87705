"""The splitter cuts the inputs into shards, and reads a shard back for a worker.

Start at `planning`, which makes a job's plan. `kinds` is the table of input kinds: text, arrays,
folders and tiles. Each has a function that plans it, and a source that reads its shards.
"""
