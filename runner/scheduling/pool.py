"""The worker pool: hand shards to free workers, and act on what they reply."""

import queue
import signal
import time
from collections import deque
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from gpushard.base import console, errors, processes
from gpushard.job import generations
from gpushard.job.generations import Generation
from gpushard.job.paths import Job
from gpushard.job.results import Failure, Receipt
from gpushard.job.worker_spec import WorkerSpec
from gpushard.runner import causes
from gpushard.runner.identity import WorkerFile
from gpushard.runner.messages import (
    BatchSize,
    Done,
    Exited,
    Failed,
    Lost,
    Progress,
    Ready,
    Reply,
    Request,
    Setup,
)
from gpushard.runner.progress.monitor import Monitor
from gpushard.runner.scheduling.claims import Claims
from gpushard.runner.scheduling.retries import Retries
from gpushard.runner.scheduling.seats import Process, Seat, Task
from gpushard.runner.scheduling.stalls import Stalls

_TICK_SECONDS = 0.1
_SHARED_SIGNAL_SECONDS = 1.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_FATAL = ("UsageError", "ChangedError", "StorageError")


@dataclass(frozen=True)
class Work:
    job: Job
    generation: Generation
    worker: WorkerSpec
    files: list[WorkerFile]
    scratch: str | None
    retries: int
    stall_timeout: float | None
    may_leave: bool  # an array task does not hold its GPUs while others finish


