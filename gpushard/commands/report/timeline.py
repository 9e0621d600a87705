"""Arrange a job's events in a lane for each device, on a clock that stops while nothing runs."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from gpushard.base import storage
from gpushard.commands.snapshots import Snapshot
from gpushard.job import Receipt, datasets, history
from gpushard.job.history import (
    FailedAttempt,
    GpuSample,
    Loading,
    Retirement,
    RunRecord,
    RunState,
    Success,
)
from gpushard.splitter.patterns import natural_key

#: A run without workers is shown only if it took this long, as a real merge may.
_MIN_SHOWN_SECONDS = 1.0
#: A run that is killed, or still running, may have gone on for this long since its last save.
_UNSAVED_SECONDS = 15.0
#: Receipts that are further apart than this are taken to come from separate runs.
_RECEIPT_GAP_SECONDS = 60.0


@dataclass
class Track:
    """What one worker of one run did. Its events' times count from `origin`, a Unix time."""

    origin: float
    #: When the worker was available. Both are None if the track is made from receipts alone.
    start: float | None = None
    end: float | None = None
    #: How much of that time went to ending the workers.
    closing_seconds: float = 0.0
    loadings: list[Loading] = field(default_factory=list)
    successes: list[Success] = field(default_factory=list)
    failures: list[FailedAttempt] = field(default_factory=list)
    samples: list[GpuSample] = field(default_factory=list)
    retirement: Retirement | None = None
    #: The start of the attempt that had not ended at `end`, if there is one.
    unfinished_since: float | None = None
    #: Whether that attempt is still running, and was not interrupted.
    is_running: bool = False

    @property
    def last_end(self) -> float:
        """The end of the latest loading or attempt, or 0 if none has ended."""
        lists = (self.loadings, self.successes, self.failures)
        return max((events[-1].end for events in lists if events), default=0.0)


@dataclass
class Lane:
    """One device, with a track for each worker that has used it."""

    name: str
    card: str  # The GPU's model, or "" if that is unknown.
    tracks: list[Track] = field(default_factory=list)

    def successes(self) -> Iterator[Success]:
        """Yield the successful attempts of all tracks."""
        return (success for track in self.tracks for success in track.successes)

    def samples(self) -> Iterator[GpuSample]:
        """Yield the GPU's measurements from all tracks."""
        return (sample for track in self.tracks for sample in track.samples)


def mean_utilisation(lanes: Sequence[Lane]) -> float | None:
    """Return the share of the time for which the GPUs were busy, or None if it was not measured."""
    shares = [sample.busy for lane in lanes for sample in lane.samples() if sample.busy is not None]
    return fmean(shares) if shares else None


class Period(NamedTuple):
    """A stretch of Unix time during which something ran."""

    start: float
    end: float
    #: The sum of the lengths of the earlier periods.
    offset: float


@dataclass(frozen=True)
class Timeline:
    """All that is known of when a job's present results were computed."""

    lanes: list[Lane]
    runs: list[RunRecord]
    periods: list[Period]
    #: The number of results whose times are known only from their receipts' modification times.
    estimated_count: int

    @property
    def seconds(self) -> float:
        """The total time during which something ran."""
        return sum(period.end - period.start for period in self.periods)

    def position(self, unix_time: float) -> float:
        """Convert a time within one of the periods to the seconds of running before it."""
        index = bisect_right(self.periods, unix_time, key=lambda period: period.start) - 1
        period = self.periods[max(0, index)]
        return period.offset + unix_time - period.start


#: What tells one device from all others: its host, its name there, and its cards' UUIDs.
_DeviceKey = tuple[str, str, tuple[str, ...]]


def build(snapshot: Snapshot) -> Timeline:
    """Read the events of the job's current runs. Fall back on the receipts that no event covers."""
    runs = [
        record
        for record in snapshot.current_records
        if record.subcommand != "train" and (record.workers or record.seconds >= _MIN_SHOWN_SECONDS)
    ]
    lanes: dict[_DeviceKey, Lane] = {}
    intervals = []
    for run in runs:
        tracks = _read_tracks(snapshot, run)
        for worker, track in zip(run.workers, tracks, strict=True):
            cards = worker["cards"]
            key = (worker["host"], worker["device"], tuple(card["uuid"] for card in cards))
            model = " and ".join(dict.fromkeys(card["name"] for card in cards))
            lanes.setdefault(key, Lane("", model)).tracks.append(track)
        seconds = max([run.seconds, *(track.end or 0 for track in tracks)])
        intervals.append((run.started, run.started + seconds))

    recorded = {success.token for lane in lanes.values() for success in lane.successes()}
    unrecorded = [each for each in snapshot.receipts if history.token_of(each.file) not in recorded]
    unended = {run.started for run in runs if run.state in (RunState.RUNNING, RunState.KILLED)}
    estimated_count = 0
    for (host, device), successes in _estimate(snapshot, unrecorded).items():
        key = next((key for key in lanes if key[:2] == (host, device)), (host, device, ()))
        lane = lanes.setdefault(key, Lane("", ""))
        for track in lane.tracks:
            if track.origin in unended:
                successes = _adopt_last_results(track, successes)
                intervals.append((track.origin, track.origin + (track.end or 0)))
        if successes:
            lane.tracks.append(Track(0.0, successes=successes))
            intervals += _joined([(one.start, one.end) for one in successes], _RECEIPT_GAP_SECONDS)
            estimated_count += len(successes)
    return Timeline(_named(lanes), runs, _periods(intervals), estimated_count)


