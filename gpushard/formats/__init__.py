"""File formats: how each format is recognised, read and written.

Start at `format_table`, which lists the formats. `protocols` defines the interfaces that a format's
module can implement. Nothing in this package knows about jobs, shards or workers.
"""
