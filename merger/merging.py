"""`merge`: verify one generation's results, and make the output appear whole or not at all."""

import os
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

from gpushard.base import console, extras, storage, storage_errors
from gpushard.base.errors import ChangedError, DamagedError, Error, IncompleteError, UsageError
from gpushard.job import (
    Generation,
    Job,
    Plan,
    Receipt,
    ResultFolder,
    ResultKind,
    baselines,
    generations,
    input_warnings,
    inputs,
    skipped,
)
from gpushard.job.leases import taking_turns
from gpushard.job.plan_details import TileDetails
from gpushard.job.result_details import TableForm
from gpushard.merger import contents, destination, text, text_headers, writer_table
from gpushard.merger.folder import gather
from gpushard.merger.options import MergeOptions
from gpushard.merger.results import Merge, Result

_GAPS_SHOWN = 10
_REHEARSED_CHUNKS = 4


@dataclass(frozen=True)
class Origin:
    """Where the results that are to be merged came from."""

    job: Job
    plan: Plan
    generation: Generation
    worker: str  # as it was named on the command line
    writes_folders: bool  # whether each result is a folder of files
    header_declared: bool = False  # whether the user said how many header lines a result has
    per_record: bool = False  # whether each result is from a command that saw only one record
    text_form: TableForm | None = None  # what a loaded worker's text holds; None for a command
    is_for_comparing: bool = False  # whether only `trial` will read the output


def check(
    job: Job,
    inputs: Sequence[str],
    output: str,
    options: MergeOptions,
    *,
    tiled: bool,
    writes_folders: bool,
) -> bool:
    """Refuse flags that do not suit the job. Returns whether the output is a folder."""
    if options.clean and (options.partial or output == destination.STDOUT):
        raise UsageError("--clean needs a whole output in a file, so not --partial or -o -.")
    if options.join and not writes_folders:
        raise UsageError("--join is for a command that writes into {output_dir}.")
    if not tiled:
        if options.blend or options.labels or options.preview:
            raise UsageError(
                "--blend, --labels and --preview are for a job that was split with --tile."
            )
        return writes_folders or output.endswith(os.sep)
    from gpushard.formats import volume_files

    format = volume_files.format_for(output)
    extras.require("volumes", *["cc3d", "scipy"] * options.labels, *["PIL"] * bool(options.preview))
    if options.preview:
        destination.check(job, inputs, options.preview, force=options.force, folder=False)
    return bool(format.folder_test)


def check_name(plan: Plan, output: str, *, writes_folders: bool) -> None:
    """Refuse an output whose name promises a format that cannot be made for this plan."""
    if isinstance(plan.details, TileDetails) and plan.details.time_axes:
        from gpushard.merger.volumes import assembly

        assembly.check_axes(plan, Path(output).name)
    if not (plan.grid or writes_folders or output.endswith(os.sep)):
        writer_table.check_name(Path(output).name, shards=len(plan.shards))


def check_first_results(
    origin: Origin, receipts: Sequence[Receipt], output: str, options: MergeOptions
) -> None:
    """Make the merge's checks on some first results, so that a job that fails them can stop."""
    folder = origin.generation.results(origin.job).path
    results = [Result(receipt, folder) for receipt in sorted(receipts, key=lambda one: one.shard)]
    name = "" if output == destination.STDOUT else Path(output).name
    merge = _request(origin, results, Path(os.devnull), name, options, output.endswith(os.sep))
    try:
        writer = _prepare(replace(merge, is_trial=True))
        if origin.text_form and not callable(
            writer
        ):  # whose values are checked as they are spelled
            deque(islice(writer, _REHEARSED_CHUNKS), maxlen=0)
    except (Error, OSError) as error:
        if isinstance(error, Error) and not any(result.damage() for result in results):
            raise type(error)(
                f"The run stopped, as its first results cannot be merged. {error}"
            ) from None


def merge(origin: Origin, output: str, options: MergeOptions) -> None:
    job, plan, generation = origin.job, origin.plan, origin.generation
    grid = plan.grid
    folder = check(
        job, plan.paths, output, options, tiled=bool(grid), writes_folders=origin.writes_folders
    )
    path = destination.check_place(job, plan.paths, output, folder=folder)
    check_name(plan, output, writes_folders=origin.writes_folders)
    with taking_turns(job.lock("merge"), "merging"):
        try:
            results = _merge(origin, path, options, folder)
        except DamagedError:
            if not options.partial or not os.access(job.root, os.W_OK):
                raise
            results = _merge(origin, path, options, folder)  # the damaged shards are gaps now
        if path and grid and options.preview:
            from gpushard.merger.volumes import preview

            preview.of_job(job, plan, results, path, options)
        _say_caveats(job, plan, generation, results)
        if missing := _missing(plan, results):
            raise IncompleteError(f"The output is partial. {_gaps(job, plan, missing)}")
        if options.clean:
            _clean(generation.results(job))