def _adopt_last_results(track: Track, successes: Sequence[Success]) -> list[Success]:
    """Add the results that a run published after it last saved its events. Return the others."""
    others = []
    last_save = track.end or 0
    for success in sorted(successes, key=lambda success: success.end):
        start, end = success.start - track.origin, success.end - track.origin
        if 0 <= end <= last_save + _UNSAVED_SECONDS:
            track.successes.append(success._replace(start=max(0.0, start), end=end))
            track.end = max(track.end or 0, end)
            track.unfinished_since = None
        else:
            others.append(success)
    track.successes.sort(key=lambda success: success.end)
    return others


def _read_tracks(snapshot: Snapshot, run: RunRecord) -> list[Track]:
    end = run.computing_until or run.seconds
    closing = end - (run.closing_from or end)
    tracks = [Track(run.started, run.computing_from or 0.0, end, closing) for _ in run.workers]
    for event in history.read_events(snapshot.job, run):
        track = tracks[event.lane]
        track.end = max(track.end or 0, event.end)  # Events are saved more often than the record.
        if isinstance(event, Success):
            track.successes.append(_with_start_up(event, run.start_up_seconds))
        elif isinstance(event, GpuSample):
            track.samples.append(event)
        elif isinstance(event, Loading):
            track.loadings.append(event)
        elif isinstance(event, FailedAttempt):
            # The attempt's time includes that of any loading, which has its own event.
            loaded = track.loadings[-1].end if track.loadings else 0.0
            track.failures.append(event._replace(start=max(event.start, loaded)))
        else:
            track.retirement = event
    for lane, since, _ in run.unfinished:
        track = tracks[lane]
        track.unfinished_since = max(since, track.last_end)
        track.is_running = run.state == RunState.RUNNING
    return tracks


def _with_start_up(success: Success, start_up: float | None) -> Success:
    """Prefer a command's start-up as spans have measured it to what its output suggested."""
    if start_up is None:
        return success
    moved = min(start_up - success.starting, success.computing)
    return success._replace(starting=success.starting + moved, computing=success.computing - moved)


def _estimate(
    snapshot: Snapshot, receipts: Sequence[Receipt]
) -> dict[tuple[str, str], list[Success]]:
    """Make an event of each receipt, by host and device. It ends when the receipt was written."""
    by_device = defaultdict(list)
    if not snapshot.plan or not snapshot.generation:
        return {}
    all_datasets = datasets.list_datasets(snapshot.job, snapshot.plan)
    for receipt in receipts:
        dataset = datasets.dataset_containing(all_datasets, receipt.shard)
        first = receipt.shard - dataset.shards.start
        path = dataset.job.receipt(
            snapshot.generation.folder,
            range(first, first + receipt.shards),
            snapshot.listing.selected[receipt.span],
        )
        with suppress(FileNotFoundError):  # The job has just been restarted.
            end = storage.retry_if_stale(path.stat).st_mtime
            weight = sum(snapshot.plan.shards[shard].weight for shard in receipt.span)
            success = Success.from_receipt(0, end - receipt.seconds, end, receipt, weight)
            by_device[receipt.host, receipt.device].append(success)
    return by_device


def _named(lanes: dict[_DeviceKey, Lane]) -> list[Lane]:
    """Name and sort the lanes. A name has the host or the UUID only where that is needed."""
    has_several_hosts = len({host for host, _, _ in lanes}) > 1
    for (host, device, uuids), lane in lanes.items():
        lane.name = f"{device} of {host}" if has_several_hosts and host not in device else device
        # Under Slurm, the tasks on one node may each see their own card as GPU 0.
        if uuids and sum(key[:2] == (host, device) for key in lanes) > 1:
            lane.name += f" ({uuids[0][:12]})"
    in_order = sorted(lanes, key=lambda key: (natural_key(key[0]), natural_key(key[1]), key[2]))
    return [lanes[key] for key in in_order]


def _joined(intervals: Sequence[tuple[float, float]], gap: float) -> list[tuple[float, float]]:
    """Join the intervals that overlap, or lie at most `gap` apart."""
    joined: list[tuple[float, float]] = []
    for start, end in sorted(intervals):
        if joined and start <= joined[-1][1] + gap:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def _periods(intervals: Sequence[tuple[float, float]]) -> list[Period]:
    periods = []
    offset = 0.0
    for start, end in _joined(intervals, gap=0.0):
        periods.append(Period(start, end, offset))
        offset += end - start
    return periods
