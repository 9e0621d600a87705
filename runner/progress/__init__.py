"""Tell the user how a run is going. Nothing in this package affects the scheduling.

Start at `monitor`, which receives the pool's events. The monitor updates the `display` during the
run, and gathers the figures for the `summary` at the end.
"""
