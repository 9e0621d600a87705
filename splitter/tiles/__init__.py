"""Inputs that are images or volumes. A shard is one tile, read with a halo of neighbouring voxels.

`plan` makes the grid of tiles, `source` reads the tiles, and `trial_plans` makes the small plans
that a trial computes.
"""
