"""Inputs that are typed tables, such as Parquet files. A shard is a range of one file's rows.

`plan` cuts them, after `datasets` has listed the files of a dataset's folder. `source` reads them.
"""
