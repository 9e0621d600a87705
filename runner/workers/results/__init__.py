"""Turn what a loaded worker returns into the shard's result file.

A Python worker's return value passes through these modules:

1. `forms` decides whether the value has a result for each record, or named columns.
2. `row_order` checks that the rows are still in the order of the records.
3. `explode` applies --explode.
4. `lines` handles results that are lines of text, and `to_arrow` converts all others. `unchanged`
   finds the columns that the worker only passed through.

`writer` then stores the results of a model or a Python worker.
"""
