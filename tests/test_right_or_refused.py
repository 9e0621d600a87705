"""However a table begins, it gives the unsharded result, or a refusal that names the doubt."""

import csv
import gzip
import io
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import needs, python, write
from support.tables import table_of

import gpushard

FIRST_ROWS = [
    ("#ff0000", "7"),
    (">r0", "7"),
    ("@r0", "7"),
    ("r0", ">100"),
    ("r0", "ND"),
    ("PAR1", "7"),
    ("id", "7"),
]
WORDS = ["r{}", "a b {}", "x,{}", 'say "{}"', "é{}", "#{}", "00{}"]
OUTPUTS = ["tsv", "csv", "jsonl", "parquet", "tsv.gz", "csv.zst"]
#: The only reasons for a refusal: the first row leaves the input's layout in doubt.
DOUBTS = ("Use --header or --no-header", "use --format lines", "holds sequences", "FASTQ", "FASTA")
PARSE = "__import__('csv').reader(b, delimiter={delimiter!r})"
#: Each gives a name and a number back, as (flags, what it returns, whether text has a header).
PYTHON = {
    "tuples": ({}, f"[tuple(row) for row in {PARSE}]", False),
    "dicts": ({}, f"[dict(id=row[0], v=row[1]) for row in {PARSE}]", True),
    "arrays": ({}, f"dict(zip('ab', map(np.array, zip(*{PARSE}))))", False),
    "columns": ({"columns": "1:text,2:text"}, "b", None),
    "kept": ({"columns": "2:text", "keep_columns": "1:text"}, "[*b.values()][0]", None),
}


def generated(rng):
    """Writes an input. Returns its name, its rows, its delimiter and whether it has a header."""
    rows = [(rng.choice(WORDS).format(n), str(n)) for n in range(rng.choice([1, 2, 9, 40]))]
    rows[0] = rng.choice([rows[0], rng.choice(FIRST_ROWS)])
    form, header = rng.choice(["tsv", "csv", "csv", "jsonl", "parquet"]), rng.random() < 0.5
    objects = [{"id": name, "v": value} for name, value in rows]
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(objects), "in.parquet", rng.choice([1, 4, 99]))
        return "in.parquet", rows, None, True
    text, delimiter = io.StringIO(), {"tsv": "\t", "csv": ","}.get(form)
    if delimiter:
        writer = csv.writer(text, delimiter=delimiter, lineterminator=rng.choice(["\n", "\r\n"]))
        writer.writerows([("id", "v")] * header + rows)
    else:
        text.writelines(json.dumps(one) + "\n" for one in objects)
    data = (rng.choice(["", "\ufeff"]) + text.getvalue()).encode()
    name = f"in.{form}" + rng.choice(["", ".gz"])
    write(name, gzip.compress(data) if name.endswith(".gz") else data)
    return name, rows, delimiter, header or not delimiter


def trial(seed):
    """True if it gave the right output, and False if it refused."""
    rng = random.Random(seed)
    name, rows, delimiter, has_header = generated(rng)
    flags = {"expect": rng.choice([None, "nonempty", "any"]), "shards": rng.choice([1, 3, 7])}
    # A header is always declared. Its absence is often left to the guess.
    flags["header"] = delimiter and (has_header or rng.choice([None, None, False]))
    kind = rng.choice(["command", *PYTHON] if delimiter else ["command", "columns", "kept"])
    if kind == "command":
        form, named = name.split(".")[1], has_header
        output = form if form == "parquet" else rng.choice([form, f"{form}.gz"])
        flags["command"] = rng.choice([["cat"], ["cp", "{input}", "{output}"]])
    else:
        own, expression, named = PYTHON[kind]
        output, named = rng.choice(OUTPUTS), has_header if named is None else named
        flags |= own | {"batch_size": rng.choice([1, 5, None])}
        flags["python"] = python(expression.format(delimiter=delimiter))[1]
    try:
        gpushard.run(input=name, output=f"out.{output}", retries=0, **flags)
    except gpushard.Error as error:
        assert rows[0] in FIRST_ROWS or rows[0][0].startswith("#") or len(rows) == 1, error
        assert any(doubt in str(error) for doubt in DOUBTS), error
        assert not Path(f"out.{output}").exists()
        return False
    found = table_of(f"out.{output}")
    assert found[named and "sv" in output :] == list(map(list, rows)), (seed, name, kind, flags)
    return True


@pytest.mark.slow
@needs("zstd")
@pytest.mark.parametrize("block", range(4))
def test_the_output_is_right_or_there_is_none(block, monkeypatch, tmp_path):
    right = 0
    for seed in range(60 * block, 60 * (block + 1)):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        right += trial(seed)
    assert right >= 55  # or refusing everything would pass