class Pool:
    def __init__(self, work: Work, seats: list[Seat], claims: Claims, monitor: Monitor) -> None:
        self._work = work
        self._seats = seats
        self._claims = claims
        self._monitor = monitor
        self._stalls = Stalls(work.stall_timeout)
        self._replies: queue.SimpleQueue[tuple[Seat, Reply]] = queue.SimpleQueue()
        self._held_back: deque[tuple[float, Seat, Task | None, Reply]] = deque()
        self._batch_limits: dict[str, int] = {}
        self._halving_is_futile = False
        self._next_check = 0.0
        self.retries = Retries((seat.device for seat in seats), work.retries)

    def run(self) -> None:
        try:
            while self._assign():
                with suppress(queue.Empty):
                    self._receive(*self._replies.get(timeout=_TICK_SECONDS))
                self._check()
        finally:
            self._shut_down()

    def _assign(self) -> bool:
        """Give work to every free seat. False when the run has no more to do."""
        hopeless, usable = self.retries.hopeless(), self.retries.usable()
        for seat in self._seats:
            if seat.free and seat.device in usable and not hopeless:
                shard = self._next_shard(seat.device)
                if shard is not None:
                    self._start(seat, shard)
        if not all(seat.free for seat in self._seats):
            return True
        if hopeless:
            return False
        if not all(map(self.retries.exhausted, self._claims.set_aside)):
            return True
        if self._work.may_leave:
            return not self._claims.rest_is_in_live_hands()
        return not self._claims.nothing_left()

    def _next_shard(self, device: str) -> int | None:
        retries, claims = self.retries, self._claims
        again = sorted(shard for shard in claims.set_aside if retries.may_retry(shard, device))
        for shard in again:
            # While nothing succeeds, a fresh shard says more than the same failure once more.
            if (not retries.streak or retries.is_new_to(shard, device)) and claims.retake(shard):
                return shard
        fresh = claims.take()
        if fresh is not None:
            return fresh
        return next((s for s in again if s in claims.set_aside and claims.retake(s)), None)

    def _start(self, seat: Seat, shard: int) -> None:
        work = self._work
        process = seat.process = seat.process or self._launch(seat)
        log = work.job.shard_log(shard, processes.unique()) if work.worker.command else process.log
        size = 0 if work.worker.command else _size(log)
        seat.task = Task(shard, log, size, size, time.monotonic())
        process.channel.send(Request(shard, str(log) if work.worker.command else None))

    def _launch(self, seat: Seat) -> Process:
        work = self._work
        log = work.job.worker_log(seat.number, processes.unique())
        setup = Setup(
            job=str(work.job.root),
            generation=work.generation.number,
            folder=work.generation.folder,
            worker=asdict(work.worker),
            files=[asdict(file) for file in work.files],
            number=seat.number,
            device=seat.device,
            scratch=work.scratch,
            log=str(log),
            batch_limit=self._batch_limits.get(seat.device),
        )
        channel = seat.launch(setup, lambda reply: self._replies.put((seat, reply)))
        return Process(channel, log, time.monotonic())

    def _receive(self, seat: Seat, reply: Reply) -> None:
        """A stop signal that reached a worker may be about to reach the run: wait and see."""
        status = reply.status if isinstance(reply, Exited) else 0
        if isinstance(reply, Failed) and reply.signal:
            status = -reply.signal
        unexplained = seat.process and not seat.process.closing
        if unexplained and (-status in _STOP_SIGNALS or status - 128 in _STOP_SIGNALS):
            due = time.monotonic() + _SHARED_SIGNAL_SECONDS
            self._held_back.append((due, seat, seat.task, reply))
            if isinstance(reply, Exited):
                seat.close(at_once=False)
        else:
            self._handle(seat, reply)

    def _handle(self, seat: Seat, reply: Reply) -> None:
        process, task, now = seat.process, seat.task, time.monotonic()
        assert process is not None
        match reply:
            case Ready():
                process.ready = True
                self._monitor.started(seat, now - process.launched_at)
                if task:
                    task.active_at = now
            case Progress() if task:
                task.progress, task.active_at = reply, now
                process.warm = process.warm or reply.started
            case BatchSize(size, halved):
                process.batch_size = size
                if halved:
                    self._limit_batches(seat.device, size)
                if task:
                    task.active_at = now
            case Done(receipt) if task:
                self._succeed(seat, task, Receipt(**receipt) if receipt else None)
            case Failed() if task:
                if reply.error in _FATAL or (reply.error == "InputError" and not process.ready):
                    raise getattr(errors, reply.error)(reply.cause)
                if not process.ready or reply.error is None:
                    seat.close(at_once=True)  # after a CUDA error, the process is of no more use
                self._fail(seat, task, reply, task.log if process.ready else process.log)
            case Exited(status):
                seat.process = None
                if task:
                    self._died(seat, task, process, status)
                _remove_if_empty(process.log)
            case Lost(reason):
                seat.process = None
                if seat.device not in self.retries.retired:
                    self.retries.retire(seat.device)
                    self._monitor.retired(seat.device, reason)
                if task:
                    self._release(seat, task, done=False)

    def _succeed(self, seat: Seat, task: Task, receipt: Receipt | None) -> None:
        self._release(seat, task, done=True)
        self._monitor.finished(seat, task.shard, receipt)
        if receipt:
            self._halving_is_futile = False
            self._stalls.finished(receipt.seconds)
            for device in self.retries.succeeded(task.shard, seat.device):
                self._monitor.retired(device, "shards that failed there succeeded elsewhere")
                for other in self._seats:
                    if other.device == device and other.free:
                        other.close(at_once=False)

    def _died(self, seat: Seat, task: Task, process: Process, status: int) -> None:
        log = task.log if process.ready else process.log
        tail = causes.log_tail(log, task.log_start)
        aborted = status == -signal.SIGABRT or causes.is_out_of_memory(tail)
        if self._work.generation.results(self._work.job).has(task.shard):
            self._succeed(seat, task, None)
        elif aborted and not task.verdict and self._halve(seat.device, process.batch_size):
            self._release(seat, task, done=False)
        else:
            cause = task.verdict or causes.ending("the worker", status)
            self._fail(seat, task, Failed(cause, log_tail=tail), log)

    def _halve(self, device: str, size: int | None) -> bool:
        """Some libraries abort when out of memory, so a smaller batch is tried first."""
        if size is None or self._halving_is_futile:
            return False
        if size == 1:
            self._halving_is_futile = True
            self._batch_limits.pop(device, None)
            return False
        self._limit_batches(device, size // 2)
        return True

    def _limit_batches(self, device: str, size: int) -> None:
        if size < self._batch_limits.get(device, size + 1):
            self._batch_limits[device] = size
            console.say(f"{device} seems to be out of memory: the batch size is halved to {size}.")

    def _fail(self, seat: Seat, task: Task, failed: Failed, log: Path) -> None:
        work, bad_input = self._work, failed.error == "InputError"
        generations.check_current(work.job, work.generation.number)
        name = log.name if _size(log) else None
        failure = Failure(task.shard, seat.device, failed.cause, name, failed.log_tail, bad_input)
        failure.save(work.job, work.generation.number)
        _remove_if_empty(task.log if work.worker.command else None)
        self._release(seat, task, done=False)
        self.retries.failed(task.shard, seat.device, bad_input=bad_input)
        self._monitor.failed(failure, explain=self.retries.any_success)
        if len(self.retries.streak) > 1:
            self._claims.move_on()  # the fault may lie in one stretch of the input

    def _release(self, seat: Seat, task: Task, *, done: bool) -> None:
        seat.task = None
        self._claims.release(task.shard, done=done)

    def _check(self) -> None:
        now = time.monotonic()
        if now < self._next_check:
            return
        self._next_check = now + _TICK_SECONDS
        while self._held_back and self._held_back[0][0] <= now:
            _, seat, task, reply = self._held_back.popleft()
            if seat.process and (seat.task is task or isinstance(reply, Exited)):
                self._handle(seat, reply)
        if self._replies.empty():  # or a sign of life could be waiting, as after Ctrl-Z
            for seat in self._seats:
                self._end_if_stalled(seat, now)
        if self._monitor.update(self._seats):
            generations.check_current(self._work.job, self._work.generation.number)

    def _end_if_stalled(self, seat: Seat, now: float) -> None:
        process, task = seat.process, seat.task
        if not process or not task or process.closing or now - task.active_at < 0.25:
            return
        resident = not self._work.worker.command
        if resident and (size := _size(task.log)) != task.log_size:
            task.log_size, task.active_at = size, now
        started = process.warm if resident else task.progress.started
        limit = self._stalls.limit(task.shard, started=started, loading=resident and not started)
        if now - task.active_at > limit:
            task.verdict = (
                f"the worker stalled: no batch finished and neither output nor log grew for "
                f"{console.duration(limit)}. If it is only slow, raise --stall-timeout"
            )
            self._stalls.stalled(task.shard)
            seat.close(at_once=True)

    def _shut_down(self) -> None:
        running = [seat.process for seat in self._seats if seat.process]
        for seat in self._seats:
            seat.close(at_once=seat.task is not None)
        try:
            for process in running:
                process.channel.wait()
                _remove_if_empty(process.log)
        finally:
            self._claims.release_all()


def _size(log: Path) -> int:
    try:
        with open(log, "rb", buffering=0) as file:  # opening gets past NFS's cache
            return file.seek(0, 2)
    except OSError:
        return 0


def _remove_if_empty(log: Path | None) -> None:
    if log and not _size(log):
        with suppress(OSError):
            log.unlink()
