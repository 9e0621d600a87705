"""Plan typed tables: shards begin with a group of rows, unless the groups are too few."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from gpushard.base import InputError, console
from gpushard.formats import kinds as formats
from gpushard.formats.kinds import Format
from gpushard.job import Input, Job, Plan, Shard, inputs
from gpushard.job.plan_details import TableDetails
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import SplitOptions, apportion
from gpushard.splitter.tables import datasets

_FEWEST_ALIGNED_SHARDS = 8


def make_plan(job: Job, names: list[Named], options: SplitOptions, folder: Path) -> Plan:
    format = formats.named(options.format or "") or formats.of_file(names[0].path)
    if not format or not format.table:
        raise InputError(
            f"{names[0]} is a typed table, so --format {options.format} is not for it."
        )
    options.allow_only(format.name, "format", *["glob"] * any(n.kind == "folder" for n in names))
    format.require()
    entries, files = _list(job, names, format, options)
    described = [format.table().describe(Path(entries[number].path)) for number in files]
    _check_columns([entries[number].path for number in files], [schema for schema, _ in described])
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
        raise InputError(f"{names[0]} is empty: it holds no rows.")
    within = datasets.partitions(list(files.values()))
    columns = [*described[0][0].names, *dict.fromkeys(key for values in within for key in values)]
    rows = console.count(sum(shard.stop - shard.start for shard in shards), "row")
    console.say(f"Read as {rows} of {format.name}: {console.excerpt(', '.join(columns), 200)}.")
    partitions = {
        str(number): values for number, values in zip(files, within, strict=True) if values
    }
    details = TableDetails(format.name, len(names), partitions)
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
            if formats.of_file(named.path) is not format:
                raise InputError(f"{named} is not {format.name}, or it is cut off.")
            files[number] = ""
            continue
        found = list(datasets.files(named.path, format, options.glob or (), options.exclude))
        if not found:
            raise InputError(f"The folder {named} is empty: it holds no {format.name} file.")
        for path in found:
            files[len(entries)] = str(path.relative_to(named.path))
            entries.append(inputs.fingerprint(job, path))
    return entries, files


def _check_columns(paths: Sequence[str], schemas: Sequence[Any]) -> None:
    first = {field.name: field.type for field in schemas[0]}
    if len(first) < len(schemas[0]):
        raise InputError(f"{paths[0]} has two columns of one name. Rename one of them.")
    for path, schema in zip(paths, schemas, strict=True):
        own = {field.name: field.type for field in schema}
        for name in first | own:
            # A writer that saw only nulls in a column could not tell its type.
            kinds = {str(first.get(name, "absent")), str(own.get(name, "absent"))}
            if first.get(name) != own.get(name) and ("null" not in kinds or "absent" in kinds):
                raise InputError(
                    f"{path} and {paths[0]} cannot form one dataset: the column {name} is "
                    f"{own.get(name, 'absent')} in the first, and {first.get(name, 'absent')} in "
                    "the second."
                )


def _bounds(edges: list[int], count: int, *, aligned: bool) -> list[int]:
    """The rows at which a file's shards begin, and its end. `edges` are those of its groups."""
    even = [edges[-1] * step // count for step in range(count + 1)]
    return sorted({edges[bisect_left(edges, row)] if aligned else row for row in even})
