"""A table that is a folder of files, as Spark, Dask and pyarrow write it."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gpushard.base import InputError
from gpushard.formats import format_table
from gpushard.formats.format_table import Format
from gpushard.splitter.folders.scan import Scan

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def files(
    folder: Path, format: Format | None, globs: Sequence[str], excluded: Sequence[str]
) -> Iterator[Path]:
    """Names that begin with an underscore, such as _SUCCESS, are the writer's own notes."""
    if (folder / "_delta_log").exists() or any(folder.glob("metadata/*.metadata.json")):
        raise InputError(
            f"{folder} is a Delta or Iceberg table, whose folder also holds rows that were "
            "deleted. Export the table as plain Parquet."
        )
    for _, within, _ in Scan(globs, [os.path.realpath(path) for path in excluded]).files(
        str(folder)
    ):
        if any(name.startswith("_") and "=" not in name for name in within.split("/")):
            continue
        if format and format_table.of_file(folder / within) is not format:
            raise InputError(
                f"{folder / within} is not {format.name}, or is cut off. If it does not belong to "
                f"the dataset, choose the files with --glob '*{format.suffixes[0]}'."
            )
        yield folder / within


def keys_above(paths: Sequence[str], within: Sequence[str]) -> tuple[list[str], list[str]]:
    """Find folders such as lang=en at or above what the user named.

    `within` has each file's path within its named folder. Returns, for each file, those folders
    whose keys tell the files apart; and then the keys that have one value for all files.
    """
    found = []
    for path, inner in zip(paths, within, strict=True):
        folders = Path(path).parts[: -max(1, len(Path(inner).parts))]
        found.append({name.partition("=")[0]: name for name in folders if "=" in name})
    keys = dict.fromkeys(key for own in found for key in own)
    constant = [key for key in keys if len({own.get(key) for own in found}) == 1]
    telling = ["/".join(own[key] for key in own if key not in constant) for own in found]
    return telling, constant


def partitions(within: Sequence[str]) -> list[dict[str, Any]]:
    """For each file's path within its folder, the columns that it has as in year=2024/."""
    found: list[dict[str, Any]] = []
    for path in within:
        pairs = (name.split("=", 1) for name in path.split("/")[:-1] if "=" in name)
        found.append(
            {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}
        )
    for key in {key for values in found for key in values}:
        filled = [values for values in found if values.get(key) is not None]
        is_number = all(_INTEGER.fullmatch(values[key]) for values in filled)
        for values in filled if is_number else ():
            values[key] = int(values[key])
    return found
