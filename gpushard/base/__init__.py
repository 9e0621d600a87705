"""Errors, messages, files and processes."""
