"""A trial from end to end.

A trial times some subsets of the input, and computes one subset both whole and in parts. It then
compares the two outputs, and forecasts the whole job.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath

from gpushard.base import Error, UsageError, console, storage
from gpushard.commands import run
from gpushard.commands.options import RunRequest, TrialOptions
from gpushard.commands.trial import compressed_start, forecast, rounding, rows, subsets
from gpushard.commands.trial.forecast import Forecast
from gpushard.commands.trial.subsets import FailsInPartsError, Subsets
from gpushard.commands.trial.workspace import Computed, Workspace, temporary_job
from gpushard.job import Job, Plan, WorkerSpec, datasets, plan as plans
from gpushard.job.datasets import Dataset
from gpushard.job.plan_details import TileDetails
from gpushard.job.result_details import TileResultDetails
from gpushard.merger import destination
from gpushard.models.options import ModelOptions
from gpushard.runner import span_rules
from gpushard.runner.identity import IdentifiedWorker
from gpushard.runner.workers import worker_table
from gpushard.splitter.dispatch import open_source


@dataclass(frozen=True)
class Findings:
    """The outcome of a trial."""

    subset: str  # a description of what was compared
    difference: str | None  # how sharding changed the results, or None if it did not
    forecast: Forecast | None = None  # None if the worker failed on a part

    def __str__(self) -> str:
        lines = [f"Subset     {self.subset}"]
        if self.forecast:
            lines.append(str(self.forecast))
        if not self.difference:
            lines.append("The results agree, whole and in parts.")
        return "\n".join(lines)

    def raise_if_different(self) -> None:
        """Raise if sharding changed the results."""
        if self.difference:
            raise Error(f"Sharding changes the results. {self.difference}")


def run_trial(request: RunRequest, options: TrialOptions) -> Findings:
    """Run a trial in a temporary job folder. The real job folder and output are not changed."""
    request.trying.reject("trial")
    request = replace(
        request,
        # The output is never written, so an existing file of that name is no obstacle.
        merging=replace(request.merging, force=bool(request.paths.output)),
        running=replace(request.running, rerun_changed=False),
    )
    with temporary_job(Job.at(request.paths.job), with_plan=not request.paths.named) as job:
        worker = run.check_request(job, request)
        with run.slot_opener(job, request, worker) as open_slots:
            return _run_trial(job, request, worker, open_slots, _tolerance(options, worker.spec))


def _run_trial(
    job: Job,
    request: RunRequest,
    worker: IdentifiedWorker,
    open_slots: run.SlotOpener,
    tolerance: float | None,
) -> Findings:
    short_request, full_size = compressed_start.shorten(job, request)
    with console.captured():
        job, job_plan = run.ensure_plan(job, short_request, worker)
    plan = job_plan
    if job_plan.has_samples:
        job = max(datasets.list_datasets(job, job_plan), key=partial(_weight, job_plan)).job
        plan = plans.load(job)
    if plan.shards[0].is_empty:
        raise UsageError("The input is empty, so there is nothing to try.")
    if full_size:
        plan = compressed_start.without_last_shard(plan)

    workspace = Workspace(job, request, worker, open_slots)
    try:
        if plan.grid:
            computed = subsets.compute_tiles(workspace, plan)
        else:
            computed = subsets.compute_records(workspace, open_source(job, plan), worker.spec)
    except FailsInPartsError as failure:
        return Findings(
            _describe_subset(failure.whole, None),
            "The worker succeeds on the whole subset, but fails on a part of it. The likely "
            "cause: records that belong together were cut apart, or a GPU is faulty.\n"
            f"{failure.cause}",
        )
    if plan.grid:
        difference = _compare_volumes(workspace, computed, request, tolerance)
    else:
        difference = _compare_lines(workspace, computed, worker.spec, tolerance)

    # The forecast is for all of the job's shards, not just for the part that was planned here.
    if full_size:
        plan = compressed_start.scale_up(plan, request, full_size)
    if job_plan.has_samples:
        plan = replace(plan, shards=job_plan.shards)
    rules = span_rules.make_rules(
        job, plan, worker.spec, request.running.scratch, workspace.workers
    )
    rules = replace(rules, workers=workspace.workers, seconds_left=lambda: math.inf)
    output_ratio = None
    if not difference:
        output_ratio = _output_ratio(workspace, computed.in_parts, request.paths.output)
    return Findings(
        _describe_subset(computed.whole, computed.in_parts),
        difference,
        forecast.estimate(plan, worker.spec, rules, computed.timed, output_ratio),
    )


def _weight(plan: Plan, sample: Dataset) -> int:
    return sum(plan.shards[index].weight for index in sample.shards)


def _tolerance(options: TrialOptions, worker: WorkerSpec) -> float | None:
    """Return the tolerance that the flags set, or None if the results must show their precision."""
    if options.tolerance is not None:
        return options.tolerance
    if worker.options(ModelOptions).precision not in (None, "float32"):
        return rounding.LOW_PRECISION
    return None


def _recompute_whole(workspace: Workspace, computed: Subsets, output_name: str) -> Path:
    """Compute the whole subset once more, and return the path of its merged output."""
    repeat = subsets.compute(workspace, computed.whole.plan, is_reference=True)
    return workspace.merge(repeat, output_name)


def _compare_lines(
    workspace: Workspace, computed: Subsets, worker: WorkerSpec, tolerance: float | None
) -> str | None:
    """Merge the subset's two sets of results as text, and describe any difference."""
    output_name = "subset" if worker_table.describe(worker).writes_folders else "subset.txt"
    try:
        whole = workspace.merge(computed.whole, output_name)
        in_parts = workspace.merge(computed.in_parts, output_name)
    except UsageError:
        if not worker_table.kind_of(worker).stays_loaded or output_name == "subset":
            raise
        output_name = rows.TABLE_NAME
        whole = workspace.merge(computed.whole, output_name)
        in_parts = workspace.merge(computed.in_parts, output_name)
    unjoined = rows.unjoined_names(in_parts)
    if unjoined:
        names = console.excerpt(", ".join(sorted(map(str, unjoined))), 200)
        console.warn(
            f"several parts wrote {names}. Such files are compared only if --join names them."
        )
    whole_lines = rows.read_lines(whole, unjoined)
    part_lines = rows.read_lines(in_parts, unjoined)
    if tolerance is None:
        tolerance = rounding.tolerance_for(rows.differing_floats(whole_lines, part_lines))
    return rows.describe_difference(
        whole_lines,
        part_lines,
        lambda: rows.read_lines(_recompute_whole(workspace, computed, output_name), unjoined),
        [receipt.records_out for receipt in computed.in_parts.receipts],
        tolerance,
    )


