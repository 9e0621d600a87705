"""Parsing deepsignal's feature rows."""

import random

import pytest
from support.deepsignal import FEATURES
from support.helpers import lines

import gpushard
from gpushard.models.deepsignal import rows

SHAPE = rows.Shape(13, 100)


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        (6, "ACGT", "has 4 bases"),
        (6, "ACGTACGTACGTX", "letters outside"),
        (7, "1,2", r"column 8 \(means\) has 2 values"),
        (9, "1," * 12 + "x", "holds 'x'"),
        (10, "0," * 99 + "nan", "holds 'nan'"),
        (11, "1\textra", "has 13"),
    ],
)
def test_a_malformed_row_is_located(column, cell, message):
    table = [line.split("\t") for line in lines(FEATURES)]
    table[5][column] = cell
    data = ["\t".join(row).encode() for row in table]
    with pytest.raises(gpushard.Error, match=f"^row 5: .*{message}"):
        rows.parse(data, SHAPE, "row {}".format, allow_nan=False)


@pytest.mark.parametrize("cell", ['a,"b', '"a,""b"'])
def test_a_quote_within_a_name_is_kept(cell):
    cells = lines(FEATURES)[0].split("\t")
    cells[4] = cell
    parsed = rows.parse(["\t".join(cells).encode()], SHAPE, str, allow_nan=False)
    assert parsed["site"][0].split(b"\t")[4] == b'a,"b'


@pytest.mark.parametrize("seed", range(4))
def test_the_quick_parser_never_disagrees_with_the_careful_one(seed):
    pytest.importorskip("simdjson")
    rng = random.Random(seed)
    clean = FEATURES.read_bytes().splitlines()[:3]
    assert rows._parse_regular(clean, SHAPE)
    odd = [*(bytes([byte]) for byte in b',\t []"-+.eE01\r\xff'), b"", b"1e300", b"1e39", b"null"]
    odd += [b",1e300,", b"true", b"[1]", b"9" * 30, b"],["]
    for _ in range(300):
        data = [bytearray(row) for row in clean]
        for _ in range(rng.choice([1, 1, 2])):
            row = rng.choice(data)
            marks = [place for place, byte in enumerate(row) if byte in b",\t"]
            place = rng.choice([*marks, len(row)]) + rng.choice([-1, 0, 1])
            row[place : place + rng.choice([0, 1, 9])] = rng.choice(odd)
        data = list(map(bytes, data))
        if quick := rows._parse_regular(data, SHAPE):
            careful = rows._parse_any(data, SHAPE, str, allow_nan=False)
            assert {name: array.tolist() for name, array in quick.items()} == {
                name: array.tolist() for name, array in careful.items()
            }


def test_a_value_that_moves_to_the_next_list_is_noticed():
    cells = lines(FEATURES)[0].split("\t")
    cells[7], _, moved = cells[7].rpartition(",")
    cells[8] = f"{moved},{cells[8]}"
    with pytest.raises(gpushard.Error, match="has 12 values"):
        rows.parse(["\t".join(cells).encode()], SHAPE, str, allow_nan=False)
