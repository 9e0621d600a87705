"""The worker kind that calls a Python function or class. Start at `python_worker`.

`python_engine` makes the calls, and `interpreter` forwards them to another interpreter. `functions`
saves a worker that was passed to the Python API as an object.
"""
