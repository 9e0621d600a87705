"""Bring every dataset of a job to its output: compute what is missing, and merge each."""

import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpushard.base import console, storage, storage_errors
from gpushard.base.errors import DamagedError, Error, IncompleteError, InputError, UsageError
from gpushard.commands import output_names
from gpushard.job import Job, Plan, Receipt, datasets, inputs, plan as plans
from gpushard.job.datasets import Dataset
from gpushard.job.span_selection import alone
from gpushard.merger import contents, destination, merging
from gpushard.merger.options import MergeOptions

#: Works through the shards, and shows each receipt to its argument. True if all are done.
Compute = Callable[[Callable[[Receipt], None]], bool]

_SHOWN = 20
_ADVICE = "After correcting such an input, run with --rerun-changed."
_REHEARSED = 3  # results on which a plain job's merge is tried
_TELLING = 3  # samples' merges that all fail, after which the rest surely would


def finish(
    origin: merging.Origin,
    pattern: str | None,
    options: MergeOptions,
    compute: Compute,
    *,
    changed_at: int | None,
) -> None:
    """Compute and merge. Results that the merge finds damaged or lost are computed once more.

    With `changed_at`, the time of the worker's files, outputs are touched as make needs.
    """
    for is_last_round in (False, True):
        # First, or a merge could take a result that is gone for one that is done.
        datasets.results(origin.job, origin.plan, origin.generation.folder).tidy()
        outputs, failure = Outputs(origin, pattern, options, changed_at), None
        try:
            if not outputs.during(compute) and not outputs.faults:
                return  # the last of the array's tasks reports on the datasets
        except (IncompleteError, InputError) as error:
            failure = error
        if outputs.damage and not failure and not is_last_round:
            console.warn(outputs.damage)
            continue
        outputs.check(failure)
        return


def merge_all(origin: merging.Origin, pattern: str, options: MergeOptions) -> None:
    """Merge every dataset that can be merged, and raise for those that cannot."""
    outputs = Outputs(origin, pattern, options, None)
    for dataset in datasets.of(origin.job, origin.plan):
        outputs.try_merge(dataset)
    outputs.check(None)


