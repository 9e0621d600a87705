"""Bring batches to a loaded worker: read ahead, and set bad records aside."""
