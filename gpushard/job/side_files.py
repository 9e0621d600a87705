"""Tell the user about files that a command left in its temporary folders, which are not kept."""

from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum

from gpushard.base import storage
from gpushard.job.paths import Job

#: How many file names a note shows.
_NAMES_SHOWN = 5


class Finding(StrEnum):
    """Something that a command was seen to do. The value is part of the saved file's name."""

    BESIDE_OUTPUT = "beside"  # The command wrote further files beside {output}.
    BESIDE_INPUT = "beside-input"  # The command wrote files beside {input}.
    NAMES_SCRATCH = "names-scratch"  # The command's result mentions a temporary path.
    NAMES_DOWNLOADS = "names-downloads"  # A result mentions the temporary copy of an object.


#: The note for each finding. NAMES is replaced with the example names.
_NOTES = {
    Finding.BESIDE_OUTPUT: (
        "the command also wrote NAMES beside {output}, and such files are not kept. To keep them, "
        "make the command write into {output_dir}. You can then join the files with --join."
    ),
    Finding.BESIDE_INPUT: (
        "the command wrote NAMES into the temporary folder of {input}, and such files are not "
        "kept. To keep them, make the command write or move them into {output_dir}."
    ),
    Finding.NAMES_SCRATCH: (
        "the results name temporary paths, such as NAMES, which are deleted once their shard is "
        "done. To give the command the original paths of a folder's files, use {record} or "
        "standard input instead of {input}."
    ),
    Finding.NAMES_DOWNLOADS: (
        "the results name the temporary copies of objects, such as NAMES, which are deleted once "
        "their shard is done. Write only a file's own name, or use --keep-columns path."
    ),
}


def is_saved(job: Job, generation: int, finding: Finding) -> bool:
    """Return whether an attempt in this generation has already saved the finding."""
    return storage.exists(job.side_files(generation, finding))


def save_finding(job: Job, generation: int, finding: Finding, names: Sequence[str]) -> None:
    """Save a finding with a few example names. Only the first attempt with any names is saved."""
    if names and not is_saved(job, generation, finding):
        # One extra name is saved, so that the note can say that there are more.
        examples = sorted(names)[: _NAMES_SHOWN + 1]
        storage.create_json(job.side_files(generation, finding), examples)


def notes(job: Job, generation: int) -> list[str]:
    """Return a note for the user about each saved finding."""
    messages = []
    for finding, template in _NOTES.items():
        with suppress(FileNotFoundError, ValueError):
            names = storage.read_json(job.side_files(generation, finding))
            examples = ", ".join(names[:_NAMES_SHOWN])
            if len(names) > _NAMES_SHOWN:
                examples += " and more"
            messages.append(template.replace("NAMES", examples))
    return messages
