"""Verify one generation's results and merge them. The output appears whole or not at all."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from gpushard.base import console, extras, redaction, storage, storage_errors
from gpushard.base.errors import DamagedError, Error, IncompleteError, UsageError
from gpushard.base.remote import urls
from gpushard.formats import format_table
from gpushard.job import Generation, Job, Plan, Receipt, ResultFolder, ResultKind, generations
from gpushard.job.leases import hold_lease
from gpushard.job.plan_details import TileDetails
from gpushard.job.result_details import TableForm
from gpushard.merger import (
    contents,
    destination,
    folder as folder_results,
    reporting,
    targets,
    text,
    text_headers,
    writer_table,
)
from gpushard.merger.options import MergeOptions
from gpushard.merger.results import MergeRequest, Result
from gpushard.merger.targets import OutputTarget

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
    #: Whether the results are files, so that the output must be a folder.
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
    if options.part_size and (tiled or writes_folders or not is_folder_name(output)):
        raise UsageError("--part-size applies to columns that go to -o FOLDER/ or -o NAME.hf.")
    if not tiled:
        if options.blend or options.labels or options.preview:
            raise UsageError(
                "--blend, --labels and --preview can be used only with a job that was split with "
                "--tile."
            )
        return writes_folders or is_folder_name(output)
    if options.preview and urls.is_url(output):
        raise UsageError("--preview needs an output on a disk.")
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


def is_folder_name(output: str) -> bool:
    """Return whether an output's name asks for a folder of parts."""
    return output.endswith(os.sep) or bool(format_table.for_file_name(output).part_format)


def check_name(plan: Plan, output: str, *, writes_folders: bool) -> None:
    """Reject an output whose name asks for a format that cannot be made from this plan."""
    if isinstance(plan.details, TileDetails) and plan.details.time_axes:
        from gpushard.merger.volumes import assembly

        assembly.check_axes(plan, Path(output).name)
    if not (plan.grid or writes_folders or is_folder_name(output)):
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
        origin, results, Path(os.devnull), name, options, in_parts=is_folder_name(output)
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


def as_text(origin: ResultOrigin, result: Result) -> Iterable[bytes]:
    """Return the chunks of a TSV output with only one result, or none if it cannot be streamed."""
    options = MergeOptions(partial=True, keep_first_lines=True)
    request = _make_request(origin, [result], Path(os.devnull), "", options, in_parts=False)
    writer = _prepare_writer(replace(request, is_early_check=True))
    return () if callable(writer) else writer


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
    target = None if output == destination.STDOUT else targets.open_target(job, output)
    check_name(plan, output, writes_folders=origin.writes_folders)
    with hold_lease(job.lock("merge"), "merging"):
        try:
            results = _merge_once(origin, target, options, in_parts=is_folder)
        except DamagedError:
            if not options.partial or not os.access(job.root, os.W_OK):
                raise
            # The damaged shards have now been marked, so a second try treats them as missing.
            results = _merge_once(origin, target, options, in_parts=is_folder)
        if path and is_tiled and options.preview:
            from gpushard.merger.volumes import preview

            preview.save_for_job(job, plan, results, path, options)
        reporting.report_caveats(job, plan, origin.generation, results, origin.advice_if_empty)
        if missing := _missing_shards(plan, results):
            gaps = reporting.describe_gaps(job, plan, missing)
            raise IncompleteError(f"The output is partial. {gaps}")
        if options.clean:
            _remove_results(origin.generation.results(job))


def is_merged(job: Job, output: str, options: MergeOptions) -> bool:
    """Return whether `output` is what this job made from its current results."""
    generation = generations.latest(job)
    if generation is None:
        return False
    receipts = generation.results(job).receipts()
    existing_digests = targets.open_target(job, output).recorded_digests()
    return not existing_digests.isdisjoint(contents.possible_digests(job, receipts, options))


def _merge_once(
    origin: ResultOrigin, target: OutputTarget | None, options: MergeOptions, *, in_parts: bool
) -> list[Result]:
    """Write the output unless it is up to date, and return the results that it holds.

    Without a target, write to standard output. Damaged results are marked, and raise DamagedError.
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
    if target and acceptable_digests & target.check_replaceable(force=options.force):
        console.info(f"{target} already holds these results.")
        return results
    if listing.cleaned:
        raise IncompleteError(
            "The shard results were removed by `merge --clean`, so no other output can be made. "
            f"Copy the existing output, or start again with `{job.command('run')} --restart`."
        )
    if target is None:
        check_for_damage()  # Check first, because printed output cannot be taken back.
        _write_to_stdout(origin, results, options)
        return results
    try:
        _write_to_target(origin, results, target, digest, options, in_parts=in_parts)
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


def _write_to_stdout(origin: ResultOrigin, results: list[Result], options: MergeOptions) -> None:
    request = _make_request(origin, results, Path(os.devnull), "", options, in_parts=False)
    chunks = _prepare_writer(request)
    assert not callable(chunks)
    with storage_errors("standard output"):
        sys.stdout.flush()
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()


def _write_to_target(
    origin: ResultOrigin,
    results: list[Result],
    target: OutputTarget,
    digest: str,
    options: MergeOptions,
    *,
    in_parts: bool,
) -> None:
    """Write the output under a temporary name, and publish it as made from `digest`."""
    check_current = partial(generations.check_current, origin.job, origin.generation.number)
    with storage_errors(target), target.drafting() as temp_path:
        request = _make_request(origin, results, temp_path, target.name, options, in_parts=in_parts)
        writer = _prepare_writer(request)
        if callable(writer):
            writer()
            size, checksum = storage.measure(temp_path)
        else:
            size, checksum = text.write_chunks(writer, temp_path)
        content = (size, checksum, digest)
        target.publish(
            temp_path,
            content,
            force=options.force,
            is_complete=request.has_all_shards,
            has_workers_files=request.text_form is TableForm.FILES or _are_folders(request),
            check_current=check_current,
        )
    reporting.report_written(origin.plan, results, str(target), size)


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
    if request.text_form is TableForm.FILES:
        from gpushard.merger import returned_files

        return returned_files.prepare(request)
    if _are_folders(request):
        return folder_results.prepare(request)
    return writer_table.prepare(request)


def _are_folders(request: MergeRequest) -> bool:
    """Return whether the results are folders whose files go into the output as they are."""
    return request.results[0].receipt.kind == ResultKind.FOLDER and not request.plan.grid


def _provenance(origin: ResultOrigin, results: Sequence[Result]) -> dict[str, object]:
    """Describe how the output was made, for the formats that can store such metadata."""
    plan = origin.plan
    receipts = [result.receipt for result in results]
    identity = origin.generation.identity
    arguments = {
        name: redaction.redact_flag_value(value) for name, value in identity.arguments.items()
    }
    return {
        "inputs": [
            {"path": entry.name, "size": entry.size, "sample": entry.version or entry.sample}
            for entry in plan.inputs
        ],
        "worker": redaction.redact_flag_value(origin.worker),
        "identity": asdict(replace(identity, arguments=arguments)),
        "shards": len(plan.shards),
        "missing_shards": _missing_shards(plan, results),
        "kept_shards": generations.kept_shards(origin.generation, receipts),
    }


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
