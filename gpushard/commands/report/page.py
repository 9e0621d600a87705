"""Gather what the report shows, and fill in the template, which escapes every value."""

import shlex
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from importlib import metadata, resources

import jinja2

from gpushard.base import console, flags, redaction
from gpushard.base.json_types import JsonObject
from gpushard.commands import status as statuses
from gpushard.commands.report import (
    diagnosis,
    methods,
    previews,
    time_use,
    timeline as timelines,
    timeline_charts,
)
from gpushard.commands.report.time_use import Seconds, TimeUse
from gpushard.commands.report.timeline import Lane, Timeline
from gpushard.commands.snapshots import Snapshot
from gpushard.job import generations, history, sheet_rows, skipped
from gpushard.job.history import RunRecord, RunState
from gpushard.merger import destination
from gpushard.runner import causes
from gpushard.runner.workers import worker_table

#: The most rows that a table shows. `status --json` and the job's own files have all of them.
_MAX_ROWS = 300
_MAX_CAUSES = 20


def render(snapshot: Snapshot) -> str:
    """Return the page."""
    status = statuses.describe(snapshot)
    values = {
        "version": metadata.version("gpushard"),
        "now": time.time(),
        "status": status,
        "name": snapshot.job.root.name,
        "max_rows": _MAX_ROWS,
        "state": _state(status, snapshot),
        "runs": [(run, snapshot.is_current(run)) for run in snapshot.records],
        "curves": previews.of_training(snapshot.job) if snapshot.training else {},
        "paragraphs": [],
        **_provenance(snapshot),
    }
    if snapshot.training:
        trainings = [run for run in snapshot.current_records if run.subcommand == "train"]
        # A script may have been edited since an earlier training, which gpushard cannot judge.
        with_workers = [run for run in trainings if run.workers]
        with_workers = [run for run in with_workers if run.files == with_workers[-1].files]
        summary = {"training": snapshot.training}
        values["paragraphs"] = [methods.paragraph(summary, with_workers, None)]
    if snapshot.plan:
        shard_values = _shard_values(snapshot, status)
        values |= shard_values | {"paragraphs": values["paragraphs"] + shard_values["paragraphs"]}
    return _template(_secrets(snapshot)).render(values)


def _shard_values(snapshot: Snapshot, status: JsonObject) -> JsonObject:
    """Return the values for the parts of the page that describe the plan's shards."""
    timeline = timelines.build(snapshot)
    by_lane = [time_use.of_lane(lane) for lane in timeline.lanes]
    seconds = time_use.added([*by_lane, time_use.of_runs(timeline)])
    worker = _worker_label(snapshot, status)
    values: JsonObject = {
        "worker": worker,
        "verdict": diagnosis.explain(timeline, seconds, _worker_traits(snapshot)),
        "timeline": timeline,
        "shares": _shares(seconds),
        "devices": list(map(partial(_device_row, snapshot.tokens), timeline.lanes, by_lane)),
        "failed": _grouped_by_cause(status["failed"]),
        "retried": _retried(timeline, status),
        "skips": skipped.list_skips(snapshot.receipts),
        "samples": sorted(status.get("samples", ()), key=lambda sample: sample["state"] == "done"),
        "preview": previews.of_results(snapshot),
        "paragraphs": [],
    }
    if timeline.lanes and timeline.seconds > 0:
        values["lanes"] = timeline_charts.draw_lanes(timeline)
        values["resumes"] = len(timeline_charts.resume_positions(timeline))
        values["rate"] = timeline_charts.draw_rate(timeline)
        values["utilisation"] = timeline_charts.draw_utilisation(timeline)
        values["memory"] = timeline_charts.draw_memory(timeline)
    if snapshot.receipts and worker:
        producing_runs = _producing_runs(timeline)
        paragraph = methods.paragraph(status, producing_runs, worker)
        if timeline.estimated_count and producing_runs:
            unrecorded = console.count(timeline.estimated_count, "shard result")
            paragraph += f" For {unrecorded}, the run that made them is not recorded."
        values["paragraphs"] = [paragraph]
    return values


def _state(status: JsonObject, snapshot: Snapshot) -> JsonObject:
    """Return the job's state and its cause. Unlike in `status`, the merge counts too."""
    state = status["state"]
    if not snapshot.plan:
        return {"name": state, "cause": status["training"]["cause"]}
    runs = [run for run in snapshot.current_records if run.subcommand != "train"]
    if any(run.state == RunState.RUNNING for run in runs):
        return {"name": "running", "cause": None}
    # A command that neither computes nor writes a file leaves the job as it was.
    runs = [run for run in runs if run.workers or run.output not in (None, destination.STDOUT)]
    last_run = max(runs, key=lambda run: run.started + run.seconds, default=None)
    if last_run is None or last_run.state == RunState.DONE:
        return {"name": state, "cause": None}
    if last_run.state == RunState.FAILED:
        return {"name": "failed", "cause": last_run.cause}
    return {"name": "stopped", "cause": f"The last `{last_run.subcommand}` was {last_run.state}."}


