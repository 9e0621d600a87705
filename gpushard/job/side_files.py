"""The files that a command wrote beside its {output}. They are not kept, so the user is told."""

from collections.abc import Sequence
from contextlib import suppress

from gpushard.base import storage
from gpushard.job.paths import Job

_NAMED = 5


def remember(job: Job, generation: int, names: Sequence[str]) -> None:
    """The first attempt that leaves any stands for all."""
    if names and not storage.exists(job.side_files(generation)):
        storage.create_json(job.side_files(generation), sorted(names)[: _NAMED + 1])


def notes(job: Job, generation: int) -> list[str]:
    with suppress(FileNotFoundError, ValueError):
        names = storage.read_json(job.side_files(generation))
        listed = ", ".join(names[:_NAMED]) + " and more" * (len(names) > _NAMED)
        return [
            f"the command also wrote {listed} beside {{output}}, and such files are not kept. "
            "To keep them, write into {output_dir}, and see --join."
        ]
    return []
