"""Read an output with its format's own library, and hold it against the values that went in.

`cannot_hold` is the list of refusals in docs/outputs.md.
"""

import csv
import datetime
import decimal
import json
import math
import re
from pathlib import Path, PurePath

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

TIMES = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)


def plain(value):
    """Arrays and tuples become lists. Only narrow floats keep their NumPy type."""
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.generic) and not isinstance(value, np.float16 | np.float32):
        return value.item()
    return str(value) if isinstance(value, PurePath) else value


def leaves(value):
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [value]


def is_same(given, found, *, is_json=False):
    """In JSON, NaN may be null, and what JSON has no type for is text."""
    if isinstance(given, list):
        if not isinstance(found, list) or len(given) != len(found):
            return False
        return all(is_same(*pair, is_json=is_json) for pair in zip(given, found, strict=True))
    if isinstance(given, dict):
        if not isinstance(found, dict) or given.keys() != found.keys():
            return False
        return all(is_same(given[key], found[key], is_json=is_json) for key in given)
    if given is None or isinstance(given, bool) or isinstance(found, bool):
        return given is found
    if isinstance(given, float | np.floating):
        return _is_same_float(given, found, is_json=is_json)
    if isinstance(given, str | bytes):
        return isinstance(found, str | bytes) and _encoded(given) == _encoded(found)
    if isinstance(given, TIMES) and isinstance(found, str | bytes):
        return is_json and _is_spelling(given, _encoded(found).decode())
    return given == found


def _encoded(text):
    return text.encode(errors="surrogatepass") if isinstance(text, str) else text


def _is_same_float(given, found, *, is_json):
    if not isinstance(found, int | float | np.floating):
        return is_json and found is None and math.isnan(given)
    with np.errstate(over="ignore"):
        return given == type(given)(found) or (math.isnan(given) and math.isnan(found))


def _is_spelling(given, text):
    if isinstance(given, datetime.timedelta):
        return text == str(pd.Timedelta(given).to_pytimedelta())
    if isinstance(given, decimal.Decimal):
        return given == decimal.Decimal(text)
    if isinstance(given, datetime.datetime):
        return given == datetime.datetime.fromisoformat(text)
    return given == type(given).fromisoformat(text)


def assert_holds(name, columns, *, has_header):
    """`columns` has each of the output's names with its values, in order."""
    suffix = Path(name).suffix
    if suffix in (".csv", ".tsv"):
        _assert_delimited(name, columns, has_header=has_header)
        return
    found, json_names = _READERS[suffix](name)
    if suffix == ".npy":
        found, json_names = dict.fromkeys(columns, found), list(columns)
    assert set(found) == set(columns)
    for column, values in columns.items():
        assert is_same(values, plain(found[column]), is_json=column in json_names), found[column]


def _parquet(name):
    table = pq.read_table(name)
    found = table.to_pydict()
    json_names = [field.name for field in table.schema if field.type == pa.json_()]
    for column in json_names:
        found[column] = [text and _strict_json(text) for text in found[column]]
    return found, json_names


def _strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def _json_lines(name):
    lines = Path(name).read_bytes().decode().split("\n")[:-1]
    rows = list(map(_strict_json, lines))
    return {key: [row[key] for row in rows] for key in rows[0]}, list(rows[0])


def _hdf5(name):
    with h5py.File(name) as file:
        return {key: dataset[:] for key, dataset in file.items()}, list(file)


_READERS = {
    ".parquet": _parquet,
    ".jsonl": _json_lines,
    ".h5": _hdf5,
    ".npy": lambda name: (np.load(name), []),
}


def _assert_delimited(name, columns, *, has_header):
    with open(name, newline="", encoding="utf-8", errors="surrogateescape") as file:
        rows = list(csv.reader(file, delimiter="," if name.endswith(".csv") else "\t"))
    if has_header:
        header, *rows = rows
        assert {len(row) for row in rows} == {len(header)}
        names = [cell if cell in columns else re.sub(r"_\d+$", "", cell) for cell in header]
        assert set(names) == set(columns)
        columns = {name: columns[name] for name in names}
    for given, cells in zip(zip(*columns.values(), strict=True), rows, strict=True):
        assert _fill(list(given), cells), (given, cells)


