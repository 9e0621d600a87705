"""`trial` says whether sharding changes the answer, and leaves nothing behind."""

import gzip
import os
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.helpers import JOB, call, cli, needs, python, write

import gpushard
from gpushard.commands.trial import compressed_start, rows, subsets

BOX = "__import__('scipy.ndimage').ndimage.uniform_filter(b, 9)"


@pytest.fixture(autouse=True)
def numbers():
    write("in.txt", "".join(f"{n * 7 % 1000}\n" for n in range(300)))


def tried(flags, *words, status=0):
    before = set(Path().rglob("*"))
    done = call(f"trial {flags}", *words, status=status)
    assert set(Path().rglob("*")) == before
    return done.stdout + done.stderr


def volume():
    z, y, x = np.ogrid[-1:1:48j, -1:1:48j, -1:1:48j]
    noise = np.random.default_rng(0).random((48, 48, 48))
    np.save("in.npy", (np.exp(-4 * (z * z + y * y + x * x)) + 0.1 * noise).astype("f4"))


def test_a_command_that_is_safe_gets_a_forecast():
    said = tried("-i in.txt -o out.txt.gz -- awk", "{print $1 * 2}")
    for line in ("The results agree", "Start-up", "records/s", "Whole job", "for the output"):
        assert line in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expect", "script", "cause"),
    [
        ("rows", "awk '{print NR}'", "as a counter"),
        ("rows", """awk '{printf "%.1f\\n", 1.7e9 + NR}'""", "as a counter"),
        ("rows", "awk '{print $1 - last; last = $1}'", "belong together"),
        ("any", "paste - -", "belong together"),
        ("any", "echo name; cat", "--output-header 1"),
        ("any", "tail -n +2", "split with --header"),
        ("rows", "sort -n", "sorts"),
        (
            "rows",
            "awk '{x[NR] = $1; s += $1} END {for (i = 1; i <= NR; i++) print x[i] / s}'",
            "normalises",
        ),
        ("rows", "awk '1; END {exit NR % 2}'", "fails on a part"),
        ("rows", "awk -v noise=x$$ '{print noise, NR}'", "as a counter"),
    ],
)
def test_a_command_that_is_not_safe_gets_its_likely_cause(expect, script, cause):
    said = tried(f"-i in.txt --expect {expect} -- sh -c", script, status=1)
    assert "Sharding changes the results" in said and cause in said


@pytest.mark.parametrize(
    "returned",
    [
        "np.array(b, float) + np.random.default_rng().normal(0, 0.1, len(b))",
        "np.array(b, 'f4') * np.float32(1 + 1e-7 * (len(b) % 3))",
    ],
    ids=["noise", "rounding"],
)
def test_what_two_identical_runs_or_rounding_could_explain_passes(returned):
    assert "agree" in tried("-i in.txt", *python(returned))


def test_an_order_that_differs_between_identical_runs_passes():
    assert "agree" in tried("-i in.txt -- shuf")


def test_a_worker_that_counts_across_batches_is_caught():
    write("w.py", "import itertools\nn = itertools.count()\nf = lambda b: [next(n) for _ in b]\n")
    assert "line 1:" in tried("-i in.txt --python w.py:f", status=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("halo", "returned", "status", "message"),
    [
        (4, BOX, 0, "agree"),
        (1, BOX, 1, "Try --halo 4"),
        (4, "b / b.max()", 1, "normalises each tile"),
        (4, f"{BOX} if len(b) < 25 else 1 / 0", 0, "16 x 16 x 16 voxels"),
    ],
)
def test_tiles(halo, returned, status, message):
    volume()
    flags = f"-i in.npy -o out.tif --tile 16 --halo {halo}"
    assert message in tried(flags, *python(returned), status=status)


def test_labels_are_compared_whatever_their_numbers():
    array = np.zeros((32, 32), "u1")
    array[2:5, 2:30] = array[8:30, 20:23] = array[20:24, 3:6] = 1
    np.save("in.npy", array)
    worker = python("__import__('scipy.ndimage').ndimage.label(b[::-1])[0][::-1]")
    assert "agree" in tried("-i in.npy -o out.npy --tile 16 --halo 3 --labels", *worker)
    tried("-i in.npy --tile 16 --halo 3", *worker, status=1)


@pytest.mark.slow
def test_groups_stay_whole_in_the_sample():
    write("in.tsv", "read\tx\n" + "".join(f"r{n // 30}\t{n}\n" for n in range(300)))
    script = "NR == 1 {print; next} {print ++seen[$1]}"
    tried("-i in.tsv -- awk", script, status=1)
    tried("-i in.tsv --group-by read -- awk", script)


