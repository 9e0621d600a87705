"""Say in one sentence what limited a job's speed, and what to change.

Each possible cause is given the share of the workers' time that it cost. The largest share wins.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from gpushard.base import console
from gpushard.commands.report.time_use import Seconds, TimeUse
from gpushard.commands.report.timeline import Lane, Timeline, mean_utilisation
from gpushard.runner.gpus.devices import CPU
from gpushard.runner.progress import advice

#: A use of time other than computing is named as the cause only above this share.
_MIN_SHARE = 0.15
#: A bad GPU is worth replacing even if it is one of many, and so costs little in all.
_MIN_SHARE_OF_BAD_GPU = 0.01
#: A GPU is slow if it needs this many times as long as the others for the same work.
_SLOW_FACTOR = 1.5
#: Shorter computing times than this are mostly noise.
_MIN_COMPARED_SECONDS = 0.5


@dataclass(frozen=True)
class WorkerTraits:
    """What the advice must know about the worker."""

    stays_loaded: bool = True
    #: Whether the worker is Python code without a preparer.
    could_prepare: bool = False


class _Cause(NamedTuple):
    share: float
    sentence: str


def explain(timeline: Timeline, seconds: Seconds, worker: WorkerTraits) -> str:
    """Return the sentence. `seconds` is the time of all workers."""
    total = sum(seconds.values())
    if not any(next(lane.successes(), None) for lane in timeline.lanes):
        return "No shard has finished, so nothing is known about the speed."
    if timeline.seconds < advice.MIN_SECONDS_FOR_ADVICE:
        duration = console.duration(timeline.seconds)
        return f"The job has run for only {duration}, which is too short to judge its speed."
    shares = {use: amount / total for use, amount in seconds.items()}
    used_spans = any(each.shards > 1 for lane in timeline.lanes for each in lane.successes())
    losses = [*_lost_time(shares, worker, used_spans=used_spans), *_slow_loads(timeline, seconds)]
    causes = [each for each in losses if each.share >= _MIN_SHARE]
    causes += [
        each for each in _bad_gpus(timeline, shares, worker) if each.share >= _MIN_SHARE_OF_BAD_GPU
    ]
    if causes:
        return max(causes).sentence
    return _explain_computing(timeline.lanes, shares[TimeUse.COMPUTING], worker)


def _lost_time(shares: Seconds, worker: WorkerTraits, *, used_spans: bool) -> Iterator[_Cause]:
    """Yield a cause for each use of time other than computing."""
    start_up_remedy = "use --shards-per-start auto, or load the model once with --python"
    if used_spans:
        start_up_remedy = "load the model once, with --python"
    if worker.stays_loaded:
        start_up_remedy = "load the model faster, or give each worker more records, as with --each"
    # For each use: what limited the speed, what took the time, and the remedy.
    texts = {
        TimeUse.STARTING: ("Start-up", "starting and ending the worker took", start_up_remedy),
        TimeUse.PREPARING: (
            "Decoding",
            "waiting for the preparers took",
            "give the job more cores, or raise --prepare-workers if they mostly wait for a disk",
        ),
        TimeUse.WAITING: (
            "Reading",
            "waiting for input took",
            "use a faster disk, or a higher --workers-per-gpu",
        ),
        TimeUse.STORING: (
            "The cost of each shard",
            "storing results and scheduling took",
            "raise --shard-size, or put the job folder on a faster disk",
        ),
        TimeUse.FAILING: ("Failures", "failed attempts took", "fix their causes, which are below"),
        TimeUse.IDLE: (
            "Too few or uneven shards",
            "waiting for the last shards took",
            "raise --shards, or use fewer GPUs",
        ),
        TimeUse.SPLITTING: (
            "The work before the first shard",
            "checking the input and the worker's files, and any splitting, took",
            "split beforehand with `gpushard split`, and watch no large file without need",
        ),
        TimeUse.MERGING: (
            "Merging",
            "writing the output took",
            "leave out -o, and run `gpushard merge` without holding the GPUs",
        ),
    }
    for use, (subject, activity, remedy) in texts.items():
        yield _Cause(
            shares[use],
            f"{subject} limited the speed: {activity} {shares[use]:.0%} of the workers' time, so "
            f"{remedy}.",
        )


def _slow_loads(timeline: Timeline, seconds: Seconds) -> Iterator[_Cause]:
    """Yield a cause if the other devices were idle because one worker was slow to load."""
    last_lane = max(timeline.lanes, key=_last_end)
    others = [_longest_load(lane) for lane in timeline.lanes if lane is not last_lane]
    if not others:
        return
    loading = _longest_load(last_lane)
    delay = loading - median(others)
    if loading > _SLOW_FACTOR * median(others) and delay > seconds[TimeUse.IDLE] / len(others) / 2:
        yield _Cause(
            (seconds[TimeUse.IDLE] + delay) / sum(seconds.values()),
            f"Start-up on one GPU limited the speed: {last_lane.name} took "
            f"{console.duration(loading)} to load, against {console.duration(median(others))} for "
            "the others, so check that GPU and the disk that its worker loads from.",
        )


def _longest_load(lane: Lane) -> float:
    loadings = (loading for track in lane.tracks for loading in track.loadings)
    return max((loading.end - loading.start for loading in loadings), default=0.0)


def _bad_gpus(timeline: Timeline, shares: Seconds, worker: WorkerTraits) -> Iterator[_Cause]:
    """Yield a cause for each device that was retired, or was much slower than the others."""
    lanes = timeline.lanes
    if len(lanes) < 2:
        return
    for lane in lanes:
        if any(track.retirement for track in lane.tracks):
            yield _Cause(
                1 / len(lanes) + shares[TimeUse.IDLE] + shares[TimeUse.FAILING],
                f"One bad GPU limited the speed: {lane.name} failed and was retired, so check it "
                "with `gpushard gpus --check`, or leave it out of --gpus.",
            )
    paces = {lane.name: _paces(lane) for lane in lanes}
    typical = {name: median(values) for name, values in paces.items() if values}
    last_lane = max(lanes, key=_last_end)
    is_measured = any(run.start_up_seconds is not None for run in timeline.runs)
    hides_start_up = not worker.stays_loaded and not is_measured
    for lane in lanes:
        others = [pace for name, pace in typical.items() if name != lane.name]
        computing = sum(success.computing for success in lane.successes())
        if not others or not median(others) or computing < _MIN_COMPARED_SECONDS:
            continue
        factor = typical[lane.name] / median(others)
        if hides_start_up:  # A short span would look slow, so its whole time must be longer too.
            times = [
                _median_computing(other)
                for other in lanes
                if other.name in typical and other is not lane
            ]
            factor = min(factor, _median_computing(lane) / median(times))
        if factor < _SLOW_FACTOR:
            continue
        share = shares[TimeUse.COMPUTING] * (1 - 1 / factor) / len(lanes)
        if lane is last_lane:  # The other devices had to wait for this one.
            share += shares[TimeUse.IDLE]
        yield _Cause(share, _describe_slow(lane, lanes, factor))


def _paces(lane: Lane) -> list[float]:
    """Return the computing time of each attempt, for each unit of the attempt's weight."""
    return [success.computing / max(1, success.weight) for success in lane.successes()]


