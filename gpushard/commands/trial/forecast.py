"""Estimate the time and the disk space of the whole job from the timings of two subsets."""

import statistics
from dataclasses import dataclass, replace

from gpushard.base import console
from gpushard.commands.trial.workspace import Computed
from gpushard.job import Plan, WorkerSpec
from gpushard.runner.scheduling import spans
from gpushard.runner.scheduling.spans import AUTO, Pace, SpanRules, Timing
from gpushard.runner.workers import worker_table

#: Spans are recommended if they would cut the job's time to less than this fraction.
_SPAN_ADVICE_FRACTION = 0.8


@dataclass(frozen=True)
class Forecast:
    """The estimates that `gpushard.trial` returns."""

    workers: int
    start_up_seconds: float  # for one start of the worker
    records_per_worker_second: float
    seconds: float  # for the whole job, without the merge
    result_bytes: int  # the size of the results in the job folder
    output_bytes: int | None  # None if there is no output file, or if the results differed
    seconds_with_spans: float | None  # set only if --shards-per-start auto would be faster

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
            with_spans = console.duration(self.seconds_with_spans)
            lines.append(f"With --shards-per-start auto it would take about {with_spans}.")
        return "\n".join(lines)


def typical_timing(computed: Computed) -> Timing:
    """Return the weight and the computing time of a typical shard of a subset."""
    times = [receipt.seconds for receipt in computed.receipts]
    # For tiles, the median ignores each worker's first tile, which may include compiling the model.
    seconds = statistics.median(times) if computed.plan.grid else statistics.fmean(times)
    return Timing(computed.weight / len(computed.receipts), seconds)


def estimate(
    plan: Plan,
    worker: WorkerSpec,
    rules: SpanRules,
    timed: tuple[Computed, Computed],
    output_ratio: float | None,
) -> Forecast:
    """Return the forecast for a whole plan.

    Args:
        plan: The plan of the whole job.
        worker: The job's worker.
        rules: The number of workers, and how many shards one start of a command may take.
        timed: Two subsets with different sizes of shard, which separates start-up from computing.
        output_ratio: The output's size divided by the results' size, or None if that is unknown.
    """
    total_weight = sum(shard.weight for shard in plan.shards)
    larger = max(timed, key=lambda computed: computed.weight)
    # The timings give sizes as weights, so this pace is in seconds per unit of weight.
    pace_by_weight = spans.fit_pace([typical_timing(computed) for computed in timed])
    seconds_per_shard = pace_by_weight.per_shard * total_weight / len(plan.shards)
    pace = Pace(pace_by_weight.start_up, seconds_per_shard)
    one_off_seconds = larger.load_seconds
    stays_loaded = worker_table.kind_of(worker).stays_loaded
    if stays_loaded and not plan.grid:
        # A loaded worker pays the extra cost of its first batch only once, not for every shard.
        one_off_seconds += pace.start_up
        pace = Pace(0.0, seconds_per_shard)

    def job_seconds(span_rules: SpanRules) -> float:
        span_rules = replace(span_rules, shards=plan.shards)
        return one_off_seconds + spans.simulate(span_rules, pace, larger.receipts[0])[0]

    seconds = job_seconds(rules)
    seconds_with_spans = None
    if not stays_loaded and not plan.grid:
        with_spans = job_seconds(replace(rules, asked=AUTO, waits_for=None))
        if 0 < with_spans < _SPAN_ADVICE_FRACTION * seconds - 1:
            seconds_with_spans = with_spans
    if plan.grid:
        seconds_per_record = pace.seconds(1)
    else:
        seconds_per_record = pace_by_weight.per_shard * larger.weight / larger.records
    result_bytes = larger.size * total_weight // larger.weight
    return Forecast(
        workers=rules.workers,
        start_up_seconds=one_off_seconds if stays_loaded else pace.start_up,
        records_per_worker_second=1 / seconds_per_record,
        seconds=seconds,
        result_bytes=result_bytes,
        output_bytes=None if output_ratio is None else round(result_bytes * output_ratio),
        seconds_with_spans=seconds_with_spans,
    )
