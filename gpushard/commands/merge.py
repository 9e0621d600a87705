"""`merge`: find the job's current results, and have the merger join them."""

from pathlib import Path

from gpushard.base import IncompleteError, console, flags, storage
from gpushard.commands import limited, output_names, outputs
from gpushard.commands.options import PathOptions
from gpushard.job import Generation, Job, Plan, datasets, generations, plan as plans, side_files
from gpushard.merger import merging
from gpushard.merger.options import MergeOptions
from gpushard.runner import identity
from gpushard.runner.progress.recorder import Recorder
from gpushard.runner.workers import worker_table
from gpushard.splitter.datasets import splitting


def merge_job(job: Job, output: str, options: MergeOptions) -> None:
    """Merge each of the job's datasets into its output. With --ffn, merge that folder instead."""
    if options.ffn is not None:
        from gpushard.merger.volumes import ffn

        output_names.check_pattern(output, options, each=False)
        ffn.merge(Path(options.ffn), output, options)
        return
    plan = plans.load(job)
    output = limited.output_for(plan, output)
    generation = generations.latest(job)
    if generation is None:
        raise IncompleteError(f"No shard is done yet. Start with `{job.command('run')}`.")
    identity.check_submitted(identity.generation_digest(generation))
    origin = origin_of(job, plan, generation)
    output_names.check_pattern(output, options, each=plan.has_samples)
    if plan.has_samples:
        output_names.check_sample_outputs(
            job, plan, output, options, writes_folders=origin.writes_folders, worker_files=()
        )
    paths = PathOptions(output=output, job=str(job.root))
    recorder = Recorder(["merge", *flags.to_arguments(paths, options, include_applied=True)])
    recorder.note(output=output, result_folder=generation.folder, plan_version=job.plan_version)
    with recorder.saving(job):
        outputs.merge_all(origin, output, options)
    notes = [splitting.describe_edited_rows(job, plan)]
    if plan.options.get("from_sheet") or storage.exists(job.patterns):
        notes.append(splitting.describe_new_files(job, plan))
    if plan.has_samples and not any(notes):
        samples = console.count(len(datasets.list_datasets(job, plan)), "sample")
        console.info(f"Every output is up to date: {samples}.")
    for note in filter(None, [*notes, *side_files.notes(job, generation.number)]):
        console.warn(note)


def origin_of(job: Job, plan: Plan, generation: Generation) -> merging.ResultOrigin:
    """Describe a generation's results for the merger, which cannot look up workers itself."""
    worker = worker_table.restore(generation.worker)
    description = worker_table.describe(worker)
    return merging.ResultOrigin(
        job,
        plan,
        generation,
        worker_table.label(worker),
        description.writes_folders,
        description.header_declared,
        description.runs_per_record,
        description.text_form,
        description.advice_if_empty,
    )
