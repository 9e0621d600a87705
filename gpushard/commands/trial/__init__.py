"""`trial`: compute a subset of the input whole and in parts, to see if sharding changes results.

Start at `steps`. `subsets` chooses what to compute, and `workspace` computes it in a temporary job
folder. `rows` and `voxels` compare the outputs. `forecast` scales the timings up to the whole job.
"""
