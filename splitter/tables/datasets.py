"""Tables that are stored as a folder of files, as Spark, Dask and pyarrow write them.

A subfolder named like `year=2024` is a partition. It gives the column `year` to the files in it.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

#: The columns that a file gets from its partition folders, with their values.
Partition = dict[str, str | int | None]

#: The value that stands for null in a partition folder's name.
_NULL = "__HIVE_DEFAULT_PARTITION__"
#: An integer that has no leading zeros, and is short enough for an int64.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class OuterPartitions(NamedTuple):
    """The partition folders at or above the inputs that the user named."""

    #: For each file, the partition folders whose values differ between files: "lang=en/year=2024".
    varying_folders: list[str]
    #: The partition keys that have the same value for all files.
    constant_keys: list[str]


def outer_partitions(paths: Sequence[str], relative_paths: Sequence[str]) -> OuterPartitions:
    """Find the partition folders, such as `lang=en`, at or above the inputs that the user named.

    Args:
        paths: The full path of each file.
        relative_paths: Each file's path within its named folder, or "" for a named file.
    """
    folders_by_file = []
    for path, relative_path in zip(paths, relative_paths, strict=True):
        inner_depth = max(1, len(Path(relative_path).parts))
        outer_folders = Path(path).parts[:-inner_depth]
        folder_by_key = {name.partition("=")[0]: name for name in outer_folders if "=" in name}
        folders_by_file.append(folder_by_key)
    keys = dict.fromkeys(key for folders in folders_by_file for key in folders)
    constant_keys = [
        key for key in keys if len({folders.get(key) for folders in folders_by_file}) == 1
    ]
    varying_folders = [
        "/".join(name for key, name in folders.items() if key not in constant_keys)
        for folders in folders_by_file
    ]
    return OuterPartitions(varying_folders, constant_keys)


def parse_partitions(relative_paths: Sequence[str]) -> list[Partition]:
    """Return each file's partition columns: {"year": 2024} for `year=2024/part-0.parquet`.

    A column holds integers only if all of its values look like integers.
    """
    partitions = [_parse_folder_names(path) for path in relative_paths]
    for key in {key for partition in partitions for key in partition}:
        with_value = [partition for partition in partitions if partition.get(key) is not None]
        texts = [str(partition[key]) for partition in with_value]
        if all(map(_INTEGER.fullmatch, texts)):
            for partition, text in zip(with_value, texts, strict=True):
                partition[key] = int(text)
    return partitions


def _parse_folder_names(path: str) -> Partition:
    partition: Partition = {}
    for name in path.split("/")[:-1]:
        if "=" in name:
            key, value = name.split("=", 1)
            partition[unquote(key)] = None if value == _NULL else unquote(value)
    return partition
