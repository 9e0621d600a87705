"""Convert what a Python worker returns with --files to a table of names and contents."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpushard.base import AttemptError, console
from gpushard.base.remote import files
from gpushard.formats import arrow, result_tables
from gpushard.formats.result_tables import ValueSource
from gpushard.formats.webdataset import KEY
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import TableResults
from gpushard.interfaces.record_kinds import Tree
from gpushard.interfaces.source import Source
from gpushard.job.result_details import TableForm
from gpushard.runner.workers.guest import values
from gpushard.runner.workers.guest.values import UnsupportedError
from gpushard.runner.workers.results.forms import ByRecord, Form

#: One or more suffixes, such as "png" or "mask.png". A leading dot is allowed.
_EXTENSION = re.compile(r"\.?(?P<text>[^./\0][^/\0]*)")
_MAX_NAME_BYTES = 255
_ADVICE = (
    'With --files, return a list that has for each record a dict such as {"png": data}, or the '
    "bytes of one file"
)


def to_table(form: Form, batch: Batch[Any], source: Source) -> TableResults:
    """Return a row for each file. `form` must have one result for each record of the batch."""
    if not isinstance(form, ByRecord):
        raise UnsupportedError(f"arrays or columns. {_ADVICE}")
    names = []
    contents = []
    file_counts = []
    for position, result in enumerate(form.results):
        record = batch.data[position] if isinstance(source, Tree) else None
        tree_path = source.tree_path(record) if isinstance(source, Tree) else None
        named_files = list(_files_of(result, tree_path, is_file=isinstance(record, Path)))
        for name, content in named_files:
            _check_name(name, batch, position)
            names.append(name)
            contents.append(content)
        file_counts.append(len(named_files))
    arrays = {
        "name": pa.array(names, pa.string()),
        "content": pa.array(contents, pa.large_binary()),
    }
    columns = [
        result_tables.build_column(name, array, ValueSource.VALUES)
        for name, array in arrays.items()
    ]
    table = arrow.build_table(columns, len(names))
    return TableResults(table, TableForm.FILES, row_counts=file_counts)


def _files_of(
    result: object, tree_path: str | None, *, is_file: bool
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each of one record's files."""
    if type(result) is bytes:
        if tree_path is None or not is_file:
            raise UnsupportedError(
                'bytes for a record that is not one file. Return a dict such as {"png": data}'
            )
        yield tree_path, result
        return
    if type(result) is not dict:
        described = "None" if result is None else f"a {type(result).__name__}"
        raise UnsupportedError(f"{described} for a record. {_ADVICE}. For no file, return {{}}")
    for extension, content in result.items():
        if extension != KEY:
            key = _key_of(result, tree_path, is_file=is_file)
            # A sample has the extension "" for a file without one, such as README.
            name = key if extension == "" else f"{key}.{_checked_extension(extension)}"
            yield name, _as_bytes(content, extension)


def _key_of(result: dict[object, object], tree_path: str | None, *, is_file: bool) -> str:
    """Return the name of a record's files, without their extensions."""
    if KEY in result:
        key = values.normalise(result[KEY])
        if not isinstance(key, str) or not key or key.endswith("/"):
            raise UnsupportedError(f"{key!r} as a {KEY}, which must be text that names a file")
        return key.removeprefix("./")
    if tree_path is None:
        raise UnsupportedError(
            f'a dict without "{KEY}". The records of this input have no single name, so each '
            f'needs one, as in {{"{KEY}": "cats/17", "png": data}}'
        )
    return os.path.splitext(tree_path)[0] if is_file else tree_path


def _checked_extension(extension: object) -> str:
    match = _EXTENSION.fullmatch(extension) if isinstance(extension, str) else None
    if not match:
        raise UnsupportedError(
            f'a dict with the key {extension!r}, which is not an extension such as "png". To '
            f'choose the name and the folder, add "{KEY}"'
        )
    return match["text"]


def _as_bytes(content: object, extension: object) -> bytes:
    content = values.normalise(content)
    if type(content) is str:
        return content.encode(errors="surrogateescape")
    if type(content) is not bytes:
        raise UnsupportedError(
            f"a {type(content).__name__} as the file {extension!r}. Encode each file, and return "
            "its bytes or its text"
        )
    return content


def _check_name(name: str, batch: Batch[Any], position: int) -> None:
    problem = None
    if not files.stays_inside(name):
        problem = "does not name a file inside the output folder"
    elif any(len(os.fsencode(part)) > _MAX_NAME_BYTES for part in name.split("/")):
        problem = f"is longer than the {_MAX_NAME_BYTES} bytes that a file's name may have"
    elif name.encode(errors="replace").decode() != name:
        problem = "is not valid Unicode"
    if problem:
        raise AttemptError(
            f"the name {console.excerpt(name, 200)}, for {batch.locate(position)}, {problem}. "
            f'Return another name as "{KEY}"'
        )
