"""Where the output may go, and whether a file already there is one that this job wrote."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path

from gpushard.base import UsageError, console, permissions, storage
from gpushard.formats import format_table
from gpushard.job import Job, filelists, plan

STDOUT = "-"


@dataclass(frozen=True)
class Written:
    """Recorded before the output is renamed into place."""

    path: str
    relative: str  # to the job folder, for when the two are moved together
    size: int
    checksum: str
    content: str  # a digest of the results that it was made from


def resolve(output: str) -> Path:
    """A link is written through, as a shell would."""
    return Path(os.path.realpath(output))


def check(
    job: Job | None, inputs: Sequence[str], output: str, *, force: bool, folder: bool
) -> Path | None:
    """Refuse, before any computing, an output that `merge` would refuse."""
    path = check_place(job, inputs, output, folder=folder)
    # Sizes alone, as each task of an array gets here. `merge` reads the file before replacing it.
    if path and is_taken(path) and not force and not (job and any(_candidates(job, path))):
        raise foreign(job, path)
    return path


def check_place(
    job: Job | None, inputs: Sequence[str], output: str, *, folder: bool
) -> Path | None:
    """None for standard output."""
    if output == STDOUT:
        if folder:
            raise UsageError("The results are files, so -o must name a folder for them.")
        return None
    path = resolve(output)
    if any(
        format_table.of_folder(Path(name)) and path.is_relative_to(resolve(name))
        for name in inputs[:100]
    ):
        raise UsageError(f"The output {output} is an input, or lies in one. Name another with -o.")
    if path.exists():
        _check_holds_no_input(job, inputs, path)
    if job and path.is_relative_to(os.path.realpath(job.root)):
        raise UsageError(f"The output {output} is inside the job folder. Name a place outside it.")
    if folder:
        if path.exists() and not path.is_dir():
            raise UsageError(f"The results are files, and {output} is not a folder to put them in.")
        if any(
            resolve(str(place)).is_relative_to(path)
            for place in (job.root if job else os.curdir, os.curdir)
        ):
            raise UsageError(
                f"The output {output} holds the job or current folder. Name a new one."
            )
    elif not output or output.endswith(os.sep) or (path.exists() and not path.is_file()):
        raise UsageError(
            f"The output {output} is not a plain file. Name one, or use -o - for standard output."
        )
    if not path.parent.is_dir():
        raise UsageError(f"The output's folder {path.parent} does not exist. Create it first.")
    probe = storage.temporary(path.parent)
    try:
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise UsageError(
            f"The output's folder {path.parent} cannot be written: {error.strerror}. "
            "Name another place with -o."
        ) from error
    return path


def _check_holds_no_input(job: Job | None, inputs: Sequence[str], path: Path) -> None:
    listed = filelists.paths(job, plan.load(job)) if job and storage.exists(job.plan) else ()
    status, is_folder = path.stat(), path.is_dir()
    for name in chain(inputs, listed):
        with suppress(OSError):
            if os.path.samestat(status, os.stat(name)):
                raise UsageError(f"The output {path} is an input. Name another with -o.")
            if is_folder and resolve(name).is_relative_to(path):
                raise UsageError(f"The output {path} holds the input {name}. Name another with -o.")


def is_taken(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


def put_in_place(job: Job | None, draft: Path, path: Path) -> None:
    """A folder cannot be renamed over one with files in it. A user's own is kept, not deleted."""
    permissions.inherit(draft, path)
    if not draft.is_dir() or not is_taken(path):
        os.replace(draft, path)
        return
    ours = job and contents(job, path)
    old = storage.temporary(path.parent) if ours else Path(f"{path}.old-{secrets.token_hex(3)}")
    os.rename(path, old)
    os.replace(draft, path)
    if ours:
        storage.remove(old)
    else:
        console.info(f"The folder that was at {path} is now {old}.")


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Give a temporary name for an output. One that replaces a file is written out of sight."""
    with storage.drafting(path.parent) as draft:
        if path.exists():
            draft.mkdir(mode=0o700)
            yield draft / draft.name
        else:
            yield draft


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """For an output that belongs to no job: gives a draft, and then puts that in its place."""
    storage.sweep(path.parent)
    with drafting(path) as draft:
        yield draft
        storage.sync_contents(draft)
        put_in_place(None, draft, path)
    console.info(f"Wrote {path}.")


def foreign(job: Job | None, path: Path) -> UsageError:
    why = ", and this job did not write it or it has been changed since" if job else ""
    return UsageError(f"{path} exists{why}. Replace it with --force, or name another file with -o.")


def contents(job: Job, path: Path) -> set[str]:
    """The results from which this job made the file that is there now; none if it did not."""
    candidates = list(_candidates(job, path))
    checksum = storage.measure(path)[1] if candidates else None
    return {written.content for written in candidates if written.checksum == checksum}


def remember(job: Job, path: Path, size: int, checksum: str, content: str) -> None:
    written = Written(str(path), _relative(job, path), size, checksum, content)
    job.outputs.mkdir(exist_ok=True)
    storage.replace_json(job.output(storage.digest(asdict(written))), asdict(written))


def _candidates(job: Job, path: Path) -> Iterator[Written]:
    size = sum(file.stat().st_size for file in storage.files_under(path))
    for written in storage.read_each(job.outputs, Written):
        same_place = written.path == str(path) or written.relative == _relative(job, path)
        if same_place and written.size == size:
            yield written


def _relative(job: Job, path: Path) -> str:
    return os.path.relpath(path, os.path.realpath(job.root))
