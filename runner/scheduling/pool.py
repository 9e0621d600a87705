"""The worker pool: hand shards to free workers, and act on what they reply."""

import queue
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from gpushard.base import errors, processes, storage
from gpushard.job import Failure, Generation, Job, Receipt, generations
from gpushard.job.span_selection import alone
from gpushard.runner import causes, messages
from gpushard.runner.messages import Exited, Failed, GpuLoad, Reply, Request, Setup
from gpushard.runner.options import RunOptions
from gpushard.runner.scheduling.batch_limits import BatchLimits
from gpushard.runner.scheduling.claims import Claims
from gpushard.runner.scheduling.retries import Retries
from gpushard.runner.scheduling.slots import Attempt, Process, Slot
from gpushard.runner.scheduling.spans import Peer, Spans
from gpushard.runner.scheduling.stalls import Stalls, waking_clock

_TICK_SECONDS = 0.1
_RECENT_SECONDS = 0.25  # a worker that was heard from so lately is not worth a look at its log
_GENERATION_SECONDS = 0.5
_SHARED_SIGNAL_SECONDS = 1.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# These errors would be the same for every shard, so they end the run.
_FATAL = ("UsageError", "ChangedError", "UnexplainedChangeError", "StorageError")


@dataclass(frozen=True)
class Work:
    job: Job
    generation: Generation
    setup: Setup
    options: RunOptions
    stays_loaded: bool  # if not, the worker starts afresh for each shard, with a log of its own
    may_leave: bool  # an array task does not hold its GPUs while others finish
    on_result: Callable[[Receipt], None] = lambda _: None  # may end the run by raising
    sample_of: Callable[[int], int] | None = None  # numbers a shard's sample, with --each
    check_dependencies: Callable[[], None] = lambda: None  # raises if a change is unexplained


class Observer(Protocol):
    """Is told what happens, in order to show it. It has no say in the scheduling."""

    def loaded(self, slot: Slot, seconds: float, note: str) -> None: ...

    def measured(self, slot: Slot, load: GpuLoad) -> None: ...

    def finished(self, slot: Slot, receipt: Receipt) -> None: ...

    def failed(self, failure: Failure, *, explain: bool) -> None: ...

    def halved(self, slot: Slot, span: range, cause: str) -> None: ...

    def silent(self, warning: str) -> None: ...

    def retired(self, device: str, reason: str) -> None: ...

    def crowded_out(self, slot: Slot) -> None: ...

    def update(self, slots: list[Slot]) -> None:
        """Called several times a second."""


