"""The job folder, through which the splitter, the runner and the merger talk to each other.

`paths` names every file in it. Then read `plan` for what is to be done, `results` for what is done,
and `generations` for which worker did it. docs/job-folder.md describes the files.
"""

from gpushard.job.dependencies import Identity
from gpushard.job.generations import Generation
from gpushard.job.input_warnings import InputWarning
from gpushard.job.inputs import Input
from gpushard.job.paths import Job
from gpushard.job.plan import Plan
from gpushard.job.plan_details import Shard
from gpushard.job.result_details import ResultKind
from gpushard.job.results import Failure, Outcome, Receipt, ResultFolder
from gpushard.job.worker_spec import WorkerSpec
