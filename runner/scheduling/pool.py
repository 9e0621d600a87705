"""The worker pool, which hands shards to free workers and acts on their replies."""

import queue
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gpushard.base import errors, processes, redaction, storage
from gpushard.job import Failure, Generation, Job, Receipt, generations
from gpushard.job.span_selection import single_shard
from gpushard.runner import causes, messages
from gpushard.runner.messages import Exited, Failed, Reply, Request, Setup
from gpushard.runner.options import RunOptions
from gpushard.runner.scheduling.batch_limits import BatchLimits
from gpushard.runner.scheduling.claims import Claims
from gpushard.runner.scheduling.observer import Observer
from gpushard.runner.scheduling.retries import Retries
from gpushard.runner.scheduling.slots import Attempt, Process, Slot
from gpushard.runner.scheduling.spans import Peer, Spans
from gpushard.runner.scheduling.stalls import Stalls, waking_clock

#: The longest wait for a reply, and the interval between the periodic checks.
_TICK_SECONDS = 0.1
#: A worker that gave a sign of life this recently is not checked for a stall.
_RECENT_SECONDS = 0.25
#: The interval between checks that no other run has restarted the job.
_GENERATION_CHECK_SECONDS = 0.5
#: How long the pool waits to see whether the run gets the stop signal that a worker got.
_SHARED_SIGNAL_SECONDS = 1.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
#: These errors would be the same for every shard, so they end the run.
_FATAL_ERRORS = ("UsageError", "ChangedError", "UnexplainedChangeError", "StorageError")


@dataclass(frozen=True)
class Work:
    """A description of what a pool should compute, and how."""

    job: Job
    generation: Generation
    setup: Setup
    options: RunOptions
    #: If False, the worker is started again for each shard, and each start has its own log.
    stays_loaded: bool
    #: Whether the run may end once other live runs hold all remaining shards. An array task does
    #: so, to avoid holding its GPUs while the other tasks finish.
    may_leave: bool
    #: Whether the run is inside a batch scheduler's job, which may be cancelled or pre-empted.
    is_in_batch_job: bool = False
    #: Called with each new receipt. It may end the run by raising.
    on_result: Callable[[Receipt], None] = lambda _: None
    #: With --each, returns the number of the sample that a shard belongs to.
    sample_of: Callable[[int], int] | None = None
    #: Raises if a dependency has changed, unless a worker is known to have written that file.
    check_dependencies: Callable[[], None] = lambda: None


class _DelayedReply(NamedTuple):
    """A reply that will be handled at the time `due`."""

    due: float
    slot: Slot
    attempt: Attempt | None  # The slot's attempt when the reply arrived.
    reply: Reply