def _worker_label(snapshot: Snapshot, status: JsonObject) -> str | None:
    recorded = [run.worker for run in snapshot.current_records if run.worker]
    if recorded:
        return recorded[-1]
    return status["worker"] and redaction.redact_command(shlex.split(status["worker"]))


def _worker_traits(snapshot: Snapshot) -> diagnosis.WorkerTraits:
    if snapshot.generation is None:
        return diagnosis.WorkerTraits()
    worker = worker_table.restore(generations.last_worker(snapshot.job, snapshot.generation))
    return diagnosis.WorkerTraits(
        worker_table.kind_of(worker).stays_loaded, worker_table.describe(worker).could_prepare
    )


def _producing_runs(timeline: Timeline) -> list[RunRecord]:
    """Return the runs that have published a result."""
    origins = {track.origin for lane in timeline.lanes for track in lane.tracks if track.successes}
    return [run for run in timeline.runs if run.started in origins]


def _shares(seconds: Seconds) -> list[tuple[str, float]]:
    """Return the uses that took at least half a percent of the time, from the largest."""
    total = sum(seconds.values()) or 1
    shares = [(str(use), amount / total) for use, amount in seconds.items() if amount > total / 200]
    return sorted(shares, key=lambda share: -share[1])


def _device_row(kept_tokens: set[str], lane: Lane, seconds: Seconds) -> JsonObject:
    records = sum(success.records for success in lane.successes())
    busy_seconds = sum(success.end - success.start for success in lane.successes())
    return {
        "name": lane.name,
        "card": lane.card,
        "shards": sum(each.shards for each in lane.successes() if each.token in kept_tokens),
        "rate": records / (busy_seconds or 1),
        "computing": seconds[TimeUse.COMPUTING] / (sum(seconds.values()) or 1),
        "busy": timelines.mean_utilisation([lane]),
        "peak_bytes": max((sample.used_bytes for sample in lane.samples()), default=0),
        "failures": sum(len(track.failures) for track in lane.tracks),
        "is_retired": any(track.retirement for track in lane.tracks),
    }


def _grouped_by_cause(failures: Sequence[JsonObject]) -> list[JsonObject]:
    """Return the first failure with each cause, together with all shards that had that cause."""
    groups = defaultdict(list)
    for failure in failures:
        groups[causes.grouping_key(failure["cause"])].append(failure)
    return [
        group[0] | {"shards": console.shards({failure["shard"] for failure in group})}
        for group in list(groups.values())[:_MAX_CAUSES]
    ]


def _retried(timeline: Timeline, status: JsonObject) -> list[JsonObject]:
    """Describe the failed attempts at shards that do not count as failed now."""
    still_failed = {failure["shard"] for failure in status["failed"]}
    attempts = [
        {"shard": failure.shard, "device": lane.name, "cause": failure.cause}
        for lane in timeline.lanes
        for track in lane.tracks
        for failure in track.failures
        if failure.shard not in still_failed
    ]
    return _grouped_by_cause(attempts)


def _provenance(snapshot: Snapshot) -> JsonObject:
    """Return the distinct cards, files and libraries of the current runs."""
    runs = snapshot.current_records
    workers = (worker for run in runs for worker in run.workers)
    cards = {
        (card["uuid"], card["driver"]): card | {"host": worker["host"]}
        for worker in workers
        for card in worker["cards"]
    }
    files = {(file["path"], file["sha256"]): file for run in runs for file in run.files}
    return {
        "cards": list(cards.values()),
        "files": list(files.values()),
        "libraries": sorted({item for run in runs for item in run.libraries.items()}),
        "interpreter_libraries": sorted(
            {item for run in runs for item in run.interpreter_libraries.items()}
        ),
    }


def _secrets(snapshot: Snapshot) -> list[str]:
    """Return the secrets that the worker was given, and so may have printed."""
    if snapshot.plan is None or snapshot.generation is None:
        return redaction.known_secrets()
    worker = worker_table.restore(snapshot.generation.worker)
    cells = sheet_rows.all_cells(snapshot.job, snapshot.plan)
    return redaction.known_secrets([*cells, *flags.to_arguments(*worker.groups)])


def _template(secrets: Sequence[str]) -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "number": "{:,}".format,
        "percent": "{:.0%}".format,
        "counted": console.count,
        "size": console.size,
        "duration": console.duration,
        "rate": console.rate,
        "utc": lambda unix_time: history.iso_time(unix_time).replace("T", " ").replace("Z", " UTC"),
        "redacted": partial(redaction.redact, secrets=secrets),
    }
    return environment.from_string(
        (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    )
