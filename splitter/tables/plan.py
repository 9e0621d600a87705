"""Plan typed tables. Shards begin at row groups, unless the files have too few row groups."""

import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

from gpushard.base import InputError, UsageError, console
from gpushard.formats import format_table, pandas_index
from gpushard.formats.arrow import Schema
from gpushard.formats.format_table import Format
from gpushard.job import Input, Job, Plan, Shard, inputs
from gpushard.job.plan_details import TableDetails
from gpushard.splitter.input_names import NamedInput
from gpushard.splitter.options import SplitOptions, apportion
from gpushard.splitter.tables import datasets, schemas

#: With at least this many row groups, cuts fall only between row groups. If the user gave --shards
#: or --shard-size, the requested number of shards replaces this minimum.
_MIN_ALIGNED_SHARDS = 8


@dataclass(frozen=True)
class _TableFile:
    """One file of the dataset, as its metadata describes it."""

    #: The file's position in the plan's inputs.
    number: int
    path: str
    #: The path within the named folder, or "" if the user named the file itself.
    relative_path: str
    schema: Schema
    #: The row at which each row group begins, followed by the number of rows.
    group_edges: list[int]
    #: The bytes in all row groups.
    size: int

    @property
    def row_count(self) -> int:
        return self.group_edges[-1]


def make_plan(job: Job, names: list[NamedInput], options: SplitOptions, folder: Path) -> Plan:
    """Plan table files, and folders of table files, as one dataset."""
    forced_format = format_table.find_by_name(options.format or "")
    format = forced_format or format_table.detect_file(names[0].path)
    if not format or not format.table:
        raise InputError(
            f"{names[0]} is a typed table, so --format {options.format} cannot be used with it."
        )
    allowed_options = ["format"]
    if any(named.kind == "folder" for named in names):
        allowed_options.append("glob")
    options.allow_only(format.name, *allowed_options)
    format.require()
    entries, relative_paths = _list_inputs(job, names, format, options)
    if not relative_paths:
        problem = f"The folder {names[0]} is empty: it holds no {format.name} file."
        empty_shard = options.empty_shard(0, 0, problem)
        details = TableDetails(format.name, len(names), {})
        return Plan("rows", tuple(entries), options.to_json(), details, (empty_shard,))

    files = [
        _describe(format, number, entries[number].path, relative_path)
        for number, relative_path in relative_paths.items()
    ]
    lowest_number = min(relative_paths)
    # The schemas of files without rows are ignored, unless no file has rows.
    schema_by_path = {file.path: file.schema for file in files if file.row_count}
    if not schema_by_path:
        schema_by_path = {entries[lowest_number].path: files[0].schema}
    common_schema = schemas.encode_common(list(schema_by_path), list(schema_by_path.values()))
    shards = _cut(files, options)
    if not shards:
        shards = [options.empty_shard(lowest_number, 0, f"{names[0]} is empty: it holds no rows.")]

    partitions, constant_keys = _find_partitions(files)
    first_schema = next(iter(schema_by_path.values()))
    _announce(format, shards, first_schema, partitions, constant_keys)
    partition_by_number = {
        str(file.number): partition
        for file, partition in zip(files, partitions, strict=True)
        if partition
    }
    details = TableDetails(format.name, len(names), partition_by_number, common_schema)
    return Plan("rows", tuple(entries), options.to_json(), details, tuple(shards))


def _list_inputs(
    job: Job, names: list[NamedInput], format: Format, options: SplitOptions
) -> tuple[list[Input], dict[int, str]]:
    """Return the plan's inputs, and the relative path of each table file among them.

    The named inputs come first, and then the files within the named folders. The dict maps a file's
    position in that list to the path within its folder, or to "" if the user named the file itself.
    """
    entries = []
    for named in names:
        if named.kind == "folder":
            entries.append(inputs.describe_folder(job, named.path))
        else:
            entries.append(inputs.fingerprint(job, named.path))
    relative_paths = {}
    for number, named in enumerate(names):
        if named.kind != "folder":
            if format_table.detect_file(named.path) is not format:
                raise InputError(f"{named} is not {format.name}, or it is cut off.")
            relative_paths[number] = ""
            continue
        paths = list(datasets.data_files(named.path, format, options.glob or (), options.exclude))
        for path in paths:
            relative_paths[len(entries)] = str(path.relative_to(named.path))
            entries.append(inputs.fingerprint(job, path))
    counts = Counter(os.path.normpath(entry.path) for entry in entries)
    for name, count in counts.most_common(1):
        if count > 1:
            raise UsageError(f"The inputs include {name} twice, which would repeat its rows.")
    return entries, relative_paths


