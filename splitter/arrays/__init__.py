"""Inputs that are arrays, such as HDF5 datasets. A shard is a range of rows.

`plan` cuts the arrays into shards, and `reader` reads the shards. Both work through the module for
the file's format. `source` adds the view as named columns, which `columns` implements.
"""
