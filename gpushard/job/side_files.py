"""What a command left in the private folders that it was given. None of that is kept."""

from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum

from gpushard.base import storage
from gpushard.job.paths import Job

_NAMED = 5


class Finding(StrEnum):
    """Each is saved under its value, with the names of a few files."""

    BESIDE_OUTPUT = "beside"
    BESIDE_INPUT = "beside-input"
    NAMES_SCRATCH = "names-scratch"


_NOTES = {
    Finding.BESIDE_OUTPUT: "the command also wrote NAMES beside {output}, and such files are not "
    "kept. To keep them, write into {output_dir}, and see --join.",
    Finding.BESIDE_INPUT: "the command wrote NAMES into the temporary folder of {input}, and such "
    "files are not kept. To keep them, have it write or move them into {output_dir}.",
    Finding.NAMES_SCRATCH: "the results name temporary paths, such as NAMES, which are gone once "
    "their shard is done. For a folder's own paths, use {record} or standard input, not {input}.",
}


def is_known(job: Job, generation: int, finding: Finding) -> bool:
    return storage.exists(job.side_files(generation, finding))


def remember(job: Job, generation: int, finding: Finding, names: Sequence[str]) -> None:
    """The first attempt that leaves any stands for all."""
    if names and not is_known(job, generation, finding):
        storage.create_json(job.side_files(generation, finding), sorted(names)[: _NAMED + 1])


def notes(job: Job, generation: int) -> list[str]:
    found = []
    for finding, note in _NOTES.items():
        with suppress(FileNotFoundError, ValueError):
            names = storage.read_json(job.side_files(generation, finding))
            listed = ", ".join(names[:_NAMED]) + (" and more" if len(names) > _NAMED else "")
            found.append(note.replace("NAMES", listed))
    return found
