"""The worker kind that runs a command once for each shard, or for each span of shards.

`describe`, `files` and `start` implement `worker_table.WorkerModule`.
"""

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
from typing import IO, NamedTuple

from gpushard.base import AttemptError, Error, StorageError, UsageError, storage, storage_errors
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Outcome, WorkerSpec, sheet_rows, side_files
from gpushard.job.side_files import Finding
from gpushard.runner import causes
from gpushard.runner.messages import Progress, Request
from gpushard.runner.workers import failures, guardian, own_writes, terminal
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

#: How often the sizes of a running command's output and log are checked.
_POLL_SECONDS = 0.1
#: How often the files that a running command has open are listed.
_OPEN_FILES_SECONDS = 1.0
#: A probe runs for at least this long before it is ended early.
_MIN_PROBE_SECONDS = 10.0
#: How long a command's background processes may keep running after the command has exited.
_LEFTOVER_SECONDS = 2.0
_LEFTOVER_POLL_SECONDS = 0.01
#: The first output marks the end of start-up only if the output grows in at least this many steps.
_MIN_OUTPUT_GROWTHS = 3
#: A failure is blamed on a full disk if fewer bytes than this are free.
_FULL_DISK_BYTES = 1 << 16


def describe(worker: WorkerSpec) -> Description:
    """Return what the command's placeholders imply. Reject placeholders that conflict."""
    options = worker.options(CommandOptions)
    program = options.command[0]
    placeholders = path_placeholders.placeholders(options.command)
    if {"output", "output_dir"} <= placeholders:
        raise UsageError("A command can have {output} or {output_dir}, not both.")
    runs_per_record = text_placeholders.uses_placeholder(options, "record")
    if runs_per_record and path_placeholders.has_input(placeholders):
        raise UsageError(
            "A command can have {record} or {input}, not both. If {record} is the program's own "
            "syntax, use --keep-braces."
        )
    identity_arguments = {"the command": shlex.join(options.command)}
    if runs_per_record:
        identity_arguments["{record}"] = "filled"
    needs_single_shards = runs_per_record or bool(placeholders & {"shard", "output_dir"})
    takes_coordinates = bool(placeholders & {"box", "x0", "x1"})
    takes_tile = bool(placeholders & {"input", "input1"})
    takes_pair = {"input", "input2"} <= placeholders
    return Description(
        identity_arguments,
        looked_up=() if os.sep in program else (program,),
        writes_folders="output_dir" in placeholders,
        header_declared=options.output_header is not None,
        needs_scratch="input" in placeholders,
        shards_per_start=options.shards_per_start,
        may_span=not needs_single_shards,
        runs_per_record=runs_per_record,
        reads_volume=takes_coordinates and not takes_tile,
        missing_for_pairs=None if takes_pair else "both {input} and {input2}",
    )


def files(worker: WorkerSpec, *, look_up: bool) -> Discovered:
    """Return the scripts, models and other files that the command names."""
    return command_files.find(worker, worker.options(CommandOptions).command, look_up=look_up)


def start(context: Context) -> Worker:
    """Return the worker. The command itself is not started until a shard arrives."""
    return CommandWorker(context)


@dataclass(frozen=True)
class _ShardInput:
    """The way in which one start of the command receives its input."""

    #: The values of {input} and of the placeholders that are specific to this kind of input.
    values: dict[str, str]
    #: The contents of the scratch folder after staging. Empty if nothing was staged.
    staged: scratch.Contents
    #: Yields the shard for standard input. None if a placeholder gives the command its input.
    stream: Callable[[], Iterator[bytes]] | None


class _Sizes(NamedTuple):
    """Byte counts that grow while a command makes progress."""

    output: int = 0
    log: int = 0
    fed: int = 0  # What has been written to the command's standard input.


class _Feeder:
    """A writer of a shard to a command's standard input, which counts the bytes written."""

    def __init__(self) -> None:
        self.bytes_written = 0

    def feed(self, blocks: Iterator[bytes], pipe: IO[bytes]) -> None:
        """Write the blocks to the pipe, and close it."""
        try:
            # Go on even if the command stops reading, because the iterator counts the records.
            for block in blocks:
                with suppress(BrokenPipeError):
                    pipe.write(block)
                    self.bytes_written += len(block)
        finally:
            with suppress(BrokenPipeError):
                pipe.close()