def _compare_volumes(
    workspace: Workspace, computed: Subsets, request: RunRequest, tolerance: float | None
) -> str | None:
    """Merge the subset's two sets of tiles into volumes, and describe any difference."""
    import numpy as np

    from gpushard.commands.trial import voxels

    output_name = "subset.npy"
    whole = workspace.merge(computed.whole, output_name)
    in_parts = workspace.merge(computed.in_parts, output_name)
    grid = computed.in_parts.plan.grid
    assert grid is not None
    details = computed.in_parts.receipts[0].details
    if isinstance(details, TileResultDetails) and details.scale:
        grid = grid.scaled(details.scale)
    whole_voxels = np.load(whole)
    part_voxels = np.load(in_parts)
    if tolerance is None:
        tolerance = rounding.tolerance_for(voxels.differing_floats(whole_voxels, part_voxels))
    return voxels.describe_difference(
        whole_voxels,
        part_voxels,
        lambda: np.load(_recompute_whole(workspace, computed, output_name)),
        grid,
        computed.in_parts.plan.details_as(TileDetails).origin,
        tolerance,
        labels=request.merging.labels,
    )


def _output_ratio(workspace: Workspace, computed: Computed, output: str | None) -> float | None:
    """Merge a subset in the requested format, and measure the output.

    Return the size of the output divided by the size of the results.
    Return None if the request names no output file.
    """
    if not output or output == destination.STDOUT:
        return None
    output_name = f"asked-{PurePath(output).name}"
    if output.endswith("/"):
        output_name += "/"
    output_bytes, _ = storage.measure(workspace.merge(computed, output_name))
    return output_bytes / max(1, computed.size)


def _describe_subset(whole: Computed, in_parts: Computed | None) -> str:
    parts = f"{len(in_parts.receipts)} parts" if in_parts else "parts"
    if grid := whole.plan.grid:
        corner = ", ".join(map(str, whole.plan.details_as(TileDetails).origin))
        return f"{' x '.join(map(str, grid.shape))} voxels from {corner}, whole and in {parts}"
    return f"the first {console.count(whole.records, 'record')}, whole and in {parts}"
