"""WebDataset tars, in which each record is a sample: the consecutive files that share a key.

`plan` cuts the tars between samples, and `source` reads the shards.
"""
