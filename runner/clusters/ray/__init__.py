"""Run workers on a Ray cluster, for `run --ray`.

Start at `cluster`, which creates one actor for each group of GPUs. `actor` is the code that runs on
the nodes and starts the workers. `channel` connects the pool to the workers of each actor.
"""
