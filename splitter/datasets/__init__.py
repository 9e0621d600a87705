"""A whole job's plan: that of its one dataset, or with --each a list of its samples' plans.

`splitting` is the way in. `finding` names the samples, `plan` gives each a plan of its own, and
`source` leads a worker from a shard to its dataset.
"""
