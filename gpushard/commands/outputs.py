"""Produce the output of every dataset of a job: compute the missing shards, and merge."""

import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpushard.base import console, storage, storage_errors
from gpushard.base.errors import DamagedError, Error, IncompleteError, InputError, UsageError
from gpushard.base.remote import urls
from gpushard.commands import output_names
from gpushard.job import Job, Plan, Receipt, datasets, inputs, plan as plans
from gpushard.job.datasets import Dataset
from gpushard.job.span_selection import single_shard
from gpushard.merger import contents, destination, merging
from gpushard.merger.options import MergeOptions

#: Computes the pending shards, and calls its argument with each new receipt. Returns True if every
#: shard of the job is then done.
Compute = Callable[[Callable[[Receipt], None]], bool]

_MAX_SAMPLES_SHOWN = 20
_RERUN_ADVICE = "After correcting such an input, run with --rerun-changed."
#: The number of results on which a job without --each tries its merge early.
_RESULTS_TO_CHECK = 3
#: If this many samples fail to merge before any succeeds, the others would fail too.
_MAX_FAILED_MERGES = 3


def finish(
    origin: merging.ResultOrigin,
    pattern: str | None,
    options: MergeOptions,
    compute: Compute,
    *,
    worker_mtime_ns: int | None,
) -> None:
    """Compute and merge. If the merge finds damaged or lost results, compute them once more.

    Args:
        origin: The job, its plan and its generation.
        pattern: The value of -o, or None to compute without merging.
        options: The options of the merge.
        compute: The function that computes the pending shards.
        worker_mtime_ns: The latest modification time of the worker's files. If this is not None,
            outputs are touched so that `make` sees them as newer than the inputs and the worker.
    """
    for is_last_round in (False, True):
        # Tidy first, or a merge could count a shard as done although its result file is gone.
        datasets.open_results(origin.job, origin.plan, origin.generation.folder).tidy()
        outputs = Outputs(origin, pattern, options, worker_mtime_ns)
        failure = None
        try:
            is_finished = outputs.compute_and_merge(compute)
            if not is_finished and not outputs.faults:
                return  # other array tasks are still working, and the last will report
        except (IncompleteError, InputError) as error:
            failure = error
        if outputs.damage_warning and not failure and not is_last_round:
            console.warn(outputs.damage_warning)
            continue
        outputs.raise_if_incomplete(failure)
        return


def merge_all(origin: merging.ResultOrigin, pattern: str, options: MergeOptions) -> None:
    """Merge every dataset that can be merged, and then raise if any dataset could not be."""
    outputs = Outputs(origin, pattern, options, None)
    for dataset in datasets.list_datasets(origin.job, origin.plan):
        outputs.try_merge(dataset)
    outputs.raise_if_incomplete(None)


