"""`status`: the state of a job, read from its folder alone."""

from collections import defaultdict
from collections.abc import Iterator
from textwrap import indent
from typing import Any

from gpushard.base import console, storage
from gpushard.job import (
    Job,
    Plan,
    baselines,
    datasets,
    generations,
    heartbeats,
    input_warnings,
    plan as plans,
    results,
    side_files,
    skipped,
)
from gpushard.job.results import Listing, Receipt
from gpushard.runner.workers import worker_table
from gpushard.splitter.datasets import splitting
from gpushard.training import folder as training_folder
from gpushard.training.folder import TrainingProgress

_FAILURES_SHOWN = 10


def with_training(job: Job) -> dict[str, Any]:
    """A job folder may hold a plan, a training, or both."""
    if not (training := training_folder.status(job)):
        return gather(job)
    own = (
        gather(job)
        if storage.exists(job.plan)
        else {"job": str(job.root), "state": training["state"]}
    )
    return own | {"training": training}


def gather(job: Job) -> dict[str, Any]:
    """docs/commands.md describes the keys."""
    plan = plans.load(job)
    generation = generations.latest(job)
    number = generation.number if generation else 0
    folder = datasets.results(job, plan, generation.folder if generation else 0)
    listing = folder.list()
    receipts = folder.receipts(listing)
    done = {shard for receipt in receipts for shard in receipt.span}
    runs = heartbeats.live(job, number)
    running: dict[int, dict[str, Any]] = {
        shard: {"shard": shard, "host": host, "device": device, "fraction": fraction}
        for run in runs
        for shard, host, device, fraction in run.running
        if shard not in done
    }
    failed = [
        {
            "shard": shard,
            "place": plan.place(shard),
            "device": failure.device,
            "cause": failure.cause,
            "log": str(job.logs / failure.log) if failure.log else None,
            "log_tail": failure.log_tail,
        }
        for shard, failure in sorted(results.failures(job, number).items())
        if shard not in done and shard not in running
    ]
    left = sum(shard.weight for at, shard in enumerate(plan.shards) if at not in done)
    left -= sum(plan.shards[at].weight * entry["fraction"] for at, entry in running.items())
    speed = sum(run.weight_per_second for run in runs)
    waiting = len(plan.shards) - len(done) - len(running) - len(failed)
    state = "running" if runs else "failed" if failed else "stopped" if generation else "new"
    if len(done) == len(plan.shards):
        state = "failed" if datasets.refused(plan) else "done"
    new_files = splitting.new_files(job, plan)
    worker = generation and worker_table.restore(generations.last_worker(job, generation))
    return {
        "job": str(job.root),
        "state": state,
        "inputs": plan.paths,
        "worker": worker and worker_table.label(worker),
        "shards": {
            "total": len(plan.shards),
            "done": len(done),
            "running": len(running),
            "failed": len(failed),
            "waiting": waiting,
        },
        "records_in": sum(receipt.records_in for receipt in receipts),
        "records_out": sum(receipt.records_out for receipt in receipts),
        "records_skipped": len(skipped.among(receipts)),
        "records_per_second": sum(run.records_per_second for run in runs) if runs else None,
        "seconds_left": left / speed if speed else None,
        "runs": len(runs),
        "running": [running[shard] for shard in sorted(running)],
        "failed": failed,
        "devices": _devices(receipts, runs),
        "notes": _notes(job, generation, listing, receipts) + ([new_files] if new_files else []),
    } | ({"samples": _samples(job, plan, done, set(running), failed)} if plan.has_samples else {})


