"""The messages of a merge: what was written, what is missing or damaged, and any caveats."""

import os
from collections.abc import Mapping, Sequence

from gpushard.base import console
from gpushard.base.errors import ChangedError, DamagedError, Error
from gpushard.job import (
    Generation,
    Job,
    Plan,
    ResultKind,
    baselines,
    generations,
    input_warnings,
    inputs,
    skipped,
)
from gpushard.merger.results import Result

_MAX_SHARDS_SHOWN = 10


def report_written(plan: Plan, results: Sequence[Result], output: str, size: int) -> None:
    """Tell the user that an output of `size` bytes has been written."""
    record_count = sum(result.receipt.records_out for result in results)
    # If the output has bytes but no records, then the results are of a kind that is not counted.
    is_counted = not plan.grid and (record_count > 0 or size == 0)
    records = f"{console.count(record_count, 'result')}, " if is_counted else ""
    shards = console.count(sum(result.receipt.shards for result in results), "shard")
    console.info(f"Wrote {output}: {records}{console.size(size)}, from {shards}.")


def describe_gaps(job: Job, plan: Plan, missing: list[int]) -> str:
    """Return a message that says which parts of the input have no results."""
    shown = missing[:_MAX_SHARDS_SHOWN]
    if job.sample:  # A sample's shard numbers are shown nowhere else, so leave them out.
        places = ", ".join(map(plan.place, shown))
        return f"The sample lacks {len(missing):,} of its {len(plan.shards):,} shards: {places}."
    places = "".join(f"\n  shard {shard}: {plan.place(shard)}" for shard in shown)
    return (
        f"Missing from the job's {len(plan.shards):,} shards: {console.shards(missing)}.{places}\n"
        f"`{job.command('run')}` computes what is missing, and "
        f"`{job.command('status')}` shows why it is missing."
    )


def damage_error(job: Job, problems: Mapping[range, str]) -> DamagedError:
    """Return the error that lists the damaged spans, each with its problem."""
    spans = sorted(problems, key=lambda span: span.start)
    damaged = console.shards(shard for span in spans for shard in span)
    lines = [f"Nothing was merged, because of damage to {damaged}:"]
    lines += [f"  {console.shards(span)}: {problems[span]}" for span in spans[:_MAX_SHARDS_SHOWN]]
    lines.append(f"`{job.command('run')}` computes only the damaged shards again.")
    return DamagedError("\n".join(lines))


def report_caveats(
    job: Job, plan: Plan, generation: Generation, results: Sequence[Result], advice_if_empty: str
) -> None:
    """Report the output's caveats, such as skipped records or results from an earlier worker."""
    receipts = [result.receipt for result in results]
    if note := generations.kept_results_note(generation, receipts):
        console.warn(note)
    if not job.sample:
        for note in baselines.notes(job, generation.number):
            console.notice(f"Note that {note}")
    for note in input_warnings.notes(receipts):
        console.warn(f"in the input, {note}")
    if any(receipt.kind == ResultKind.CELLS for receipt in receipts):
        console.notice(
            "An earlier release of gpushard stored these tuples and lists without their nesting. "
            "To keep the nesting, run again with --restart."
        )
    input_warnings.warn_about_results(receipts)
    input_warnings.warn_if_empty(receipts, advice_if_empty)
    skipped.report(job, receipts)
    if blank_lines := sum(receipt.blank_lines for receipt in receipts):
        console.notice(f"The input's {console.count(blank_lines, 'blank line')} had no results.")
    _warn_if_input_changed(job, plan)


def _warn_if_input_changed(job: Job, plan: Plan) -> None:
    """Warn about the first input that has changed, unless that input has been deleted."""
    try:
        inputs.check_remote(plan.inputs, allow_missing=True)
    except ChangedError as error:
        console.warn(f"these results are those of an earlier version. {error}")
    except Error:
        pass  # A merge does not need the input's storage.
    for entry in plan.inputs:
        if entry.url:
            continue
        try:
            inputs.check_untouched(job, entry)
        except ChangedError:
            if os.path.exists(entry.path):
                console.warn(f"{entry.path} has been modified since these results were computed.")
            return
