"""The runner, which keeps one worker busy on each GPU until every shard has a result.

Start at `run`. Then read scheduling/, which is the code of the run's own process, and workers/,
which is the code of a worker's process. `messages` defines everything that passes between the two.
"""