class Outputs:
    """One round of merging. If a dataset fails to merge, the other datasets continue.

    With --each, a background thread merges each sample as soon as it is complete, so that no worker
    waits for a merge. Without --each, the only dataset is merged at the end. Its merge is therefore
    tried on the first few results, so that a problem shows early.
    """

    def __init__(
        self,
        origin: merging.ResultOrigin,
        pattern: str | None,
        options: MergeOptions,
        worker_mtime_ns: int | None,
    ) -> None:
        self._origin = origin
        self._pattern = pattern
        self._options = options
        self._worker_mtime_ns = worker_mtime_ns
        self._datasets = datasets.list_datasets(origin.job, origin.plan)
        # For each dataset, how many of its first shards are known to be done.
        self._leading_done = {dataset.name: 0 for dataset in self._datasets}
        self._merged: set[str] = set()
        self._swept_folders: set[Path] = set()
        self._checked_receipts: list[Receipt] = []
        # The datasets that may have become complete. None tells the merging thread to stop.
        self._waiting: queue.SimpleQueue[Dataset | None] = queue.SimpleQueue()
        self._is_computing = False
        self._is_stopped = False
        self._crash: BaseException | None = None  # what the merging thread raised
        self.faults: dict[str, Error] = {}  # by the name of the dataset that failed to merge
        self.damage_warning: str | None = None  # set if computing again may cure a fault

    def compute_and_merge(self, compute: Compute) -> bool:
        """Call `compute`, merge each dataset that is completed, and return `compute`'s result."""
        self._is_computing = True
        # The thread can be a daemon, because a merge that is cut off leaves no partial output.
        thread = threading.Thread(target=self._merge_waiting, daemon=True)
        thread.start()
        on_result = self._check_first_results
        if self._origin.plan.has_samples:
            on_result = self._queue_sample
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
        if self._pattern is None:  # with an output, each merge has verified its own inputs
            _verify_array_folders(self._origin.job, self._origin.plan)
        return is_finished

    def try_merge(self, dataset: Dataset) -> None:
        """Merge one dataset. If that fails, record the error in `faults`."""
        assert self._pattern is not None
        output = output_names.output_for(self._pattern, dataset.job)
        try:
            with storage_errors(output):
                self._merge(dataset, output)
        except Error as error:
            self.faults[dataset.name] = error
            if isinstance(error, DamagedError):
                details = str(error).rpartition("\n")[0]  # the last line advises running again
                self.damage_warning = (
                    f"some results are damaged, and will be computed again. {details}"
                )
            elif self._is_computing and self._count_done(dataset) < len(dataset.shards):
                self.damage_warning = (
                    "another run found damaged results, which will be computed again."
                )
        else:
            self._merged.add(dataset.name)

    def raise_if_incomplete(self, failure: Error | None) -> None:
        """Raise if any dataset lacks its output. `failure` is the error from computing, if any."""
        if self._origin.plan.has_samples:
            error = self._samples_error(failure)
        else:
            error = failure or next(iter(self.faults.values()), None)
        if error:
            raise error

    def _samples_error(self, failure: Error | None) -> Error | None:
        """Return an error that lists the samples without an output. If none, return `failure`."""
        rejected = datasets.rejected_samples(self._origin.plan)
        causes = dict(rejected)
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
        lines = [
            _list_failed_samples(self._origin.job, causes, len(self._datasets) + len(rejected))
        ]
        if failure:
            lines.insert(0, str(failure))
        if rejected:
            lines.append(_RERUN_ADVICE)
        if all(isinstance(error, UsageError) for error in errors):
            return InputError("\n".join(lines))
        return IncompleteError("\n".join(lines))

    def _check_first_results(self, receipt: Receipt) -> None:
        """Try the merge on the first few new results, together with one from an earlier run."""
        if (
            self._pattern is None
            or len(self._checked_receipts) >= _RESULTS_TO_CHECK
            or not receipt.size
        ):
            return
        if not self._checked_receipts:
            folder = self._origin.generation.results(self._origin.job)
            for span, version in folder.list().selected.items():
                if span != receipt.span:
                    if earlier := folder.read(span, version):
                        self._checked_receipts.append(earlier)
                    break
        if all(known.span != receipt.span for known in self._checked_receipts):
            self._checked_receipts.append(receipt)
            merging.check_first_results(
                self._origin, self._checked_receipts, self._pattern, self._options
            )

    def _queue_sample(self, receipt: Receipt) -> None:
        """Have the merging thread check whether this result has completed its sample."""
        self._waiting.put(datasets.dataset_containing(self._datasets, receipt.shard))
        faults = list(self.faults.values())
        usage_errors = [fault for fault in faults if type(fault) is UsageError]
        if not self._merged and len(usage_errors) >= _MAX_FAILED_MERGES:
            raise UsageError(
                f"The run stopped because its first samples cannot be merged. {faults[0]}"
            )

    def _merge_waiting(self) -> None:
        """Run the merging thread's loop."""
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
        """Return whether every shard of a dataset is done."""
        folder = self._origin.generation.results(dataset.job)
        if not self._origin.plan.has_samples:
            return self._count_done(dataset) == len(dataset.shards)
        # A sample is checked after every result, so skip the shards that are known to be done.
        while self._leading_done[dataset.name] < len(dataset.shards):
            if not folder.has(single_shard(self._leading_done[dataset.name])):
                return False
            self._leading_done[dataset.name] += 1
        return True

    def _count_done(self, dataset: Dataset) -> int:
        return len(self._origin.generation.results(dataset.job).list().done)

    def _merge(self, dataset: Dataset, output: str) -> None:
        """Write a dataset's output. Skip the merge for a sample whose output is up to date."""
        job = dataset.job
        options = output_names.options_for(self._options, job)
        plan = plans.load(job) if dataset.name else self._origin.plan
        origin = replace(self._origin, job=job, plan=plan)
        if urls.is_url(output):
            if self._is_computing:
                _verify_array_folders(job, plan)
            merging.merge(origin, output, options)
            return
        path = destination.resolve(output)
        content_digest = None
        if dataset.name:
            receipts = origin.generation.results(job).receipts()
            content_digest = contents.digest(job, origin.generation, receipts, options)
        if options.clean or options.preview or not _is_up_to_date(job, path, content_digest):
            if dataset.name:
                self._prepare_folders(path, options)
            if self._is_computing:
                _verify_array_folders(job, plan)
            merging.merge(origin, output, options)
        if output == destination.STDOUT:
            return
        if self._worker_mtime_ns is not None:
            # Otherwise `make` would find the output older than an input that was only touched.
            newest = max(self._worker_mtime_ns, *(entry.mtime_ns for entry in plan.inputs))
            if not dataset.name or newest > path.stat().st_mtime_ns:
                os.utime(path)
        if content_digest and path.is_file() and not _is_up_to_date(job, path, content_digest):
            with suppress(OSError):  # the job folder may be read-only
                storage.replace_json(job.merged, _stamp(path, content_digest), durable=False)

    def _prepare_folders(self, path: Path, options: MergeOptions) -> None:
        """Create the folders for a sample's output and preview, and remove old temporary files."""
        for place in filter(None, (str(path), options.preview)):
            try:
                Path(place).parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UsageError(
                    f"The folder for {place} cannot be created: {error.strerror}."
                ) from None
        if path.parent not in self._swept_folders:  # only once, as a folder can be very large
            self._swept_folders.add(path.parent)
            storage.sweep(path.parent)


