"""Inputs that are text, whether plain, compressed or piped. A shard is a range of bytes.

`plan` uses `dialect` to find the header and the delimiter, and `cuts` to find where records begin.
`reader` reads a shard back, and `source` adds the view as named columns.
"""