def _median_computing(lane: Lane) -> float:
    return median(success.computing for success in lane.successes())


def _last_end(lane: Lane) -> float:
    ends = (track.origin + each.end for track in lane.tracks for each in track.successes[-1:])
    return max(ends, default=0.0)


def _describe_slow(lane: Lane, lanes: Sequence[Lane], factor: float) -> str:
    slowness = f"{lane.name} took {factor:.1f} times as long as the others for the same work"
    if sum(success.shards for success in lane.successes()) == 1:
        return (
            f"One slow GPU or one slow shard limited the speed: {slowness} in its only shard, so "
            "check that GPU with `nvidia-smi -q`, and raise --shards."
        )
    if lane.card and all(other.card != lane.card for other in lanes if other is not lane):
        return (
            f"One slow GPU limited the speed: {slowness}, and is the only {lane.card}, so raise "
            "--shards, to keep the others from waiting for it."
        )
    return (
        f"One slow GPU limited the speed: {slowness}, so check it for throttling or other users "
        "with `nvidia-smi -q`."
    )


def _explain_computing(lanes: Sequence[Lane], share: float, worker: WorkerTraits) -> str:
    """Return the sentence for a job that has spent its time in the worker's own code."""
    took = f"it took {share:.0%} of the time"
    if all(lane.name.startswith(CPU) for lane in lanes) and worker.stays_loaded:
        return f"Computing on the CPU limited the speed: {took}, so a GPU (--gpus) may be faster."
    remedy = "raise --batch-size"
    if worker.could_prepare:
        remedy = "move any decoding or tokenising to --prepare"
    elif not worker.stays_loaded:
        remedy = "raise --workers-per-gpu, or load a slow-starting model once, with --python"
    busy = mean_utilisation(lanes)
    if busy is None:
        subject = "The worker's own code"
        if not worker.stays_loaded:
            subject = "The command, with its start-up for each shard,"
        return f"{subject} limited the speed: {took}, so if a GPU was not kept busy, {remedy}."
    if busy >= advice.FULL_UTILISATION:
        return (
            f"The GPUs limited the speed: they were busy {busy:.0%} of the time, so only more GPUs "
            "or a cheaper model would be much faster."
        )
    subject = "Decoding or other work on the CPU" if worker.could_prepare else "Work on the CPU"
    return f"{subject} limited the speed: the GPUs were busy {busy:.0%} of the time, so {remedy}."
