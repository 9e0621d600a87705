"""The charts that share the timeline's axis: the lanes, the rate, utilisation and memory."""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from itertools import chain
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from numpy.typing import NDArray

from gpushard.commands.report import charts
from gpushard.commands.report.charts import Chart, Line
from gpushard.commands.report.timeline import Lane, Timeline, Track
from gpushard.job.history import GpuSample

#: The lanes are an image of this many columns, so its size does not depend on the number of shards.
_COLUMNS = 1200
#: The rows of pixels in a lane. The last are a gap, and the workers of one device share the others.
_LANE_ROWS = 14
_GAP_ROWS = 2
#: A shard that is at least this many columns wide gets a line at its end.
_MIN_OUTLINED_COLUMNS = 8
_OUTLINE_COLUMNS = 2
_LANE_INCHES = 0.3
_MIN_LANE_INCHES = 0.14
_MAX_LANES_INCHES = 9.0
_AXIS_INCHES = 0.55
_MAX_NAME_LENGTH = 28
_RATE_STEPS = 120
#: With more lanes than this, only some are named, and the lanes become thinner.
_MAX_NAMED_LANES = 128


class Shade(IntEnum):
    """What a part of a lane shows."""

    NOTHING = 0
    IDLE = 1
    STARTING = 2
    WAITING = 3
    COMPUTING = 4
    FAILED = 5
    RUNNING = 6
    INTERRUPTED = 7
    ON_CPU = 8


#: The name and the colour of each shade. The colours differ for colour-blind readers too.
SHADES = {
    Shade.COMPUTING: ("shard", "#2b6cb0"),
    Shade.STARTING: ("start-up", "#e69f00"),
    Shade.WAITING: ("a shard's waits for records", "#9fd3f2"),
    Shade.FAILED: ("failure", "#c0262d"),
    Shade.RUNNING: ("running", "#3aa981"),
    Shade.INTERRUPTED: ("interrupted", "#cc79a7"),
    Shade.ON_CPU: ("splitting or merging", "#55606e"),
    Shade.IDLE: ("idle", "#e3e6ea"),
}


class _Bar(NamedTuple):
    """A part of a track. The times count from the track's origin."""

    start: float
    end: float
    shade: Shade


class Lanes(NamedTuple):
    """The chart of the lanes."""

    chart: Chart
    #: The name and the colour of each shade that the chart has.
    legend: list[tuple[str, str]]


def draw_lanes(timeline: Timeline) -> Lanes:
    """Draw a lane for each device, a lane for the runs' own work, and a line at each resume."""
    images = [_paint_lane(timeline, lane) for lane in timeline.lanes]
    names = [lane.name[:_MAX_NAME_LENGTH] for lane in timeline.lanes]
    if timeline.runs:
        images.append(_paint_runs(timeline))
        names.append("gpushard")
    shades = np.concatenate(images)
    colours = to_rgba_array([SHADES.get(shade, ("", "white"))[1] for shade in Shade])
    pixels = (255 * colours).astype(np.uint8)[shades]
    unit = charts.time_unit(timeline.seconds)
    named_step = 1 + len(names) // (_MAX_NAMED_LANES + 2)
    lane_inches = max(_MIN_LANE_INCHES, min(_LANE_INCHES, _MAX_LANES_INCHES / len(names)))

    def paint(axes: Axes) -> None:
        extent = (0, timeline.seconds / unit.seconds, len(names), 0)
        axes.imshow(pixels, aspect="auto", interpolation="none", extent=extent)
        axes.set_yticks(np.arange(0.43, len(names), named_step), names[::named_step], fontsize=8)
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        axes.set_xlabel(unit.label)
        resumes = [time / unit.seconds for time in resume_positions(timeline)]
        axes.vlines(resumes, 0, len(names), color="black", linestyle="--", linewidth=1)

    chart = charts.draw(
        paint, _AXIS_INCHES + lane_inches * len(names) / named_step, _name_length(timeline)
    )
    present = np.bincount(shades.ravel(), minlength=len(Shade))
    return Lanes(chart, [entry for shade, entry in SHADES.items() if present[shade]])


