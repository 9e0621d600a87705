"""Inputs that are text, whether plain, gzipped or piped. A shard is a range of bytes.

`plan` has `dialect` find the header and delimiter, and `cuts` find where records begin. `source`
reads a shard back.
"""
