"""Verify one generation's results and merge them. The output appears whole or not at all."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

from gpushard.base import console, extras, storage, storage_errors
from gpushard.base.errors import DamagedError, Error, IncompleteError, UsageError
from gpushard.job import Generation, Job, Plan, Receipt, ResultFolder, ResultKind, generations
from gpushard.job.leases import hold_lease
from gpushard.job.plan_details import TileDetails
from gpushard.job.result_details import TableForm
from gpushard.merger import (
    contents,
    destination,
    folder as folder_results,
    reporting,
    text,
    text_headers,
    writer_table,
)
from gpushard.merger.options import MergeOptions
from gpushard.merger.results import MergeRequest, Result

#: How many chunks of text `check_first_results` produces.
_CHECKED_CHUNKS = 4


@dataclass(frozen=True)
class ResultOrigin:
    """The job, generation and worker that produced the results to be merged."""

    job: Job
    plan: Plan
    generation: Generation
    #: The worker as it was named on the command line.
    worker: str
    #: Whether each result is a folder of files.
    writes_folders: bool
    #: Whether the user said how many header lines a result has.
    header_declared: bool = False
    #: Whether the command ran once for each record.
    per_record: bool = False
    #: The form of a loaded worker's results that are stored as text. None for a command.
    text_form: TableForm | None = None
    #: A sentence that explains why the job may have no results at all, or "".
    advice_if_empty: str = ""
    #: Whether the output is only for `trial` to compare.
    is_for_comparing: bool = False


def check_options(
    job: Job,
    inputs: Sequence[str],
    output: str,
    options: MergeOptions,
    *,
    tiled: bool,
    writes_folders: bool,
) -> bool:
    """Reject merge flags that do not suit the job. Return whether the output is a folder."""
    if options.clean and (options.partial or output == destination.STDOUT):
        raise UsageError(
            "--clean needs a complete output in a file, so it cannot be used with "
            "--partial or with -o -."
        )
    if options.join and not writes_folders:
        raise UsageError("--join can be used only with a command that writes into {output_dir}.")
    if not tiled:
        if options.blend or options.labels or options.preview:
            raise UsageError(
                "--blend, --labels and --preview can be used only with a job that was split with "
                "--tile."
            )
        return writes_folders or output.endswith(os.sep)
    from gpushard.formats import volume_files

    format = volume_files.output_format(output)
    modules = []
    if options.labels:
        modules += ["cc3d", "scipy"]
    if options.preview:
        modules.append("PIL")
    extras.require("volumes", *modules)
    if options.preview:
        destination.check(job, inputs, options.preview, force=options.force, folder=False)
    return bool(format.folder_test)


def check_name(plan: Plan, output: str, *, writes_folders: bool) -> None:
    """Reject an output whose name asks for a format that cannot be made from this plan."""
    if isinstance(plan.details, TileDetails) and plan.details.time_axes:
        from gpushard.merger.volumes import assembly

        assembly.check_axes(plan, Path(output).name)
    if not (plan.grid or writes_folders or output.endswith(os.sep)):
        writer_table.check_name(Path(output).name, shard_count=len(plan.shards))


def check_first_results(
    origin: ResultOrigin, receipts: Sequence[Receipt], output: str, options: MergeOptions
) -> None:
    """Run the merge's checks on a run's first results, to stop early if merging would fail.

    Damaged results and I/O errors are ignored here. The real merge deals with them.
    """
    folder = origin.generation.results(origin.job).path
    in_order = sorted(receipts, key=lambda receipt: receipt.shard)
    results = [Result(receipt, folder) for receipt in in_order]
    name = "" if output == destination.STDOUT else Path(output).name
    request = _make_request(
        origin, results, Path(os.devnull), name, options, in_parts=output.endswith(os.sep)
    )
    try:
        writer = _prepare_writer(replace(request, is_early_check=True))
        if origin.text_form and not callable(writer):
            # A loaded worker's values are checked only while they are formatted as text.
            for _ in islice(writer, _CHECKED_CHUNKS):
                pass
    except (Error, OSError) as error:
        if isinstance(error, Error) and not any(result.find_damage() for result in results):
            raise type(error)(
                f"The run stopped because its first results cannot be merged. {error}"
            ) from None


def merge(origin: ResultOrigin, output: str, options: MergeOptions) -> None:
    """Write the output. Raise IncompleteError if any shard is missing.

    With --partial, the finished shards are merged before that error is raised.
    """
    job = origin.job
    plan = origin.plan
    is_tiled = bool(plan.grid)
    is_folder = check_options(
        job, plan.paths, output, options, tiled=is_tiled, writes_folders=origin.writes_folders
    )
    path = destination.check_location(job, plan.paths, output, folder=is_folder)
    check_name(plan, output, writes_folders=origin.writes_folders)
    with hold_lease(job.lock("merge"), "merging"):
        try:
            results = _merge_once(origin, path, options, in_parts=is_folder)
        except DamagedError:
            if not options.partial or not os.access(job.root, os.W_OK):
                raise
            # The damaged shards have now been marked, so a second try treats them as missing.
            results = _merge_once(origin, path, options, in_parts=is_folder)
        if path and is_tiled and options.preview:
            from gpushard.merger.volumes import preview

            preview.save_for_job(job, plan, results, path, options)
        reporting.report_caveats(job, plan, origin.generation, results, origin.advice_if_empty)
        if missing := _missing_shards(plan, results):
            gaps = reporting.describe_gaps(job, plan, missing)
            raise IncompleteError(f"The output is partial. {gaps}")
        if options.clean:
            _remove_results(origin.generation.results(job))


def is_merged(job: Job, path: Path, options: MergeOptions) -> bool:
    """Return whether `path` is the output that this job made from its current results."""
    generation = generations.latest(job)
    if generation is None or not path.exists():
        return False
    receipts = generation.results(job).receipts()
    existing_digests = destination.recorded_digests(job, destination.resolve(str(path)))
    return not existing_digests.isdisjoint(contents.possible_digests(job, receipts, options))


def _merge_once(
    origin: ResultOrigin, path: Path | None, options: MergeOptions, *, in_parts: bool
) -> list[Result]:
    """Write the output unless it is up to date, and return the results that it holds.

    If `path` is None, write to standard output. Damaged results are marked, and raise DamagedError.
    """
    job = origin.job
    generations.check_current(job, origin.generation.number)
    folder = origin.generation.results(job)
    listing = folder.list()
    receipts = {span: folder.read(span, number) for span, number in listing.selected.items()}
    results = [Result(receipt, folder.path) for receipt in receipts.values() if receipt]
    unreadable_spans = [span for span, receipt in receipts.items() if not receipt]

    def check_for_damage() -> None:
        problems = dict.fromkeys(unreadable_spans, "its receipt is damaged")
        for result in results:
            if problem := result.find_damage():
                problems[result.receipt.span] = problem
        # A restart removes the results, which must not be reported as damage.
        generations.check_current(job, origin.generation.number)
        if problems:
            _mark_damaged(folder, listing.selected, problems)
            raise reporting.damage_error(folder.job, problems)

    if unreadable_spans and not listing.cleaned:
        check_for_damage()
    _check_complete(origin, results, options)
    published = [result.receipt for result in results]
    digest = contents.digest(job, origin.generation, published, options)
    acceptable_digests = {digest}
    if listing.cleaned:
        # The output cannot be made again, so accept an output from an older gpushard too.
        acceptable_digests = contents.possible_digests(job, published, options)
    if path and acceptable_digests & _check_replaceable(job, path, force=options.force):
        console.info(f"{path} already holds these results.")
        return results
    if listing.cleaned:
        raise IncompleteError(
            "The shard results were removed by `merge --clean`, so no other output can be made. "
            f"Copy the existing output, or start again with `{job.command('run')} --restart`."
        )
    if path is None:
        check_for_damage()  # Check first, because printed output cannot be taken back.
        _write_to_stdout(origin, results, options)
        return results
    try:
        _write_to_path(origin, results, path, digest, options, in_parts=in_parts)
    except Exception:
        # If damage caused the failure, then reporting the damage is more useful. This also marks
        # every damaged result, and not only the first.
        check_for_damage()
        raise
    return results


def _check_complete(origin: ResultOrigin, results: Sequence[Result], options: MergeOptions) -> None:
    """Raise IncompleteError if any shard is missing or, with --partial, if all are missing."""
    missing = _missing_shards(origin.plan, results)
    if not missing or (options.partial and results):
        return
    message = f"Nothing was merged. {reporting.describe_gaps(origin.job, origin.plan, missing)}"
    if results:
        message += " To merge only the finished shards, use --partial."
    raise IncompleteError(message)


def _check_replaceable(job: Job, path: Path, *, force: bool) -> set[str]:
    """Reject an existing file at `path` that this job did not write, unless `force` is set.

    Return the digests of the results from which this job wrote the file, or an empty set.
    """
    if not destination.is_taken(path):
        return set()
    digests = destination.recorded_digests(job, path)
    if not digests and not force:
        raise destination.not_our_output_error(job, path)
    return digests


def _write_to_stdout(origin: ResultOrigin, results: list[Result], options: MergeOptions) -> None:
    request = _make_request(origin, results, Path(os.devnull), "", options, in_parts=False)
    chunks = _prepare_writer(request)
    assert not callable(chunks)
    with storage_errors("standard output"):
        sys.stdout.flush()
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()


def _write_to_path(
    origin: ResultOrigin,
    results: list[Result],
    path: Path,
    digest: str,
    options: MergeOptions,
    *,
    in_parts: bool,
) -> None:
    """Write the output under a temporary name, record it with `digest`, and rename it to `path`."""
    job = origin.job
    if not job.sample:  # With --each, the folder may hold thousands of outputs, and is swept once.
        storage.sweep(path.parent)
    version_before = _file_version(path)
    with storage_errors(path), destination.temporary_output(path) as temp_path:
        request = _make_request(origin, results, temp_path, path.name, options, in_parts=in_parts)
        writer = _prepare_writer(request)
        if callable(writer):
            writer()
            size, checksum = storage.measure(temp_path)
        else:
            size, checksum = text.write_chunks(writer, temp_path)
        storage.sync_contents(temp_path)
        generations.check_current(job, origin.generation.number)
        if os.access(job.root, os.W_OK):
            destination.record_output(job, path, size, checksum, digest)
        if _file_version(path) != version_before:  # Another process has written there meanwhile.
            _check_replaceable(job, path, force=options.force)
        destination.put_in_place(job, temp_path, path)
        storage.sync(path.parent)
    reporting.report_written(origin.plan, results, path, size)


def _make_request(
    origin: ResultOrigin,
    results: list[Result],
    temp_path: Path,
    name: str,
    options: MergeOptions,
    *,
    in_parts: bool,
) -> MergeRequest:
    """Return the request for a writer.

    If the command ran once for each record, the request has a separate result for each record.
    """
    parts = [part for result in results for part in result.parts()]
    has_multiline_parts = any(part.receipt.records_out > 1 for part in parts)
    if origin.per_record and not origin.header_declared and has_multiline_parts:
        parts = text_headers.with_detected_headers(parts, options)
    return MergeRequest(
        job=origin.job,
        plan=origin.plan,
        results=parts,
        temp_path=temp_path,
        name=name,
        options=options,
        provenance=_provenance(origin, results),
        in_parts=in_parts,
        header_declared=origin.header_declared,
        text_form=origin.text_form,
        is_for_comparing=origin.is_for_comparing,
    )


def _prepare_writer(request: MergeRequest) -> writer_table.Writer:
    """Check that the results can be merged, and return the writer of the output."""
    if request.results[0].receipt.kind == ResultKind.FOLDER and not request.plan.grid:
        return folder_results.prepare(request)
    return writer_table.prepare(request)


def _provenance(origin: ResultOrigin, results: Sequence[Result]) -> dict[str, object]:
    """Describe how the output was made, for the formats that can store such metadata."""
    plan = origin.plan
    receipts = [result.receipt for result in results]
    return {
        "inputs": [
            {"path": entry.path, "size": entry.size, "sample": entry.sample}
            for entry in plan.inputs
        ],
        "worker": origin.worker,
        "identity": asdict(origin.generation.identity),
        "shards": len(plan.shards),
        "missing_shards": _missing_shards(plan, results),
        "kept_shards": generations.kept_shards(origin.generation, receipts),
    }


def _file_version(path: Path) -> tuple[int, int] | None:
    """Return a file's inode and modification time, or None if the file does not exist."""
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _mark_damaged(
    folder: ResultFolder, receipt_numbers: Mapping[range, int], problems: Mapping[range, str]
) -> None:
    """Mark damaged spans, so that the next run computes them again. Skip a read-only job."""
    for span, problem in problems.items():
        with suppress(PermissionError):
            folder.mark_damaged(span, receipt_numbers[span], problem)


def _missing_shards(plan: Plan, results: Sequence[Result]) -> list[int]:
    done = {shard for result in results for shard in result.receipt.span}
    return [shard for shard in range(len(plan.shards)) if shard not in done]


def _remove_results(folder: ResultFolder) -> None:
    """Implement --clean. The receipts stay, so the job still counts as done for `status`."""
    folder.job.cleaned_mark(folder.number).touch()
    for names in folder.list().files.values():
        for name in names:
            storage.remove(folder.path / name)
    console.info("Removed the shard results.")
