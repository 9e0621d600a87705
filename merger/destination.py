"""Check where an output may go, put it there safely, and recognise the outputs of a job.

`job` is None for an output that belongs to no job, such as the output of `frequency`.
"""

import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path

from gpushard.base import UsageError, console, permissions, storage
from gpushard.base.remote import urls
from gpushard.formats import format_table
from gpushard.job import Job, filelists, plan
from gpushard.merger import uploads

STDOUT = "-"
#: An output must not lie inside a folder input such as a Zarr array. Only this many inputs are
#: checked for that.
_MAX_INPUTS_TESTED = 100
#: What an output holds: its size, its checksum, and the digest of what it was made from.
Content = tuple[int, str, str]


@dataclass(frozen=True)
class OutputRecord:
    """A job's record of one output. It is saved before the output is renamed into place."""

    path: str
    #: The path relative to the job folder, in case the job and the output are moved together.
    relative: str
    size: int
    checksum: str
    #: A digest of what the output was made from. See `contents.digest`.
    content: str


def resolve(output: str) -> Path:
    """Return the output's real path. Like a shell, gpushard writes through a symbolic link."""
    return Path(os.path.realpath(output))


def check(
    job: Job | None, inputs: Sequence[str], output: str, *, force: bool, folder: bool
) -> Path | None:
    """Reject, before any computing, an output that `merge` would reject.

    Return the output's real path, or None for standard output or a URL. `folder` says whether the
    output will be a folder.
    """
    path = check_location(job, inputs, output, folder=folder)
    if urls.is_url(output):
        assert job
        uploads.RemoteTarget(job, output).check_replaceable(force=force)
        uploads.check_writable(output, folder=folder)
    if path and is_taken(path) and not force:
        # Compare only sizes, because every task of a job array gets here. `merge` compares
        # checksums before it replaces the file.
        is_ours = job is not None and may_be_ours(job, path)
        if not is_ours:
            raise not_our_output_error(job, path)
    return path


def check_location(
    job: Job | None, inputs: Sequence[str], output: str, *, folder: bool
) -> Path | None:
    """Reject an output that would overwrite an input or the job, or that cannot be created.

    Return the output's real path, or None for standard output or a URL.
    """
    if urls.is_url(output):
        if os.path.exists(urls.as_path(output)):
            _check_holds_no_input(job, inputs, resolve(urls.as_path(output)))
        uploads.check_location(job, inputs, output, folder=folder)
        return None
    if output == STDOUT:
        if folder:
            raise UsageError("The results are separate files, so -o must name a folder.")
        return None
    path = resolve(output)
    for name in inputs[:_MAX_INPUTS_TESTED]:
        if format_table.detect_folder(Path(name)) and path.is_relative_to(resolve(name)):
            raise UsageError(
                f"The output {output} is an input, or is inside an input. Choose another output "
                "with -o."
            )
    if path.exists():
        _check_holds_no_input(job, inputs, path)
    if job and path.is_relative_to(os.path.realpath(job.root)):
        raise UsageError(
            f"The output {output} is inside the job folder. Choose a path outside that folder."
        )
    if folder:
        _check_output_folder(job, output, path)
    elif not output or output.endswith(os.sep) or (path.exists() and not path.is_file()):
        raise UsageError(
            f"The output {output} is not a plain file. Name a file, or use -o - for standard "
            "output."
        )
    _check_writable(path.parent)
    return path


def _check_holds_no_input(job: Job | None, inputs: Sequence[str], path: Path) -> None:
    """Reject an existing output that is an input, or that is a folder with an input in it."""
    listed_files: Iterable[str] = ()
    if job and storage.exists(job.plan):
        listed_files = filelists.paths(job, plan.load(job))
    status = path.stat()
    is_folder = path.is_dir()
    for name in map(urls.as_path, chain(inputs, listed_files)):
        with suppress(OSError):
            if os.path.samestat(status, os.stat(name)):
                raise UsageError(f"The output {path} is an input. Choose another output with -o.")
            if is_folder and resolve(name).is_relative_to(path):
                raise UsageError(
                    f"The output {path} contains the input {name}. Choose another output with -o."
                )


