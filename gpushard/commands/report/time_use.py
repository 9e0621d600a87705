"""Add up how the workers of a timeline have spent their time."""

from collections import Counter
from collections.abc import Iterable
from enum import StrEnum

from gpushard.commands.report.timeline import Lane, Timeline, Track


class TimeUse(StrEnum):
    """A way to spend a worker's time. The value is its name on the page."""

    COMPUTING = "computing"
    STARTING = "starting and ending"
    PREPARING = "waiting for preparers"
    WAITING = "waiting for input"
    STORING = "storing and scheduling"
    FAILING = "failed attempts"
    IDLE = "idle"
    SPLITTING = "checking and splitting"
    MERGING = "merging"


Seconds = dict[TimeUse, float]


def of_lane(lane: Lane) -> Seconds:
    """Return the seconds that a device's workers have spent on each use."""
    return added(map(_of_track, lane.tracks))


def of_runs(timeline: Timeline) -> Seconds:
    """Return the time for which the runs had their devices before and after computing."""
    splitting = 0.0
    merging = 0.0
    for run in timeline.runs:
        splitting += (run.computing_from or 0) * len(run.workers)
        if run.output and run.computing_until:
            merging += ((run.merging_until or run.seconds) - run.computing_until) * len(run.workers)
    return {TimeUse.SPLITTING: splitting, TimeUse.MERGING: merging}


def added(parts: Iterable[Seconds]) -> Seconds:
    """Return the sum for each use."""
    total: Counter[TimeUse] = Counter()
    for part in parts:
        total.update(part)
    return {use: total[use] for use in TimeUse}


def _of_track(track: Track) -> Seconds:
    successes = track.successes
    seconds = {
        TimeUse.COMPUTING: sum(success.computing for success in successes),
        TimeUse.STARTING: sum(success.starting for success in successes),
        TimeUse.PREPARING: sum(success.preparing for success in successes),
        TimeUse.WAITING: sum(success.waiting for success in successes),
    }
    if track.start is None or track.end is None:
        busy = sum(success.end - success.start for success in successes)
    else:
        seconds[TimeUse.STARTING] += sum(loading.end - loading.start for loading in track.loadings)
        seconds[TimeUse.FAILING] = sum(failure.end - failure.start for failure in track.failures)
        last_end = max(track.start, track.last_end)
        busy = last_end - track.start
        if track.unfinished_since is None:
            closing = min(track.closing_seconds, track.end - last_end)
            seconds[TimeUse.STARTING] += closing
            seconds[TimeUse.IDLE] = track.end - last_end - closing
            busy += track.end - last_end
    seconds[TimeUse.STORING] = max(0.0, busy - sum(seconds.values()))
    return seconds
