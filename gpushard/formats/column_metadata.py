"""Keep the description of each Parquet column with that column, from the input to the output.

Hugging Face, pandas and GeoParquet each describe all columns in one entry of the schema's metadata.
`attach` copies each column's description into the column's field, where the description survives
selecting and renaming. `detach` rebuilds the entries for the columns that reached an output.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pyarrow as pa

from gpushard.base import storage
from gpushard.base.json_types import JsonObject
from gpushard.formats.arrow import Field, Schema

#: The exceptions that a missing or malformed metadata entry raises.
_MALFORMED_ENTRY_ERRORS = (KeyError, TypeError, ValueError, AttributeError)
#: The prefix of the metadata keys that `detach` removes from fields.
_PREFIX = b"gpushard."
#: A key in a field's metadata. The value is the attributes of the column's HDF5 dataset.
HDF5_ATTRIBUTES_KEY = b"gpushard.attributes"
#: A metadata key with two uses. On a field, the value is the column's name in the input file. On a
#: schema, the value is a digest of all the column names in the input file.
_ORIGIN = b"gpushard.origin"


@dataclass(frozen=True)
class _Convention:
    """The way in which one library describes columns."""

    #: The key of the library's entry in a schema's metadata.
    key: bytes
    #: Splits the entry into one description for each column, keyed by the column's name.
    split: Callable[[JsonObject], JsonObject]
    #: Joins such descriptions into an entry again.
    join: Callable[[JsonObject], JsonObject]


def _split_hugging_face(entry: JsonObject) -> JsonObject:
    return dict(entry["info"]["features"])


def _join_hugging_face(descriptions: JsonObject) -> JsonObject:
    return {"info": {"features": descriptions}}


def _split_pandas(entry: JsonObject) -> JsonObject:
    return {
        column["field_name"]: {
            "column": column,
            "is_index": column["field_name"] in entry["index_columns"],
            "version": entry.get("pandas_version"),
        }
        for column in entry["columns"]
    }


def _join_pandas(descriptions: JsonObject) -> JsonObject:
    """Build pandas' entry. An index column that was renamed becomes an ordinary column."""
    columns = []
    index_columns = []
    for name, description in descriptions.items():
        column = description["column"]
        if column["field_name"] != name:
            column = column | {"name": name, "field_name": name}
        elif description["is_index"]:
            index_columns.append(name)
        columns.append(column)
    first_description = next(iter(descriptions.values()))
    return {
        "index_columns": index_columns,
        "column_indexes": [],
        "columns": columns,
        "pandas_version": first_description["version"],
    }


def _split_geoparquet(entry: JsonObject) -> JsonObject:
    descriptions = {}
    for name, column in entry["columns"].items():
        # "bbox" depends on the file's rows, and "covering" on its other columns. Both may change.
        portable = {key: value for key, value in column.items() if key not in ("bbox", "covering")}
        descriptions[name] = {
            "column": portable,
            "is_primary": name == entry["primary_column"],
            "version": entry["version"],
        }
    return descriptions


def _join_geoparquet(descriptions: JsonObject) -> JsonObject:
    """Build GeoParquet's entry. If the primary column is gone, the first column replaces it."""
    primary = max(descriptions, key=lambda name: descriptions[name]["is_primary"])
    return {
        "version": descriptions[primary]["version"],
        "primary_column": primary,
        "columns": {name: description["column"] for name, description in descriptions.items()},
    }


_CONVENTIONS = (
    _Convention(b"huggingface", _split_hugging_face, _join_hugging_face),
    _Convention(b"pandas", _split_pandas, _join_pandas),
    _Convention(b"geo", _split_geoparquet, _join_geoparquet),
)


def class_names(schema: Schema) -> dict[str, list[object]]:
    """Return the class names of each column that holds Hugging Face's `ClassLabel` values.

    Each column gets a list with one entry for each `ClassLabel` that is nested within the column.
    """
    try:
        features = _split_hugging_face(json.loads(schema.metadata[b"huggingface"]))
    except _MALFORMED_ENTRY_ERRORS:
        return {}
    names_by_column = {column: _find_class_names(feature) for column, feature in features.items()}
    return {column: names for column, names in names_by_column.items() if names}


def with_features(schema: Schema, features: JsonObject) -> Schema:
    """Return the schema with other Hugging Face features."""
    entry = json.dumps(_join_hugging_face(features))
    return schema.with_metadata((schema.metadata or {}) | {b"huggingface": entry})


def _find_class_names(feature: object) -> list[object]:
    """Return the list of names of each `ClassLabel` within a feature's description."""
    if isinstance(feature, dict):
        if feature.get("_type") == "ClassLabel":
            return [feature.get("names")]
        children = list(feature.values())
    elif isinstance(feature, list):
        children = feature
    else:
        return []
    return [names for child in children for names in _find_class_names(child)]


def attach(schema: Schema) -> Schema:
    """Return the schema with each column's descriptions copied into the column's field."""
    metadata = schema.metadata or {}
    if not metadata:
        return schema
    additions: dict[str, dict[bytes, str]] = {name: {_ORIGIN: name} for name in schema.names}
    for convention in _CONVENTIONS:
        try:
            descriptions = convention.split(json.loads(metadata[convention.key]))
        except _MALFORMED_ENTRY_ERRORS:
            continue  # The entry is missing, or the library itself could not read it either.
        for name in descriptions.keys() & additions.keys():
            additions[name][_PREFIX + convention.key] = json.dumps(descriptions[name])
    fields = [field.with_metadata(_metadata(field) | additions[field.name]) for field in schema]
    return pa.schema(fields, metadata | {_ORIGIN: _digest_names(schema)})


def detach(schema: Schema) -> Schema:
    """Return the schema to write to an output, with the libraries' entries rebuilt.

    Other metadata, such as Spark's, may describe the columns in ways that gpushard does not know.
    So the input's metadata is kept whole only if the output has exactly the input's columns.
    """
    metadata = dict(schema.metadata or {})
    input_digest = metadata.pop(_ORIGIN, None)
    if input_digest is not None and not _has_input_columns(schema, input_digest):
        metadata = {}
    for convention in _CONVENTIONS:
        key = _PREFIX + convention.key
        descriptions = {
            field.name: json.loads(field.metadata[key])
            for field in schema
            if key in _metadata(field)
        }
        if descriptions and convention.key not in metadata:
            metadata[convention.key] = json.dumps(convention.join(descriptions)).encode()
    return pa.schema(map(_without_gpushard_keys, schema), metadata or None)


def _has_input_columns(schema: Schema, input_digest: bytes) -> bool:
    """Return whether a schema has exactly the input's columns, under their original names."""
    are_original = all(_metadata(field).get(_ORIGIN) == field.name.encode() for field in schema)
    return are_original and input_digest == _digest_names(schema)


def _metadata(field: Field) -> dict[bytes, bytes]:
    return field.metadata or {}


def _without_gpushard_keys(field: Field) -> Field:
    others = {key: value for key, value in _metadata(field).items() if not key.startswith(_PREFIX)}
    return field.with_metadata(others) if others else field.remove_metadata()


def _digest_names(fields: Iterable[Field]) -> bytes:
    return storage.digest([field.name for field in fields]).encode()
