"""The worker kind that calls a Python function or class. Start at `python_worker`."""
