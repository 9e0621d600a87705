"""From the timings of samples to the time and the disk space of the whole job."""

import statistics
from dataclasses import dataclass, replace

from gpushard.base import console
from gpushard.commands.trial.workspace import Computed
from gpushard.job import Plan, WorkerSpec
from gpushard.runner.scheduling import spans
from gpushard.runner.scheduling.spans import AUTO, Pace, SpanRules, Timing
from gpushard.runner.workers import worker_table

_WORTH_ADVICE = 0.8  # of the time, with spans


@dataclass(frozen=True)
class Forecast:
    """docs/commands.md describes the fields, which the Python API returns."""

    workers: int
    start_up_seconds: float
    records_per_worker_second: float
    seconds: float
    result_bytes: int
    output_bytes: int | None
    seconds_with_spans: float | None  # if --shards-per-start auto is not in force, and would help

    def __str__(self) -> str:
        disk = f"{console.size(self.result_bytes)} for the results"
        if self.output_bytes is not None:
            disk += f", and {console.size(self.output_bytes)} for the output"
        lines = [
            f"Start-up   {console.duration(self.start_up_seconds)}",
            f"Rate       {console.rate(self.records_per_worker_second)} records/s for each worker",
            f"Whole job  about {console.duration(self.seconds)} on "
            f"{console.count(self.workers, 'worker')}, and then the merge",
            f"Disk       about {disk}",
        ]
        if self.seconds_with_spans is not None:
            quicker = console.duration(self.seconds_with_spans)
            lines.append(f"With --shards-per-start auto it would take about {quicker}.")
        return "\n".join(lines)


def timing(computed: Computed) -> Timing:
    """Of a usual shard of the sample. Its size is a weight."""
    if computed.plan.grid:  # the first tile of each worker may pay for compiling the model
        seconds = statistics.median(receipt.seconds for receipt in computed.receipts)
    else:
        seconds = statistics.fmean(receipt.seconds for receipt in computed.receipts)
    return Timing(computed.weight / len(computed.receipts), seconds)


def of(
    plan: Plan,
    worker: WorkerSpec,
    rules: SpanRules,
    timed: tuple[Computed, Computed],
    output_share: float | None,
) -> Forecast:
    """`timed` has two samples whose shards differ in size. The output is that share of results."""
    total, large = sum(shard.weight for shard in plan.shards), max(timed, key=lambda c: c.weight)
    fitted = spans.pace_of([timing(computed) for computed in timed])
    pace = Pace(fitted.start_up, fitted.per_shard * total / len(plan.shards))
    once = load = large.load_seconds
    stays_loaded = worker_table.kind_of(worker).stays_loaded
    if stays_loaded and not plan.grid:  # what the first batch costs more is paid only once
        once, pace = load + pace.start_up, pace._replace(start_up=0.0)
    rules = replace(rules, shards=plan.shards)
    seconds = once + spans.simulate(rules, pace, large.receipts[0])[0]
    spanned = None
    if not (stays_loaded or plan.grid):
        spanned = once + spans.simulate(_with_spans(rules), pace, large.receipts[0])[0]
    results = large.size * total // large.weight
    per_record = fitted.per_shard * large.weight / large.records
    return Forecast(
        rules.workers,
        once if stays_loaded else pace.start_up,
        1 / (pace.seconds(1) if plan.grid else per_record),
        seconds,
        results,
        None if output_share is None else round(results * output_share),
        spanned if spanned and spanned < _WORTH_ADVICE * seconds - 1 else None,
    )


def _with_spans(rules: SpanRules) -> SpanRules:
    return replace(rules, asked=AUTO, waits_for=None)