def _fill(values, cells):
    """Whether the values take up just these cells. A list may have a cell for each item."""
    if not values:
        return not cells
    first, *rest = values
    if isinstance(first, list) and _fill([*first, *rest], cells):
        return True
    if not cells or not _is_cell(first, cells[0]):
        return False
    return _fill(rest, cells[1:]) or (first is None and _fill(values, cells[1:]))


def _is_cell(given, cell):
    if given is None or (isinstance(given, list) and not given and not cell):
        return cell == ""
    if isinstance(given, bool):
        return cell.lower() == str(given).lower()
    if isinstance(given, str | bytes):
        return _encoded(given) == cell.encode(errors="surrogateescape")
    if isinstance(given, list) and not cell.startswith("["):
        words = cell.split(",")
        return len(words) == len(given) and all(map(_is_cell, given, words))
    try:
        if isinstance(given, TIMES):
            return _is_spelling(given, cell)
        is_float = isinstance(given, float | np.floating)
        return is_same(given, float(cell) if is_float else json.loads(cell), is_json=True)
    except (ValueError, ArithmeticError):
        return False


def cannot_hold(suffix, columns):
    """Whether the format has no way to hold these columns."""
    if any(map(_has_stray_bytes, columns.values())):
        return True
    found = leaves(list(columns.values()))
    if suffix == "parquet":
        return any(_has_infinity(v) and not _have_one_type(v) for v in columns.values())
    if suffix == "jsonl":
        return _has_infinity(found) or any(map(_is_binary, found))
    if suffix in ("csv", "tsv"):
        nested = [x for values in columns.values() for x in values if isinstance(x, list | dict)]
        return any(map(_is_binary, leaves(nested))) or any(map(_is_half_a_pair, found))
    if suffix == "npy" and (len(columns) > 1 or any(_shape(v) is None for v in columns.values())):
        return True
    if suffix == "npy" and any(isinstance(x, bytes) for x in found):
        return True
    return suffix in ("h5", "npy") and not all(map(_is_array, columns.values()))


def _has_infinity(values):
    return any(isinstance(x, float | np.floating) and math.isinf(x) for x in leaves(values))


def _is_binary(value):
    return isinstance(value, bytes) and value.decode(errors="ignore").encode() != value


def _is_half_a_pair(value):
    return isinstance(value, str) and "\ud83d" in value


def _has_stray_bytes(values):
    """Values that fit no one type are JSON, which has no bytes."""
    return any(map(_is_binary, leaves(values))) and not _have_one_type(values)


def _have_one_type(values):
    values = [value for value in values if value is not None]
    if values and all(isinstance(value, list) for value in values):
        return _have_one_type([item for value in values for item in value])
    if values and all(isinstance(value, dict) for value in values):
        if not values[0] or any(value.keys() != values[0].keys() for value in values):
            return False
        return all(_have_one_type([value[key] for value in values]) for key in values[0])
    are_alike_times = len(set(map(type, values))) == 1 and isinstance(values[0], TIMES)
    return are_alike_times or _are_one_kind(values)


def _are_one_kind(values):
    """Whether they are all text, all booleans, or numbers that one type holds exactly."""
    if all(isinstance(value, str | bytes) for value in values):
        return not any(map(_is_half_a_pair, values))
    if any(isinstance(value, bool) for value in values):
        return all(isinstance(value, bool) for value in values)
    if not all(isinstance(value, int | float | np.floating) for value in values):
        return False
    integers = [value for value in values if isinstance(value, int)]
    if len(integers) < len(values):
        return all(abs(value) <= 2**53 for value in integers)
    least, most = min(integers), max(integers)
    return (least >= -(2**63) and most < 2**63) or (least >= 0 and most < 2**64)


def _shape(value):
    """None if it is ragged, or has an empty axis."""
    if not isinstance(value, list):
        return ()
    shapes = {_shape(item) for item in value}
    return (len(value), *shapes.pop()) if len(shapes) == 1 and None not in shapes else None


def _is_array(values):
    def items(value):
        return [x for item in value for x in items(item)] if isinstance(value, list) else [value]

    found = items(values)
    if not _are_one_kind(found):
        return False
    texts = [_encoded(value) for value in found if isinstance(value, str | bytes)]
    if _shape(values) is not None:
        return not any(b"\0" in text for text in texts)
    are_flat = all(isinstance(row, list) and list not in map(type, row) for row in values)
    return are_flat and not texts
