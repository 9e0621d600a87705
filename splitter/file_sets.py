"""List the files of a dataset that is given as files, or as folders of such files."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import Error, InputError, UsageError, console
from gpushard.base.json_types import JsonObject
from gpushard.base.remote import files, stores
from gpushard.base.remote.files import File, Folder, RemoteFolder
from gpushard.formats import format_table, saved_datasets
from gpushard.job import Input, Job, Plan, inputs
from gpushard.splitter.folders.scan import Scan
from gpushard.splitter.input_names import NamedInput, real_name
from gpushard.splitter.options import SplitOptions


@dataclass(frozen=True)
class ListedFile:
    """One file of the dataset."""

    #: The file's position in the plan's inputs.
    number: int
    file: File
    #: The path within the named folder, or "" if the user named the file itself.
    relative_path: str
    #: For a file of a saved dataset, the features that the dataset's folder gives.
    features: JsonObject | None = None


def list_inputs(
    job: Job, names: Sequence[NamedInput], options: SplitOptions
) -> tuple[list[Input], list[ListedFile]]:
    """Return the plan's inputs, and the dataset's files among them.

    The named inputs come first, and then the files within the named folders.
    """
    entries = []
    for named in names:
        if named.kind == "folder":
            entries.append(inputs.describe_folder(job, named.folder))
        else:
            entries.append(inputs.fingerprint(job, named.file))
    if names[0].kind == "file":
        _warn_if_in_delta_table(names[0])
    members = []
    for number, named in enumerate(names):
        if named.kind != "folder":
            members.append(ListedFile(number, named.file, ""))
            continue
        is_saved_dataset = _is_saved_dataset(named.folder, options.glob or ())
        features = saved_datasets.features(named.folder) if is_saved_dataset else None
        for relative_path, file in _data_files(named.folder, options.glob or (), options.exclude):
            members.append(ListedFile(len(entries), file, relative_path, features))
            entries.append(inputs.fingerprint(job, file))
        # A later save may list other files or features, and leave the data files as they are.
        if is_saved_dataset:
            for name in (saved_datasets.STATE, saved_datasets.INFO):
                description = files.find_in(named.folder, name)
                assert description
                entries.append(inputs.fingerprint(job, description))
    counts = Counter(entry.path for entry in entries)
    for name, count in counts.most_common(1):
        if count > 1:
            raise UsageError(f"The inputs include {name} twice, which would repeat its rows.")
    return entries, members


def new_files(plan: Plan) -> list[str]:
    """Return the files in the plan's folders that the plan does not have."""
    planned_paths = set(plan.paths)
    current_paths: list[str] = []
    for entry in plan.inputs:
        if entry.kind == "folder":
            found = _data_files(entry.folder, plan.options.get("glob", ()), excluded=())
            current_paths += [str(file) for _, file in found]
    return [path for path in current_paths if path not in planned_paths]


def any_remote(members: Sequence[ListedFile]) -> bool:
    """Return whether any of the files is named by URL."""
    return any(not isinstance(member.file, Path) for member in members)


def wrong_format_error(member: ListedFile, format_name: str, suffix: str) -> InputError:
    """Return the error for a file that does not have the dataset's format."""
    problem = f"{member.file} is not {format_name}, or is cut off."
    if member.relative_path:
        problem += (
            f" If it does not belong to the dataset, choose the files with --glob '*{suffix}'."
        )
    return InputError(problem)


def _is_saved_dataset(folder: Folder, globs: Sequence[str]) -> bool:
    return not globs and format_table.detect_folder(folder) is format_table.SAVED_DATASET


def _data_files(
    folder: Folder, globs: Sequence[str], excluded: Sequence[str]
) -> Iterator[tuple[str, File]]:
    """Yield the relative path of each of the dataset's files in a folder, with the file.

    Files and folders whose names begin with an underscore, such as _SUCCESS, hold the writer's
    metadata and are skipped. A name that also contains "=", such as `_year=2024`, is a partition
    and is not skipped.
    """
    if _is_saved_dataset(folder, globs):
        yield from saved_datasets.data_files(folder).items()
        return
    if _is_delta_or_iceberg(folder):
        raise InputError(
            f"{folder} is a Delta or Iceberg table, whose folder also holds rows that were "
            "deleted. Export the table as plain Parquet."
        )
    for found in Scan(globs, list(map(real_name, excluded))).files(folder):
        if not any(name.startswith("_") and "=" not in name for name in found.path.split("/")):
            assert not isinstance(found.place, RemoteFolder)
            _check_not_of_saved_dataset(folder, found.path)
            yield found.path, found.place


def _check_not_of_saved_dataset(folder: Folder, relative_path: str) -> None:
    """Reject a saved dataset's description, or a cache that `Dataset.map` has left beside it."""
    subfolder, slash, name = relative_path.rpartition("/")
    is_suspect = name.startswith("cache-") or name in (saved_datasets.STATE, saved_datasets.INFO)
    if is_suspect and files.find_in(folder, f"{subfolder}{slash}{saved_datasets.STATE}"):
        raise InputError(
            f"{folder}/{relative_path} lies in a saved dataset, but holds none of its rows. Name "
            "each dataset's own folder, without --glob, as in -i 'datasets/*/'."
        )


def _warn_if_in_delta_table(named: NamedInput) -> None:
    """Warn if a file that was named, or that a pattern matched, belongs to a Delta table."""
    folder = str(named).rpartition("/")[0]
    while "=" in folder.rpartition("/")[2]:  # This is a partition.
        folder = folder.rpartition("/")[0]
    log = f"{folder}/_delta_log"
    with suppress(Error):  # The user may have the right to read only the file itself.
        if stores.look_up(log) if named.remote else os.path.exists(log):
            console.warn(
                f"{named} lies in a Delta table, whose files also hold rows that were deleted. "
                "Export the table as plain Parquet."
            )


def _is_delta_or_iceberg(folder: Folder) -> bool:
    if isinstance(folder, Path):
        return (folder / "_delta_log").exists() or any(folder.glob("metadata/*.metadata.json"))
    return any(
        path.startswith("_delta_log/")
        or (path.startswith("metadata/") and path.endswith(".metadata.json"))
        for path in folder.objects
    )
