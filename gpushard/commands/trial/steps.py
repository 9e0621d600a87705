"""A trial from end to end: time some samples, compare one whole and in parts, and forecast."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path, PurePath

from gpushard.base import Error, IncompleteError, UsageError, console, storage
from gpushard.commands import run
from gpushard.commands.options import RunRequest
from gpushard.commands.trial import forecast, heads, rows
from gpushard.commands.trial.forecast import Forecast
from gpushard.commands.trial.workspace import Computed, Workspace, stand_in
from gpushard.interfaces.source import Source
from gpushard.job import Job, Plan, WorkerSpec, datasets, plan as plans
from gpushard.job.datasets import Dataset
from gpushard.job.plan_details import TileDetails
from gpushard.job.result_details import TileResultDetails
from gpushard.merger import destination
from gpushard.models.options import ModelOptions
from gpushard.runner import span_rules
from gpushard.runner.workers import worker_table
from gpushard.splitter.dispatch import open_source

_PARTS = 4
_WHOLE_GROUPS = 12  # a sample is a multiple of it, so that it ends after a pair or a triple
_TELLING_SECONDS = 2.0  # of computing, beyond the start-up
_MOST_GROWTH = 64
_MOST_WEIGHT = 1 << 29
_MOST_RECORDS = 5_000_000
_COMPARED_BYTES = 1 << 23  # of results
_LOW_PRECISION_ROUNDING = 5e-3


@dataclass(frozen=True)
class Findings:
    sample: str  # in words
    difference: str | None
    forecast: Forecast | None = None

    def __str__(self) -> str:
        same = "The results agree, whole and in parts." * (not self.difference)
        return "\n".join(
            filter(None, (f"Sample     {self.sample}", str(self.forecast or ""), same))
        )

    def check(self) -> None:
        if self.difference:
            raise Error(f"Sharding changes the results. {self.difference}")


class _FailsInPartsError(Exception):
    """Its arguments are the sample that worked whole, and the error from its parts."""


def run_trial(request: RunRequest) -> Findings:
    request = replace(request, merging=replace(request.merging, force=bool(request.places.output)))
    request = replace(request, running=replace(request.running, rerun_changed=False))
    with stand_in(Job.at(request.places.job), with_plan=not request.places.input) as job:
        worker = run.check(job, request)
        with run.slots_for(job, request, worker) as seating:
            shortened, total = heads.shortened(job, request)
            with console.captured():
                job, plan = run.planned(job, shortened, worker)
            whole_job = plan
            if plan.has_samples:
                job = max(datasets.of(job, plan), key=partial(_weight, plan)).job
                plan = plans.load(job)
            if plan.shards[0].is_empty:
                raise UsageError("The input is empty, so there is nothing to try.")
            plan = heads.sound(plan) if total else plan
            stage = Workspace(job, request, worker, seating)
            try:
                if plan.grid:
                    timed, parts, whole = _tile_samples(stage, plan)
                else:
                    timed, parts, whole = _row_samples(stage, open_source(job, plan), worker.spec)
            except _FailsInPartsError as failure:
                return Findings(_described(failure.args[0], None), _fails_in_parts(failure.args[1]))
            difference = _difference(stage, request, worker.spec, parts, whole)
            plan = heads.widened(plan, request, total) if total else plan
            if whole_job.has_samples:
                plan = replace(plan, shards=whole_job.shards)
            rules = span_rules.of(job, plan, worker.spec, request.running.scratch, stage.workers)
            rules = replace(rules, workers=stage.workers, seconds_left=lambda: math.inf)
            share = None if difference else _output_share(stage, parts, request.places.output)
            expected = forecast.of(plan, worker.spec, rules, timed, share)
            return Findings(_described(whole, parts), difference, expected)


Samples = tuple[tuple[Computed, Computed], Computed, Computed]


def _weight(plan: Plan, sample: Dataset) -> int:
    return sum(plan.shards[at].weight for at in sample.shards)


def _row_samples(stage: Workspace, source: Source, worker: WorkerSpec) -> Samples:
    """Two samples of different sizes on all workers, and then one in parts and whole."""

    def compute(records: int, parts: int) -> Computed:
        plan = source.sample(_ends(records, parts))
        return _in_parts(stage, plan, lambda: source.sample([records]))

    asked = least = max(_PARTS, 2 * stage.workers)
    first = last = compute(asked, stage.workers)
    start_up = forecast.timing(first).seconds
    enough = max(_TELLING_SECONDS, 0 if worker_table.kind_of(worker).stays_loaded else start_up / 2)
    growth = max(4.0, min(_MOST_GROWTH, 4 * _TELLING_SECONDS / start_up))
    while growth >= 1.5 and not _is_all(source, last):
        asked = math.ceil(max(asked, last.records) * growth / _WHOLE_GROUPS) * _WHOLE_GROUPS
        last = compute(asked, stage.workers)
        gained = forecast.timing(last).seconds - start_up
        growth = 0 if gained >= enough else 1.5 * enough / max(gained, start_up / 20)
        room = _MOST_WEIGHT / max(last.weight, last.size), _MOST_RECORDS / asked
        growth = min(growth, _MOST_GROWTH, *room)
    if len(last.receipts) < stage.workers and last.records > len(last.receipts):
        last = compute(last.records, stage.workers) if _is_all(source, last) else last
    if last.weight <= first.weight:  # the input is tiny, so the other size must be smaller
        first = compute(1, 1)
    records = last.records
    if last.size > _COMPARED_BYTES:
        records = records * _COMPARED_BYTES // last.size // _WHOLE_GROUPS * _WHOLE_GROUPS
    records = asked if records == last.records and not _is_all(source, last) else records
    records = max(records, min(least, last.records))
    while len(source.sample(_ends(records, _PARTS)).shards) < 2:  # one group fills the sample
        if source.sample([2 * records]).shards == source.sample([_MOST_RECORDS]).shards:
            break
        records *= 2
    parts = compute(max(records, 2), _PARTS)
    if len(parts.receipts) < 2:
        raise UsageError("The input is a single record or group, so there is nothing to cut.")
    return (first, last), parts, _computed(stage, source.sample([max(records, 2)]))


def _tile_samples(stage: Workspace, plan: Plan) -> Samples:
    from gpushard.splitter.tiles import trial_plans

    tiles, box = trial_plans.plans(plan, small=False)
    if len(tiles.shards) == 1:
        raise UsageError("The volume is a single tile, so there is nothing to cut.")
    try:
        whole = _computed(stage, box)
    except IncompleteError:  # the box may be too large for the GPU, or for the model
        tiles, smaller = trial_plans.plans(plan, small=True)
        if smaller == box:
            raise
        whole = _computed(stage, smaller)
    try:
        parts = _computed(stage, tiles)
    except IncompleteError as error:
        raise _FailsInPartsError(whole, error) from None
    return (parts, whole), parts, whole


def _computed(stage: Workspace, plan: Plan) -> Computed:
    size, parts = sum(shard.weight for shard in plan.shards), len(plan.shards)
    console.info(f"Computing {console.size(size)} {f'in {parts} parts' if parts > 1 else 'whole'}.")
    return stage.compute(plan)


def _in_parts(stage: Workspace, plan: Plan, whole: Callable[[], Plan]) -> Computed:
    try:
        return _computed(stage, plan)
    except IncompleteError as error:
        if len(plan.shards) == 1:
            raise
        raise _FailsInPartsError(_computed(stage, whole()), error) from None


def _ends(records: int, parts: int) -> list[int]:
    """Each cut is after a prime number of records, and so through any groups of a fixed size."""

    def prime_from(least: int) -> int:
        return next(n for n in count(least) if all(n % k for k in range(2, math.isqrt(n) + 1)))

    even = [records * step // parts for step in range(1, parts)]
    cuts = even if records < 10 * parts else map(prime_from, even)
    return sorted({*(cut for cut in cuts if 0 < cut < records), records})


def _is_all(source: Source, computed: Computed) -> bool:
    """Whether the sample reaches the end of its input."""
    end = computed.plan.shards[-1]
    return end.stop == max(shard.stop for shard in source.plan.shards if shard.input == end.input)


def _difference(
    stage: Workspace, request: RunRequest, worker: WorkerSpec, parts: Computed, whole: Computed
) -> str | None:
    grid = parts.plan.grid
    name = (
        "sample.npy"
        if grid
        else "sample"
        if worker_table.describe(worker).writes_folders
        else "sample.txt"
    )
    is_exact = worker.options(ModelOptions).precision in (None, "float32")
    tolerance = rows.ROUNDING if is_exact else _LOW_PRECISION_ROUNDING

    def again() -> Path:
        return stage.merged(_computed(stage, whole.plan), name)

    one, other = stage.merged(whole, name), stage.merged(parts, name)
    if not grid:
        counts = [receipt.records_out for receipt in parts.receipts]
        if apart := rows.kept_apart(other):
            names = console.excerpt(", ".join(sorted(map(str, apart))), 200)
            console.warn(f"several parts wrote {names}, which only --join would have compared.")
        lines = rows.read(one, apart), rows.read(other, apart)
        return rows.difference(*lines, lambda: rows.read(again(), apart), counts, tolerance)
    import numpy as np

    from gpushard.commands.trial import voxels

    details = parts.receipts[0].details
    if isinstance(details, TileResultDetails) and details.scale:
        grid = grid.scaled(details.scale)
    place, labels = (grid, parts.plan.details_as(TileDetails).origin), request.merging.labels
    return voxels.difference(
        np.load(one), np.load(other), lambda: np.load(again()), place, tolerance, labels=labels
    )


def _output_share(stage: Workspace, parts: Computed, output: str | None) -> float | None:
    """The size of the output that the user asked for, over that of the results."""
    if output in (None, destination.STDOUT) or not output:
        return None
    merged = stage.merged(parts, f"asked-{PurePath(output).name}" + "/" * output.endswith("/"))
    return storage.measure(merged)[0] / max(1, parts.size)


def _described(whole: Computed, parts: Computed | None) -> str:
    cut = f"{len(parts.receipts)} parts" if parts else "parts"
    if grid := whole.plan.grid:
        corner = ", ".join(map(str, whole.plan.details_as(TileDetails).origin))
        return f"{' x '.join(map(str, grid.shape))} voxels from {corner}, whole and in {cut}"
    return f"the first {console.count(whole.records, 'record')}, whole and in {cut}"


def _fails_in_parts(error: Error) -> str:
    return (
        "The worker succeeds on the whole sample, and fails on a part of it. The likely cause: "
        f"records that belong together were cut apart, or a GPU is faulty.\n{error}"
    )
