"""The splitter cuts the inputs into shards, and reads a shard back for a worker.

Start at `planning`, which makes a dataset's plan. `input_table` lists the input kinds: text,
arrays, folders, WebDataset tars, tiles, typed tables and packed records. Each kind has a function
that makes the plan, and a source class that reads the shards.
"""