def resume_positions(timeline: Timeline) -> list[float]:
    """Return where on the axis the computing began again, after a time in which nothing ran."""
    without_workers = {run.started for run in timeline.runs if not run.workers}
    return [period.offset for period in timeline.periods[1:] if period.start not in without_workers]


def draw_rate(timeline: Timeline) -> Chart:
    """Draw the records a second of all devices. A shard's records are spread over its time."""
    edges = np.linspace(0, timeline.seconds, _RATE_STEPS + 1)
    done = np.zeros(len(edges))
    for lane in timeline.lanes:
        for track in lane.tracks:
            if track.successes:
                spans = [(each.start, each.end, each.records) for each in track.successes]
                starts, ends, records = np.array(spans, dtype=float).T
                starts, ends = (
                    _positions(timeline, track.origin + each) for each in (starts, ends)
                )
                fractions = (edges[:, None] - starts) / np.maximum(ends - starts, 1e-9)
                done += np.clip(fractions, 0, 1) @ records
    unit = charts.time_unit(timeline.seconds)
    rates = np.diff(done) / np.diff(edges)
    line = (np.repeat(edges / unit.seconds, 2)[1:-1].tolist(), np.repeat(rates, 2).tolist())
    return _draw_over_time(timeline, {"": line}, "records a second")


def draw_utilisation(timeline: Timeline) -> Chart | None:
    """Draw how busy each GPU was. Return None if that was not measured."""
    return _draw_samples(
        timeline, lambda sample: None if sample.busy is None else 100 * sample.busy, "GPU busy (%)"
    )


def draw_memory(timeline: Timeline) -> Chart | None:
    """Draw the memory in use on each GPU. Return None if that was not measured."""
    return _draw_samples(
        timeline,
        lambda sample: sample.used_bytes / 1e9 if sample.total_bytes else None,
        "GPU memory (GB)",
    )


def _draw_samples(
    timeline: Timeline, value_of: Callable[[GpuSample], float | None], label: str
) -> Chart | None:
    unit = charts.time_unit(timeline.seconds)
    lines: dict[str, Line] = {}
    for lane in timeline.lanes:
        points = sorted(
            (timeline.position(track.origin + sample.end) / unit.seconds, value)
            for track in lane.tracks
            for sample in track.samples
            if (value := value_of(sample)) is not None
        )
        if points:
            lines[lane.name] = ([time for time, _ in points], [value for _, value in points])
    if not lines:
        return None
    return _draw_over_time(timeline, lines, label)


def _draw_over_time(timeline: Timeline, lines: dict[str, Line], label: str) -> Chart:
    unit = charts.time_unit(timeline.seconds)
    x_max = timeline.seconds / unit.seconds
    return charts.draw_lines(
        lines, unit.label, label, x_max=x_max, name_length=_name_length(timeline)
    )


def _name_length(timeline: Timeline) -> int:
    return min(_MAX_NAME_LENGTH, max(len(lane.name) for lane in timeline.lanes))


def _paint_lane(timeline: Timeline, lane: Lane) -> NDArray[np.uint8]:
    image = np.zeros((_LANE_ROWS, _COLUMNS), np.uint8)
    rows = _rows_of(lane.tracks)
    edges = np.linspace(0, _LANE_ROWS - _GAP_ROWS, len(rows) + 1).round().astype(int)
    for tracks, top, bottom in zip(rows, edges[:-1], edges[1:], strict=True):
        image[top:bottom] = _paint_row(timeline, tracks)
    return image


