"""Carry what a Parquet file's metadata says about each column along with that column.

Hugging Face, pandas and GeoParquet describe all columns in one entry of the schema's metadata.
`attach` copies each description to its own field, where it survives selecting and renaming.
`detach` builds the entries again for the columns that reached an output.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from gpushard.base import storage
from gpushard.formats.arrow import Field, Schema

Json = dict[str, Any]

_UNREADABLE = (KeyError, TypeError, ValueError, AttributeError)
_PREFIX = b"gpushard."
#: In a field: the attributes of the HDF5 dataset that the column came from.
ATTRIBUTES = b"gpushard.attributes"
#: In a field: the column's name in its file. In a schema: a digest of all of the file's columns.
_ORIGIN = b"gpushard.origin"


@dataclass(frozen=True)
class _Convention:
    """How one library describes columns."""

    key: bytes
    split: Callable[[Json], Json]  # from its entry to a description for each column's name
    join: Callable[[Json], Json]  # and back


def _split_features(entry: Json) -> Json:
    return dict(entry["info"]["features"])


def _join_features(described: Json) -> Json:
    return {"info": {"features": described}}


def _split_pandas(entry: Json) -> Json:
    return {
        column["field_name"]: {
            "column": column,
            "is_index": column["field_name"] in entry["index_columns"],
            "version": entry.get("pandas_version"),
        }
        for column in entry["columns"]
    }


def _join_pandas(described: Json) -> Json:
    columns, indexes = [], []
    for name, own in described.items():
        is_renamed = own["column"]["field_name"] != name
        columns.append(own["column"] | ({"name": name, "field_name": name} if is_renamed else {}))
        if own["is_index"] and not is_renamed:
            indexes.append(name)
    version = next(iter(described.values()))["version"]
    return {
        "index_columns": indexes,
        "column_indexes": [],
        "columns": columns,
        "pandas_version": version,
    }


def _split_geometries(entry: Json) -> Json:
    described = {}
    for name, column in entry["columns"].items():
        # These two describe the rows and the other columns of one file.
        lasting = {key: value for key, value in column.items() if key not in ("bbox", "covering")}
        is_primary = name == entry["primary_column"]
        described[name] = {"column": lasting, "is_primary": is_primary, "version": entry["version"]}
    return described


def _join_geometries(described: Json) -> Json:
    primary = max(described, key=lambda name: described[name]["is_primary"])
    return {
        "version": described[primary]["version"],
        "primary_column": primary,
        "columns": {name: own["column"] for name, own in described.items()},
    }


_CONVENTIONS = (
    _Convention(b"huggingface", _split_features, _join_features),
    _Convention(b"pandas", _split_pandas, _join_pandas),
    _Convention(b"geo", _split_geometries, _join_geometries),
)


def class_names(schema: Schema) -> dict[str, list[Any]]:
    """Return the lists of names of each column that holds Hugging Face's class labels."""
    try:
        features = _split_features(json.loads(schema.metadata[b"huggingface"]))
    except _UNREADABLE:
        return {}
    return {name: found for name, one in features.items() if (found := _class_names(one))}


def _class_names(feature: Any) -> list[Any]:
    if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        return [feature.get("names")]
    inner = feature.values() if isinstance(feature, dict) else feature
    if not isinstance(feature, dict | list):
        return []
    return [names for one in inner for names in _class_names(one)]


def attach(schema: Schema) -> Schema:
    """Return the schema with each column's descriptions in its own field."""
    metadata = schema.metadata or {}
    if not metadata:
        return schema
    added: dict[str, dict[bytes, str]] = {name: {_ORIGIN: name} for name in schema.names}
    for convention in _CONVENTIONS:
        try:
            described = convention.split(json.loads(metadata[convention.key]))
        except _UNREADABLE:
            continue  # the file has no such entry, or one that its own library could not read
        for name in described.keys() & added.keys():
            added[name][_PREFIX + convention.key] = json.dumps(described[name])
    fields = [field.with_metadata((field.metadata or {}) | added[field.name]) for field in schema]
    return pa.schema(fields, metadata | {_ORIGIN: _digest(schema)})


def detach(schema: Schema) -> Schema:
    """Return the schema to write to a file.

    Other metadata may describe the columns in ways that we do not know, as Spark's does. So an
    input's metadata is kept whole only if the output has exactly the input's columns.
    """
    metadata = dict(schema.metadata or {})
    origin = metadata.pop(_ORIGIN, None)
    are_unchanged = all((f.metadata or {}).get(_ORIGIN) == f.name.encode() for f in schema)
    if origin is not None and not (are_unchanged and origin == _digest(schema)):
        metadata = {}
    for convention in _CONVENTIONS:
        key = _PREFIX + convention.key
        described = {
            f.name: json.loads(f.metadata[key]) for f in schema if key in (f.metadata or {})
        }
        if described and convention.key not in metadata:
            metadata[convention.key] = json.dumps(convention.join(described)).encode()
    return pa.schema(map(_without_own_keys, schema), metadata or None)


def _without_own_keys(field: Field) -> Field:
    metadata = field.metadata or {}
    foreign = {key: value for key, value in metadata.items() if not key.startswith(_PREFIX)}
    return field.with_metadata(foreign) if foreign else field.remove_metadata()


def _digest(fields: Iterable[Field]) -> bytes:
    return storage.digest([field.name for field in fields]).encode()
