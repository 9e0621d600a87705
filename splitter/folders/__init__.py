"""Inputs that are folders. A record is a file, and a shard is a stretch of the list of files.

`plan` has `scan` make that list, and `source` gives a shard's files to a worker.
"""
