"""`trial`: compute a sample whole and in parts, and say whether sharding changes the answer.

Start at `steps`. `stage` computes the samples in a temporary job folder. `rows` and `voxels`
compare the outputs, and `forecast` turns the timings into those of the whole job.
"""
