"""Inputs that are typed tables, such as Parquet files. A shard is a range of one file's rows.

`plan` cuts the files into shards, and `source` reads the shards. `datasets` lists the files of a
table that is a folder, and `schemas` reconciles the column types of those files.
"""
