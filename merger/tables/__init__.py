"""Merge results that are tables: a loaded worker's, or a command's Parquet and array files.

Start at `writers`. `stored` reads every kind of result as Arrow tables, `survey` and `column_types`
give them one schema, and the remaining modules each write one kind of output.
"""
