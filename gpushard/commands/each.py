"""The outputs of --each: one for every sample, which is merged as soon as it is complete."""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpushard.base import console, storage, storage_errors
from gpushard.base.errors import DamagedError, Error, IncompleteError, InputError, UsageError
from gpushard.job import Job, Plan, Receipt, inputs, plan as plans, samples
from gpushard.job.cover import alone
from gpushard.job.samples import Sample
from gpushard.merger import contents, destination, merging
from gpushard.merger.options import MergeOptions

NAME = "{name}"
_SHOWN = 20
_ADVICE = "After correcting such an input, run with --rerun-changed."
_TELLING = 3  # merges that all fail, after which the rest surely would


def output_of(pattern: str, name: str) -> str:
    """A name holds no slash, so it cannot lead into another folder."""
    return os.path.join(os.getcwd(), pattern.replace(NAME, name))


def check_pattern(pattern: str, options: MergeOptions) -> None:
    for flag, given in (("-o", pattern), ("--preview", options.preview)):
        if given is not None and NAME not in os.path.normpath(given):
            raise UsageError(
                f"With --each every sample has an output of its own, so {flag} needs {NAME}, as in "
                f"'calls/{NAME}.tsv'."
            )


def check_outputs(
    job: Job, plan: Plan, pattern: str, options: MergeOptions, *, gathers: bool, own: Sequence[str]
) -> None:
    """Refuse, before any computing, what the merges would. `own` has the worker's files."""
    listed = samples.of(job, plan)
    taken = {os.path.realpath(path) for path in own}
    for sample in listed:
        taken.update(map(os.path.realpath, plans.load(sample.job).paths))
    held = {str(above) for path in taken for above in Path(path).parents}
    seen: dict[Path, str] = {}
    for sample in listed:
        output, how = output_of(pattern, sample.name), _own(options, sample)
        if str(path := destination.resolve(output)) in taken or str(path) in held:
            raise UsageError(f"The output {path} is or holds an input. Name another with -o.")
        if seen.setdefault(path, sample.name) != sample.name:
            raise UsageError(f"{seen[path]} and {sample.name} would both be merged into {path}.")
        if how.preview and not Path(how.preview).parent.exists():
            how = replace(how, preview=None)
        folder = merging.check(sample.job, [], output, how, tiled=plan.is_tiled, gathers=gathers)
        merging.check_name(plans.load(sample.job), output, gathers=gathers)
        # A folder that is missing is made at the merge, so the place where that begins is checked.
        place = next(above for above in (path, *path.parents) if above.parent.exists())
        named, is_folder = (output, folder) if place == path else (str(place), True)
        destination.check(sample.job, [], named, force=options.force, folder=is_folder)


