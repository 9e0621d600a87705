"""Whatever a worker gets or returns, the output has the same value, or its format cannot hold it.

GPUSHARD_TEST_EXAMPLES sets how many examples each test tries.
"""

import json
import os
import pickle
import sys
import tempfile
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, event, given, reject, seed, settings, strategies as st
from support import generated, read_back
from support.helpers import write
from support.read_back import plain

import gpushard
from gpushard.base import console

EXAMPLES = settings(
    max_examples=int(os.environ.get("GPUSHARD_TEST_EXAMPLES", "60")),
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
#: In an expression, `b` is the batch, `N` has its records' numbers, and `C` their columns.
WORKER = """
import dataclasses, pathlib, pickle
import numpy as np, pandas as pd
def number(record):
    return int(record.stem if isinstance(record, pathlib.Path) else record)
def f(b):
    N = [number(record) for record in (b["n"] if isinstance(b, dict) else b)]
    stored = pickle.loads(pathlib.Path("stored").read_bytes())
    if not isinstance(stored, dict):
        return stored.slice(N[0], len(N))
    C = {{name: column[N[0] : N[-1] + 1] for name, column in stored.items()}}
    ROWS = list(zip(*C.values()))
    return {}
"""
FORMS = {
    "a dict of columns": "C",
    "dicts": "[dict(zip(C, row)) for row in ROWS]",
    "a generator of dicts": "(dict(zip(C, row)) for row in ROWS)",
    "tuples": "ROWS",
    "dataclasses": "[dataclasses.make_dataclass('R', [f'f{n}' for n in range(len(C))])(*row) "
    "for row in ROWS]",
    "a DataFrame": "pd.DataFrame({name: np.fromiter(c, object) for name, c in C.items()})",
    "values": "[row[0] for row in ROWS]",
    "lists to explode": "[[dict(zip(C, row))] * (n % 3) for n, row in zip(N, ROWS)]",
}
TABLE_INPUTS = ("in.csv", "in.jsonl", "in.parquet")


@dataclass(frozen=True)
class Cut:
    shards: int
    batch_size: int | None
    suffix: str


CUTS = st.builds(
    Cut,
    st.sampled_from([1, 2, generated.MOST_ROWS]),
    st.sampled_from([None, 1, 2]),
    st.sampled_from(["parquet", "jsonl", "csv", "tsv", "h5", "npy"]),
)


@contextmanager
def own_folder():
    path = list(sys.path)
    with tempfile.TemporaryDirectory() as folder, chdir(folder), console.captured():
        yield
    sys.path[:] = path


def check(cut, expected, /, *, has_header, may_refuse=False, **flags):
    """Run the job. Returns whether it made an output."""
    output = f"out.{cut.suffix}"
    try:
        gpushard.run(
            python="w.py:f",
            output=output,
            shards=cut.shards,
            batch_size=cut.batch_size,
            cpu=1,
            retries=0,
            allow_nan=True,
            **flags,
        )
    except gpushard.Error as error:
        assert may_refuse or read_back.cannot_hold(cut.suffix, expected), error
        assert not Path(output).exists()
        event(f"{cut.suffix}: refused")
        return False
    read_back.assert_holds(output, expected, has_header=has_header)
    event(f"{cut.suffix}: equal")
    return True


def numbered_input(name, rows):
    numbers = range(rows)
    if name == "in.parquet":
        pq.write_table(pa.table({"n": numbers}), name)
    elif name == "in.npy":
        np.save(name, np.arange(rows))
    elif name == "in.jsonl":
        write(name, "".join(f'{{"n": {n}}}\n' for n in numbers))
    elif name == "in.csv":
        write(name, "n,other\n" + "".join(f"{n},x\n" for n in numbers))
    elif name == "in.txt":
        write(name, "".join(f"{n}\n" for n in numbers))
    else:
        for number in numbers:
            write(f"{name}/{number}.txt", "")


def is_no_array(column):
    """A column's type can rule an array out even where all of its lists are empty."""
    kind, depth = column.type, 0
    while pa.types.is_list(kind) or pa.types.is_large_list(kind) or hasattr(kind, "list_size"):
        kind, depth = kind.value_type, depth + 1
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
    is_hollow = not read_back.leaves(column.to_pylist())
    if pa.types.is_map(kind):  # whose pairs would pass for lists
        return True
    return is_hollow and (pa.types.is_nested(kind) or depth > 1 or not is_number)


def values_of(column):
    """A float keeps its width, at the top and within lists."""
    kind = column.type
    while pa.types.is_list(kind) or pa.types.is_large_list(kind) or hasattr(kind, "list_size"):
        kind = kind.value_type

    def narrowed(value):
        if isinstance(value, list):
            return list(map(narrowed, value))
        return value if value is None else kind.to_pandas_dtype()(value)

    values = plain(column.to_pylist())
    return narrowed(values) if kind in (pa.float16(), pa.float32()) else values


@pytest.mark.slow
@seed(1)
@EXAMPLES
@given(generated.arrow_tables(), st.sampled_from(["returned", "kept", "made"]), CUTS, st.data())
def test_arrow_columns(table, route, cut, data):
    with own_folder():
        rows = len(table)
        table = table.append_column("n", pa.array(range(rows)))
        split = data.draw(st.integers(0, rows))
        Path("in").mkdir()
        try:
            pq.write_table(table[:split], "in/0.parquet", row_group_size=2)
            pq.write_table(table[split:], "in/1.parquet")
            table = pa.concat_tables([pq.read_table(f"in/{part}.parquet") for part in range(2)])
        except pa.ArrowException:
            reject()  # pyarrow itself cannot store it
        flags = {"input": "in", "format": "parquet"}
        if route == "returned":
            write("w.py", "def f(b): return b\n")
        elif route == "kept":
            write("w.py", "def f(b): return {'n': b['n']}\n")
            flags |= {"columns": "n", "keep_columns": f"1-{table.num_columns - 1}"}
        else:
            table = table.drop_columns("n")
            write("w.py", WORKER.format("None")), write("stored", pickle.dumps(table))
            flags = {"input": data.draw(st.sampled_from(["in.txt", "in.npy", "folder"]))}
            numbered_input(flags["input"], rows)
        columns = {name: values_of(table[name]) for name in table.column_names}
        may_refuse = cut.suffix in ("h5", "npy") and any(map(is_no_array, table.columns))
        if check(cut, columns, has_header=True, may_refuse=may_refuse, **flags):
            found = pq.read_schema("out.parquet") if cut.suffix == "parquet" else table.schema
            assert list(found) == list(table.schema)
            assert found.field(0).metadata == table.field(0).metadata


@pytest.mark.slow
@seed(2)
@EXAMPLES
@given(generated.json_documents(), st.sampled_from(["returned", "kept", "parsed"]), CUTS)
def test_json_documents(documents, route, cut):
    with own_folder():
        documents = [{"n": number, **document} for number, document in enumerate(documents)]
        write("in.jsonl", "".join(json.dumps(document) + "\n" for document in documents).encode())
        flags = {}
        if route == "returned":
            write("w.py", "def f(b): return b\n")
            flags = {"columns": "1-"}
        elif route == "kept":
            write("w.py", "def f(b): return {'n': b['n']}\n")
            flags = {"columns": "n", "keep_columns": "2-"}
        else:
            write("w.py", "import json\ndef f(b): return map(json.loads, b)\n")
        names = dict.fromkeys(name for document in documents for name in document)
        columns = {name: [document.get(name) for document in documents] for name in names}
        check(cut, columns, has_header=True, input="in.jsonl", **flags)


@pytest.mark.slow
@seed(3)
@EXAMPLES
@given(
    generated.returned_columns(),
    st.sampled_from(list(FORMS)),
    st.sampled_from([*TABLE_INPUTS, "in.txt", "in.npy", "folder"]),
    st.booleans(),
    CUTS,
)
def test_return_values(stored, form, input, keeps, cut):
    keeps = keeps and input in TABLE_INPUTS
    given = [plain(column) for column in stored.values()]
    rows = len(given[0])
    columns = dict(zip(stored, given, strict=True))
    if form == "dataclasses":
        columns = {f"f{number}": values for number, values in enumerate(given)}
    elif form == "tuples" and (keeps or len(given) > 1):
        columns = {f"output_{number}": values for number, values in enumerate(given)}
    elif form in ("tuples", "values"):
        columns = {"output": given[0]}
    if form == "values" and not is_lone_value(next(iter(stored.values()))):
        reject()
    if form == "a DataFrame":  # in which NaN is pandas' own word for a missing value
        columns = {name: list(map(none_if_nan, values)) for name, values in columns.items()}
    if keeps and (form, given[0]) == ("values", [None] * rows):
        columns = {}
    if keeps:
        columns = {"n": list(range(rows))} | columns
    if form == "lists to explode":
        if rows == 1:
            reject()
        repeated = [row for row in range(rows) for _ in range(row % 3)]
        columns = {name: [values[row] for row in repeated] for name, values in columns.items()}
    has_names = form not in ("a dict of columns", "a DataFrame", "tuples", "values")
    is_named = keeps or form not in ("tuples", "values")
    with own_folder():
        numbered_input(input, rows)
        write("w.py", WORKER.format(FORMS[form]).encode()), write("stored", pickle.dumps(stored))
        check(
            cut,
            columns,
            may_refuse=cut.suffix in ("h5", "npy") and any(map(has_empty_matrix, stored.values())),
            has_header=has_names or (is_named and input in TABLE_INPUTS),
            input=input,
            columns="n" if input in TABLE_INPUTS else None,
            keep_columns="n" if keeps else None,
            explode=form == "lists to explode",
        )


def has_empty_matrix(column):
    """Its rows are lists of lists, though there are none to show it."""
    return any(isinstance(row, np.ndarray) and row.ndim > 1 and not row.size for row in column)


def none_if_nan(value):
    return None if isinstance(value, float | np.floating) and np.isnan(value) else value


def is_lone_value(column):
    """A str is a line, a dict has columns, and unlike arrays could be a model's outputs."""
    arrays = [value for value in column if isinstance(value, np.ndarray)]
    return not any(isinstance(value, str | bytes | dict) for value in column) and (
        len({(value.dtype, value.ndim) for value in arrays}) <= 1
    )
