"""`merge`: tell the merger whose results it is to join."""

from pathlib import Path

from gpushard.base import IncompleteError, console
from gpushard.commands import each
from gpushard.job import Generation, Job, Plan, generations, plan as plans, samples, side_files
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
    for note in side_files.notes(job, generation.number):
        console.warn(note)


def merge_generation(
    job: Job, plan: Plan, generation: Generation, output: str, options: MergeOptions
) -> None:
    """A run names its own generation, so that it never merges another worker's results."""
    identity.check_submitted(identity.digest_of(generation))
    origin = origin_of(job, plan, generation)
    if not plan.has_samples:
        merging.merge(origin, output, options)
        return
    each.check_pattern(output, options)
    each.check_outputs(job, plan, output, options, gathers=origin.gathers, own=())
    outputs = each.Outputs(origin, output, options)
    outputs.merge_rest()
    if error := outputs.error():
        raise error
    counted = console.count(len(samples.of(job, plan)), "sample")
    console.say(f"Every output is up to date: {counted}.")


def origin_of(job: Job, plan: Plan, generation: Generation) -> merging.Origin:
    worker = workers.restore(generation.worker)
    found = workers.describe(worker)
    return merging.Origin(
        job,
        plan,
        generation,
        workers.label(worker),
        found.gathers,
        found.header_declared,
        found.takes_words,
        found.text_form,
    )
