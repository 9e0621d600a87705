"""A Python worker gets the header of the BAM file that its batch is from."""

import sys

import pysam
import pytest
from support.helpers import cli, lines, write

WORKERS = """
def function(batch, bam_header, tag="@RG"):
    (found,) = [line for line in bam_header.splitlines(True) if line.startswith(tag)]
    return [f"{record[:2]} {found.split(':')[1].removesuffix(chr(10))}" for record in batch]
class Class:
    def __init__(self, tag): pass
    def __call__(self, batch, *, bam_header): return function(batch, bam_header)
def same(record): return record
"""


@pytest.fixture(autouse=True)
def two_files():
    write("w.py", WORKERS)
    for name in "ab":
        header = pysam.AlignmentHeader.from_dict({"HD": {"VN": "1.6"}, "RG": [{"ID": name}]})
        with pysam.AlignmentFile(f"{name}.bam", "wb", header=header) as file:
            for number in range(5):
                line = f"{name}{number}\t4\t*\t0\t0\t*\t*\t0\t0\tA\tI"
                file.write(pysam.AlignedSegment.fromstring(line, header))


@pytest.mark.parametrize(
    "flags",
    [
        "w.py:function",
        "w.py:Class --param tag=@RG",
        "w.py:function --param tag=@RG --prepare w.py:same --batch-budget 99",
        f"w.py:function --interpreter {sys.executable}",
    ],
    ids=["function", "class", "prepared", "interpreter"],
)
def test_each_batch_comes_with_its_own_files_header(flags):
    size = "" if "budget" in flags else "--batch-size 2"
    cli(f"run -i a.bam -i b.bam -o out.txt {size} --python {flags}")
    assert lines("out.txt") == [f"{name}{number} {name}" for name in "ab" for number in range(5)]


def test_it_is_refused_where_there_is_no_header_to_give():
    write("in.txt", "a\n")
    assert "not a BAM file" in cli("run -i in.txt --python w.py:function", status=2)
    flags = "--job other --python w.py:same --prepare w.py:function"
    assert "Only the --python worker" in cli(f"run -i a.bam {flags}", status=2)
