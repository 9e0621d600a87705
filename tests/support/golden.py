"""Each kind of return value, and a description of what each output format holds for it.

`python -m support.golden FILE` writes the descriptions that the installed gpushard gives.
"""

import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import gpushard

OUTPUTS = ("tsv", "csv", "jsonl", "parquet", "h5", "npy")
#: In an expression, `b` is the batch, and `N` has each record's number, from 0 to 5.
WORKER = """
import collections, datetime, decimal, enum, pathlib
import numpy as np, pandas as pd, pyarrow as pa
Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED BLUE")
def f(b):
    N = [int(n) for n in b["n"]] if isinstance(b, dict) else [int(line[0]) for line in b]
    A = np.array(N)
    return {}
"""
FOR_EACH_RECORD = {
    "lines": "[f'{n}\\t\"x\",é' for n in N]",
    "lines with their ends": "[f'{n}\\n' for n in N]",
    "lines as bytes": "[b'%d' % n for n in N]",
    "lines and None": "[None if n < 4 else str(n) for n in N]",
    "only None": "[None for n in N]",
    "a generator": "(n * 2 for n in N)",
    "a tuple of numbers": "tuple(N)",
    "booleans": "[n > 2 for n in N]",
    "floats": "[10.0 ** (5 * n - 9) for n in N]",
    "integers among floats": "[n if n % 2 or n > 2 else n / 4 for n in N]",
    "float32 scalars": "[np.float32(n) / 10 for n in N]",
    "numbers and None": "[n or None for n in N]",
    "paths": "[pathlib.Path('a,b') / str(n) for n in N]",
    "enums": "[(n, Colour.RED) for n in N]",
    "tuples": "[(n, 'a,\\t\"', n / 3, n > 1, None) for n in N]",
    "named tuples": "[Pair(n, '\"q') for n in N]",
    "tuples and None": "[(n, 'x') if n > 3 else None for n in N]",
    "tuples of one": "[('two\\nlines' * n,) for n in N]",
    "tuples with a vector": "[(n, np.float32([n, 0.1])) for n in N]",
    "tuples with a ragged list": "[(n, [0.5] * n, 'end') for n in N]",
    "tuples with a matrix": "[(n, np.eye(2, dtype=int)) for n in N]",
    "tuples of several lengths": "[tuple(range(1 + n // 2)) for n in N]",
    "tuples with times": (
        "[(datetime.datetime(2020, 1, 2, n), decimal.Decimal(n) / 4, datetime.date(2020, 1, 1)) "
        "for n in N]"
    ),
    "lines among tuples": "[('r', n) if n % 4 else 'failed\\t-' for n in N]",
    "lists": "[[n, n + 1] for n in N]",
    "lists as rows": "[['r', n / 2, [1, 2]] for n in N]",
    "ragged lists": "[[2**62] * n for n in N]",
    "vectors": "[np.float32([n, 0.1]) for n in N]",
    "dicts": "[{'a': n, 'b': f'x,{n}', 'c': n / 2 if n % 2 else n} for n in N]",
    "dicts that lack keys": "[{'a': n, 'b': 1.5} if n > 3 else {'a': n} for n in N]",
    "dicts and None": "[{'a': n} if n > 3 else None for n in N]",
    "dicts with lists": "[{'v': np.float32([n, 0.1]), 'w': ['x'] * n} for n in N]",
    "nested dicts": "[{'p': {'x': n, 'y': [n / 2]}, 'q': [{'k': 'é'}] * n} for n in N]",
    "dicts with times": (
        "[{'t': datetime.datetime(2020, 1, 2, n), 'd': decimal.Decimal(n) / 4, "
        "'s': datetime.timedelta(n)} for n in N]"
    ),
}
FOR_THE_BATCH = {
    "integers": "A.astype('u1')",
    "float32": "np.float32(A) / 10",
    "float16": "np.float16(A) / 10",
    "extreme floats": "np.float32(10.0 ** (4 * A - 8))",
    "an array of booleans": "A > 2",
    "a matrix": "np.stack([A / 3, A], 1)",
    "three axes": "A[:, None, None] * np.ones((2, 2), 'i2')",
    "complex numbers": "A * 1j + 0.5",
    "an array of text": "np.array(['é,' * n for n in N])",
    "an array of bytes": "np.array([b'x' * (n + 1) for n in N])",
    "a structured array": "np.array([(n, n / 2) for n in N], [('i', 'i4'), ('f', 'f4')])",
    "a masked array": "np.ma.masked_equal(A, 1)",
    "an array of times": "A.astype('datetime64[s]')",
    "a dict of arrays": "{'x': A, 'p': np.full((len(N), 2), 0.1, 'f4')}",
    "a dict of lists": "{'x': N, 's': ['a\"' * n for n in N], 'v': [[n, 0.5] for n in N]}",
    "a dict of ragged lists": "{'r': [[1] * (n // 3 + 1) for n in N], 'o': [n or None for n in N]}",
    "a dict of lists of vectors": "{'v': [np.float32([n, 0.1]) for n in N]}",
    "a DataFrame": "pd.DataFrame({'x': N, 's': [f's{n}' for n in N], 'f': A / 2})",
    "a Series": "pd.Series(A / 2)",
    "an Arrow table": "pa.table({'x': pa.array(N, pa.int16()), 'l': [[n] * n for n in N]})",
}
#: Each input's file, and its flags.
INPUTS = {
    "lines": ("in.txt", {}),
    "csv": ("in.csv", {"columns": "n", "keep_columns": "id,price"}),
    "parquet": ("in.parquet", {}),
}
CASES = {
    f"{name}, from {input}": (input, expression)
    for name, expression in (FOR_EACH_RECORD | FOR_THE_BATCH).items()
    for input in INPUTS
}
CASES["the record and a number, from lines"] = ("lines", "[(line, 0.5) for line in b]")


def compute(case):
    """Run a case's job in the current folder, in two shards of two batches."""
    input, expression = CASES[case]
    Path("in.txt").write_text("".join(f'{n}\t"r {n}"\n' for n in range(6)))
    Path("in.csv").write_text("n,id,price\n" + "".join(f"{n},{n + 7},{n}.50\n" for n in range(6)))
    pq.write_table(pa.table({"n": range(6)}), "in.parquet")
    Path("w.py").write_text(WORKER.format(expression))
    name, flags = INPUTS[input]
    gpushard.run(
        input=name, python="w.py:f", cpu=1, shard_records=3, batch_size=2, retries=0, **flags
    )


def described(suffix):
    """Merge, and give the text, or the types and values. None stands for a refusal."""
    name = f"out.{suffix}"
    try:
        gpushard.merge(name)
    except gpushard.Error:
        return None
    if suffix == "parquet":
        table = pq.read_table(name)
        return [f"{f.name}: {f.type} {table[f.name].to_pylist()}" for f in table.schema]
    if suffix == "h5":
        with h5py.File(name) as file:
            return [f"{key}: {_array(dataset[:])}" for key, dataset in file.items()]
    if suffix == "npy":
        return _array(np.load(name))
    return Path(name).read_bytes().decode()


def _array(array):
    return f"{array.dtype} {array.tolist()}"


def main(path):
    found = {}
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            try:
                compute(case)
            except gpushard.Error:
                found[case] = dict.fromkeys(OUTPUTS)
            else:
                found[case] = {suffix: described(suffix) for suffix in OUTPUTS}
    Path(path).write_text(json.dumps(found, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
