"""Find one schema for files whose types differ harmlessly, such as string and large_string."""

import base64
from collections.abc import Sequence

import pyarrow as pa

from gpushard.base import InputError
from gpushard.formats import arrow_types, column_metadata
from gpushard.formats.arrow import DataType, Schema
from gpushard.formats.arrow_types import NoCommonTypeError


def encode_common(paths: Sequence[str], schemas: Sequence[Schema], *, with_metadata: bool) -> str:
    """Return the files' common schema in base64, for the plan. Return "" if no file differs.

    With `with_metadata`, the first schema's metadata will take the place of each file's own.
    Raise InputError if the files have different columns, or types that cannot be reconciled.
    """
    _check_class_labels(paths, schemas)
    first_types = _types_by_name(paths[0], schemas[0])
    common = dict(first_types)
    any_file_differs = False
    for path, schema in zip(paths, schemas, strict=True):
        types = _types_by_name(path, schema)
        if types == first_types:
            continue
        any_file_differs = True
        for name in common | types:
            try:
                common[name] = arrow_types.common_type(common[name], types[name], mixes_kinds=False)
            except (KeyError, NoCommonTypeError):
                raise InputError(
                    f"{path} and {paths[0]} cannot form one dataset: the column {name} is "
                    f"{types.get(name, 'absent')} in the first, and {common.get(name, 'absent')} "
                    "in the second."
                ) from None
    if not any_file_differs and not with_metadata:
        return ""
    metadata = schemas[0].metadata if with_metadata else None
    return base64.b64encode(pa.schema(common, metadata).serialize()).decode()


def with_common_types(schema: Schema, encoded: str) -> Schema:
    """Return a file's schema with the types and the column order from `encode_common`."""
    if not encoded:
        return schema
    common = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
    fields = [schema.field(field.name).with_type(field.type) for field in common]
    return pa.schema(fields, common.metadata or schema.metadata)


def _check_class_labels(paths: Sequence[str], schemas: Sequence[Schema]) -> None:
    """Reject files that give different class names to the numbers in a column.

    Hugging Face stores a class label as a number, and lists the class names in the file's metadata.
    """
    first_seen: dict[str, tuple[str, object]] = {}
    for path, schema in zip(paths, schemas, strict=True):
        for name, classes in column_metadata.class_names(schema).items():
            other_path, other_classes = first_seen.setdefault(name, (path, classes))
            if classes != other_classes:
                raise InputError(
                    f"{path} and {other_path} cannot form one dataset: the numbers in {name} stand "
                    "for different classes in the two files. Give both files the same list of "
                    "class names, or use --each."
                )


def _types_by_name(path: str, schema: Schema) -> dict[str, DataType]:
    types = dict(zip(schema.names, schema.types, strict=True))
    if len(types) < len(schema):
        raise InputError(f"{path} has two columns with the same name. Rename one of them.")
    return types
