"""What the user is told about a run. Nothing here decides anything.

Start at `monitor`, which the pool informs. It feeds `display` as the run goes on, and gathers the
figures for `summary` at the end.
"""
