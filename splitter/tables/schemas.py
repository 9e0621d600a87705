"""The one schema of a dataset whose files differ harmlessly, as in string and large_string."""

import base64
from collections.abc import Sequence

import pyarrow as pa

from gpushard.base import InputError
from gpushard.formats import arrow_types, column_metadata
from gpushard.formats.arrow import DataType, Schema
from gpushard.formats.arrow_types import NoCommonTypeError


def common(paths: Sequence[str], schemas: Sequence[Schema]) -> str:
    """Return the files' common types for the plan, or an empty string if no file differs."""
    _check_class_labels(paths, schemas)
    first = _types(paths[0], schemas[0])
    found, differs = dict(first), False
    for path, schema in zip(paths, schemas, strict=True):
        own = _types(path, schema)
        if own == first:
            continue
        differs = True
        for name in found | own:
            try:
                found[name] = arrow_types.common_type(found[name], own[name], mixes_kinds=False)
            except (KeyError, NoCommonTypeError):
                raise InputError(
                    f"{path} and {paths[0]} cannot form one dataset: the column {name} is "
                    f"{own.get(name, 'absent')} in the first, and {found.get(name, 'absent')} in "
                    "the second."
                ) from None
    return base64.b64encode(pa.schema(found).serialize()).decode() if differs else ""


def with_common_types(schema: Schema, saved: str) -> Schema:
    """Return a file's schema, with the types and the order of columns that `common` found."""
    if not saved:
        return schema
    shared = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(saved)))
    fields = [schema.field(field.name).with_type(field.type) for field in shared]
    return pa.schema(fields, schema.metadata)


def _check_class_labels(paths: Sequence[str], schemas: Sequence[Schema]) -> None:
    """Hugging Face stores a class as a number, which only the file's list of names explains."""
    first: dict[str, tuple[str, object]] = {}
    for path, schema in zip(paths, schemas, strict=True):
        for name, classes in column_metadata.class_names(schema).items():
            other_path, other_classes = first.setdefault(name, (path, classes))
            if classes != other_classes:
                raise InputError(
                    f"{path} and {other_path} cannot form one dataset: the numbers in {name} "
                    "stand for other classes in each. Give them one list of names, or say --each."
                )


def _types(path: str, schema: Schema) -> dict[str, DataType]:
    types = dict(zip(schema.names, schema.types, strict=True))
    if len(types) < len(schema):
        raise InputError(f"{path} has two columns of one name. Rename one of them.")
    return types