class Outputs:
    """One round of merging. A dataset that fails is noted in `faults`, and the others go on.

    Samples are merged on a thread as they are completed, so that no worker waits for a merge. The
    one dataset of a plain job is merged at the end, so its merge is rehearsed on its first results.
    """

    def __init__(
        self,
        origin: merging.Origin,
        pattern: str | None,
        options: MergeOptions,
        changed_at: int | None,
    ) -> None:
        self._origin = origin
        self._pattern = pattern
        self._options = options
        self._changed_at = changed_at
        self._datasets = datasets.of(origin.job, origin.plan)
        # For each dataset, how many of its first shards are known to be done.
        self._leading_done = {dataset.name: 0 for dataset in self._datasets}
        self._merged: set[str] = set()
        self._swept: set[Path] = set()
        self._rehearsed: list[Receipt] = []
        self._waiting: queue.SimpleQueue[Dataset | None] = queue.SimpleQueue()
        self._is_computing = self._is_stopped = False
        self._crash: BaseException | None = None
        self.faults: dict[str, Error] = {}
        self.damage: str | None = None  # a warning, if computing again may cure a fault

    def during(self, compute: Compute) -> bool:
        """Call `compute`, and merge each dataset that it completes. Return what it returns."""
        self._is_computing = True
        thread = threading.Thread(target=self._work, daemon=True)  # a merge survives any kill
        thread.start()
        on_result = self._queue if self._origin.plan.has_samples else self._rehearse
        if self._origin.plan.has_samples:
            for dataset in self._datasets:
                self._waiting.put(dataset)
        try:
            is_finished = compute(on_result)
        except BaseException as error:
            self._is_stopped = not isinstance(error, IncompleteError | InputError)
            raise
        finally:
            self._waiting.put(None)
            if not self._is_stopped:
                thread.join()
                self._merge_rest()
        if self._pattern is None:  # or else each merge has done it
            _verify_array_folders(self._origin.job, self._origin.plan)
        return is_finished

    def try_merge(self, dataset: Dataset) -> None:
        assert self._pattern is not None
        output = output_names.output_of(self._pattern, dataset.job)
        try:
            with storage_errors(output):
                self._merge(dataset, output)
        except Error as error:
            self.faults[dataset.name] = error
            if isinstance(error, DamagedError):
                found = str(error).rpartition("\n")[0]  # without its advice to run again
                self.damage = f"some results are damaged, and are computed again. {found}"
            elif self._is_computing and self._count_done(dataset) < len(dataset.shards):
                self.damage = "another run found results damaged, so they are computed again."
        else:
            self._merged.add(dataset.name)

    def check(self, failure: Error | None) -> None:
        """Raise if any dataset lacks its output. `failure` is why the computing ended."""
        if self._origin.plan.has_samples:
            error = self._error_of_samples(failure)
        else:
            error = failure or next(iter(self.faults.values()), None)
        if error:
            raise error

    def _error_of_samples(self, failure: Error | None) -> Error | None:
        refused = datasets.refused(self._origin.plan)
        causes = dict(refused)
        errors = [failure] if failure else []
        for dataset in self._datasets:
            if fault := self.faults.get(dataset.name):
                causes[dataset.name] = str(fault)
                errors.append(fault)
            elif not self._is_complete(dataset):
                done = self._count_done(dataset)
                causes[dataset.name] = f"{done:,} of its {len(dataset.shards):,} shards are done."
                errors.append(failure or IncompleteError())
        if not causes:
            return failure
        lines = [_listing(self._origin.job, causes, len(self._datasets) + len(refused))]
        if failure:
            lines.insert(0, str(failure))
        if refused:
            lines.append(_ADVICE)
        if all(isinstance(error, UsageError) for error in errors):
            return InputError("\n".join(lines))
        return IncompleteError("\n".join(lines))

    def _rehearse(self, receipt: Receipt) -> None:
        """Try the merge on the first few new results, beside one from an earlier run."""
        if self._pattern is None or len(self._rehearsed) >= _REHEARSED or not receipt.size:
            return
        if not self._rehearsed:
            folder = self._origin.generation.results(self._origin.job)
            others = (item for item in folder.list().cover.items() if item[0] != receipt.span)
            if (other := next(others, None)) and (earlier := folder.read(*other)):
                self._rehearsed.append(earlier)
        if all(known.span != receipt.span for known in self._rehearsed):
            self._rehearsed.append(receipt)
            merging.check_first_results(self._origin, self._rehearsed, self._pattern, self._options)

    def _queue(self, receipt: Receipt) -> None:
        self._waiting.put(datasets.holding(self._datasets, receipt.shard))
        faults = list(self.faults.values())
        if not self._merged and sum(type(fault) is UsageError for fault in faults) >= _TELLING:
            raise UsageError(f"The run stopped, as its first samples cannot be merged. {faults[0]}")

    def _work(self) -> None:
        try:
            while (dataset := self._waiting.get()) and not self._is_stopped:
                self._merge_if_complete(dataset)
        except BaseException as error:
            self._crash = error

    def _merge_rest(self) -> None:
        if self._crash:
            raise self._crash
        for dataset in self._datasets:
            self._merge_if_complete(dataset)

    def _merge_if_complete(self, dataset: Dataset) -> None:
        if self._pattern is None or dataset.name in self._merged or dataset.name in self.faults:
            return
        if self._is_complete(dataset):
            self.try_merge(dataset)

    def _is_complete(self, dataset: Dataset) -> bool:
        """This is asked after every result, so it looks only at the shards not yet seen done."""
        folder = self._origin.generation.results(dataset.job)
        if not self._origin.plan.has_samples:  # it is asked once, and one listing is quicker
            return self._count_done(dataset) == len(dataset.shards)
        while self._leading_done[dataset.name] < len(dataset.shards):
            if not folder.has(alone(self._leading_done[dataset.name])):
                return False
            self._leading_done[dataset.name] += 1
        return True

    def _count_done(self, dataset: Dataset) -> int:
        return len(self._origin.generation.results(dataset.job).list().done)

    def _merge(self, dataset: Dataset, output: str) -> None:
        job, options = dataset.job, output_names.options_of(self._options, dataset.job)
        plan = plans.load(job) if dataset.name else self._origin.plan
        origin, path = replace(self._origin, job=job, plan=plan), destination.resolve(output)
        content = None
        if dataset.name:
            receipts = origin.generation.results(job).receipts()
            content = contents.digest(job, origin.generation, receipts, options)
        if options.clean or options.preview or not _is_as_left(job, path, content):
            if dataset.name:
                self._prepare_folders(path, options)
            if self._is_computing:
                _verify_array_folders(job, plan)
            merging.merge(origin, output, options)
        if output == destination.STDOUT:
            return
        if self._changed_at is not None:
            # make would otherwise find the output older than a file that was only touched.
            newest = max(self._changed_at, *(entry.mtime_ns for entry in plan.inputs))
            if not dataset.name or newest > path.stat().st_mtime_ns:
                os.utime(path)
        if content and path.is_file() and not _is_as_left(job, path, content):
            with suppress(OSError):  # a read-only job merges too
                storage.replace_json(job.merged, _stamp(path, content), durable=False)

    def _prepare_folders(self, path: Path, options: MergeOptions) -> None:
        """Make the folders of a sample's output, and sweep each once, as it may hold thousands."""
        for place in filter(None, (str(path), options.preview)):
            try:
                Path(place).parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UsageError(
                    f"The folder for {place} cannot be made: {error.strerror}."
                ) from None
        if path.parent not in self._swept:
            self._swept.add(path.parent)
            storage.sweep(path.parent)


def refusal(job: Job, plan: Plan) -> InputError | None:
    """Return the error for the samples that could not be split, if there are any."""
    if not (causes := datasets.refused(plan)):
        return None
    text = _listing(job, causes, len(causes) + len(datasets.of(job, plan)))
    return InputError(f"{text}\n{_ADVICE}")


def _listing(job: Job, causes: dict[str, str], total: int) -> str:
    lines = [f"  {name}: {cause}" for name, cause in list(causes.items())[:_SHOWN]]
    if len(causes) > _SHOWN:
        lines.append(f"  and {len(causes) - _SHOWN:,} more, which `{job.command('status')}` lists.")
    has = "has" if len(causes) == 1 else "have"
    counted = f"{len(causes):,} of {console.count(total, 'sample')} {has} no whole, new output:"
    return "\n".join([counted, *lines])


def _verify_array_folders(job: Job, plan: Plan) -> None:
    """A Zarr or N5 array is checked only in part with each tile, so check all of it."""
    inputs.verify(job, [entry for entry in plan.inputs if entry.kind == inputs.ARRAY_FOLDER])


def _stamp(path: Path, content: str) -> list[object]:
    stat = path.stat()
    return [str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, content]


def _is_as_left(job: Job, path: Path, content: str | None) -> bool:
    """Whether a sample's output is untouched, so that catching up need not read it again."""
    if content is None:
        return False
    with suppress(OSError, ValueError):
        return bool(storage.read_json(job.merged) == _stamp(path, content))
    return False
