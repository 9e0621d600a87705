"""Parsing deepsignal's feature rows."""

import pytest
from support.deepsignal import FEATURES
from support.helpers import lines

import gpushard
from gpushard.models.deepsignal import rows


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
        rows.parse(data, rows.Shape(13, 100), "row {}".format, allow_nan=False)


@pytest.mark.parametrize("cell", ['a,"b', '"a,""b"'])
def test_a_quote_within_a_name_is_kept(cell):
    cells = lines(FEATURES)[0].split("\t")
    cells[4] = cell
    parsed = rows.parse(["\t".join(cells).encode()], rows.Shape(13, 100), str, allow_nan=False)
    assert parsed["site"][0].split(b"\t")[4] == b'a,"b'
