"""From what a loaded worker returns to the shard's result file.

Start at `to_arrow`, which converts a Python worker's return value. `forms` first tells what form
that value has, `explode` applies --explode, `row_order` checks a DataFrame's index, and `unchanged`
finds the columns that came back as they were given. `writer` stores the results.
"""
