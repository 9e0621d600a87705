"""Plan typed tables. Shards begin at row groups, unless the files have too few row groups."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

from gpushard.base import InputError, console, storage
from gpushard.base.remote.files import map_files
from gpushard.formats import column_metadata, format_table, pandas_index
from gpushard.formats.arrow import Schema
from gpushard.formats.format_table import Format
from gpushard.job import Job, Plan, Shard
from gpushard.job.plan_details import TableDetails
from gpushard.splitter import file_sets
from gpushard.splitter.file_sets import ListedFile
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
    #: Whether `schema` has a saved dataset's class names in place of the file's own.
    is_relabelled: bool

    @property
    def row_count(self) -> int:
        return self.group_edges[-1]


def make_plan(job: Job, names: list[NamedInput], options: SplitOptions, folder: Path) -> Plan:
    """Plan table files, and folders of table files, as one dataset."""
    has_folders = any(named.kind == "folder" for named in names)
    entries, members = file_sets.list_inputs(job, names, options)
    format = _common_format(names, members, options)
    options.allow_only(format.name, "format", *(["glob"] if has_folders else []))
    format.require()
    if not members:
        problem = f"The folder {names[0]} is empty: it holds no {format.name} file."
        empty_shard = options.empty_shard(0, 0, problem)
        details = TableDetails(format.name, len(names), {})
        return Plan("rows", tuple(entries), options.to_json(), details, (empty_shard,))

    describe = partial(_describe, format, folder)
    files = list(map_files(describe, members, are_remote=file_sets.any_remote(members)))
    lowest_number = min(member.number for member in members)
    # The schemas of files without rows are ignored, unless no file has rows.
    schema_by_path = {file.path: file.schema for file in files if file.row_count}
    if not schema_by_path:
        schema_by_path = {entries[lowest_number].path: files[0].schema}
    common_schema = schemas.encode_common(
        list(schema_by_path),
        list(schema_by_path.values()),
        with_metadata=any(file.is_relabelled for file in files),
    )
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
    indexes = str(folder.relative_to(job.all_prepared)) if folder.exists() else ""
    details = TableDetails(format.name, len(names), partition_by_number, common_schema, indexes)
    return Plan("rows", tuple(entries), options.to_json(), details, tuple(shards))


def _common_format(
    names: Sequence[NamedInput], members: Sequence[ListedFile], options: SplitOptions
) -> Format:
    """Return the format of the dataset's files. Raise InputError unless all files have it."""
    forced = format_table.find_by_name(options.format or "")
    if forced and not forced.table:
        raise InputError(
            f"{names[0]} is a typed table, so --format {options.format} cannot be used with it."
        )
    files = [member.file for member in members]
    are_remote = file_sets.any_remote(members)
    formats = list(map_files(format_table.detect_file, files, are_remote=are_remote))
    # Without --format, an input is a table by itself, or is a saved dataset of Arrow streams.
    expected = forced or next(filter(None, formats), None) or format_table.ARROW_STREAM
    if formats and formats[0] and formats[0].variant_of is expected:
        expected = formats[0]
    for member, format in zip(members, formats, strict=True):
        if format and format.table and expected.table and format is not expected:
            raise InputError(
                f"{member.file} is {format.name}, and not {expected.name} as the dataset is. One "
                "dataset cannot mix formats, or Arrow's files and streams. Convert it, choose the "
                "files with --glob, or use --each."
            )
        if format is not expected or not format.table:
            raise file_sets.wrong_format_error(member, expected.name, expected.suffixes[0])
    return expected


def _describe(format: Format, folder: Path, member: ListedFile) -> _TableFile:
    """Read a file's metadata. Save a remote file's index in `folder`, for the workers."""
    assert format.table
    index = format.table().build_index(member.file)
    if index and not isinstance(member.file, Path):
        folder.mkdir(parents=True, exist_ok=True)
        storage.create_json(folder / f"{member.number}.json", index, durable=False)
    schema, groups = format.table().describe(member.file, index)
    group_edges = [0, *accumulate(rows for rows, _ in groups)]
    size = sum(group_size for _, group_size in groups)
    path = str(member.file)
    is_relabelled = False
    if member.features:
        described = column_metadata.with_features(schema, member.features)
        is_relabelled = column_metadata.class_names(described) != column_metadata.class_names(
            schema
        )
        schema = described if is_relabelled else schema
    return _TableFile(
        member.number, path, member.relative_path, schema, group_edges, size, is_relabelled
    )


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
            f"--format {(format.variant_of or format).name}."
        )
    if shadowed := sorted(set(partition_keys).intersection(schema.names)):
        console.warn(
            f"the files have their own column {', '.join(shadowed)}, so the values in their "
            "folders' names are left out."
        )
