"""Plan a whole job, which is either one dataset or, with --each, a list of samples.

Start at `splitting`. `finding` finds and names the samples, `plan` makes a plan for each sample,
and `source` maps a shard of the job to the source of the shard's dataset.
"""
