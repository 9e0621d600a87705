"""The worker kind that runs a command once for each shard, or for each span of shards."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath
from typing import IO

from gpushard.base import AttemptError, Error, StorageError, UsageError, storage, storage_errors
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Outcome, WorkerSpec, side_files
from gpushard.job.side_files import Finding
from gpushard.runner import causes
from gpushard.runner.messages import Progress, Request
from gpushard.runner.workers import failures, guardian, own_writes
from gpushard.runner.workers.command import (
    each_record,
    output_checks,
    path_placeholders,
    scratch,
    text_placeholders,
)
from gpushard.runner.workers.command.options import CommandOptions
from gpushard.runner.workers.context import Context, Worker
from gpushard.runner.workers.description import Description
from gpushard.runner.workers.discovery import command_files
from gpushard.runner.workers.discovery.words import Discovered

_POLL_SECONDS = 0.1
_LOOK_SECONDS = 1.0  # between looks at the files that the command may be writing
_PROBE_SECONDS = 10.0
_LEFTOVER_SECONDS = 2.0


def describe(worker: WorkerSpec) -> Description:
    command = worker.options(CommandOptions).command
    uses = path_placeholders.placeholders(command)
    if {"output", "output_dir"} <= uses:
        raise UsageError("A command can have {output} or {output_dir}, not both.")
    runs_per_record = text_placeholders.takes(worker.options(CommandOptions), "record")
    if runs_per_record and any(name.startswith("input") for name in uses):
        raise UsageError(
            "A command can have {record} or {input}, not both. If {record} is the program's own "
            "syntax, say --keep-braces."
        )
    return Description(
        {"the command": shlex.join(command)} | ({"{record}": "filled"} if runs_per_record else {}),
        looked_up=None if os.sep in command[0] else command[0],
        writes_folders="output_dir" in uses,
        header_declared=worker.options(CommandOptions).output_header is not None,
        needs_scratch="input" in uses,
        shards_per_start=worker.options(CommandOptions).shards_per_start,
        may_span=not (runs_per_record or uses & {"shard", "output_dir"}),
        runs_per_record=runs_per_record,
        reads_volume=bool(uses & {"box", "x0", "x1"}) and not uses & {"input", "input1"},
        missing_for_pairs=None if {"input", "input2"} <= uses else "both {input} and {input2}",
    )


def files(worker: WorkerSpec, *, look_up: bool) -> Discovered:
    return command_files.find(worker, worker.options(CommandOptions).command, look_up=look_up)


def start(context: Context) -> Worker:
    return Command(context)


@dataclass
class _Growth:
    """What has been seen of a running command."""

    sizes: tuple[int, ...] = (0, 0, 0)  # of the output, the log and what it has read
    first_output: float | None = None
    outputs_seen: int = 0


class Command:
    note = ""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._options = context.worker.options(CommandOptions)
        command = self._options.command
        self._uses = path_placeholders.placeholders(command)
        self.writes_folders = describe(context.worker).writes_folders
        self._runs_per_record = describe(context.worker).runs_per_record
        self._pastes_into_code = path_placeholders.pastes_into_code(command)
        self._stand_ins: own_writes.StandIns | None = None  # during a probe
        guardian.adopt_orphans()
        storage.sweep(context.scratch.parent)

    def process(self, context: Context, request: Request, result: Path) -> Outcome:
        if self._runs_per_record:
            return each_record.process(context, request.shard, result, partial(self._run, request))
        return self._run(request, context, result, None)

    def probe(self, context: Context, request: Request, result: Path) -> None:
        """Run the shard again on private copies of the changed files, and see if they change."""
        command = self._options.command
        logs = {name: context.worker.path(name) for name in command_files.only_written(command)}
        for padded in (False, True):
            files = context.watch.changed_data()
            with own_writes.stand_ins(command, files, logs, padded=padded) as stand_ins:
                self._stand_ins = stand_ins
                try:
                    with suppress(Error):  # a command that fails may still have written its log
                        if stand_ins.copies:
                            self.process(context, request, result)
                finally:
                    self._stand_ins = None
                    storage.remove(result)
                context.watch.mark_written(stand_ins.changed())
                if stand_ins.touched() == stand_ins.changed():
                    return

    def _is_probe_over(self, seconds: float) -> bool:
        """A short shard is left to finish, as a command that is killed may not clean up."""
        if self._stand_ins is None or seconds < _PROBE_SECONDS:
            return False
        unexplained = {file.name for file in self._context.watch.touched_data()}
        return unexplained <= self._stand_ins.changed()

    def _run(self, request: Request, context: Context, result: Path, record: str | None) -> Outcome:
        index = request.shard
        log = Path(request.log or os.devnull)
        workshop = result.with_name(f"{result.name}.part")  # also takes a tool's side files
        name, suffix = context.source.output_name(index), self._options.output_suffix
        name = name if suffix is None else PurePath(name).stem + _dotted(suffix)
        output = workshop / ("output" if self.writes_folders else self._safe(name))
        values = {"shard": str(context.first + index), "worker": str(context.setup.number)}
        values["output"] = values["output_dir"] = str(output)
        texts = {"record": record, "name": context.source.job.sample or None}
        given = {name: text for name, text in texts.items() if text is not None}
        tally = InputCounts(records=int(record is not None))
        began = time.perf_counter()
        contents: scratch.Contents = {}
        try:
            staged_at = context.scratch / self._safe(context.source.name(index))
            own = context.source.placeholders(index, staged_at)
            asked = self._uses & {"input", *own} | given.keys() & {"record"}
            if any(name.startswith("input") for name in asked) or not (
                asked or context.source.streams
            ):
                contents = scratch.stage(context, index, staged_at, tally)
                own["input"] = str(staged_at)
            values |= own
            staged = time.perf_counter()
            with storage_errors(context.results.path):
                (output if self.writes_folders else workshop).mkdir(parents=True)
                stream = None if asked else partial(context.source.stream, index, tally)
                starting = self._execute(values, given, output, log, stream)
                ended = time.perf_counter()
                outcome = output_checks.examine(
                    output, context, index, tally, writes_folders=self.writes_folders
                )
                os.rename(output, result)
                job, generation = context.results.job, context.setup.generation
                side_files.remember(job, generation, Finding.BESIDE_OUTPUT, os.listdir(workshop))
                if contents:
                    scratch.note_traces(context, contents, result)
        finally:
            storage.remove(workshop)
            storage.remove(context.scratch)
        if request.log and not _size(log):
            log.unlink(missing_ok=True)
        return replace(
            outcome,
            starting_seconds=starting,
            waiting_seconds=staged - began,
            computing_seconds=ended - staged - starting,
        )

    def _safe(self, name: str) -> str:
        # Pasted into a shell's script, a name like `$(x) y.tsv` would be run.
        return re.sub(r"[^\w.+-]", "_", name) if self._pastes_into_code else name

    def _execute(
        self,
        values: dict[str, str],
        texts: dict[str, str],
        output: Path,
        log: Path,
        stream: Callable[[], Iterator[bytes]] | None,
    ) -> float:
        """Returns how long the command took to start, as far as can be told.

        With `stream`, the shard goes to standard input: from that, unless it has been staged.
        """
        command = self._stand_ins.command if self._stand_ins else self._options.command
        words = text_placeholders.filled(command, self._options, values, texts)
        with ExitStack() as stack:
            errors = stack.enter_context(open(log, "ab"))
            named = self._uses & {"output", "output_dir"}
            results = errors if named else stack.enter_context(open(output, "wb"))
            given: int | IO[bytes] = subprocess.PIPE if stream else subprocess.DEVNULL
            if stream and "input" in values:
                given = stack.enter_context(open(values["input"], "rb"))
            try:
                process = subprocess.Popen(
                    words,
                    stdin=given,
                    stdout=results,
                    stderr=errors,
                    env=os.environ | text_placeholders.variables(texts) if texts else None,
                    preexec_fn=guardian.die_with_parent,
                )
            except OSError as error:
                raise AttemptError(
                    f"the command {words[0]} could not be started: {error.strerror}. "
                    "If it is a script, check its #! line and that its line ends are not CRLF"
                ) from error
            threads = stack.enter_context(ThreadPoolExecutor(2))
            fed = [0]
            feeding = (
                stream and process.stdin and threads.submit(_feed, stream(), process.stdin, fed)
            )
            ended = threading.Event()
            threads.submit(process.wait).add_done_callback(lambda _: ended.set())
            starting = self._watch(ended, output, log, fed)
            if not ended.is_set():  # a probe has its answer
                guardian.end_descendants()
                process.kill()
                ended.wait()
            abandoned = _end_leftovers(output)
            if feeding:
                feeding.result()
        self._judge(process.returncode, abandoned, log)
        return starting

    def _watch(self, ended: threading.Event, output: Path, log: Path, fed: list[int]) -> float:
        began = time.perf_counter()
        seen = _Growth()
        next_look = began
        while not ended.wait(_POLL_SECONDS):
            if time.perf_counter() > next_look:
                next_look = time.perf_counter() + _LOOK_SECONDS
                own_writes.note_open_files(self._context.watch)
                if self._is_probe_over(time.perf_counter() - began):
                    break
            sizes = _size(output), _size(log), fed[0]
            if sizes[0] != seen.sizes[0]:
                seen.first_output = seen.first_output or time.perf_counter()
                seen.outputs_seen += 1
            if sizes != seen.sizes:
                self._context.reply(Progress(started=seen.outputs_seen > 0))
            seen.sizes = sizes
        # A command that writes everything at its end gives no hint of when it had started.
        return seen.first_output - began if seen.first_output and seen.outputs_seen > 2 else 0.0

    def _judge(self, status: int, abandoned: bool, log: Path) -> None:
        folder = self._context.results.path
        if status and (
            status == -signal.SIGXFSZ
            or shutil.disk_usage(folder).free < 1 << 16
            or "Disk quota exceeded" in causes.log_tail(log)
        ):
            raise StorageError(
                f"The command could not write its result in {folder}: no space is left, or a "
                "quota or file size limit is reached. Free some space, then repeat the command; "
                "finished shards are kept."
            )
        if status < 0:
            raise failures.SignalledError(-status)
        if status:
            raise AttemptError(causes.describe_exit("the command", status))
        if abandoned:
            raise AttemptError(
                "the command exited while a background process was still writing its output; "
                "make it wait for that process"
            )


def _feed(blocks: Iterator[bytes], pipe: IO[bytes], fed: list[int]) -> None:
    try:
        for block in blocks:  # to the end, even if the command stops reading: they are counted
            with suppress(BrokenPipeError):
                pipe.write(block)
                fed[0] += len(block)
    finally:
        with suppress(BrokenPipeError):
            pipe.close()


def _end_leftovers(output: Path) -> bool:
    """End what the command left running. True if that cut its output short."""
    deadline = time.monotonic() + _LEFTOVER_SECONDS
    size = _size(output)
    while guardian.has_children():
        if time.monotonic() > deadline:
            guardian.end_descendants()
            return _size(output) != size
        time.sleep(0.01)
    return False


def _size(path: Path) -> int:
    try:
        return sum(file.stat().st_size for file in storage.files_under(path))
    except OSError:
        return 0


def _dotted(suffix: str) -> str:
    return suffix if suffix[:1] in ("", ".", "_") else f".{suffix}"
