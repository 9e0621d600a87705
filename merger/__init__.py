"""The merger verifies a job's results, and joins them in input order into one output.

Start at `merging`. It uses `destination` to check where the output may go, and `writer_table` to
choose the writer: `text`, `headed`, `arrays`, `parts`, or the packages `tables` and `volumes`.
`folder` merges results that are folders.
"""