class CommandWorker:
    """A worker that starts the user's command for each shard, span or record."""

    note = ""

    def __init__(self, context: Context) -> None:
        description = describe(context.worker)
        self.writes_folders = description.writes_folders
        self._runs_per_record = description.runs_per_record
        self._context = context
        self._options = context.worker.options(CommandOptions)
        self._placeholders = path_placeholders.placeholders(self._options.command)
        self._pastes_into_code = path_placeholders.pastes_into_code(self._options.command)
        self._probe_copies: own_writes.PrivateCopies | None = None  # Set only during a probe.
        guardian.adopt_orphans()
        storage.sweep(context.scratch.parent)

    def process(self, context: Context, request: Request, result: Path) -> Outcome:
        """Run the command on the requested shards, and check its output."""
        if self._runs_per_record:
            return each_record.process(context, request.shard, result, partial(self._run, request))
        return self._run(request, context, result, record=None)

    def probe(self, context: Context, request: Request, result: Path) -> None:
        """Run the shard again on private copies of the changed files, and see which copies change.

        If a copy was touched but kept its content, the command may have written the same content
        again. The probe is then repeated with padded copies, whose content changes even then.
        """
        command = self._options.command
        logs = {name: context.worker.path(name) for name in command_files.only_written(command)}
        for padded in (False, True):
            changed_files = context.watch.changed_data()
            with own_writes.private_copies(command, changed_files, logs, padded=padded) as private:
                self._probe_copies = private
                try:
                    with suppress(Error):  # A command that fails may still have written its log.
                        if private.copies:
                            self.process(context, request, result)
                finally:
                    self._probe_copies = None
                    storage.remove(result)
                context.watch.mark_written(private.changed())
                if private.touched() == private.changed():
                    return

    def close(self) -> None:
        """Do nothing, because no command runs between shards."""

    def _can_end_probe(self, elapsed_seconds: float) -> bool:
        """Return whether a running probe has shown that the command writes every touched file.

        A short shard is left to finish, because a command that is killed may not clean up.
        """
        if self._probe_copies is None or elapsed_seconds < _MIN_PROBE_SECONDS:
            return False
        unexplained = {file.name for file in self._context.watch.touched_data()}
        return unexplained <= self._probe_copies.changed()

    def _run(self, request: Request, context: Context, result: Path, record: str | None) -> Outcome:
        """Start the command once, check its output, and move the output to `result`.

        `record` is the text for {record}, or None if the command takes the whole shard.
        """
        shard = request.shard
        log = Path(request.log or os.devnull)
        # The output gets a folder of its own, which also collects any side files of the command.
        output_folder = result.with_name(f"{result.name}.part")
        output = output_folder / self._output_name(context, shard)
        values = {
            "shard": str(context.first_shard + shard),
            "worker": str(context.setup.number),
            "output": str(output),
            "output_dir": str(output),
        }
        texts = text_placeholders.sheet_texts(self._options, sheet_rows.row_of(context.source.plan))
        input_counts = InputCounts()
        if record is not None:
            texts["record"] = record
            input_counts.records = 1
        if context.source.job.sample:
            texts["name"] = context.source.job.sample
        start_time = time.perf_counter()
        try:
            shard_input = self._prepare_input(
                context, shard, input_counts, has_record=record is not None
            )
            values |= shard_input.values
            staged_time = time.perf_counter()
            with storage_errors(context.results.path):
                new_folder = output if self.writes_folders else output_folder
                new_folder.mkdir(parents=True)
                starting_seconds = self._execute(values, texts, output, log, shard_input.stream)
                end_time = time.perf_counter()
                outcome = output_checks.examine(
                    output, context, shard, input_counts, writes_folders=self.writes_folders
                )
                os.rename(output, result)
                _note_side_files(context, output_folder, shard_input.staged, result)
        finally:
            storage.remove(output_folder)
            storage.remove(context.scratch)
        if request.log and not _size(log):
            log.unlink(missing_ok=True)
        return replace(
            outcome,
            starting_seconds=starting_seconds,
            waiting_seconds=staged_time - start_time,
            computing_seconds=end_time - staged_time - starting_seconds,
        )

    def _output_name(self, context: Context, shard: int) -> str:
        """Return the file name of {output}, or the folder name of {output_dir}."""
        name = context.source.output_name(shard)
        if self.writes_folders:
            return "output"
        if self._options.output_suffix is not None:
            name = PurePath(name).stem + _with_separator(self._options.output_suffix)
        return self._safe_name(name)

    def _safe_name(self, name: str) -> str:
        """Replace a file name's special characters, if the name may be pasted into code.

        A shell would otherwise execute part of a name such as `$(x) y.tsv`.
        """
        return re.sub(r"[^\w.+-]", "_", name) if self._pastes_into_code else name

    def _prepare_input(
        self, context: Context, shard: int, input_counts: InputCounts, *, has_record: bool
    ) -> _ShardInput:
        """Decide how the command gets its input, and stage the shard if a file is needed."""
        source = context.source
        staged_path = context.scratch / self._safe_name(source.name(shard))
        values = source.placeholders(shard, staged_path)
        input_placeholders = self._placeholders & {"input", *values}
        reads_stdin = not input_placeholders and not has_record
        staged: scratch.Contents = {}
        if path_placeholders.has_input(input_placeholders) or (reads_stdin and not source.streams):
            staged = scratch.stage(context, shard, staged_path, input_counts)
            values["input"] = str(staged_path)
        stream = partial(source.stream, shard, input_counts) if reads_stdin else None
        return _ShardInput(values, staged, stream)

    def _execute(
        self,
        values: dict[str, str],
        texts: dict[str, str],
        output: Path,
        log: Path,
        stream: Callable[[], Iterator[bytes]] | None,
    ) -> float:
        """Run the command to its end, and return its estimated start-up time in seconds.

        Args:
            values: The value of each path placeholder.
            texts: The values of {record} and {name}, where they apply.
            output: The path of the output. Standard output goes there, unless the command has
                {output} or {output_dir}.
            log: The file that receives the command's other output.
            stream: Yields the shard, if the command reads it from standard input. If the shard has
                been staged, the staged file is used as standard input instead.
        """
        command = self._probe_copies.command if self._probe_copies else self._options.command
        arguments = text_placeholders.fill_command(command, self._options, values, texts)
        with ExitStack() as stack:
            stderr = None if terminal.is_attached() else stack.enter_context(open(log, "ab"))
            if self._placeholders & {"output", "output_dir"}:
                stdout = stderr
            else:
                stdout = stack.enter_context(open(output, "wb"))
            stdin: int | IO[bytes] | None
            if stream is None:
                stdin = None if terminal.is_attached() else subprocess.DEVNULL
            elif "input" in values:
                stdin = stack.enter_context(open(values["input"], "rb"))
            else:
                stdin = subprocess.PIPE
            process = _start_process(arguments, texts, stdin, stdout, stderr)
            threads = stack.enter_context(ThreadPoolExecutor(2))
            feeder = _Feeder()
            feeding = None
            if stream and process.stdin:
                feeding = threads.submit(feeder.feed, stream(), process.stdin)
            exited = threading.Event()
            threads.submit(process.wait).add_done_callback(lambda _: exited.set())
            starting_seconds = self._monitor(exited, output, log, feeder)
            if not exited.is_set():  # This is a probe that can be ended early.
                guardian.end_descendants()
                process.kill()
                exited.wait()
            is_cut_short = _end_leftovers(output)
            if feeding:
                feeding.result()
        self._check_exit(process.returncode, log, is_cut_short=is_cut_short)
        return starting_seconds

    def _monitor(self, exited: threading.Event, output: Path, log: Path, feeder: _Feeder) -> float:
        """Report progress until the command exits, or until a probe can be ended early.

        Return the seconds until the first output appeared, as an estimate of the start-up time.
        Return 0 if the command writes all of its output at the end, which gives no such estimate.
        """
        start_time = time.perf_counter()
        next_listing_time = start_time
        first_output_time = start_time
        output_growths = 0
        last_sizes = _Sizes()
        while not exited.wait(_POLL_SECONDS):
            if time.perf_counter() > next_listing_time:
                next_listing_time = time.perf_counter() + _OPEN_FILES_SECONDS
                own_writes.note_open_files(self._context.watch)
                if self._can_end_probe(time.perf_counter() - start_time):
                    break
            sizes = _Sizes(_size(output), _size(log), feeder.bytes_written)
            if sizes.output != last_sizes.output:
                if output_growths == 0:
                    first_output_time = time.perf_counter()
                output_growths += 1
            if sizes != last_sizes:
                self._context.reply(Progress(started=output_growths > 0))
            last_sizes = sizes
        if output_growths < _MIN_OUTPUT_GROWTHS:
            return 0.0
        return first_output_time - start_time

    def _check_exit(self, status: int, log: Path, *, is_cut_short: bool) -> None:
        """Raise if the command failed, or if a background process was still writing the output."""
        folder = self._context.results.path
        if status and _ran_out_of_space(status, folder, log):
            raise StorageError(
                f"The command could not write its result in {folder}: no space is left, or a quota "
                "or file size limit is reached. Free some space, then run gpushard again; finished "
                "shards are kept."
            )
        if status < 0:
            raise failures.SignalledError(-status)
        if status:
            raise AttemptError(causes.describe_exit("the command", status))
        if is_cut_short:
            raise AttemptError(
                "the command exited while a background process was still writing its output. Make "
                "the command wait for that process"
            )


