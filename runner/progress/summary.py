"""The summary at the end of a run: how each device spent its time, and what failed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import indent

from gpushard.base import console
from gpushard.job import Failure, Job, Plan, Receipt
from gpushard.models.runtimes import faults
from gpushard.runner import causes
from gpushard.runner.gpus.devices import CPU
from gpushard.runner.messages import GpuLoad

#: An activity dominates a run if the activity takes more than this fraction of the time.
_DOMINANT_FRACTION = 0.6
#: A run gets no advice if its workers were active for less than this time each.
_MIN_SECONDS_FOR_ADVICE = 2.0
#: The most causes of failure that a summary describes.
_CAUSES_SHOWN = 5
#: From this utilisation upwards, a GPU counts as fully used.
_FULL_UTILISATION = 0.8
#: Above this fraction of a GPU's memory, there is no room for twice the work.
_MAX_MEMORY_FOR_DOUBLING = 0.45
#: The fewest measurements of a GPU's utilisation on which advice is based.
_MIN_MEASUREMENTS = 8


@dataclass
class Usage:
    """One device's totals. Times are summed over the device's workers."""

    workers: set[int] = field(default_factory=set)  # The numbers of the device's slots.
    shards: int = 0
    attempts: int = 0  # Successful attempts only.
    records: int = 0
    failures: int = 0
    retired: bool = False
    busy_seconds: float = 0.0  # The whole duration of the successful attempts.
    starting_seconds: float = 0.0
    waiting_seconds: float = 0.0
    computing_seconds: float = 0.0
    other_seconds: float = 0.0  # The rest of the attempts' time, mostly for storing results.
    crowded: bool = False  # Whether the device had no room for one of its workers.

    # The remaining fields come from NVML.
    utilisation_count: int = 0  # The number of measurements of the utilisation.
    utilisation_sum: float = 0.0
    peak_bytes: int = 0
    total_bytes: int = 0

    def sample(self, load: GpuLoad) -> None:
        """Add one measurement of the GPU."""
        if load.busy is not None:
            self.utilisation_count += 1
            self.utilisation_sum += load.busy
        self.peak_bytes = max(self.peak_bytes, load.used_bytes)
        self.total_bytes = max(self.total_bytes, load.total_bytes)

    @property
    def utilisation(self) -> float | None:
        """The mean fraction of the time in which the GPU was busy, if that was measured."""
        return self.utilisation_sum / self.utilisation_count if self.utilisation_count else None

    def add(self, receipt: Receipt) -> None:
        """Add the counts and times of a successful attempt."""
        self.shards += receipt.shards
        self.attempts += 1
        self.records += receipt.records_in
        self.busy_seconds += receipt.seconds
        self.starting_seconds += receipt.starting_seconds
        self.waiting_seconds += receipt.waiting_seconds
        self.computing_seconds += receipt.computing_seconds
        self.other_seconds += receipt.seconds - (
            receipt.starting_seconds + receipt.waiting_seconds + receipt.computing_seconds
        )

    def account_for_start_up(self, start_up: float) -> None:
        """Count `start_up` seconds of each attempt as starting time instead of computing time.

        A command's output does not always show when its start-up ended.
        """
        uncounted = start_up * self.attempts - self.starting_seconds
        moved = max(0.0, min(uncounted, self.computing_seconds))
        self.starting_seconds += moved
        self.computing_seconds -= moved

    @property
    def seconds(self) -> tuple[float, float, float, float]:
        """The time spent on starting, waiting, computing and everything else."""
        other = max(0.0, self.other_seconds)
        return self.starting_seconds, self.waiting_seconds, self.computing_seconds, other


def describe_devices(
    usages: Mapping[str, Usage], *, stays_loaded: bool, start_up: float | None = None
) -> str:
    """Return a table with a row for each device, followed by any advice on speed.

    Args:
        usages: The totals of each device, by name.
        stays_loaded: Whether the worker loads only once, rather than once for each shard.
        start_up: A command's start-up time in seconds, if it has been measured.
    """
    notes = []
    if start_up is not None:
        for usage in usages.values():
            usage.account_for_start_up(start_up)
        shards = console.count(sum(usage.shards for usage in usages.values()), "shard")
        starts = console.count(sum(usage.attempts for usage in usages.values()), "start")
        notes.append(f"The command starts in {console.duration(start_up)}; {shards} took {starts}.")
    if advice := _advice(usages, stays_loaded=stays_loaded):
        notes.append(advice)

    has_gpu_load = any(usage.utilisation_count or usage.total_bytes for usage in usages.values())
    header = ["device", "shards", "records", "records/s", "starting", "waiting", "computing"]
    if has_gpu_load:
        header += ["utilisation", "peak memory"]
    rows = [[*header, ""]]  # The last column, for failures, has no heading.
    for device, usage in sorted(usages.items()):
        gpu_cells = _gpu_cells(usage) if has_gpu_load else []
        rows.append([device, *_work_cells(usage), *gpu_cells, _failure_cell(usage)])
    return "\n".join([console.table(rows), *notes])


def _work_cells(usage: Usage) -> list[str]:
    """Return a device's counts, its speed, and the percentage of its time for each activity."""
    speed = usage.records * len(usage.workers) / usage.busy_seconds if usage.shards else 0
    total = sum(usage.seconds) or 1
    starting, waiting, computing, _ = usage.seconds
    percentages = [f"{seconds / total:.0%}" for seconds in (starting, waiting, computing)]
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