def _check_output_folder(job: Job | None, output: str, path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise UsageError(
            f"The results are separate files, but the output {output} is not a folder."
        )
    holds_job = job is not None and resolve(str(job.root)).is_relative_to(path)
    if holds_job or resolve(os.curdir).is_relative_to(path):
        raise UsageError(
            f"The output {output} contains the job folder or the current folder. Choose a new "
            "folder."
        )


def _check_writable(folder: Path) -> None:
    if not folder.is_dir():
        raise UsageError(f"The output's folder {folder} does not exist. Create it first.")
    probe = storage.temporary(folder)
    try:
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise UsageError(
            f"The output's folder {folder} cannot be written: {error.strerror}. Choose another "
            "path with -o."
        ) from error


def is_taken(path: Path) -> bool:
    """Return whether there is a file, or a folder that is not empty, at `path`."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


def put_in_place(job: Job | None, temp_path: Path, path: Path) -> None:
    """Rename a finished output from `temp_path` to `path`.

    A folder cannot be renamed over a folder that has files, so the old folder is moved aside first.
    The old folder is then deleted if this job wrote it, and otherwise kept as `PATH.old-xxxxxx`.
    """
    permissions.inherit(temp_path, path)
    if not temp_path.is_dir() or not is_taken(path):
        os.replace(temp_path, path)
        return
    is_ours = job is not None and bool(recorded_digests(job, path))
    if is_ours:
        old_path = storage.temporary(path.parent)
    else:
        old_path = Path(f"{path}.old-{secrets.token_hex(3)}")
    os.rename(path, old_path)
    os.replace(temp_path, path)
    if is_ours:
        storage.remove(old_path)
    else:
        console.notice(f"The folder that was at {path} is now {old_path}.")


@contextmanager
def temporary_output(path: Path) -> Iterator[Path]:
    """Provide a temporary path at which to write the output for `path`.

    If the output replaces an existing file, the temporary path lies in a private folder. The old
    file may have strict permissions, which the new file gets only when it is put in place.
    """
    with storage.drafting(path.parent) as temp_path:
        if path.exists():
            temp_path.mkdir(mode=0o700)
            yield temp_path / temp_path.name
        else:
            yield temp_path


@contextmanager
def writing_output(path: Path) -> Iterator[Path]:
    """Provide a temporary path for an output without a job. On success, rename it to `path`."""
    storage.sweep(path.parent)
    with temporary_output(path) as temp_path:
        yield temp_path
        storage.sync_contents(temp_path)
        put_in_place(None, temp_path, path)
    console.info(f"Wrote {path}.")


def not_our_output_error(job: Job | None, path: Path) -> UsageError:
    """Return the error for an existing output that this job did not write."""
    problem = f"{path} exists."
    if job:
        problem += " Either this job did not write it, or it has been changed since."
    return UsageError(f"{problem} Replace it with --force, or choose another name.")


def recorded_digests(job: Job, path: Path) -> set[str]:
    """Return the digests of the results from which the job made the file that is now at `path`.

    Return an empty set if the job did not write that file, or if the file has changed since.
    """
    records = list(_records_with_same_size(job, path))
    if not records:
        return set()
    _, checksum = storage.measure(path)
    return {record.content for record in records if record.checksum == checksum}


def record_output(job: Job, path: Path, size: int, checksum: str, content: str) -> None:
    """Record in the job folder that the job writes this output. See `OutputRecord`."""
    record = asdict(OutputRecord(str(path), _relative_to_job(job, path), size, checksum, content))
    job.outputs.mkdir(exist_ok=True)
    storage.replace_json(job.output(storage.digest(record)), record)


def may_be_ours(job: Job, path: Path) -> bool:
    """Return whether the job has written an output of the same size at a path."""
    return path.exists() and any(_records_with_same_size(job, path))


def _records_with_same_size(job: Job, path: Path) -> Iterator[OutputRecord]:
    """Yield each `OutputRecord` of the job that matches `path` in location and current size."""
    size = sum(file.stat().st_size for file in storage.files_under(path))
    for record in storage.read_each(job.outputs, OutputRecord):
        is_same_place = record.path == str(path) or record.relative == _relative_to_job(job, path)
        if is_same_place and record.size == size:
            yield record


def _relative_to_job(job: Job, path: Path) -> str:
    return os.path.relpath(path, os.path.realpath(job.root))
