"""Plan typed tables: shards begin with a group of rows, unless the groups are too few."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path

from gpushard.base import InputError, console
from gpushard.formats import format_table, pandas_index
from gpushard.formats.arrow import Schema
from gpushard.formats.format_table import Format
from gpushard.job import Input, Job, Plan, Shard, inputs
from gpushard.job.plan_details import TableDetails
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import SplitOptions, apportion
from gpushard.splitter.tables import datasets, schemas

_FEWEST_ALIGNED_SHARDS = 8


def make_plan(job: Job, names: list[Named], options: SplitOptions, folder: Path) -> Plan:
    format = format_table.named(options.format or "") or format_table.of_file(names[0].path)
    if not format or not format.table:
        raise InputError(
            f"{names[0]} is a typed table, so --format {options.format} is not for it."
        )
    options.allow_only(format.name, "format", *["glob"] * any(n.kind == "folder" for n in names))
    format.require()
    entries, files = _list(job, names, format, options)
    if not files:
        problem = f"The folder {names[0]} is empty: it holds no {format.name} file."
        empty, details = (
            options.empty_shard(0, 0, problem),
            TableDetails(format.name, len(names), {}),
        )
        return Plan("rows", tuple(entries), options.given(), details, (empty,))
    described = [format.table().describe(Path(entries[number].path)) for number in files]
    filled = {
        entries[number].path: schema
        for number, (schema, groups) in zip(files, described, strict=True)
        if any(rows for rows, _ in groups)
    } or {entries[min(files)].path: described[0][0]}
    common = schemas.common(list(filled), list(filled.values()))
    sizes = [sum(size for _, size in groups) for _, groups in described]
    total, shards = options.shard_count(sum(sizes)), []
    asked = options.shards or options.shard_size
    enough = sum(len(groups) for _, groups in described) >= (
        total if asked else _FEWEST_ALIGNED_SHARDS
    )
    for number, (_, groups), size, count in zip(
        files, described, sizes, apportion(total, sizes), strict=True
    ):
        edges = [0, *accumulate(rows for rows, _ in groups)]
        bounds = options.record_bounds(edges[-1]) or _bounds(edges, count, aligned=enough)
        for start, stop in pairwise(bounds):
            shards.append(Shard(number, start, stop, max(1, size * (stop - start) // edges[-1])))
    if not shards:
        shards = [options.empty_shard(min(files), 0, f"{names[0]} is empty: it holds no rows.")]
    above, constant = datasets.keys_above(
        [entries[number].path for number in files], [*files.values()]
    )
    within = datasets.partitions(
        [os.path.join(*pair) for pair in zip(above, files.values(), strict=True)]
    )
    first = next(iter(filled.values()))
    columns = [*first.names, *dict.fromkeys(key for values in within for key in values)]
    rows = console.count(sum(shard.stop - shard.start for shard in shards), "row")
    console.info(f"Read as {rows} of {format.name}: {console.excerpt(', '.join(columns), 200)}.")
    partitions = {
        str(number): values for number, values in zip(files, within, strict=True) if values
    }
    _say_unlisted(first, constant)
    if shadowed := sorted({key for values in within for key in values}.intersection(first.names)):
        console.warn(
            f"the files have their own column {', '.join(shadowed)}, so the values in their "
            "folders' names are left out."
        )
    details = TableDetails(format.name, len(names), partitions, common)
    return Plan("rows", tuple(entries), options.given(), details, tuple(shards))


def _list(
    job: Job, names: list[Named], format: Format, options: SplitOptions
) -> tuple[list[Input], dict[int, str]]:
    """The plan's inputs: those that were named, and then the files of any that are folders.

    The second value has each file's number in that list, and its path within its folder.
    """
    entries = [
        inputs.folder(job, named.path)
        if named.kind == "folder"
        else inputs.fingerprint(job, named.path)
        for named in names
    ]
    files = {}
    for number, named in enumerate(names):
        if named.kind != "folder":
            if format_table.of_file(named.path) is not format:
                raise InputError(f"{named} is not {format.name}, or it is cut off.")
            files[number] = ""
            continue
        found = list(datasets.files(named.path, format, options.glob or (), options.exclude))
        for path in found:
            files[len(entries)] = str(path.relative_to(named.path))
            entries.append(inputs.fingerprint(job, path))
    return entries, files


def _say_unlisted(schema: Schema, constant: Sequence[str]) -> None:
    """Name what looks like a column, and is not given to a worker."""
    if index := pandas_index.named_range(schema):
        console.info(
            f"pandas' index {index[0]} is not stored as a column. To have it as one, name it in "
            "--columns or --keep-columns."
        )
    if keys := [key for key in constant if key not in schema.names]:
        console.info(
            f"The folders above the input have one value for {', '.join(keys)}, which is left "
            "out. To have it as a column, name the folder that holds them, with --format parquet."
        )


def _bounds(edges: list[int], count: int, *, aligned: bool) -> list[int]:
    """The rows at which a file's shards begin, and its end. `edges` are those of its groups."""
    even = [edges[-1] * step // count for step in range(count + 1)]
    return sorted({edges[bisect_left(edges, row)] if aligned else row for row in even})