def _rows_of(tracks: Sequence[Track]) -> list[list[Track]]:
    """Share out a device's tracks among rows, so that workers which ran at once do not overlap."""
    rows: list[list[Track]] = []
    row_ends: list[float] = []
    for track in sorted(tracks, key=lambda track: track.origin):
        start = track.origin + (track.start or 0)
        number = next((n for n, end in enumerate(row_ends) if end <= start), len(rows))
        if number == len(rows):
            rows.append([])
            row_ends.append(0.0)
        rows[number].append(track)
        row_ends[number] = track.origin + (track.end or 0)
    return rows


def _paint_row(timeline: Timeline, tracks: Sequence[Track]) -> NDArray[np.uint8]:
    """Return the shade at the middle of each column. A failure is drawn however short it is."""
    row = np.zeros(_COLUMNS, np.uint8)
    for track in tracks:
        if not (bars := list(_bars_of(track))):
            continue
        starts, ends, shades = np.fromiter(chain.from_iterable(bars), float).reshape(-1, 3).T
        firsts, stops = (_columns(timeline, track.origin + times) for times in (starts, ends))
        is_failure = shades == Shade.FAILED
        firsts[is_failure] = np.minimum(firsts[is_failure], stops[is_failure] - 3).clip(0)
        for index in np.flatnonzero(stops > firsts):
            row[firsts[index] : stops[index]] = shades[index]
            is_wide = stops[index] - firsts[index] >= _MIN_OUTLINED_COLUMNS
            if is_wide and shades[index] in (Shade.COMPUTING, Shade.FAILED):
                row[stops[index] - _OUTLINE_COLUMNS : stops[index]] = Shade.NOTHING
    return row


def _bars_of(track: Track) -> Iterator[_Bar]:
    """Yield a track's bars. A later bar covers an earlier one."""
    if track.start is not None and track.end is not None:
        yield _Bar(track.start, track.end, Shade.IDLE)
        if track.unfinished_since is not None:
            shade = Shade.RUNNING if track.is_running else Shade.INTERRUPTED
            yield _Bar(track.unfinished_since, track.end, shade)
    for loading in track.loadings:
        yield _Bar(loading.start, loading.end, Shade.STARTING)
    for success in track.successes:
        # A shard's waits lie between its batches. Their sum is drawn at the shard's start.
        started = success.start + success.starting
        waited = started + success.preparing + success.waiting
        if started > success.start:
            yield _Bar(success.start, started, Shade.STARTING)
        if waited > started:
            yield _Bar(started, waited, Shade.WAITING)
        yield _Bar(waited, success.end, Shade.COMPUTING)
    for failure in track.failures:
        yield _Bar(failure.start, failure.end, Shade.FAILED)


def _paint_runs(timeline: Timeline) -> NDArray[np.uint8]:
    """Paint the times before and after the runs' computing."""
    image = np.zeros((_LANE_ROWS, _COLUMNS), np.uint8)
    for run in timeline.runs:
        times = [0, run.computing_from or 0, run.computing_until or 0, run.seconds]
        if run.workers and run.computing_until is None:
            times[2] = run.seconds
        start, computing_from, computing_until, end = _columns(
            timeline, run.started + np.array(times)
        )
        image[:-_GAP_ROWS, start:computing_from] = Shade.ON_CPU
        image[:-_GAP_ROWS, computing_until:end] = Shade.ON_CPU
    return image


def _positions(timeline: Timeline, unix_times: NDArray[np.float64]) -> NDArray[np.float64]:
    """Apply `Timeline.position` to an array."""
    starts, _, offsets = np.array(timeline.periods).T
    indices = (np.searchsorted(starts, unix_times, side="right") - 1).clip(0)
    return np.asarray(offsets[indices] + unix_times - starts[indices])


def _columns(timeline: Timeline, unix_times: NDArray[np.float64]) -> NDArray[np.int64]:
    columns = _positions(timeline, unix_times) / timeline.seconds * _COLUMNS
    return np.asarray(columns.round().clip(0, _COLUMNS), np.int64)
