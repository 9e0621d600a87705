"""Images and volumes: a shard is a tile, which is read with a halo of its neighbours' voxels.

`plan` makes the grid, `source` reads its tiles, and `samples` makes small plans for a trial.
"""
