"""The BGZF that compressed outputs are written in."""

import gzip
import random
import shutil
import subprocess

import pytest
from support.helpers import cli, write

from gpushard.formats import bgzf


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("tabix"), reason="tabix is not installed")
def test_tabix_can_index_the_output():
    write("in.bed", "".join(f"chr1\t{n}\t{n + 1}\n" for n in range(50_000)))
    cli("run -i in.bed -o out.bed.gz -- cat")
    subprocess.run(["tabix", "-p", "bed", "out.bed.gz"], check=True)
    found = subprocess.check_output(["tabix", "out.bed.gz", "chr1:40001-40001"])
    assert found == b"chr1\t40000\t40001\n"


def test_bgzip_holds_data_that_do_not_compress():
    data = random.Random(0).randbytes(300_000)
    assert gzip.decompress(b"".join(bgzf.compressed([data]))) == data
