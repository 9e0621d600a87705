"""Preserve the row labels of a pandas `RangeIndex` when a table is split and merged.

pandas does not store such an index as a column. It stores the start, stop and step in the schema's
metadata, so these values must be adjusted whenever the set of rows changes.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpushard.formats.arrow import Schema

_METADATA_KEY = b"pandas"


def schema_for_rows(schema: Schema, start: int, stop: int) -> Schema:
    """Return the schema for a slice of a table's rows, such that the rows keep their labels."""
    labels = _range_index(schema)
    if labels is None:
        return schema
    return _with_range_index(schema, labels[start:stop])


def schema_for_parts(schema: Schema, parts: Sequence[Schema]) -> Schema:
    """Return the schema for a table that is joined from parts, with an index that spans them all.

    Return `schema` unchanged unless each part's index continues the previous part's index.
    """
    ranges = [labels for labels in map(_range_index, parts) if labels]
    if not ranges or _range_index(schema) is None:
        return schema
    for previous, labels in pairwise(ranges):
        if labels.start != previous[-1] + previous.step or labels.step != previous.step:
            # The old index is harmless, as pandas ignores a range that is not as long as the table.
            return schema
    return _with_range_index(schema, range(ranges[0].start, ranges[-1].stop, ranges[0].step))


def named_range_index(schema: Schema) -> tuple[str, range] | None:
    """Return the name and the labels of a range index.

    Return None if there is no range index, if the index has no name, or if a column has that name.
    """
    labels = _range_index(schema)
    if labels is None:
        return None
    name = json.loads(schema.metadata[_METADATA_KEY])["index_columns"][0].get("name")
    if not isinstance(name, str) or name in schema.names:
        return None
    return name, labels


def _range_index(schema: Schema) -> range | None:
    """Return the labels of the schema's range index, or None if it has no such index."""
    try:
        (index,) = json.loads(schema.metadata[_METADATA_KEY])["index_columns"]
        return range(index["start"], index["stop"], index["step"])
    except (TypeError, KeyError, ValueError):
        return None


def _with_range_index(schema: Schema, labels: range) -> Schema:
    entry = json.loads(schema.metadata[_METADATA_KEY])
    entry["index_columns"][0] |= {"start": labels.start, "stop": labels.stop}
    return schema.with_metadata({**schema.metadata, _METADATA_KEY: json.dumps(entry)})
