"""`extract`: write deepsignal's features of reads, as a job on the CPU."""

from gpushard.base import ChangedError, UsageError, flags, parallel, storage_errors
from gpushard.base.flags import Keywords
from gpushard.commands import output_names
from gpushard.commands.methylation import tables
from gpushard.commands.methylation.options import ExtractPathOptions
from gpushard.commands.options import RunRequest
from gpushard.commands.run import run_job
from gpushard.job import Job, generations
from gpushard.merger import destination

#: The default job folder if the output is not one file.
_SHARED_JOB = "gpushard-extract-job"


def extract_features(keywords: Keywords) -> Job:
    """Split, extract and merge. Return the job."""
    if not keywords.get("input") or not keywords.get("output"):
        raise UsageError("Name the reads with -i, and the file for the features with -o.")
    paths = flags.build(ExtractPathOptions, keywords)
    tables.check_name("extract", paths.output)
    job = paths.job or _default_job(paths.output)
    overrides = {"extract": True, "job": job, "cpu": paths.cpu or parallel.cores()}
    try:
        with storage_errors(job):
            run_job(RunRequest.from_keywords({**keywords, **overrides}), "extract")
    except ChangedError as error:
        raise ChangedError(str(error).replace(generations.KEEP_RESULTS_ADVICE, "")) from None
    return Job.at(job)


def _default_job(output: str) -> str:
    """Return a folder that belongs to the output, as a study extracts several samples in a row."""
    if output == destination.STDOUT or output_names.has_name_placeholder(output):
        return _SHARED_JOB
    return f"{output}.job"
