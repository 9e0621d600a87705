"""Helpers that feed batches to a loaded worker: read ahead, and isolate bad records."""