def is_merged(job: Job, path: Path, options: MergeOptions) -> bool:
    """Whether `path` is this job's output from the results that it has now."""
    generation = generations.latest(job)
    if generation is None or not path.exists():
        return False
    receipts = generation.results(job).receipts()
    found = destination.contents(job, destination.resolve(str(path)))
    return not found.isdisjoint(contents.of_any_release(job, receipts, options))


def _merge(
    origin: Origin, path: Path | None, options: MergeOptions, in_parts: bool
) -> list[Result]:
    job, plan, generation = origin.job, origin.plan, origin.generation
    generations.check_current(job, generation.number)
    folder = generation.results(job)
    listing = folder.list()
    receipts = {span: folder.read(span, number) for span, number in listing.cover.items()}
    results = [Result(receipt, folder.path) for receipt in receipts.values() if receipt]
    torn = {span: "its receipt is damaged" for span, receipt in receipts.items() if not receipt}

    def verify() -> None:
        problems = torn | {
            result.receipt.span: why for result in results if (why := result.damage())
        }
        generations.check_current(job, generation.number)  # if not, a restart has removed them
        if problems:
            raise _mark(folder, listing.cover, problems)

    if torn and not listing.cleaned:
        verify()
    if (missing := _missing(plan, results)) and not (options.partial and results):
        raise IncompleteError(
            f"Nothing was merged. {_gaps(job, plan, missing)}"
            + (" To merge the rest without them, use --partial." if results else "")
        )
    published = [result.receipt for result in results]
    content = contents.digest(job, generation, published, options)
    known = {content}
    if listing.cleaned:  # so an output that an older gpushard wrote cannot be made again
        known = contents.of_any_release(job, published, options)
    if path and known & _existing(job, path, options.force):
        console.info(f"{path} already holds these results.")
        return results
    if listing.cleaned:
        raise IncompleteError(
            "The shard results were removed by `merge --clean`, so no other output can be made. "
            f"Copy the one that was written, or start over: `{job.command('run')} --restart`."
        )
    if path is None:
        verify()  # first, as what is printed cannot be taken back
        chunks = _prepare(_request(origin, results, Path(os.devnull), "", options, False))
        assert not callable(chunks)
        with storage_errors("standard output"):
            sys.stdout.flush()
            sys.stdout.buffer.writelines(chunks)
            sys.stdout.buffer.flush()
        return results
    try:
        _write(origin, results, path, content, options, in_parts)
    except Exception:
        verify()  # damage explains a failure better than its symptom, and all of it is marked
        raise
    return results


def _existing(job: Job, path: Path, force: bool) -> set[str]:
    """The digests of what this job wrote at `path`. Another's file there needs `force`."""
    if not destination.is_taken(path):
        return set()
    found = destination.contents(job, path)
    if not found and not force:
        raise destination.foreign(job, path)
    return found


def _write(
    origin: Origin,
    results: list[Result],
    path: Path,
    content: str,
    options: MergeOptions,
    in_parts: bool,
) -> None:
    job, plan, generation = origin.job, origin.plan, origin.generation
    if not job.sample:  # for samples it is done once, as the folder may hold thousands
        storage.sweep(path.parent)
    before = _stamp(path)
    with storage_errors(path), destination.drafting(path) as draft:
        writer = _prepare(_request(origin, results, draft, path.name, options, in_parts))
        if callable(writer):
            writer()
        size, checksum = (
            storage.measure(draft) if callable(writer) else text.write_chunks(writer, draft)
        )
        storage.sync_contents(draft)
        generations.check_current(job, generation.number)
        if os.access(job.root, os.W_OK):
            destination.remember(job, path, size, checksum, content)
        if _stamp(path) != before:  # something else has written there in the meantime
            _existing(job, path, options.force)
        destination.put_in_place(job, draft, path)
        storage.sync(path.parent)
    count = sum(result.receipt.records_out for result in results)
    counted = f"{console.count(count, 'result')}, " if not plan.grid and (count or not size) else ""
    shards = console.count(sum(result.receipt.shards for result in results), "shard")
    console.info(f"Wrote {path}: {counted}{console.size(size)}, from {shards}.")


