"""`merge`: tell the merger whose results it is to join."""

from pathlib import Path

from gpushard.base import IncompleteError
from gpushard.job import Generation, Job, Plan, generations, plan as plans
from gpushard.merger import merging
from gpushard.merger.options import MergeOptions
from gpushard.runner import identity
from gpushard.runner.workers import kinds as workers


def merge_job(job: Job, output: str, options: MergeOptions) -> None:
    if options.ffn is not None:
        from gpushard.merger.volumes import ffn

        ffn.merge(Path(options.ffn), output, options)
        return
    plan, generation = plans.load(job), generations.latest(job)
    if generation is None:
        raise IncompleteError(f"No shard is done yet. Start with `{job.command('run')}`.")
    merge_generation(job, plan, generation, output, options)


def merge_generation(
    job: Job, plan: Plan, generation: Generation, output: str, options: MergeOptions
) -> None:
    """A run names its own generation, so that it never merges another worker's results."""
    identity.check_submitted(identity.digest_of(generation))
    merging.merge(origin_of(job, plan, generation), output, options)


def origin_of(job: Job, plan: Plan, generation: Generation) -> merging.Origin:
    worker = workers.restore(generation.worker)
    found = workers.describe(worker)
    return merging.Origin(
        job, plan, generation, workers.label(worker), found.gathers, found.header_declared
    )
