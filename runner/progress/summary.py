"""What a run says at its end: how each device spent its time, and what failed."""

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

_DOMINANT = 0.6
_WORTH_ADVICE_SECONDS = 2.0
_CAUSES_SHOWN = 5
_KEPT_BUSY = 0.8
_ROOM_FOR_TWICE = 0.45  # of a GPU's memory
_ENOUGH_SAMPLES = 8


@dataclass
class Usage:
    """One device's totals. Seconds are summed over its workers."""

    workers: set[int] = field(default_factory=set)
    shards: int = 0
    attempts: int = 0  # that succeeded
    records: int = 0
    failures: int = 0
    retired: bool = False
    busy_seconds: float = 0.0
    starting_seconds: float = 0.0
    waiting_seconds: float = 0.0
    computing_seconds: float = 0.0
    other_seconds: float = 0.0
    crowded: bool = False  # whether it had no room for one of its workers
    busy_samples: int = 0  # this and the rest are from NVML
    busy_sum: float = 0.0
    peak_bytes: int = 0
    total_bytes: int = 0

    def sample(self, load: GpuLoad) -> None:
        self.busy_samples += load.busy is not None
        self.busy_sum += load.busy or 0
        self.peak_bytes = max(self.peak_bytes, load.used_bytes)
        self.total_bytes = max(self.total_bytes, load.total_bytes)

    @property
    def utilisation(self) -> float | None:
        return self.busy_sum / self.busy_samples if self.busy_samples else None

    def add(self, receipt: Receipt) -> None:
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

    def learn(self, start_up: float) -> None:
        """Count a command's start-up as starting, though its output did not show it."""
        unseen = min(start_up * self.attempts - self.starting_seconds, self.computing_seconds)
        self.starting_seconds += max(0.0, unseen)
        self.computing_seconds -= max(0.0, unseen)

    @property
    def seconds(self) -> tuple[float, float, float, float]:
        other = max(0.0, self.other_seconds)
        return self.starting_seconds, self.waiting_seconds, self.computing_seconds, other


def devices(
    usages: Mapping[str, Usage], *, stays_loaded: bool, start_up: float | None = None
) -> str:
    """`start_up` is that of a command, if spans have shown it."""
    learned = []
    if start_up is not None:
        for usage in usages.values():
            usage.learn(start_up)
        shards = console.count(sum(usage.shards for usage in usages.values()), "shard")
        starts = console.count(sum(usage.attempts for usage in usages.values()), "start")
        learned = [f"The command starts in {console.duration(start_up)}; {shards} took {starts}."]
    rows = [["device", "shards", "records", "records/s", "starting", "waiting", "computing"]]
    sampled = any(usage.busy_samples or usage.total_bytes for usage in usages.values())
    rows[0] += ["utilisation", "peak memory", ""] if sampled else [""]
    for device, usage in sorted(usages.items()):
        total = sum(usage.seconds) or 1
        speed = usage.records * len(usage.workers) / usage.busy_seconds if usage.shards else 0
        notes = [console.count(usage.failures, "failed attempt")] if usage.failures else []
        counts = f"{usage.shards:,}", f"{usage.records:,}", console.rate(speed)
        shares = [f"{seconds / total:.0%}" for seconds in usage.seconds[:3]]
        load = _load(usage) if sampled else ()
        rows.append(
            [device, *counts, *shares, *load, ", ".join(notes + ["retired"] * usage.retired)]
        )
    return "\n".join([console.table(rows), *learned, *_advice(usages, stays_loaded)])


def _load(usage: Usage) -> tuple[str, str]:
    memory = f"{console.size(usage.peak_bytes)} of {console.size(usage.total_bytes)}"
    busy = "-" if usage.utilisation is None else f"{usage.utilisation:.0%}"
    return busy, memory if usage.total_bytes else "-"


def _gpu_advice(usages: Mapping[str, Usage], stays_loaded: bool) -> list[str] | None:
    """What NVML's samples suggest. None if there are too few."""
    known = {name: one for name, one in usages.items() if one.busy_samples >= _ENOUGH_SAMPLES}
    if not known:
        return None
    if idle := [name for name, one in known.items() if not one.busy_sum and one.shards]:
        return [
            f"warning: {', '.join(sorted(idle))} showed no work at all, so the worker may be "
            "computing on the CPU. Check its own settings, and `gpushard gpus --check`."
        ]
    busy = sum(one.utilisation or 0 for one in known.values()) / len(known)
    said = f"The GPUs were busy {busy:.0%} of the time"
    if busy >= _KEPT_BUSY:
        return [f"{said}, so only more GPUs or a cheaper model would be much faster."]
    if any(one.peak_bytes > _ROOM_FOR_TWICE * one.total_bytes > 0 for one in known.values()):
        return [f"{said}, with no memory for twice the work: try more cores or a faster disk."]
    ways = ["--workers-per-gpu"] * (not any(one.crowded for one in known.values()))
    ways += ["--batch-size"] * stays_loaded
    return [f"{said}, with memory to spare: try a higher {' or '.join(ways)}."] if ways else []


