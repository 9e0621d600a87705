"""What happens in a worker's process.

Start at `attempt`, the one routine that makes, checks and publishes a shard's result. `main` calls
it for each request, under the watch of `guardian`. `kinds` is the table of worker kinds: `command`
starts afresh for each shard or span, while `model` and `python` stay loaded, in `resident`. A
Python worker may be an object (`functions`) or live in another `interpreter`.
"""
