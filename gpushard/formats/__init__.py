"""File formats: how each is recognised, read and written.

Start at `kinds`, the table of formats. `abilities` says what a format's module can offer. Nothing
here knows about jobs, shards or workers.
"""