class Pool:
    """All of its methods run on one thread. Replies come in from others, through a queue."""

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
        self._held_back: deque[tuple[float, Slot, Attempt | None, Reply]] = deque()
        self._paused: set[int] = set()  # the seats that have seen an unexplained change
        self._next_check = self._next_generation_check = 0.0
        self.retries = Retries([s.device for s in slots], work.options.retries, work.sample_of)

    def run(self) -> None:
        try:
            if self._spans.are_possible:
                self._claims.free_abandoned()
            while self.step(_TICK_SECONDS):
                pass
        finally:
            self.shut_down()

    def step(self, patience: float) -> bool:
        """Give out work, and act on a reply if one comes in time. False when the run is over."""
        if not self._assign():
            return False
        self._check()  # before a reply empties a seat, which would be shown as waiting
        with suppress(queue.Empty):
            self._receive(*self._replies.get(timeout=patience))
        return True

    def _assign(self) -> bool:
        """Give work to every free seat. False when the run has no more to do."""
        if self._paused:
            self._resume_if_explained()
            return True
        hopeless, usable = self.retries.hopeless(), self.retries.usable()
        for slot in self._slots:
            may_work = not slot.given_up and slot.device in usable and not hopeless
            if slot.free and may_work and (span := self._next_span(slot)):
                self._start(slot, span)
        if not all(slot.free for slot in self._slots):
            return True
        if hopeless:
            return False
        if not all(map(self.retries.exhausted, self._claims.set_aside)):
            return True
        claims = self._claims
        is_over = claims.rest_is_in_live_hands if self._work.may_leave else claims.nothing_left
        if is_over():
            claims.refresh()  # a span of another run may have displaced one of ours
        return not is_over()

    def _resume_if_explained(self) -> None:
        """Wait for the attempts in flight, as one of them may show that it writes the file."""
        busy = [(slot, slot.attempt) for slot in self._slots if slot.attempt]
        if any(slot.number not in self._paused for slot, _ in busy):
            return
        self._work.check_dependencies()
        self._paused.clear()
        for slot, attempt in busy:
            self._start(slot, attempt.span)

    def _next_span(self, slot: Slot) -> range | None:
        """A failed shard that may be tried on this device, or else fresh ones."""
        retries, claims, device = self.retries, self._claims, slot.device
        again = sorted(shard for shard in claims.set_aside if retries.may_retry(shard, device))
        for shard in again:
            # While nothing succeeds, a fresh shard says more than the same failure once more.
            if (not retries.streak or retries.is_new_to(shard, device)) and claims.retake(shard):
                return alone(shard)
        while (fresh := claims.take()) is not None and retries.is_abandoned(fresh):
            claims.release(alone(fresh), done=False)
        if fresh is not None:
            return self._widen(slot, fresh)
        return next((alone(s) for s in again if s in claims.set_aside and claims.retake(s)), None)

    def _widen(self, slot: Slot, first: int) -> range:
        span = self._spans.longest(first, slot.device)
        if len(span) > 1 and self._spans.adapts:
            free, theirs = self._claims.survey(first)
            now, usable = self._clock(), self.retries.usable()
            peers = [Peer(None, held / 2, 0) for held in theirs]  # taken to be halfway
            peers += [
                Peer(s.device, len(a.span), now - a.began_at)
                if (a := s.attempt)
                else Peer(s.device)
                for s in self._slots
                if s is not slot and not s.given_up and s.device in usable
            ]
            span = span[: self._spans.share(slot.device, free + 1, peers)]
        return self._claims.extend(span)

    def _start(self, slot: Slot, span: range) -> None:
        work, now = self._work, self._clock()
        process = slot.process = slot.process or self._launch(slot)
        own_log = None if work.stays_loaded else work.job.shard_log(span, processes.unique())
        size = 0 if own_log else _size(process.log)
        slot.attempt = Attempt(span, own_log or process.log, size, size, now, now)
        process.channel.send(Request(span.start, str(own_log) if own_log else None, len(span)))

    def _launch(self, slot: Slot) -> Process:
        log = self._work.job.worker_log(slot.number, processes.unique())
        setup = replace(
            self._work.setup,
            number=slot.number,
            device=slot.device,
            log=str(log),
            batch_limit=self._batch_limits.of(slot.device),
        )
        channel = slot.launch(setup, lambda reply: self._replies.put((slot, reply)))
        return Process(channel, log, self._clock())

    def _receive(self, slot: Slot, reply: Reply) -> None:
        """Handle a reply, but hold it back for a moment if it says that a stop signal came.

        A scheduler signals all of a job's processes at once. If the run is about to get the same
        signal, the worker has not failed.
        """
        status = reply.status if isinstance(reply, Exited) else 0
        if isinstance(reply, Failed) and reply.signal:
            status = -reply.signal
        unexplained = slot.process and not slot.process.closing
        if unexplained and (-status in _STOP_SIGNALS or status - 128 in _STOP_SIGNALS):
            due = self._clock() + _SHARED_SIGNAL_SECONDS
            self._held_back.append((due, slot, slot.attempt, reply))
            if isinstance(reply, Exited):
                slot.close(at_once=False)
        else:
            self._handle(slot, reply)

    def _handle(self, slot: Slot, reply: Reply) -> None:
        process, attempt, now = slot.process, slot.attempt, self._clock()
        assert process is not None
        match reply:
            case messages.Ready(note):
                process.ready = True
                self._observer.loaded(slot, now - process.launched_at, note)
                if attempt:
                    attempt.active_at = now
            case messages.Progress() if attempt:
                attempt.progress, attempt.active_at = reply, now
                process.has_results = process.has_results or reply.started
            case GpuLoad() if attempt:
                self._observer.measured(slot, reply)
                if reply.busy:
                    attempt.busy_at = now
            case messages.Busy() if attempt:
                attempt.busy_at = now
            case messages.BatchSize(size, halved):
                process.batch_size = size
                if halved:
                    self._batch_limits.lower(slot.device, size)
                if attempt:
                    attempt.active_at = now
            case messages.Done(receipt) if attempt:
                self._succeed(slot, attempt, Receipt.from_json(receipt) if receipt else None)
            case messages.Failed(error="UnexplainedChangeError") if attempt and process.ready:
                self._paused.add(slot.number)
            case messages.Failed() if attempt:
                lacks_room = reply.error == "StorageError" and len(attempt.span) > 1
                if (reply.error in _FATAL and not lacks_room) or (
                    reply.error == "InputError" and not process.ready
                ):
                    raise getattr(errors, reply.error)(reply.cause)
                if not process.ready or reply.error is None:
                    slot.close(at_once=True)  # after a CUDA error, the process is of no more use
                self._fail(slot, attempt, process, reply)
            case messages.Exited(status):
                slot.process = None
                if attempt:
                    self._died(slot, attempt, process, status)
                _remove_if_empty(process.log)
            case messages.Lost(reason):
                slot.process = None
                if slot.device not in self.retries.retired:
                    self.retries.retire(slot.device)
                    self._observer.retired(slot.device, reason)
                if attempt:
                    self._release(slot, attempt, done=False)

    def _succeed(self, slot: Slot, attempt: Attempt, receipt: Receipt | None) -> None:
        self._release(slot, attempt, done=True)
        if receipt:
            self._observer.finished(slot, receipt)
            self._work.on_result(receipt)
            self._batch_limits.succeeded()
            seconds = min(receipt.seconds, self._clock() - attempt.began_at)  # less a suspension
            self._spans.finished(receipt, slot.device, seconds)
            self._stalls.finished(seconds / receipt.shards)
            for device in self.retries.succeeded(attempt.shard, slot.device):
                self._observer.retired(device, "shards that failed there succeeded elsewhere")
                for other in self._slots:
                    if other.device == device and other.free:
                        other.close(at_once=False)

    def _died(self, slot: Slot, attempt: Attempt, process: Process, status: int) -> None:
        """A worker ended in mid-shard. It may have published the result just before."""
        tail = causes.log_tail(attempt.log if process.ready else process.log, attempt.log_start)
        if self._claims.is_published(attempt.span):
            self._succeed(slot, attempt, None)
        elif (
            causes.may_lack_memory(status, tail)
            and not attempt.verdict
            and self._batch_limits.halve_after_abort(slot.device, process.batch_size)
        ):
            self._release(slot, attempt, done=False)
        else:
            cause = attempt.verdict or causes.describe_exit("the worker", status)
            self._fail(slot, attempt, process, Failed(cause, log_tail=tail))

    def _fail(self, slot: Slot, attempt: Attempt, process: Process, failed: Failed) -> None:
        if causes.is_crowded_out(failed, loaded=process.ready) and self._give_up(slot):
            self._release(slot, attempt, done=False)
            return
        self._spans.failed(attempt.span)
        if len(attempt.span) > 1:  # no shard is to blame yet
            _remove_if_empty(attempt.log)
            self._release(slot, attempt, done=False)
            self._observer.halved(slot, attempt.span, failed.cause)
            return
        log = attempt.log if process.ready else process.log
        work, bad_input = self._work, failed.error == "InputError"
        generations.check_current(work.job, work.generation.number)
        name = log.name if _size(log) else None
        failure = Failure(
            attempt.shard, slot.device, failed.cause, name, failed.log_tail, bad_input
        )
        failure.save(work.job, work.generation.number)
        _remove_if_empty(None if work.stays_loaded else attempt.log)
        self._release(slot, attempt, done=False)
        self.retries.failed(attempt.shard, slot.device, bad_input=bad_input)
        # Until something has succeeded, the causes are left to the run's closing message.
        self._observer.failed(failure, explain=self.retries.any_success)
        if len(self.retries.streak) > 1:
            self._claims.move_on()  # the fault may lie in one stretch of the input

    def _give_up(self, slot: Slot) -> bool:
        """Use this seat no more, unless it is its device's last."""
        if not any(
            s.device == slot.device and s is not slot and not s.given_up for s in self._slots
        ):
            return False
        slot.given_up = True
        slot.close(at_once=True)
        self._observer.crowded_out(slot)
        return True

    def _release(self, slot: Slot, attempt: Attempt, *, done: bool) -> None:
        slot.attempt = None
        self._claims.release(attempt.span, done=done)

    def _check(self) -> None:
        """Do what is due: replies that were held back, stalls, and a look for a restart."""
        now = self._clock()
        if now < self._next_check:
            return
        self._next_check = now + _TICK_SECONDS
        while self._held_back and self._held_back[0][0] <= now:
            _, slot, attempt, reply = self._held_back.popleft()
            if slot.process and (slot.attempt is attempt or isinstance(reply, Exited)):
                self._handle(slot, reply)
        if self._replies.empty():  # or a sign of life could be waiting, as after Ctrl-Z
            for slot in self._slots:
                self._end_if_stalled(slot, now)
        self._observer.update(self._slots)
        if now >= self._next_generation_check:
            self._next_generation_check = now + _GENERATION_SECONDS
            generations.check_current(self._work.job, self._work.generation.number)

    def _end_if_stalled(self, slot: Slot, now: float) -> None:
        process, attempt = slot.process, slot.attempt
        if (
            not process
            or not attempt
            or process.closing
            or slot.number in self._paused
            or now - attempt.active_at < _RECENT_SECONDS
        ):
            return
        stays_loaded = self._work.stays_loaded
        # A worker that starts afresh watches its own log, and reports growth as progress.
        if stays_loaded and (size := _size(attempt.log)) != attempt.log_size:
            attempt.log_size, attempt.active_at = size, now
        started = process.has_results if stays_loaded else attempt.progress.started
        loading = stays_loaded and not started
        if warning := self._stalls.judge(attempt, now, started=started, loading=loading):
            self._observer.silent(warning)
        if attempt.verdict:
            slot.close(at_once=True)

    def shut_down(self) -> None:
        """End every worker, and give up the claims on their shards."""
        running = [slot.process for slot in self._slots if slot.process]
        for slot in self._slots:
            slot.close(at_once=slot.attempt is not None)
        try:
            for process in running:
                process.channel.wait()
                _remove_if_empty(process.log)
        finally:
            self._claims.release_all()


def _size(log: Path) -> int:
    try:
        return storage.fresh_stat(log).st_size
    except OSError:
        return 0


def _remove_if_empty(log: Path | None) -> None:
    if log and not _size(log):
        with suppress(OSError):
            log.unlink()
