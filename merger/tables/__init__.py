"""Merge tabular results, which come from a loaded worker or are Parquet or array files.

Start at `writers`. `stored` reads every kind of result as Arrow tables. `survey` and `column_types`
find one schema for all results. The other modules each write one kind of output, or format values.
"""
