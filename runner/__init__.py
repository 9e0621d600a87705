"""The runner keeps one worker busy on each GPU until every shard has a result.

Start at `run`, and then read scheduling/, which is the run's own process. workers/ is what happens
in a worker's process, and `messages` is all that passes between the two.
"""
