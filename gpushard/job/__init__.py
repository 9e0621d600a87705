"""The job folder, through which the splitter, the runner and the merger communicate.

Start at `paths`, which names every file in the folder. Then read `plan` for the work to be done,
`results` for the work that is finished, and `generations` for which worker made the results.
docs/job-folder.md describes the files.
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
