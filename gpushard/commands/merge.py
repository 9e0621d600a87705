"""`merge`: tell the merger whose results it is to join."""

from pathlib import Path

from gpushard.base import IncompleteError, console
from gpushard.commands import output_names, outputs
from gpushard.job import Generation, Job, Plan, datasets, generations, plan as plans, side_files
from gpushard.merger import merging
from gpushard.merger.options import MergeOptions
from gpushard.runner import identity
from gpushard.runner.workers import worker_table


def merge_job(job: Job, output: str, options: MergeOptions) -> None:
    if options.ffn is not None:
        from gpushard.merger.volumes import ffn

        output_names.check_pattern(output, options, each=False)
        ffn.merge(Path(options.ffn), output, options)
        return
    plan, generation = plans.load(job), generations.latest(job)
    if generation is None:
        raise IncompleteError(f"No shard is done yet. Start with `{job.command('run')}`.")
    identity.check_submitted(identity.digest_of(generation))
    origin = origin_of(job, plan, generation)
    output_names.check_pattern(output, options, each=plan.has_samples)
    if plan.has_samples:
        output_names.check_samples(
            job, plan, output, options, writes_folders=origin.writes_folders, own=()
        )
    outputs.merge_all(origin, output, options)
    if plan.has_samples:
        counted = console.count(len(datasets.of(job, plan)), "sample")
        console.info(f"Every output is up to date: {counted}.")
    for note in side_files.notes(job, generation.number):
        console.warn(note)


def origin_of(job: Job, plan: Plan, generation: Generation) -> merging.Origin:
    worker = worker_table.restore(generation.worker)
    found = worker_table.describe(worker)
    return merging.Origin(
        job,
        plan,
        generation,
        worker_table.label(worker),
        found.writes_folders,
        found.header_declared,
        found.runs_per_record,
        found.text_form,
    )