def _request(
    origin: Origin,
    results: list[Result],
    draft: Path,
    name: str,
    options: MergeOptions,
    in_parts: bool,
) -> Merge:
    provenance, declared = _provenance(origin, results), origin.header_declared
    parts = [part for result in results for part in result.parts()]
    if origin.per_record and not declared and any(one.receipt.records_out > 1 for one in parts):
        parts = text_headers.marked(parts, options)
    return Merge(
        origin.job,
        origin.plan,
        parts,
        draft,
        name,
        options,
        provenance,
        in_parts,
        declared,
        text_form=origin.text_form,
        is_for_comparing=origin.is_for_comparing,
    )


def _provenance(origin: Origin, results: Sequence[Result]) -> dict[str, object]:
    plan, generation = origin.plan, origin.generation
    receipts = [result.receipt for result in results]
    return {
        "inputs": [{"path": e.path, "size": e.size, "sample": e.sample} for e in plan.inputs],
        "worker": origin.worker,
        "identity": asdict(generation.identity),
        "shards": len(plan.shards),
        "missing_shards": _missing(plan, results),
        "kept_shards": generations.kept(generation, receipts),
    }


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        stat = path.stat()
        return stat.st_ino, stat.st_mtime_ns
    return None


def _mark(
    folder: ResultFolder, numbers: dict[range, int], problems: dict[range, str]
) -> DamagedError:
    for span, problem in problems.items():
        with suppress(PermissionError):
            folder.mark_damaged(span, numbers[span], problem)
    spans = sorted(problems, key=lambda span: span.start)
    lines = [f"  {console.shards(span)}: {problems[span]}" for span in spans[:_GAPS_SHOWN]]
    damaged = console.shards(shard for span in spans for shard in span)
    return DamagedError(
        "\n".join([f"Nothing was merged, because of damage to {damaged}:", *lines])
        + f"\n`{folder.job.command('run')}` computes only those again."
    )


def _missing(plan: Plan, results: Sequence[Result]) -> list[int]:
    return sorted(set(range(len(plan.shards))) - {at for one in results for at in one.receipt.span})


def _gaps(job: Job, plan: Plan, missing: list[int]) -> str:
    if job.sample:  # whose own numbers for its shards are shown nowhere else
        places = ", ".join(map(plan.place, missing[:_GAPS_SHOWN]))
        return f"Missing are {len(missing):,} of its {len(plan.shards):,} shards: {places}."
    places = "".join(f"\n  shard {shard}: {plan.place(shard)}" for shard in missing[:_GAPS_SHOWN])
    return (
        f"Missing, of {len(plan.shards):,}: {console.shards(missing)}.{places}\n"
        f"`{job.command('run')}` computes what is missing; `{job.command('status')}` says why."
    )


def _say_caveats(job: Job, plan: Plan, generation: Generation, results: Sequence[Result]) -> None:
    """Say what weakens the promise that this output comes from one input and one model."""
    if note := generations.mixture(generation, [result.receipt for result in results]):
        console.warn(note)
    if not job.sample:
        for note in baselines.notes(job, generation.number):
            console.info(f"Note that {note}")
    for note in input_warnings.notes(result.receipt for result in results):
        console.info(f"Of the input, {note}")
    if any(result.receipt.kind == ResultKind.CELLS for result in results):
        console.info(
            "An earlier release stored these tuples and lists without their nesting. To keep it, "
            "run with --restart."
        )
    input_warnings.warn_of_results(result.receipt for result in results)
    input_warnings.warn_if_empty([result.receipt for result in results])
    skipped.report(job, [result.receipt for result in results])
    if blank := sum(result.receipt.blank_lines for result in results):
        console.info(f"The input's {console.count(blank, 'blank line')} had no results.")
    for entry in plan.inputs:
        try:
            inputs.check_untouched(job, entry)
        except ChangedError:
            if os.path.exists(entry.path):
                console.warn(f"{entry.path} has been modified since these results were computed.")
            return


def _clean(folder: ResultFolder) -> None:
    """The receipts stay, so that the job still reads as done and `status` still works."""
    folder.job.cleaned_mark(folder.number).touch()
    for names in folder.list().files.values():
        for name in names:
            storage.remove(folder.path / name)
    console.info("Removed the shard results.")


def _prepare(merge: Merge) -> writer_table.Writer:
    """Check that the results can be merged, and return the writer of the output."""
    if merge.results[0].receipt.kind == ResultKind.FOLDER and not merge.plan.grid:
        return gather(merge)
    return writer_table.prepare(merge)
