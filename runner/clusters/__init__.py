"""Run one job on many hosts, which share nothing but the job folder.

`slurm_scripts` writes the batch scripts of `submit`, and `slurm` queues them. ray/ puts the workers
of one run on a Ray cluster. A run learns which array task it is from `runner.batch_systems`.
"""