def _advice(usages: Mapping[str, Usage], stays_loaded: bool) -> list[str]:
    totals = [sum(column) for column in zip(*(u.seconds for u in usages.values()), strict=True)]
    starting, waiting, computing, other = (seconds > _DOMINANT * sum(totals) for seconds in totals)
    workers = sum(len(usage.workers) for usage in usages.values())
    if sum(totals) < _WORTH_ADVICE_SECONDS * workers:
        return []
    on_cpu = CPU in usages
    more_workers = "--cpu" if on_cpu else "--workers-per-gpu"
    if not (starting or other) and (measured := _gpu_advice(usages, stays_loaded)) is not None:
        return measured
    if starting and not stays_loaded:
        spanned = any(usage.shards > usage.attempts for usage in usages.values())
        ways = "--python" if spanned else "--shards-per-start auto, or --python"
        return [f"Most of the time went to starting: use {ways} to load once."]
    if starting and workers == 1:
        return []
    if starting:
        fewer = "a lower --cpu" if on_cpu else "fewer --gpus"
        return [f"Most of the time went to starting: for a job this short, {fewer} would do."]
    if waiting:
        faster = "" if stays_loaded else ", or a faster disk for --scratch"
        return [f"Most of the time went to waiting for input: try a higher {more_workers}{faster}."]
    if other:
        return ["Most of the time went to storing results: try a larger --shard-size."]
    if computing and on_cpu:
        return ["Most of the time went to computing, on the CPU: a GPU (--gpus) may be faster."]
    if computing:
        flag = "--batch-size" if stays_loaded else more_workers
        return [f"Most of the time went to computing. If a GPU was not kept busy, raise {flag}."]
    return []


def recovered(failures: Sequence[Failure], explained: set[str]) -> list[str]:
    """The causes, not shown before, of attempts whose shards have since succeeded."""
    return [
        f"{console.count(len(group), 'attempt')} failed and had to be repeated, as at shard "
        f"{group[0].shard} on {group[0].device}: {group[0].cause}."
        for kind, group in _by_cause(failures).items()
        if kind not in explained
    ][:_CAUSES_SHOWN]


def unrecovered(
    job: Job, plan: Plan, failures: Sequence[Failure], *, logs_stay: bool = True
) -> str:
    """Each cause once, with the shards that it stopped and the end of one log."""
    paragraphs = []
    latest = {failure.shard: failure for failure in failures}
    groups = list(_by_cause([latest[shard] for shard in sorted(latest)]).values())
    for first, *rest in groups[:_CAUSES_SHOWN]:
        if first.bad_input:
            text = f"{first.cause}\nThat stopped shard {first.shard}."
        else:
            text = f"shard {first.shard} ({plan.place(first.shard)}) failed on {first.device}: "
            text += f"{first.cause.rstrip('.')}."
        if rest:
            text += f" The same happened to {console.shards(f.shard for f in rest)}."
        if first.log_tail and not (first.bad_input or logs_stay):
            text += f"\nIts log ends:\n{indent(first.log_tail, '  | ')}"
        elif first.log and not first.bad_input and logs_stay:
            text += f"\nIts log is {job.logs / first.log}"
            text += f", which ends:\n{indent(first.log_tail, '  | ')}" if first.log_tail else ""
        if not first.bad_input and (remedy := faults.remedy(f"{first.cause}\n{first.log_tail}")):
            text += f"\n{remedy}"
        paragraphs.append(text)
    if others := [failure.shard for group in groups[_CAUSES_SHOWN:] for failure in group]:
        paragraphs.append(f"For {console.shards(others)}, see `{job.command('status')}`.")
    return "\n".join(paragraphs)


def _by_cause(failures: Sequence[Failure]) -> dict[str, list[Failure]]:
    groups = defaultdict(list)
    for failure in failures:
        groups[causes.kind_of(failure.cause)].append(failure)
    return groups
