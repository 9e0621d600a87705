"""What was private stays private."""

import gzip
import os
import stat

import pytest
from support.helpers import JOB, cli, rows, write


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.slow
@pytest.mark.parametrize(("output", "wanted"), [("out", 0o600), ("out", 0o664), ("out/", 0o700)])
def test_a_replaced_output_keeps_its_permissions(output, wanted):
    for count in (4, 5):
        rows(count)
        cli(f"run -i in.txt -o {output} --rerun-changed -- cat")
        if count == 4:
            os.chmod("out", wanted)
    assert mode("out") == wanted


@pytest.mark.parametrize(
    ("given", "folder", "copy"),
    [(0o600, 0o700, 0o600), (0o640, 0o750, 0o640), (0o644, 0o755, 0o644)],
)
def test_the_job_is_no_more_open_than_its_input(given, folder, copy):
    write("in.gz", gzip.compress(b"secret\n")).chmod(given)
    cli("split in.gz")
    assert mode(JOB) == folder and {mode(path) for path in JOB.glob("prepared/*/*")} == {copy}


@pytest.mark.parametrize(
    ("closed", "given", "named"),
    [("d/sub/a", 0o600, "d"), ("d/sub", 0o700, "d"), ("d", 0o700, "d/sub/a")],
)
def test_a_closed_folder_or_file_on_the_way_closes_the_job(closed, given, named):
    write("d/sub/a", "secret\n")
    os.chmod(closed, given)
    cli(f"split {named}")
    assert mode(JOB) == 0o700