def _start_process(
    arguments: list[str],
    texts: dict[str, str],
    stdin: int | IO[bytes] | None,
    stdout: IO[bytes] | None,
    stderr: IO[bytes] | None,
) -> subprocess.Popen[bytes]:
    """Start the command, with the values of {record} and {name} in its environment."""
    environment = None
    if texts:
        environment = os.environ | text_placeholders.environment_variables(texts)
    try:
        return subprocess.Popen(
            arguments,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            env=environment,
            preexec_fn=guardian.die_with_parent,
        )
    except OSError as error:
        raise AttemptError(
            f"the command {arguments[0]} could not be started: {error.strerror}. If it is a "
            "script, check its #! line, and make sure that it does not have CRLF line endings"
        ) from error


def _end_leftovers(output: Path) -> bool:
    """Wait briefly for the processes that the command left running, and then end them.

    Return True if any process had to be ended while the output was still growing.
    """
    deadline = time.monotonic() + _LEFTOVER_SECONDS
    size_at_exit = _size(output)
    while guardian.has_children():
        if time.monotonic() > deadline:
            guardian.end_descendants()
            return _size(output) != size_at_exit
        time.sleep(_LEFTOVER_POLL_SECONDS)
    return False


def _ran_out_of_space(status: int, folder: Path, log: Path) -> bool:
    """Return whether a command failed because of a size limit, a full disk or a quota."""
    return (
        status == -signal.SIGXFSZ
        or shutil.disk_usage(folder).free < _FULL_DISK_BYTES
        or "Disk quota exceeded" in causes.log_tail(log)
    )


def _note_side_files(
    context: Context, output_folder: Path, staged: scratch.Contents, result: Path
) -> None:
    """Record the files that the command left beside its output or input, to tell the user later."""
    job = context.results.job
    leftovers = os.listdir(output_folder)
    side_files.save_finding(job, context.setup.generation, Finding.BESIDE_OUTPUT, leftovers)
    if staged:
        scratch.note_traces(context, staged, result)


def _size(path: Path) -> int:
    """Return the total size of a file or folder, or 0 if it cannot be read."""
    try:
        return sum(file.stat().st_size for file in storage.files_under(path))
    except OSError:
        return 0


def _with_separator(suffix: str) -> str:
    """Put a dot before a suffix such as "tsv". Leave ".tsv", "_calls.tsv" and "" unchanged."""
    if not suffix or suffix.startswith((".", "_")):
        return suffix
    return f".{suffix}"
