"""`status`: gather the state of a job, from its folder alone."""

from collections import defaultdict
from dataclasses import replace

from gpushard.base import console, storage
from gpushard.base.json_types import JsonObject
from gpushard.commands import limited
from gpushard.commands.snapshots import Snapshot, take_snapshot
from gpushard.job import (
    Job,
    Plan,
    baselines,
    datasets,
    generations,
    heartbeats,
    history,
    input_warnings,
    results,
    side_files,
    skipped,
)
from gpushard.job.results import Listing, Receipt
from gpushard.runner.progress import advice
from gpushard.runner.progress.usage import Usage
from gpushard.runner.workers import worker_table
from gpushard.splitter.datasets import splitting


def job_status(job: Job) -> JsonObject:
    """Return the status of a job folder, which may hold a plan, a training, or both.

    docs/commands.md describes the keys.
    """
    return describe(take_snapshot(job))


def describe(snapshot: Snapshot) -> JsonObject:
    """Return the status that a snapshot shows."""
    status: JsonObject = {"job": str(snapshot.job.root)}
    if snapshot.plan:
        status |= _shard_status(snapshot, snapshot.plan)
    if snapshot.training:
        status.setdefault("state", snapshot.training["state"])
        status["training"] = snapshot.training
    status["provenance"] = [
        history.describe(record) | {"is_current": snapshot.is_current(record)}
        for record in snapshot.records
    ]
    return status


def _shard_status(snapshot: Snapshot, plan: Plan) -> JsonObject:
    """Return the part of the status that describes the plan's shards."""
    job = snapshot.job
    generation = snapshot.generation
    generation_number = generation.number if generation else 0
    receipts = snapshot.receipts
    runs = heartbeats.read_live(job, generation_number)
    done = {shard for receipt in receipts for shard in receipt.span}
    running = _running_shards(runs, done)
    failed = _failed_shards(job, plan, generation_number, done | running.keys())

    if len(done) == len(plan.shards):
        state = "failed" if datasets.rejected_samples(plan) else "done"
    elif runs:
        state = "running"
    elif failed:
        state = "failed"
    elif generation:
        state = "stopped"
    else:
        state = "new"
    notes = _notes(job, generation, snapshot.listing, receipts)
    if limit_note := limited.note(plan):
        notes.insert(0, limit_note)
    if new_files_note := splitting.describe_new_files(job, plan):
        notes.append(new_files_note)
    if sheet_note := splitting.describe_edited_rows(job, plan):
        notes.append(sheet_note)
    usage = Usage()
    for receipt in receipts:
        usage.add(receipt)
    worker = None
    if generation:
        worker = worker_table.label(worker_table.restore(generations.last_worker(job, generation)))

    status = {
        "state": state,
        "inputs": plan.paths,
        "worker": worker,
        "shards": {
            "total": len(plan.shards),
            "done": len(done),
            "running": len(running),
            "failed": len(failed),
            "waiting": len(plan.shards) - len(done) - len(running) - len(failed),
        },
        "records_in": sum(receipt.records_in for receipt in receipts),
        "records_out": sum(receipt.records_out for receipt in receipts),
        "records_skipped": len(skipped.list_skips(receipts)),
        "records_per_second": sum(run.records_per_second for run in runs) if runs else None,
        "seconds_left": _seconds_left(plan, runs, done, running),
        "runs": len(runs),
        "running": [running[shard] for shard in sorted(running)],
        "failed": failed,
        "devices": _devices(receipts, runs),
        "notes": notes,
        "advice": _advice(usage),
        "time_shares": _time_shares(usage, snapshot.current_records),
    }
    if plan.has_samples:
        status["samples"] = _samples(job, plan, done, set(running), failed)
    return status


def _running_shards(runs: list[heartbeats.Heartbeat], done: set[int]) -> dict[int, JsonObject]:
    running = {}
    for run in runs:
        for shard, host, device, fraction in run.running:
            if shard not in done:
                running[shard] = {
                    "shard": shard,
                    "host": host,
                    "device": device,
                    "fraction": fraction,
                }
    return running


def _failed_shards(
    job: Job, plan: Plan, generation_number: int, done_or_running: set[int]
) -> list[JsonObject]:
    return [
        {
            "shard": shard,
            "place": plan.place(shard),
            "device": failure.device,
            "cause": failure.cause,
            "log": str(job.logs / failure.log) if failure.log else None,
            "log_tail": failure.log_tail,
        }
        for shard, failure in sorted(results.read_failures(job, generation_number).items())
        if shard not in done_or_running
    ]


