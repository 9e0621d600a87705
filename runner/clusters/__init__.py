"""Running one job on many hosts. The hosts share only the job folder.

`environment` tells a run which array task it is. `slurm_scripts` and `slurm` write and queue the
jobs of `submit`. ray/ puts one run's workers on a Ray cluster.
"""
