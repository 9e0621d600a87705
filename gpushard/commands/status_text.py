"""Format a job's status for a person to read."""

from collections.abc import Iterator
from textwrap import indent

from gpushard.base import console
from gpushard.base.json_types import JsonObject
from gpushard.training.folder import TrainingProgress

_MAX_INPUTS_SHOWN = 3
_MAX_FAILURES_SHOWN = 10
_ACTIVITIES = ("preparing", "waiting", "computing")


def render(status: JsonObject) -> str:
    """Format the dictionary that `status.job_status` returns."""
    if "shards" in status:
        lines = ["\n".join(_shard_lines(status)).rstrip()]
    else:
        lines = [f"Job      {status['job']}"]
    if "training" in status:
        lines += _training_lines(status["training"])
    return "\n".join(lines)


def _training_lines(training: JsonObject) -> Iterator[str]:
    yield f"Training {training['state']}"
    if training["step"]:
        progress = TrainingProgress(
            **{key: training[key] for key in TrainingProgress.__annotations__}
        )
        yield f"At       {progress}"
        if progress.best_step:
            yield f"Best     step {progress.best_step:,}, with {progress.best_figures}"
    if training["checkpoint_step"]:
        yield f"Saved    step {training['checkpoint_step']:,}"
    if training["cause"]:
        yield f"Cause    {training['cause']}"


def _shard_lines(status: JsonObject) -> Iterator[str]:
    shards = status["shards"]
    inputs = ", ".join(status["inputs"][:_MAX_INPUTS_SHOWN])
    hidden_inputs = len(status["inputs"]) - _MAX_INPUTS_SHOWN
    if hidden_inputs > 0:
        inputs += f" and {hidden_inputs:,} more"
    yield f"Job      {status['job']} ({status['state']})"
    yield f"Input    {inputs}"
    yield f"Worker   {status['worker'] or 'none yet'}"
    yield (
        f"Shards   {shards['done']:,} of {shards['total']:,} done, {shards['running']:,} running, "
        f"{shards['failed']:,} failed, {shards['waiting']:,} waiting"
    )
    yield f"Records  {status['records_in']:,} in, {status['records_out']:,} out"
    if status["seconds_left"] is not None:
        yield (
            f"Rate     {console.rate(status['records_per_second'])} records/s from "
            f"{console.count(status['runs'], 'run')}, "
            f"{console.duration(status['seconds_left'])} left"
        )
    if status["provenance"]:
        last_run = status["provenance"][-1]
        yield (
            f"Last     `{last_run['subcommand']}` of gpushard {last_run['version']}, started "
            f"{last_run['started']} ({last_run['state']})"
        )
    for note in status["notes"]:
        yield f"Note     {note}"
    if status["devices"]:
        header = ["device", "shards", "records", "records/s a worker", *_ACTIVITIES, "now"]
        rows = [_device_row(device, status["running"]) for device in status["devices"]]
        yield ""
        yield console.table([header, *rows])
    if status["advice"]:
        yield status["advice"]
    if "samples" in status:
        rows = [_sample_row(sample) for sample in status["samples"]]
        yield ""
        yield console.table([["sample", "shards done", "state"], *rows])
    yield from _failure_lines(status["failed"])


def _failure_lines(failures: list[JsonObject]) -> Iterator[str]:
    for failure in failures[:_MAX_FAILURES_SHOWN]:
        yield ""
        yield f"shard {failure['shard']} ({failure['place']}) failed on {failure['device']}:"
        yield f"  {failure['cause']}"
        if failure["log"]:
            yield f"  Log: {failure['log']}"
            yield indent(failure["log_tail"], "  | ")
    hidden = [failure["shard"] for failure in failures[_MAX_FAILURES_SHOWN:]]
    if hidden:
        yield ""
        yield f"Also failed: {console.shards(hidden)}. --json has their causes."


def _sample_row(sample: JsonObject) -> list[str]:
    state = sample["state"]
    if sample["cause"]:
        state += f": {sample['cause']}"
    return [sample["name"], f"{sample['shards_done']:,} of {sample['shards']:,}", state]


def _device_row(device: JsonObject, running: list[JsonObject]) -> list[str]:
    current_shards = [
        entry["shard"]
        for entry in running
        if entry["host"] == device["host"] and entry["device"] == device["device"]
    ]
    if device["retired"]:
        activity = "retired"
    elif current_shards:
        activity = console.shards(current_shards)
    else:
        activity = ""
    return [
        f"{device['host']} {device['device']}",
        f"{device['shards']:,}",
        f"{device['records']:,}",
        console.rate(device["records_per_worker_second"]),
        *(f"{device[f'{name}_seconds'] / (device['seconds'] or 1):.0%}" for name in _ACTIVITIES),
        activity,
    ]
