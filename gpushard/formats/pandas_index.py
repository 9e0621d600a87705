"""pandas keeps an index that counts evenly not as a column, but as a range in the metadata."""

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

_KEY = b"pandas"


def of_rows(schema: Any, start: int, stop: int) -> Any:
    """The schema for some of a table's rows, which keep their labels."""
    found = _range(schema)
    return schema if found is None else _with_range(schema, found[start:stop])


def of_parts(schema: Any, parts: Sequence[Any]) -> Any:
    """The schema of a table that is made of parts, each of whose ranges continues the last."""
    ranges = [found for found in map(_range, parts) if found]
    if not ranges or _range(schema) is None:
        return schema
    if any(b.start != a[-1] + a.step or a.step != b.step for a, b in pairwise(ranges)):
        return schema  # pandas ignores a range that is not as long as the table
    return _with_range(schema, range(ranges[0].start, ranges[-1].stop, ranges[0].step))


def named_range(schema: Any) -> tuple[str, range] | None:
    """Return the name and the labels of an index that has a name, but is no column."""
    if (labels := _range(schema)) is None:
        return None
    name = json.loads(schema.metadata[_KEY])["index_columns"][0].get("name")
    return (name, labels) if isinstance(name, str) and name not in schema.names else None


def _range(schema: Any) -> range | None:
    try:
        (index,) = json.loads(schema.metadata[_KEY])["index_columns"]
        return range(index["start"], index["stop"], index["step"])
    except (TypeError, KeyError, ValueError):
        return None


def _with_range(schema: Any, labels: range) -> Any:
    described = json.loads(schema.metadata[_KEY])
    described["index_columns"][0] |= {"start": labels.start, "stop": labels.stop}
    return schema.with_metadata({**schema.metadata, _KEY: json.dumps(described)})