def _seconds_left(
    plan: Plan, runs: list[heartbeats.Heartbeat], done: set[int], running: dict[int, JsonObject]
) -> float | None:
    """Estimate the time to finish at the current speed. Return None if that is unknown."""
    weight_per_second = sum(run.weight_per_second for run in runs)
    if not weight_per_second:
        return None
    unfinished = sum(shard.weight for index, shard in enumerate(plan.shards) if index not in done)
    in_progress: float = sum(
        plan.shards[index].weight * entry["fraction"] for index, entry in running.items()
    )
    return (unfinished - in_progress) / weight_per_second


def _samples(
    job: Job, plan: Plan, done: set[int], running: set[int], failed: list[JsonObject]
) -> list[JsonObject]:
    causes = {failure["shard"]: failure["cause"] for failure in failed}
    rows = []
    for sample in datasets.list_datasets(job, plan):
        cause = next((causes[shard] for shard in sample.shards if shard in causes), None)
        shards_done = len(done.intersection(sample.shards))
        if running.intersection(sample.shards):
            state = "running"
        elif cause:
            state = "failed"
        elif shards_done == len(sample.shards):
            state = "done"
        else:
            state = "waiting"
        rows.append((sample.name, state, len(sample.shards), shards_done, cause))
    for name, cause in datasets.rejected_samples(plan).items():
        rows.append((name, "failed", 0, 0, cause))
    keys = ("name", "state", "shards", "shards_done", "cause")
    return [dict(zip(keys, row, strict=True)) for row in rows]


def _devices(receipts: list[Receipt], runs: list[heartbeats.Heartbeat]) -> list[JsonObject]:
    """Describe each device that has made a result, is busy or has been retired."""
    receipts_by_device: dict[tuple[str, str], list[Receipt]] = defaultdict(list)
    for receipt in receipts:
        receipts_by_device[receipt.host, receipt.device].append(receipt)
    retired = {(host, device) for run in runs for host, device in run.retired}
    busy = {(host, device) for run in runs for _, host, device, _ in run.running}
    devices = []
    for host, device in sorted(receipts_by_device.keys() | retired | busy):
        device_receipts = receipts_by_device[host, device]
        records = sum(receipt.records_in for receipt in device_receipts)
        seconds = sum(receipt.seconds for receipt in device_receipts)
        devices.append(
            {
                "host": host,
                "device": device,
                "shards": sum(receipt.shards for receipt in device_receipts),
                "records": records,
                "records_per_worker_second": records / (seconds or 1),
                "seconds": seconds,
                "preparing_seconds": sum(receipt.preparing_seconds for receipt in device_receipts),
                "waiting_seconds": sum(receipt.waiting_seconds for receipt in device_receipts),
                "computing_seconds": sum(receipt.computing_seconds for receipt in device_receipts),
                "retired": (host, device) in retired,
            }
        )
    return devices


def _time_shares(usage: Usage, records: list[history.RunRecord]) -> dict[str, float] | None:
    """Return each activity's share of the workers' time, or None if no shard is done."""
    if not usage.shards:
        return None
    usage = replace(usage)
    start_ups = [record.start_up_seconds for record in records if record.start_up_seconds]
    if start_ups:
        usage.account_for_start_up(start_ups[-1])
    usage.starting_seconds += sum(record.loading_seconds for record in records)
    total = sum(usage.seconds) or 1
    return {name: seconds / total for name, seconds in usage.seconds._asdict().items()}


def _advice(usage: Usage) -> str | None:
    """Return advice if the workers have spent much time on waiting for their records."""
    return advice.on_feeding(usage.seconds) if advice.is_long_enough(usage.seconds, 1) else None


def _notes(
    job: Job, generation: generations.Generation | None, listing: Listing, receipts: list[Receipt]
) -> list[str]:
    """Return a sentence for each unusual fact about the results."""
    notes = input_warnings.notes(receipts)
    if generation:
        notes += baselines.notes(job, generation.number) + side_files.notes(job, generation.number)
    if skips := skipped.list_skips(receipts):
        notes.append(f"{skipped.note(skips)}, which {job.skipped} lists.")
    kept_note = generations.kept_results_note(generation, receipts) if generation else None
    if kept_note:
        notes.append(kept_note)
    with_readable_receipt = {shard for receipt in receipts for shard in receipt.span}
    damaged = listing.damaged | (listing.done - with_readable_receipt)
    if damaged:
        notes.append(
            f"damage was found in {console.shards(damaged)}, which will be computed again."
        )
    if storage.exists(job.accepted_inputs) and not storage.exists(job.checksums):
        notes.append("the input was accepted with --accept-input.")
    if listing.cleaned:
        notes.append("the shard results were removed by `merge --clean`.")
    return notes
