"""Inputs that are arrays, such as HDF5 datasets. A shard is a range of rows.

`plan` cuts them and `source` reads them, both through the module of the file's format.
"""
