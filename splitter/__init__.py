"""Inputs to a plan, and a shard back to records: one module per input kind."""