class Outputs:
    """Merges samples on a thread of its own, so that no worker waits for it."""

    def __init__(
        self,
        origin: merging.Origin,
        pattern: str | None,
        options: MergeOptions,
        *,
        changed_at: int | None = None,
    ) -> None:
        """With `changed_at`, the time of the worker's files, outputs are touched as make needs."""
        self._origin = origin
        self._pattern = None if pattern is None else os.path.join(os.getcwd(), pattern)
        self._options = options
        self._changed_at = changed_at
        self._samples = samples.of(origin.job, origin.plan)
        self._done = dict.fromkeys((sample.name for sample in self._samples), 0)  # leading shards
        self._merged: set[str] = set()
        self._swept: set[Path] = set()
        self._waiting: queue.SimpleQueue[Sample | None] = queue.SimpleQueue()
        self._is_computing = self._is_stopped = False
        self._crash: BaseException | None = None
        self.faults: dict[str, Error] = {}

    def during(self, compute: Callable[[Callable[[Receipt], None]], bool]) -> bool:
        """Call `compute`, which is to show us each receipt. Returns what it does."""
        self._is_computing = True
        for sample in self._samples:
            self._waiting.put(sample)
        thread = threading.Thread(target=self._work, daemon=True)  # a merge survives any kill
        thread.start()
        try:
            return compute(self._show)
        except BaseException as error:
            self._is_stopped = not isinstance(error, IncompleteError | InputError)
            raise
        finally:
            self._waiting.put(None)
            if not self._is_stopped:
                thread.join()
                self.merge_rest()

    def merge_rest(self) -> None:
        if self._crash:
            raise self._crash
        for sample in self._samples:
            self._consider(sample)

    def error(self, failure: Error | None = None) -> Error | None:
        """Names each sample that has no output. `failure` is why the computing ended."""
        causes, kinds = samples.refused(self._origin.plan), [failure] if failure else []
        for sample in self._samples:
            if fault := self.faults.get(sample.name):
                causes[sample.name] = str(fault)
                kinds.append(fault)
            elif not self._is_complete(sample):
                done = len(self._origin.generation.results(sample.job).list().done)
                causes[sample.name] = f"{done:,} of its {len(sample.shards):,} shards are done."
                kinds.append(failure or IncompleteError())
        if not causes:
            return failure
        total = len(self._samples) + len(samples.refused(self._origin.plan))
        text = "\n".join(
            [*[str(failure)] * bool(failure), listing(self._origin.job, causes, total)]
        )
        text += f"\n{_ADVICE}" * bool(samples.refused(self._origin.plan))
        return (InputError if all(isinstance(k, UsageError) for k in kinds) else IncompleteError)(
            text
        )

    @property
    def found_damage(self) -> bool:
        return any(isinstance(fault, DamagedError) for fault in self.faults.values())

    def _show(self, receipt: Receipt) -> None:
        self._waiting.put(samples.holding(self._samples, receipt.shard))
        faults = list(self.faults.values())
        if not self._merged and sum(type(fault) is UsageError for fault in faults) >= _TELLING:
            raise UsageError(f"The run stopped, as its first samples cannot be merged. {faults[0]}")

    def _work(self) -> None:
        try:
            while (sample := self._waiting.get()) and not self._is_stopped:
                self._consider(sample)
        except BaseException as error:
            self._crash = error

    def _consider(self, sample: Sample) -> None:
        if self._pattern is None or sample.name in self._merged or sample.name in self.faults:
            return
        output = output_of(self._pattern, sample.name)
        try:
            with storage_errors(output):
                if self._is_complete(sample) or self._options.partial:
                    self._merge(sample, output)
                    self._merged.add(sample.name)
        except Error as error:
            self.faults[sample.name] = error

    def _is_complete(self, sample: Sample) -> bool:
        results = self._origin.generation.results(sample.job)
        while self._done[sample.name] < len(sample.shards):
            if not results.has(alone(self._done[sample.name])):
                return False
            self._done[sample.name] += 1
        return True

    def _merge(self, sample: Sample, output: str) -> None:
        job, plan, options = sample.job, plans.load(sample.job), _own(self._options, sample)
        path, results = destination.resolve(output), self._origin.generation.results(job)
        content = contents.digest(job, self._origin.generation, results.receipts(), options)
        if options.clean or options.preview or not _is_as_left(job, path, content):
            _make_folders(path, options)
            if path.parent not in self._swept:
                self._swept.add(path.parent)
                storage.sweep(path.parent)
            if self._is_computing:  # a Zarr or N5 array is checked only in part with each tile
                inputs.verify(job, [one for one in plan.inputs if one.kind == inputs.ARRAY_FOLDER])
            merging.merge(replace(self._origin, job=job, plan=plan), output, options)
        times = [self._changed_at or 0, *(entry.mtime_ns for entry in plan.inputs)]
        if self._changed_at is not None and max(times) > path.stat().st_mtime_ns:
            os.utime(path)
        if path.is_file() and not _is_as_left(job, path, content):
            with suppress(OSError):  # a read-only job merges too
                storage.replace_json(job.merged, _stamp(path, content), durable=False)


def listing(job: Job, causes: dict[str, str], total: int) -> str:
    lines = [f"  {name}: {cause}" for name, cause in list(causes.items())[:_SHOWN]]
    if len(causes) > _SHOWN:
        lines.append(f"  and {len(causes) - _SHOWN:,} more, which `{job.command('status')}` lists.")
    has = "has" if len(causes) == 1 else "have"
    counted = f"{len(causes):,} of {console.count(total, 'sample')} {has} no whole, new output:"
    return "\n".join([counted, *lines])


def refusal(job: Job, plan: Plan) -> InputError | None:
    """The error for the samples that could not be split."""
    if not (causes := samples.refused(plan)):
        return None
    text = listing(job, causes, len(causes) + len(samples.of(job, plan)))
    return InputError(f"{text}\n{_ADVICE}")


def _own(options: MergeOptions, sample: Sample) -> MergeOptions:
    return replace(options, preview=options.preview and output_of(options.preview, sample.name))


def _make_folders(path: Path, options: MergeOptions) -> None:
    for place in filter(None, (str(path), options.preview)):
        try:
            Path(place).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"The folder for {place} cannot be made: {error.strerror}.") from None


def _stamp(path: Path, content: str) -> list[object]:
    stat = path.stat()
    return [str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, content]


def _is_as_left(job: Job, path: Path, content: str) -> bool:
    """So that catching up need not read every earlier output again."""
    with suppress(OSError, ValueError):
        return bool(storage.read_json(job.merged) == _stamp(path, content))
    return False
