"""Devices, claims, the worker pool, the three worker kinds, and clusters."""
