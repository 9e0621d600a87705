"""The summary at the end of a run: how each device spent its time, and what failed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from textwrap import indent

from gpushard.base import console
from gpushard.job import Failure, Job, Plan
from gpushard.models.runtimes import faults
from gpushard.runner import causes
from gpushard.runner.progress import advice
from gpushard.runner.progress.usage import Usage

#: The most causes of failure that a summary describes.
_CAUSES_SHOWN = 5


def describe_devices(
    usages: Mapping[str, Usage],
    *,
    stays_loaded: bool,
    could_prepare: bool = False,
    start_up: float | None = None,
) -> str:
    """Return a table with a row for each device, followed by any advice on speed.

    Args:
        usages: The totals of each device, by name.
        stays_loaded: Whether the worker loads only once, rather than once for each shard.
        could_prepare: Whether the worker is Python code that has no preparer yet.
        start_up: A command's start-up time in seconds, if it has been measured.
    """
    notes = []
    if start_up is not None:
        for usage in usages.values():
            usage.account_for_start_up(start_up)
        shards = console.count(sum(usage.shards for usage in usages.values()), "shard")
        starts = console.count(sum(usage.attempts for usage in usages.values()), "start")
        notes.append(f"The command starts in {console.duration(start_up)}; {shards} took {starts}.")
    if suggestion := advice.suggest(usages, stays_loaded=stays_loaded, could_prepare=could_prepare):
        notes.append(suggestion)

    has_gpu_load = any(usage.utilisation_count or usage.total_bytes for usage in usages.values())
    activities = ["starting", "preparing", "waiting", "computing"]
    if not any(usage.preparing_seconds for usage in usages.values()):
        activities.remove("preparing")
    header = ["device", "shards", "records", "records/s", *activities]
    if has_gpu_load:
        header += ["utilisation", "peak memory"]
    rows = [[*header, ""]]  # The last column, for failures, has no heading.
    for device, usage in sorted(usages.items()):
        gpu_cells = _gpu_cells(usage) if has_gpu_load else []
        rows.append([device, *_work_cells(usage, activities), *gpu_cells, _failure_cell(usage)])
    return "\n".join([console.table(rows), *notes])


def _work_cells(usage: Usage, activities: Sequence[str]) -> list[str]:
    """Return a device's counts, its speed, and the percentage of its time for each activity."""
    speed = usage.records * len(usage.workers) / usage.busy_seconds if usage.shards else 0
    total = sum(usage.seconds) or 1
    percentages = [f"{getattr(usage.seconds, name) / total:.0%}" for name in activities]
    return [f"{usage.shards:,}", f"{usage.records:,}", console.rate(speed), *percentages]


def _gpu_cells(usage: Usage) -> list[str]:
    utilisation = "-" if usage.utilisation is None else f"{usage.utilisation:.0%}"
    memory = "-"
    if usage.total_bytes:
        memory = f"{console.size(usage.peak_bytes)} of {console.size(usage.total_bytes)}"
    return [utilisation, memory]


def _failure_cell(usage: Usage) -> str:
    notes = []
    if usage.failures:
        notes.append(console.count(usage.failures, "failed attempt"))
    if usage.retired:
        notes.append("retired")
    return ", ".join(notes)


def describe_recovered(failures: Sequence[Failure], explained: set[str]) -> list[str]:
    """Describe the failures of shards that later succeeded, with one sentence for each cause.

    A cause is left out if its grouping key is in `explained`, since the user has already seen it.
    """
    sentences = [
        f"{console.count(len(group), 'attempt')} failed and had to be repeated, for example at "
        f"shard {group[0].shard} on {group[0].device}: {group[0].cause}."
        for key, group in _group_by_cause(failures).items()
        if key not in explained
    ]
    return sentences[:_CAUSES_SHOWN]


def describe_unrecovered(
    job: Job, plan: Plan, failures: Sequence[Failure], *, logs_are_kept: bool = True
) -> str:
    """Describe why shards are unfinished, with one paragraph for each cause.

    Only the latest failure of each shard is used. Set `logs_are_kept` to False if the logs are
    about to be deleted, so that their paths are not shown.
    """
    latest = {failure.shard: failure for failure in failures}
    groups = list(_group_by_cause([latest[shard] for shard in sorted(latest)]).values())
    paragraphs = [
        _describe_cause(job, plan, group, logs_are_kept=logs_are_kept)
        for group in groups[:_CAUSES_SHOWN]
    ]
    other_shards = [failure.shard for group in groups[_CAUSES_SHOWN:] for failure in group]
    if other_shards:
        paragraphs.append(f"For {console.shards(other_shards)}, see `{job.command('status')}`.")
    return "\n".join(paragraphs)


def _describe_cause(job: Job, plan: Plan, group: Sequence[Failure], *, logs_are_kept: bool) -> str:
    """Describe failures that share a cause, with the end of one log and any known remedy."""
    first, *others = group
    if first.bad_input:
        text = f"{first.cause}\nThat stopped shard {first.shard}."
    else:
        text = f"shard {first.shard} ({plan.place(first.shard)}) failed on {first.device}: "
        text += f"{first.cause.rstrip('.')}."
    if others:
        text += f" The same happened to {console.shards(failure.shard for failure in others)}."
    if first.bad_input:
        return text
    quoted_tail = indent(first.log_tail, "  | ")
    if logs_are_kept and first.log:
        text += f"\nIts log is {job.logs / first.log}"
        if first.log_tail:
            text += f", which ends:\n{quoted_tail}"
    elif not logs_are_kept and first.log_tail:
        text += f"\nIts log ends:\n{quoted_tail}"
    if remedy := faults.remedy(f"{first.cause}\n{first.log_tail}"):
        text += f"\n{remedy}"
    return text


def _group_by_cause(failures: Sequence[Failure]) -> dict[str, list[Failure]]:
    groups = defaultdict(list)
    for failure in failures:
        groups[causes.grouping_key(failure.cause)].append(failure)
    return groups
