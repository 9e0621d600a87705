"""A table that is a folder of files, as Spark, Dask and pyarrow write it."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gpushard.base import InputError
from gpushard.formats import kinds as formats
from gpushard.formats.kinds import Format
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
        if format and formats.of_file(folder / within) is not format:
            raise InputError(
                f"{folder / within} is not {format.name}, or is cut off. If it does not belong to "
                f"the dataset, choose the files with --glob '*{format.suffixes[0]}'."
            )
        yield folder / within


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
