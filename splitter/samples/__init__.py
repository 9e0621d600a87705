"""--each: many datasets in one job.

`finding` names them, `plan` gives each a plan of its own, and `source` leads a worker to it.
"""
