"""Inputs that are folders. A record is a file, and a shard is a range of the list of files.

`plan` makes that list with the help of `scan`, and `source` gives a shard's files to a worker.
"""
