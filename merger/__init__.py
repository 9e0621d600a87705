"""The merger verifies a job's results, and joins them in input order into one output.

Start at `merging`. It has `destination` check where the output may go, and `kinds` choose the
writer: `text`, `table`, `arrays`, `folder` or volumes/.
"""