def raise_for_rejected_samples(job: Job, plan: Plan) -> None:
    """Raise an error that lists the samples that could not be split, if there are any."""
    if causes := datasets.rejected_samples(plan):
        text = _list_failed_samples(
            job, causes, len(causes) + len(datasets.list_datasets(job, plan))
        )
        raise InputError(f"{text}\n{_RERUN_ADVICE}")


def _list_failed_samples(job: Job, causes: dict[str, str], total: int) -> str:
    """Format the failed samples, given as a map from name to cause, out of `total` samples."""
    lines = [f"  {name}: {cause}" for name, cause in list(causes.items())[:_MAX_SAMPLES_SHOWN]]
    if len(causes) > _MAX_SAMPLES_SHOWN:
        hidden = len(causes) - _MAX_SAMPLES_SHOWN
        lines.append(f"  and {hidden:,} more, which `{job.command('status')}` lists.")
    has = "has" if len(causes) == 1 else "have"
    counted = (
        f"{len(causes):,} of {console.count(total, 'sample')} {has} no complete, up-to-date output:"
    )
    return "\n".join([counted, *lines])


def _verify_array_folders(job: Job, plan: Plan) -> None:
    """Check that each Zarr or N5 input is unchanged. A worker checks only its tile's files."""
    inputs.verify(job, [entry for entry in plan.inputs if entry.kind == inputs.ARRAY_FOLDER])


def _stamp(path: Path, content_digest: str) -> list[object]:
    """Return the facts that identify an output file and the results that it was made from."""
    stat = path.stat()
    return [
        str(path),
        stat.st_ino,
        stat.st_size,
        stat.st_mtime_ns,
        stat.st_ctime_ns,
        content_digest,
    ]


def _is_up_to_date(job: Job, path: Path, content_digest: str | None) -> bool:
    """Return whether a sample's output is still the file that was merged from these results.

    This compares only the file's status, so that a rerun need not read every output again.
    """
    if content_digest is None:
        return False
    with suppress(OSError, ValueError):
        return bool(storage.read_json(job.merged) == _stamp(path, content_digest))
    return False
