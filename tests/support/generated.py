"""Hypothesis strategies for Arrow tables, JSON documents, and what a worker returns."""

import datetime
import decimal
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

MOST_ROWS = 6
AWKWARD = [
    "",
    " ",
    "NA",
    "007",
    "1.50",
    "null",
    '"',
    'a,"b"',
    "a\tb",
    "a\nb",
    "\r",
    "\\",
    "\ufeffa",
]
TEXT = st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8"), max_size=4)
NAMES = st.sampled_from(["a", "b", "output", "x y", "é", "a.b", 'q"', "c,d"])
DATETIMES = st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1))
DURATIONS = st.timedeltas(datetime.timedelta(-9999), datetime.timedelta(9999))
DECIMALS = st.integers(-(10**9), 10**9).map(lambda digits: decimal.Decimal(digits).scaleb(-2))
_INTEGER_TYPES = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]


def _integers(code):
    limits = np.iinfo(code)
    return st.integers(int(limits.min), int(limits.max))


def _in_milliseconds(time):
    return time.replace(microsecond=time.microsecond // 1000 * 1000)


_ARROW_VALUES = {
    **{pa.from_numpy_dtype(code): _integers(code) for code in _INTEGER_TYPES},
    pa.null(): st.none(),
    pa.bool_(): st.booleans(),
    pa.float16(): st.floats(width=16).map(np.float16),
    pa.float32(): st.floats(width=32),
    pa.float64(): st.floats(),
    pa.string(): TEXT,
    pa.large_string(): TEXT,
    pa.dictionary(pa.int32(), pa.string()): TEXT,
    pa.binary(): TEXT.map(str.encode) | st.binary(max_size=3),
    pa.binary(2): st.binary(min_size=2, max_size=2),
    pa.decimal128(12, 2): DECIMALS,
    pa.date32(): st.dates(),
    pa.time64("us"): st.times(),
    pa.time64("ns"): st.times(),
    pa.timestamp("ms"): DATETIMES.map(_in_milliseconds),
    pa.timestamp("ns"): DATETIMES,
    pa.timestamp("us", "UTC"): DATETIMES,
    pa.timestamp("ns", "+05:30"): DATETIMES,
    pa.duration("us"): DURATIONS,
}


def _fields(types, most):
    def field(name, kind, is_nullable):
        return pa.field(name, kind, is_nullable or pa.types.is_null(kind))

    fields = st.builds(field, NAMES, types, st.booleans())
    return st.lists(fields, min_size=1, max_size=most, unique_by=lambda one: one.name)


def _nested_types(inner):
    return st.one_of(
        inner.map(pa.list_),
        inner.map(pa.large_list),
        st.builds(pa.list_, inner, st.integers(1, 2)),
        _fields(inner, 2).map(pa.struct),
        inner.map(lambda kind: pa.map_(pa.string(), kind)),
    )


_ARROW_TYPES = st.recursive(st.sampled_from(list(_ARROW_VALUES)), _nested_types, max_leaves=3)


def _values_of(kind, *, has_nulls, is_nullable=True):
    def inner(field):
        return _values_of(field.type, has_nulls=has_nulls, is_nullable=field.nullable)

    if kind in _ARROW_VALUES:
        values = _ARROW_VALUES[kind]
    elif pa.types.is_struct(kind):
        values = st.fixed_dictionaries({field.name: inner(field) for field in kind})
    elif pa.types.is_map(kind):
        values = st.lists(st.tuples(NAMES, inner(kind.item_field)), max_size=2)
    else:
        size = getattr(kind, "list_size", None)
        values = st.lists(inner(kind.value_field), min_size=size or 0, max_size=size or 2)
    return st.none() | values if has_nulls and is_nullable else values


@st.composite
def arrow_tables(draw):
    rows, has_nulls = draw(st.integers(1, MOST_ROWS)), draw(st.booleans())
    fields, columns = draw(_fields(_ARROW_TYPES, 3)), []
    for field in fields:
        values = _values_of(field.type, has_nulls=has_nulls, is_nullable=field.nullable)
        columns.append(pa.array([draw(values) for _ in range(rows)], field.type))
    metadata = draw(st.sampled_from([None, {"unit": "pA"}]))
    fields[0] = fields[0].with_metadata(metadata) if metadata else fields[0]
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _nested(leaves):
    def containers(inner):
        return st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=2)

    return st.recursive(leaves, containers, max_leaves=5)


_INTEGERS = st.integers(-9, 9) | st.integers(-(2**65), 2**65)
_JSON_LEAVES = [
    st.none(),
    st.booleans(),
    _INTEGERS,
    st.floats(allow_nan=False, allow_infinity=False),
    TEXT | st.just("half \ud83d"),
]
_NUMPY_DTYPES = st.sampled_from([*_INTEGER_TYPES, "f2", "f4", "f8", ">f4", "?"]).map(np.dtype)
_PYTHON_LEAVES = [
    *_JSON_LEAVES,
    st.floats(),
    st.floats(width=32).map(np.float32),
    st.integers(0, 255).map(np.uint8),
    st.binary(max_size=3),
    st.sampled_from(["a", "b,c"]).map(PurePosixPath),
    DECIMALS,
    DATETIMES,
    DURATIONS,
    st.dates(),
]


@st.composite
def _column_values(draw, leaves):
    """A strategy for one column. Most real columns have one kind of value, so most here do."""
    leaf = st.one_of(draw(st.lists(st.sampled_from(leaves), min_size=1, max_size=2)))
    lists = st.lists(leaf, max_size=3)
    pairs = st.lists(leaf, min_size=2, max_size=2)
    records = st.fixed_dictionaries({"k": leaf, "v": lists})
    anything = _nested(st.one_of(leaves))
    choices = [leaf, leaf, leaf, lists, pairs, st.lists(pairs, max_size=2), records, anything]
    return draw(st.sampled_from(choices))


@st.composite
def json_documents(draw):
    columns = draw(st.dictionaries(NAMES, _column_values(_JSON_LEAVES), min_size=1, max_size=3))
    first, *others = columns
    document = st.fixed_dictionaries(
        {first: columns[first]}, optional={name: columns[name] for name in others}
    )
    return draw(st.lists(document, min_size=1, max_size=MOST_ROWS))


@st.composite
def _array_values(draw):
    """A strategy for one record's array. Its first axis may vary, as that of boxes does."""
    shape = draw(st.lists(st.integers(1, 2), min_size=1, max_size=2))
    first = st.integers(0, 2) if draw(st.booleans()) else st.just(shape[0])
    return arrays.arrays(draw(_NUMPY_DTYPES), first.map(lambda length: (length, *shape[1:])))


@st.composite
def returned_columns(draw):
    """Named columns of Python's values, or whole arrays."""
    rows, columns = draw(st.integers(1, MOST_ROWS)), {}
    for name in draw(st.lists(NAMES, min_size=1, max_size=3, unique=True)):
        if draw(st.integers(0, 4)):
            values = draw(st.one_of(*[_column_values(_PYTHON_LEAVES)] * 3, _array_values()))
            columns[name] = [draw(values) for _ in range(rows)]
        else:
            shape = draw(st.lists(st.integers(1, 2), max_size=2))
            columns[name] = draw(arrays.arrays(_NUMPY_DTYPES, (rows, *shape)))
    return columns