class Pool:
    """The loop that keeps a run's slots busy.

    All methods run on one thread. Replies arrive from other threads through a queue.
    """

    def __init__(
        self,
        work: Work,
        slots: list[Slot],
        claims: Claims,
        spans: Spans,
        observer: Observer,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._work = work
        self._slots = slots
        self._claims = claims
        self._observer = observer
        self._spans = spans
        self._clock = clock or waking_clock()
        self._stalls = Stalls(work.options.stall_timeout)
        self._batch_limits = BatchLimits()
        self._replies: queue.SimpleQueue[tuple[Slot, Reply]] = queue.SimpleQueue()
        self._delayed: deque[_DelayedReply] = deque()
        self._unreported: deque[Receipt] = deque()
        # The numbers of the slots whose workers saw a dependency change without explanation.
        self._paused: set[int] = set()
        self._next_check = 0.0
        self._next_generation_check = 0.0
        devices = [slot.device for slot in slots]
        self.retries = Retries(devices, work.options.retries, work.sample_of)

    def run(self) -> None:
        """Compute shards until this run has nothing more to do, and then end the workers."""
        try:
            if self._spans.are_possible:
                self._claims.free_abandoned()
            while self.step(_TICK_SECONDS):
                pass
        finally:
            self.shut_down()

    def step(self, timeout: float) -> bool:
        """Give out work, and handle one reply if it arrives within `timeout` seconds.

        Return False when the run is over.
        """
        if self._paused:
            self._resume_if_explained()
            self._report_results()
        else:
            self._fill_free_slots()
            self._report_results()
            if self._is_over():
                return False
        # The checks update the display. They come first because a reply may empty a slot, and the
        # run would then be shown as waiting.
        self._run_periodic_checks()
        with suppress(queue.Empty):
            slot, reply = self._replies.get(timeout=timeout)
            self._receive(slot, reply)
        return True

    def shut_down(self) -> None:
        """End every worker, and release the claims on their shards."""
        self._observer.closing()
        running = [slot.process for slot in self._slots if slot.process]
        for slot in self._slots:
            slot.close(at_once=slot.attempt is not None)
        try:
            for process in running:
                process.channel.wait()
                _remove_if_empty(process.log)
        finally:
            self._claims.release_all()

    # Giving out work

    def _fill_free_slots(self) -> None:
        if self.retries.is_hopeless():
            return
        usable_devices = self.retries.usable()
        for slot in self._slots:
            if not slot.free or slot.given_up or slot.device not in usable_devices:
                continue
            if span := self._claim_next_span(slot):
                self._start_attempt(slot, span)

    def _is_over(self) -> bool:
        """Return whether no attempt is running, and no further attempt will be made."""
        if not all(slot.free for slot in self._slots):
            return False
        if self.retries.is_hopeless():
            return True
        if not all(self.retries.is_exhausted(shard) for shard in self._claims.set_aside):
            return False
        if not self._may_stop():
            return False
        # List the folder again, because another run's span may have replaced one of our results.
        self._claims.refresh()
        return self._may_stop()

    def _may_stop(self) -> bool:
        if self._work.may_leave:
            return self._claims.others_hold_the_rest()
        return self._claims.nothing_left()

    def _resume_if_explained(self) -> None:
        """Repeat the paused attempts if a worker turns out to write the changed file itself.

        Do nothing until all other attempts have ended, because any of them may reveal such a write.
        If none has revealed one, `check_dependencies` raises.
        """
        busy = [(slot, slot.attempt) for slot in self._slots if slot.attempt]
        if any(slot.number not in self._paused for slot, _ in busy):
            return
        self._work.check_dependencies()
        self._paused.clear()
        for slot, attempt in busy:
            self._start_attempt(slot, attempt.span)

    def _claim_next_span(self, slot: Slot) -> range | None:
        """Claim a failed shard that this device may retry, or else a span of fresh shards."""
        retries = self.retries
        claims = self._claims
        retryable = [
            shard for shard in sorted(claims.set_aside) if retries.may_retry(shard, slot.device)
        ]
        for shard in retryable:
            # While nothing succeeds, a fresh shard is more informative than repeating a failure.
            is_worth_retrying = not retries.streak or retries.is_new_to(shard, slot.device)
            if is_worth_retrying and claims.retake(shard):
                return single_shard(shard)
        fresh = self._claim_fresh_shard(slot)
        if fresh is not None:
            return self._widen_to_span(slot, fresh)
        for shard in retryable:
            if shard in claims.set_aside and claims.retake(shard):
                return single_shard(shard)
        return None

    def _claim_fresh_shard(self, slot: Slot) -> int | None:
        """Claim a free shard, setting aside any shard whose sample has been abandoned."""
        if slot.upcoming is not None:
            self._claims.prefer(slot.upcoming)
            slot.upcoming = None
        while True:
            shard = self._claims.take()
            if shard is None or not self.retries.is_abandoned(shard):
                return shard
            self._claims.release(single_shard(shard), done=False)

    def _choose_upcoming(self, slot: Slot) -> int | None:
        """Return a free shard for the slot's worker to read ahead, if any is left.

        The shard is not claimed, so a worker that has nothing else to do can still take it.
        """
        others = [other for other in self._slots if other is not slot]
        reserved = {other.upcoming for other in others}
        # Free slots that have reserved nothing are about to take the first shards.
        usable_devices = self.retries.usable()
        takers = sum(
            other.free and other.upcoming is None and not other.given_up
            for other in others
            if other.device in usable_devices
        )
        unreserved = (shard for shard in self._claims.free_shards() if shard not in reserved)
        return next(islice(unreserved, takers, None), None)

    def _widen_to_span(self, slot: Slot, first: int) -> range:
        """Extend the claim on the shard `first` to the whole span that this worker should take."""
        span = self._spans.longest(first, slot.device)
        if len(span) > 1 and self._spans.is_adaptive:
            free_count, held_counts = self._claims.survey(first)
            # The workers of other runs are assumed to be halfway through their spans.
            peers = [Peer(None, held / 2, 0) for held in held_counts]
            peers += self._local_peers(slot)
            share = self._spans.fair_share(slot.device, free_count + 1, peers)
            span = span[:share]
        return self._claims.extend(span)

    def _local_peers(self, slot: Slot) -> list[Peer]:
        """Describe this run's other usable workers."""
        now = self._clock()
        usable_devices = self.retries.usable()
        peers = []
        for other in self._slots:
            if other is slot or other.given_up or other.device not in usable_devices:
                continue
            if attempt := other.attempt:
                peers.append(Peer(other.device, len(attempt.span), now - attempt.began_at))
            else:
                peers.append(Peer(other.device))
        return peers

    def _start_attempt(self, slot: Slot, span: range) -> None:
        """Send the span to the slot's worker, after launching a worker if the slot has none."""
        now = self._clock()
        if slot.process is None:
            slot.process = self._launch(slot)
        if self._work.stays_loaded:
            log = slot.process.log
            log_size = _file_size(log)
            slot.upcoming = self._choose_upcoming(slot)
            batch_limit = self._batch_limits.get(slot.device)
            request = Request(span.start, None, len(span), slot.upcoming, batch_limit)
        else:
            log = self._work.job.shard_log(span, processes.unique())
            log_size = 0
            request = Request(span.start, str(log), len(span))
        slot.attempt = Attempt(
            span, log, log_start=log_size, log_size=log_size, began_at=now, active_at=now
        )
        slot.process.channel.send(request)

    def _launch(self, slot: Slot) -> Process:
        log = self._work.job.worker_log(slot.number, processes.unique())
        setup = replace(
            self._work.setup,
            number=slot.number,
            device=slot.device,
            log=str(log),
            reloads=slot.reloads,
        )
        channel = slot.launch(setup, lambda reply: self._replies.put((slot, reply)))
        return Process(channel, log, self._clock())

    # Handling replies

    def _receive(self, slot: Slot, reply: Reply) -> None:
        """Handle a reply, but delay it for a moment if a stop signal may be its cause.

        If the run is about to get the same signal, the worker has not failed.
        """
        should_be_running = slot.process is not None and not slot.process.closing
        if should_be_running and self._may_follow_stop_signal(reply):
            due = self._clock() + _SHARED_SIGNAL_SECONDS
            self._delayed.append(_DelayedReply(due, slot, slot.attempt, reply))
            if isinstance(reply, Exited):
                slot.close(at_once=False)
        else:
            self._handle(slot, reply)

    def _may_follow_stop_signal(self, reply: Reply) -> bool:
        """Return whether the reply may be the effect of a signal that is on its way to the run.

        A batch scheduler signals a job's processes one by one, and Slurm can signal the run last.
        A script whose child was ended in that way may fail with any status or any output.
        """
        if self._work.is_in_batch_job:
            return isinstance(reply, Failed | Exited)
        return _reports_stop_signal(reply)

    def _handle(self, slot: Slot, reply: Reply) -> None:
        """Handle a reply about the worker process, or pass it to `_handle_attempt_reply`."""
        process = slot.process
        attempt = slot.attempt
        now = self._clock()
        assert process is not None
        match reply:
            case messages.Ready(note):
                process.ready = True
                self._observer.loaded(slot, now - process.launched_at, note)
                if attempt:
                    attempt.active_at = now
            case messages.Libraries():
                self._observer.imported(reply)
            case messages.BatchSize():
                process.batch_size = reply
                if reply.halved:
                    self._batch_limits.show_halving(slot.device, reply)
                if attempt:
                    attempt.active_at = now
            case messages.Exited(status):
                slot.process = None
                if attempt:
                    self._on_worker_death(slot, attempt, process, status)
                _remove_if_empty(process.log)
            case messages.Lost(reason):
                self._on_node_lost(slot, reason)
            case _ if attempt:
                self._handle_attempt_reply(slot, attempt, process, reply, now)

    def _handle_attempt_reply(
        self, slot: Slot, attempt: Attempt, process: Process, reply: Reply, now: float
    ) -> None:
        """Handle a reply that concerns the slot's running attempt."""
        match reply:
            case messages.Progress():
                attempt.progress = reply
                attempt.active_at = now
                if reply.started:
                    process.has_results = True
            case messages.Alive():
                attempt.active_at = now
            case messages.GpuLoad():
                self._observer.measured(slot, reply)
                if reply.busy:
                    attempt.busy_at = now
            case messages.Busy():
                attempt.busy_at = now
            case messages.Done(receipt):
                self._on_success(slot, attempt, Receipt.from_json(receipt) if receipt else None)
            case messages.Outdated():
                slot.reloads += 1
                slot.close(at_once=True)
                self._end_attempt(slot, attempt, done=False)
            case messages.Failed(error="UnexplainedChangeError") if process.ready:
                self._paused.add(slot.number)
            case messages.Failed():
                if reply.error and _ends_the_run(reply, attempt, process):
                    error_class = getattr(errors, reply.error)
                    raise error_class(reply.cause)
                # End the process if it failed to load. Also end it after an unknown exception,
                # which may be a CUDA error that leaves the process unusable.
                if not process.ready or reply.error is None:
                    slot.close(at_once=True)
                self._on_failure(slot, attempt, process, reply)

    def _on_success(self, slot: Slot, attempt: Attempt, receipt: Receipt | None) -> None:
        """Finish an attempt whose span is done. `receipt` is None if the worker sent none."""
        self._end_attempt(slot, attempt, done=True)
        if receipt is None:
            return
        self._observer.finished(slot, receipt)
        self._unreported.append(receipt)
        if not self._work.stays_loaded:  # A command is not started if `on_result` ends the run.
            self._report_results()
        self._batch_limits.record_success(slot.device)
        # Unlike the receipt's time, the pool's clock leaves out any time spent suspended.
        seconds = min(receipt.seconds, self._clock() - attempt.began_at)
        self._spans.finished(receipt, slot.device, seconds)
        self._stalls.finished(seconds / receipt.shards)
        for retired_device in self.retries.succeeded(attempt.shard, slot.device):
            self._observer.retired(retired_device, "shards that failed there succeeded elsewhere")
            for other in self._slots:
                if other.device == retired_device and other.free:
                    other.close(at_once=False)

    def _report_results(self) -> None:
        """Call `on_result` with the new receipts. That can be slow, so workers get shards first."""
        while self._unreported:
            self._work.on_result(self._unreported.popleft())

    def _on_worker_death(self, slot: Slot, attempt: Attempt, process: Process, status: int) -> None:
        """Handle a worker that ended during an attempt, perhaps just after publishing a result."""
        tail = causes.log_tail(attempt.log if process.ready else process.log, attempt.log_start)
        if self._claims.is_published(attempt.span):
            self._on_success(slot, attempt, None)
            return
        may_lack_memory = causes.may_lack_memory(status, tail) and not attempt.verdict
        if may_lack_memory and self._batch_limits.try_halving(slot.device, process.batch_size):
            self._end_attempt(slot, attempt, done=False)
            return
        cause = attempt.verdict or causes.describe_exit("the worker", status)
        self._on_failure(slot, attempt, process, Failed(cause, log_tail=tail))

    def _on_node_lost(self, slot: Slot, reason: str) -> None:
        """Retire the slot's device, and release the attempt without counting it as a failure."""
        slot.process = None
        if slot.device not in self.retries.retired:
            self.retries.retire(slot.device)
            self._observer.retired(slot.device, reason)
        if slot.attempt:
            self._end_attempt(slot, slot.attempt, done=False)

    def _on_failure(self, slot: Slot, attempt: Attempt, process: Process, failed: Failed) -> None:
        """Handle a failed attempt by giving up the slot, halving the span or blaming the shard."""
        self._observer.wasted(slot, attempt.span, self._clock() - attempt.began_at, failed.cause)
        if causes.is_crowded_out(failed, loaded=process.ready) and self._shares_device(slot):
            slot.given_up = True
            slot.close(at_once=True)
            self._observer.crowded_out(slot)
            self._end_attempt(slot, attempt, done=False)
            return
        self._spans.failed(attempt.span)
        if len(attempt.span) > 1:
            # No single shard can be blamed yet.
            _remove_if_empty(attempt.log)
            self._end_attempt(slot, attempt, done=False)
            self._observer.halved(slot, attempt.span, failed.cause)
        else:
            self._on_shard_failure(slot, attempt, process, failed)

    def _on_shard_failure(
        self, slot: Slot, attempt: Attempt, process: Process, failed: Failed
    ) -> None:
        """Save the failure of a single shard, and count the failure against the shard's retries."""
        job = self._work.job
        generation = self._work.generation.number
        generations.check_current(job, generation)
        log = attempt.log if process.ready else process.log
        secrets = redaction.known_secrets()  # Whoever reports on the job will not know them.
        failure = Failure(
            attempt.shard,
            slot.device,
            redaction.mask(failed.cause, secrets),
            log=log.name if _file_size(log) else None,
            log_tail=redaction.mask(failed.log_tail, secrets),
            bad_input=failed.error == "InputError",
        )
        failure.save(job, generation)
        if not self._work.stays_loaded:
            _remove_if_empty(attempt.log)
        self._end_attempt(slot, attempt, done=False)
        self.retries.failed(attempt.shard, slot.device, bad_input=failure.bad_input)
        # Until something has succeeded, the causes are left for the run's closing message.
        self._observer.failed(failure, explain=self.retries.any_success)
        if len(self.retries.streak) > 1:
            # The fault may be confined to one part of the input, so try another part.
            self._claims.jump_to_free_stretch()

    def _shares_device(self, slot: Slot) -> bool:
        """Return whether another slot is still in use on the same device."""
        return any(
            other is not slot and other.device == slot.device and not other.given_up
            for other in self._slots
        )

    def _end_attempt(self, slot: Slot, attempt: Attempt, *, done: bool) -> None:
        slot.attempt = None
        if not done:
            slot.upcoming = None
        self._claims.release(attempt.span, done=done)

    # Periodic checks

    def _run_periodic_checks(self) -> None:
        """Handle delayed replies, end stalled workers, update the display and notice a restart."""
        now = self._clock()
        if now < self._next_check:
            return
        self._next_check = now + _TICK_SECONDS
        while self._delayed and self._delayed[0].due <= now:
            _, slot, attempt, reply = self._delayed.popleft()
            if slot.process and (slot.attempt is attempt or isinstance(reply, Exited)):
                self._handle(slot, reply)
        # An unread reply may be a sign of life, for example when the run resumes after Ctrl-Z.
        if self._replies.empty():
            for slot in self._slots:
                self._end_if_stalled(slot, now)
        self._observer.update(self._slots)
        if now >= self._next_generation_check:
            self._next_generation_check = now + _GENERATION_CHECK_SECONDS
            generations.check_current(self._work.job, self._work.generation.number)

    def _end_if_stalled(self, slot: Slot, now: float) -> None:
        process = slot.process
        attempt = slot.attempt
        if process is None or attempt is None or process.closing or slot.number in self._paused:
            return
        if now - attempt.active_at < _RECENT_SECONDS:
            return
        if self._work.stays_loaded:
            # A growing log is a sign of life.
            log_size = _file_size(attempt.log)
            if log_size != attempt.log_size:
                attempt.log_size = log_size
                attempt.active_at = now
            started = process.has_results
            loading = not started
        else:
            # This kind of worker watches its own log, and reports any growth as progress.
            started = attempt.progress.started
            loading = False
        if warning := self._stalls.judge(attempt, now, started=started, loading=loading):
            self._observer.silent(warning)
        if attempt.verdict:
            slot.close(at_once=True)


def _reports_stop_signal(reply: Reply) -> bool:
    """Return whether the reply says that a stop signal ended the worker or its command."""
    if isinstance(reply, Exited):
        status = reply.status
    elif isinstance(reply, Failed) and reply.signal:
        status = -reply.signal
    else:
        return False
    return -status in _STOP_SIGNALS or status - causes.SHELL_SIGNAL_OFFSET in _STOP_SIGNALS


def _ends_the_run(failed: Failed, attempt: Attempt, process: Process) -> bool:
    """Return whether every other shard would fail in the same way."""
    if failed.error == "StorageError" and len(attempt.span) > 1:
        return False  # There may be room for a shorter span.
    if failed.error == "InputError":
        return not process.ready  # An error during loading does not come from the shard.
    return failed.error in _FATAL_ERRORS


def _file_size(log: Path) -> int:
    """Return the size of a log, or 0 if the log cannot be read."""
    try:
        return storage.fresh_stat(log).st_size
    except OSError:
        return 0


def _remove_if_empty(log: Path) -> None:
    if not _file_size(log):
        with suppress(OSError):
            log.unlink()