def _describe(format: Format, number: int, path: str, relative_path: str) -> _TableFile:
    assert format.table
    schema, groups = format.table().describe(Path(path))
    group_edges = [0, *accumulate(rows for rows, _ in groups)]
    size = sum(group_size for _, group_size in groups)
    return _TableFile(number, path, relative_path, schema, group_edges, size)


def _cut(files: Sequence[_TableFile], options: SplitOptions) -> list[Shard]:
    """Return the shards of all files. A file without rows gets no shard."""
    sizes = [file.size for file in files]
    total_shards = options.shard_count(sum(sizes))
    needed_groups = total_shards if options.shards or options.shard_size else _MIN_ALIGNED_SHARDS
    total_groups = sum(len(file.group_edges) - 1 for file in files)
    aligned = total_groups >= needed_groups
    shards = []
    for file, shard_count in zip(files, apportion(total_shards, sizes), strict=True):
        bounds = options.record_bounds(file.row_count)
        if not bounds:
            bounds = _even_bounds(file, shard_count, aligned=aligned)
        for start, stop in pairwise(bounds):
            weight = max(1, file.size * (stop - start) // file.row_count)
            shards.append(Shard(file.number, start, stop, weight))
    return shards


def _even_bounds(file: _TableFile, shard_count: int, *, aligned: bool) -> list[int]:
    """Return the first row of each of the file's shards, followed by the number of rows.

    With `aligned`, each cut moves forward to the start of a row group.
    """
    bounds = [file.row_count * step // shard_count for step in range(shard_count + 1)]
    if aligned:
        bounds = [file.group_edges[bisect_left(file.group_edges, row)] for row in bounds]
    return sorted(set(bounds))


def _find_partitions(files: Sequence[_TableFile]) -> tuple[list[datasets.Partition], list[str]]:
    """Return each file's partition columns, and the outer keys that are the same for all files."""
    relative_paths = [file.relative_path for file in files]
    outer = datasets.outer_partitions([file.path for file in files], relative_paths)
    partition_paths = [
        os.path.join(folders, relative_path)
        for folders, relative_path in zip(outer.varying_folders, relative_paths, strict=True)
    ]
    return datasets.parse_partitions(partition_paths), outer.constant_keys


def _announce(
    format: Format,
    shards: Sequence[Shard],
    schema: Schema,
    partitions: Sequence[datasets.Partition],
    constant_keys: Sequence[str],
) -> None:
    """Tell the user which columns were found, and what looks like a column but is left out."""
    partition_keys = dict.fromkeys(key for partition in partitions for key in partition)
    columns = [*schema.names, *partition_keys]
    rows = console.count(sum(shard.stop - shard.start for shard in shards), "row")
    console.info(f"Read as {rows} of {format.name}: {console.excerpt(', '.join(columns), 200)}.")
    if range_index := pandas_index.named_range_index(schema):
        index_name, _ = range_index
        console.notice(
            f"pandas' index {index_name} is not stored as a column. To read it as a column, name "
            "it in --columns or --keep-columns."
        )
    if left_out := [key for key in constant_keys if key not in schema.names]:
        console.notice(
            f"The folders above the input have one value for {', '.join(left_out)}, which is left "
            "out. To read it as a column, use the parent of those folders as the input, with "
            "--format parquet."
        )
    if shadowed := sorted(set(partition_keys).intersection(schema.names)):
        console.warn(
            f"the files have their own column {', '.join(shadowed)}, so the values in their "
            "folders' names are left out."
        )
