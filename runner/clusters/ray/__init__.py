"""Workers on a Ray cluster, for `run --ray`.

Start at `cluster`, which puts an `actor` on each group of GPUs. The pool reaches the workers behind
an actor through `channel`.
"""