@pytest.mark.slow
@needs("samtools")
def test_other_kinds_of_input():
    pd.DataFrame({"x": range(50)}).to_parquet("in.parquet"), np.save("in.npy", np.arange(50.0))
    tried("-i in.parquet", *python("b['x'] * 2")), tried("-i in.npy -- cp {input} {output}")
    tried("-i in.npy", *python("b - b.mean()"), status=1)
    for n in range(30):
        write(f"files/{n}.txt", f"{n}\n")
    tried("-i files -- sh -c", 'cp "$1"/* "$2"', "sh", "{input}", "{output_dir}")
    tried("-i files -- cat -n", status=1)
    records = "".join(f"r{n // 2}\t0\tc\t{n + 1}\t9\t1M\t*\t0\t0\tA\tI\n" for n in range(60))
    write("in.sam", f"@SQ\tSN:c\tLN:99\n{records}")
    subprocess.run(["samtools", "view", "-b", "-o", "in.bam", "in.sam"], check=True)
    assert "60 records" in tried("-i in.bam -o out.bam -- samtools view -b -o {output} {input}")


@pytest.mark.slow
def test_a_job_that_exists_is_used_and_not_changed():
    cli("run -i in.txt -o out.txt -- cat")
    before = {path: path.stat().st_mtime_ns for path in JOB.rglob("*")}
    assert "agree" in tried("--restart --clean -o out.txt")
    assert gpushard.trial(python=lambda batch: batch)["result_bytes"] == os.path.getsize("in.txt")
    with pytest.raises(gpushard.Error, match="Sharding changes"):
        gpushard.trial(["cat", "-n"])
    assert {path: path.stat().st_mtime_ns for path in JOB.rglob("*")} == before


@pytest.mark.slow
def test_only_the_start_of_a_large_compressed_input_is_read(monkeypatch):
    monkeypatch.setattr(compressed_start, "_START_BYTES", 1 << 23)
    monkeypatch.setattr(subsets, "_MAX_RECORDS", 2000)
    rng = np.random.default_rng(0)
    text = "".join(f"@r{n}\n{rng.bytes(100).hex()}\n+\n{'I' * 200}\n" for n in range(60_000))
    write("in.fq.gz", gzip.compress(text.encode(), 1)[:-100])  # its end is never reached
    found = gpushard.trial(["cat"], input="in.fq.gz")
    assert found["result_bytes"] == pytest.approx(len(text), rel=0.3)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("-i - -- cat", 2, "consume the data in the pipe"),
        ("-i in.txt -- sh -c", 1, "| broken"),
        ("-i in.txt -o out.h5 -- cat", 2, "needs arrays"),
        ("-- cat", 2, "There is no job"),
        ("-i one.txt -- cat", 2, "nothing to cut"),
    ],
)
def test_what_would_stop_the_job_stops_the_trial(flags, status, message):
    write("one.txt", "1\n")
    script = ["echo broken >&2; exit 3"] * flags.endswith("-c")
    said = tried(flags, *script, status=status)
    assert message in said and ".gpushard-tmp" not in said


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (b"a 0.1234", b"a 0.1235", True),
        (b"a 0.12", b"a 0.13", False),
        (b"1000000001", b"1000000002", False),
        (b"1.0000001e-30", b"1e-30", True),
        (b"1e-30", b"2e-30", False),
        (b"nan", b"0.5", False),
        (b"a,b", b"a;b", False),
    ],
)
def test_only_rounding_is_forgiven(one, other, same):
    found = rows.describe_difference([one, b""], [other, b""], lambda: [one, b""], [1, 1], 1e-5)
    assert (found is None) == same


ROUNDED = """
import numpy as np
def f(b):
    values = np.array([1 + len(line) * 7 % 100 / 128 for line in b], "f4")
    values += max(map(len, b)) % 4 // 2 / 128  # One step of bfloat16, which the batch decides.
    return {"value": values * np.float32(FACTOR)}
"""


@pytest.mark.slow
def test_low_precision_rounding_is_recognised_or_else_suggested():
    write("in.txt", "".join("a" * length + "\n" for length in range(1, 41)))
    trial = "trial -i in.txt --format lines --python w.py:f"
    write("w.py", ROUNDED.replace("FACTOR", "1"))
    assert "all bfloat16 numbers" in cli(trial)
    assert "Sharding changes" in cli(f"{trial} --tolerance 1e-5", status=1)
    write("w.py", ROUNDED.replace("FACTOR", "0.3"))  # As if normalised in float32 afterwards.
    assert "use --tolerance 0.005" in cli(trial, status=1)
    cli(f"{trial} --tolerance 0.005")
    write("w.py", ROUNDED.replace("FACTOR", "128"))  # Counts fit bfloat16 too.
    assert "Sharding changes" in cli(trial, status=1)
    assert "--tolerance takes" in cli(f"{trial} --tolerance nan", status=2)
