"""--debug: run the worker on the first shard, attached to the terminal, and keep nothing."""

import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from gpushard.base import IncompleteError, UsageError, console, errors, parallel
from gpushard.commands import limited, run
from gpushard.commands.merge import origin_of
from gpushard.commands.options import RunRequest
from gpushard.commands.trial import compressed_start
from gpushard.commands.trial.workspace import isolate, temporary_job, with_one_preparer
from gpushard.job import Job, Receipt, datasets, generations, plan as plans, skipped
from gpushard.job.dependencies import Policy
from gpushard.merger import excerpts
from gpushard.runner import causes, messages, run as running
from gpushard.runner.gpus import devices, visibility
from gpushard.runner.messages import Done, Failed, Setup
from gpushard.runner.workers import foreground, guardian, worker_table

_LINES_SHOWN = 5


def debug_job(request: RunRequest) -> None:
    """Compute the first shard in a temporary job, and leave the real job and output alone."""
    if request.devices.ray is not None:
        raise UsageError("--debug runs the worker on this host, so leave out --ray.")
    request = replace(
        request,
        # The output is never written, so an existing file of that name is no obstacle.
        merging=replace(request.merging, force=bool(request.paths.output)),
        running=replace(request.running, rerun_changed=False, stall_timeout=0),
        splitting=replace(request.splitting, limit=request.trying.limit),
    )
    limited.check_input_is_named(request)
    (placement, *_), _ = devices.place_workers(request.devices)
    with temporary_job(Job.at(request.paths.job), with_plan=not request.paths.named) as mirror:
        worker = run.check_request(mirror, request)
        if worker_table.kind_of(worker.spec).stays_loaded:  # Preparers would share the terminal.
            worker = with_one_preparer(worker)
        if not request.trying.limit:
            request, _ = compressed_start.shorten(mirror, request)
        with console.captured():
            job, plan = run.ensure_plan(mirror, request, worker)
        if plan.has_samples:
            job = datasets.list_datasets(job, plan)[0].job
            plan = plans.load(job)
        job = isolate(job, plan, "debug")
        generation = generations.enter(job, plan, worker.incoming, Policy())
        work = running.make_work(job, generation, worker, request.running)
        console.info(f"Computing {plan.place(0)} on {placement.device}. Nothing will be kept.")
        variables = visibility.worker_environment(placement.visible, parallel.cores())
        setup = replace(work.setup, device=placement.device)
        receipt = _compute(job, setup, variables)
        console.info(
            f"The shard succeeded in {console.duration(receipt.seconds)}: "
            f"{console.count(receipt.records_in, 'record')} in, {receipt.records_out:,} out."
        )
        for skip in skipped.list_skips([receipt]):
            console.warn(f"--skip-bad left out {skip.place}: {skip.cause}")
        if lines := excerpts.first_lines(origin_of(job, plan, generation), receipt, _LINES_SHOWN):
            console.info("Its result begins:\n" + "\n".join(f"  {line}" for line in lines))


def _compute(job: Job, setup: Setup, variables: dict[str, str]) -> Receipt:
    """Start a worker that shares this process's standard streams, and wait for its outcome."""
    mailbox = job.root / "foreground.json"
    mailbox.write_bytes(messages.encode(setup))
    command = [sys.executable, "-P", "-u", "-m", foreground.__name__, str(mailbox)]
    with subprocess.Popen(command, env=variables, preexec_fn=guardian.die_with_parent) as process:
        try:
            with _leaving_ctrl_c_to_the_worker():
                status = process.wait()
        finally:
            process.kill()
    match messages.decode(mailbox.read_bytes()):
        case Done(receipt) if receipt:
            return Receipt.from_json(receipt)
        case Failed(cause, error_name) if error_name not in (None, "AttemptError"):
            raise getattr(errors, error_name)(cause)
        case Failed(cause):
            raise IncompleteError(f"The worker failed: {cause.rstrip('.')}.")
    raise IncompleteError(f"The shard is unfinished: {causes.describe_exit('the worker', status)}.")


@contextmanager
def _leaving_ctrl_c_to_the_worker() -> Iterator[None]:
    """Ignore SIGINT, which the terminal sends to the worker too, and which a debugger may use."""
    if threading.current_thread() is not threading.main_thread() or not sys.stdin.isatty():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
