"""Implement --group-by stem, which makes one record of the files that share a key."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from gpushard.base import InputError, UsageError
from gpushard.base.json_types import JsonObject
from gpushard.formats.webdataset import KEY, split_name
from gpushard.splitter.keyed_batches import Keyed

STEM = "stem"


def are_grouped(options: JsonObject) -> bool:
    """Return whether a folder's saved options have --group-by stem. Reject any other value."""
    group_by = options.get("group_by")
    if group_by not in (None, STEM):
        raise UsageError(f"For a folder, --group-by takes only {STEM}, not {group_by}.")
    return group_by == STEM


def key_of(path: str) -> str:
    """Return a path up to the first dot of its name."""
    key, _ = split_name(path)
    return key


def group_ends(paths: Sequence[str]) -> Iterator[int]:
    """Yield the position after each group of consecutive paths that share a key."""
    end = 0
    for _, group in groupby(paths, key_of):
        end += len(list(group))
        yield end


def records(
    folder: str, key_prefix: str, paths: Sequence[str], contents: Iterator[bytes]
) -> Iterator[Keyed]:
    """Yield a record for each group among a shard's files.

    Args:
        folder: The input folder's path or URL, for messages.
        key_prefix: What to put before each key, to tell several input folders apart.
        paths: The path of each file within the folder.
        contents: The bytes of each file.
    """
    start = 0
    for end in group_ends(paths):
        by_extension = {}
        for path in paths[start:end]:
            _, extension = split_name(path)
            if extension in by_extension or extension == KEY:
                raise InputError(
                    f"{folder}/{path} has the same stem and extension as another file, apart from "
                    "its case. Rename one of them."
                )
            by_extension[extension] = next(contents)
        key = key_of(paths[start])
        yield Keyed(key_prefix + key, by_extension, f"{folder}/{key}.*", end / len(paths))
        start = end
