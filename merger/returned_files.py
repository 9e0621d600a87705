"""Write the files that a Python worker returned with --files into one folder."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from gpushard.base import UsageError
from gpushard.base.remote import files
from gpushard.formats import result_tables
from gpushard.merger.results import MergeRequest, Result

_ARCHIVE_SUFFIXES = (".tar", ".tgz", ".gz", ".zst", ".zip")


def prepare(request: MergeRequest) -> Callable[[], None]:
    """Return a function that writes the output folder. An early check compares the names now."""
    if request.options.join:
        raise UsageError("--join can be used only with a command that writes into {output_dir}.")
    if Path(request.name).suffix.lower() in _ARCHIVE_SUFFIXES:
        raise UsageError(f"--files makes a folder, and not an archive such as {request.name}.")
    if request.is_early_check:
        _check_names([name for name, _ in stored_files(request.results)])

    def write() -> None:
        request.temp_path.mkdir()
        for name, content in stored_files(request.results):
            _write_file(request.temp_path, name, content)

    return write


def stored_files(results: Sequence[Result]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each file."""
    for result in results:
        if result.receipt.size:
            for table in result_tables.read(result.verified_path()):
                names, contents = table.columns
                yield from zip(names.to_pylist(), contents.to_pylist(), strict=True)


def _check_names(names: Sequence[str]) -> None:
    taken = {str(folder) for name in names for folder in PurePosixPath(name).parents}
    for name in names:
        if name in taken:
            raise _collision_error(name)
        taken.add(name)


def _write_file(folder: Path, name: str, content: bytes) -> None:
    assert files.stays_inside(name)  # The worker's process has checked that.
    path = folder / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "xb") as file:
            file.write(content)
    except (FileExistsError, NotADirectoryError):
        raise _collision_error(name) from None


def _collision_error(name: str) -> UsageError:
    return UsageError(
        f"The name {name} collides with the name of another file that the worker returned. Return "
        'a "__key__" of its own with each record\'s files, and run again with --restart.'
    )