def _samples(
    job: Job, plan: Plan, done: set[int], running: set[int], failed: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    causes = {failure["shard"]: failure["cause"] for failure in failed}
    found = []
    for sample in datasets.of(job, plan):
        cause = next((causes[shard] for shard in sample.shards if shard in causes), None)
        finished = len(done.intersection(sample.shards))
        state = "failed" if cause else "done" if finished == len(sample.shards) else "waiting"
        state = state if running.isdisjoint(sample.shards) else "running"
        found.append((sample.name, state, len(sample.shards), finished, cause))
    found += [(name, "failed", 0, 0, cause) for name, cause in datasets.refused(plan).items()]
    keys = "name", "state", "shards", "shards_done", "cause"
    return [dict(zip(keys, row, strict=True)) for row in found]


def _devices(receipts: list[Receipt], runs: list[heartbeats.Heartbeat]) -> list[dict[str, Any]]:
    made: dict[tuple[str, str], list[Receipt]] = defaultdict(list)
    for receipt in receipts:
        made[receipt.host, receipt.device].append(receipt)
    retired = {(host, device) for run in runs for host, device in run.retired}
    busy = {(host, device) for run in runs for _, host, device, _ in run.running}
    return [
        {
            "host": key[0],
            "device": key[1],
            "shards": sum(receipt.shards for receipt in made[key]),
            "records": (count := sum(receipt.records_in for receipt in made[key])),
            "records_per_worker_second": count / (sum(r.seconds for r in made[key]) or 1),
            "retired": key in retired,
        }
        for key in sorted(made.keys() | retired | busy)
    ]


def _notes(
    job: Job, generation: generations.Generation | None, listing: Listing, receipts: list[Receipt]
) -> list[str]:
    notes = input_warnings.notes(receipts)
    if generation:
        notes += baselines.notes(job, generation.number) + side_files.notes(job, generation.number)
    if skips := skipped.among(receipts):
        notes.append(f"{skipped.note(skips)}, which {job.skipped} lists.")
    if generation and (mixture := generations.mixture(generation, receipts)):
        notes.append(mixture)
    if damaged := listing.damaged | (listing.done - {at for one in receipts for at in one.span}):
        notes.append(f"damage was found in {console.shards(damaged)}, to be computed again.")
    if storage.exists(job.accepted_inputs) and not storage.exists(job.checksums):
        notes.append("the input was accepted with --accept-input.")
    if listing.cleaned:
        notes.append("the shard results were removed by `merge --clean`.")
    return notes


def render(status: dict[str, Any]) -> str:
    top = _of_shards(status) if "shards" in status else f"Job      {status['job']}"
    return "\n".join([top, *(_of_training(status["training"]) if "training" in status else ())])


def _of_training(training: dict[str, Any]) -> Iterator[str]:
    yield f"Training {training['state']}"
    if training["step"]:
        progress = TrainingProgress(
            **{key: training[key] for key in TrainingProgress.__annotations__}
        )
        yield f"At       {progress}"
    if training["best_step"]:
        loss = training["best_validation_loss"]
        yield f"Best     step {training['best_step']:,}, with a validation loss of {loss:.6g}"
    if training["checkpoint_step"]:
        yield f"Saved    step {training['checkpoint_step']:,}"
    if training["cause"]:
        yield f"Cause    {training['cause']}"


def _of_shards(status: dict[str, Any]) -> str:
    shards = status["shards"]
    more = len(status["inputs"]) - 3
    lines = [
        f"Job      {status['job']} ({status['state']})",
        f"Input    {', '.join(status['inputs'][:3])}" + (f" and {more:,} more" if more > 0 else ""),
        f"Worker   {status['worker'] or 'none yet'}",
        f"Shards   {shards['done']:,} of {shards['total']:,} done, {shards['running']:,} running, "
        f"{shards['failed']:,} failed, {shards['waiting']:,} waiting",
        f"Records  {status['records_in']:,} in, {status['records_out']:,} out",
    ]
    if status["seconds_left"] is not None:
        lines.append(
            f"Rate     {console.rate(status['records_per_second'])} records/s from "
            f"{console.count(status['runs'], 'run')}, "
            f"{console.duration(status['seconds_left'])} left"
        )
    lines += [f"Note     {note}" for note in status["notes"]]
    if status["devices"]:
        rows = [["device", "shards", "records", "records/s a worker", "now"]]
        rows += [_device_row(device, status["running"]) for device in status["devices"]]
        lines += ["", console.table(rows)]
    if "samples" in status:
        rows = [["sample", "shards done", "state"], *map(_sample_row, status["samples"])]
        lines += ["", console.table(rows)]
    for failure in status["failed"][:_FAILURES_SHOWN]:
        lines += [
            "",
            f"shard {failure['shard']} ({failure['place']}) failed on {failure['device']}:",
        ]
        lines.append(f"  {failure['cause']}")
        if failure["log"]:
            lines += [f"  Log: {failure['log']}", indent(failure["log_tail"], "  | ")]
    if rest := [failure["shard"] for failure in status["failed"][_FAILURES_SHOWN:]]:
        lines += ["", f"Also failed: {console.shards(rest)}. --json has their causes."]
    return "\n".join(lines).rstrip()


def _sample_row(sample: dict[str, Any]) -> list[str]:
    cause = f": {sample['cause']}" if sample["cause"] else ""
    shards = f"{sample['shards_done']:,} of {sample['shards']:,}"
    return [sample["name"], shards, sample["state"] + cause]


def _device_row(device: dict[str, Any], running: list[dict[str, Any]]) -> list[str]:
    key = device["host"], device["device"]
    now = [entry["shard"] for entry in running if (entry["host"], entry["device"]) == key]
    return [
        " ".join(key),
        f"{device['shards']:,}",
        f"{device['records']:,}",
        console.rate(device["records_per_worker_second"]),
        "retired" if device["retired"] else console.shards(now) if now else "",
    ]