def _advice(usages: Mapping[str, Usage], *, stays_loaded: bool) -> str | None:
    """Return advice on how to make the run faster, or None if there is nothing to suggest."""
    seconds_by_activity = zip(*(usage.seconds for usage in usages.values()), strict=True)
    totals = [sum(seconds) for seconds in seconds_by_activity]
    mostly_starting, mostly_waiting, mostly_computing, mostly_storing = (
        seconds > _DOMINANT_FRACTION * sum(totals) for seconds in totals
    )
    worker_count = sum(len(usage.workers) for usage in usages.values())
    if sum(totals) < _MIN_SECONDS_FOR_ADVICE * worker_count:
        return None
    if mostly_starting:
        return _starting_advice(usages, worker_count, stays_loaded=stays_loaded)
    if mostly_storing:
        return "Most of the time went to storing results: try a larger --shard-size."
    measured = {
        name: usage
        for name, usage in usages.items()
        if usage.utilisation_count >= _MIN_MEASUREMENTS
    }
    if measured:
        return _gpu_advice(measured, stays_loaded=stays_loaded)
    on_cpu = CPU in usages
    workers_flag = "--cpu" if on_cpu else "--workers-per-gpu"
    if mostly_waiting:
        disk = "" if stays_loaded else ", or a faster disk for --scratch"
        return f"Most of the time went to waiting for input: try a higher {workers_flag}{disk}."
    if mostly_computing and on_cpu:
        return "Most of the time went to computing, on the CPU: a GPU (--gpus) may be faster."
    if mostly_computing:
        flag = "--batch-size" if stays_loaded else workers_flag
        return f"Most of the time went to computing. If a GPU was not kept busy, raise {flag}."
    return None


def _starting_advice(
    usages: Mapping[str, Usage], worker_count: int, *, stays_loaded: bool
) -> str | None:
    """Return advice for a run that spent most of its time on starting workers."""
    if not stays_loaded:
        used_spans = any(usage.shards > usage.attempts for usage in usages.values())
        remedy = "--python" if used_spans else "--shards-per-start auto, or --python"
        return f"Most of the time went to starting: use {remedy} to load once."
    if worker_count == 1:
        return None
    remedy = "a lower --cpu" if CPU in usages else "fewer --gpus"
    return f"Most of the time went to starting: for a job this short, {remedy} would be enough."


def _gpu_advice(measured: Mapping[str, Usage], *, stays_loaded: bool) -> str | None:
    """Return advice from NVML's figures, given the devices that have enough measurements."""
    idle = [name for name, usage in measured.items() if usage.shards and not usage.utilisation_sum]
    if idle:
        return (
            f"warning: {', '.join(sorted(idle))} showed no work at all, so the worker may be "
            "computing on the CPU. Check the worker's own settings, and run `gpushard gpus "
            "--check`."
        )
    usages = measured.values()
    utilisation = sum(usage.utilisation or 0 for usage in usages) / len(usages)
    finding = f"The GPUs were busy {utilisation:.0%} of the time"
    if utilisation >= _FULL_UTILISATION:
        return f"{finding}, so only more GPUs or a cheaper model would be much faster."
    if any(_lacks_memory_for_doubling(usage) for usage in usages):
        return f"{finding}, but have no memory for twice the work. Try more cores or a faster disk."
    flags = []
    if not any(usage.crowded for usage in usages):
        flags.append("--workers-per-gpu")
    if stays_loaded:
        flags.append("--batch-size")
    if not flags:
        return None
    return f"{finding}, with memory to spare: try a higher {' or '.join(flags)}."


def _lacks_memory_for_doubling(usage: Usage) -> bool:
    return usage.total_bytes > 0 and usage.peak_bytes > _MAX_MEMORY_FOR_DOUBLING * usage.total_bytes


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
