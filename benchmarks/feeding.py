"""How fast a GPU could be fed: features to calls with the network stubbed out, and extraction.

The features go through a real run, whose rate is taken between its first and its last receipt. On
several cores the run has one preparer for each core, as it has by default on a GPU.
"""

import os
import shutil
import sys
import time
from functools import partial
from statistics import median

import nanopore
from common import (
    deepsignal_peer,
    gpushard as run_gpushard,
    measure,
    report,
    seeded_model,
    workspace,
)

import gpushard
from gpushard.job import plan
from gpushard.job.paths import Job
from gpushard.job.worker_spec import WorkerSpec
from gpushard.models.deepsignal import settings
from gpushard.models.deepsignal.read_feed import ReadFeed
from gpushard.models.deepsignal.rows import Shape
from gpushard.splitter.dispatch import open_source

CORES = sorted(os.sched_getaffinity(0))
SHAPE, BATCH, COPIES, SHARDS = Shape(17, 360), 1024, 200, 10
STUB = """
import sys
if "gpushard.runner.workers.main" in sys.orig_argv:
    import numpy
    from gpushard.models.deepsignal import caller
    values = numpy.random.default_rng(0).random((1024, 2), "f4")
    caller.CompiledNetwork = lambda *_: lambda bases, *_: lambda: values[: len(bases)]
"""


def source(path):
    gpushard.split(path, job=f"{path}.job", shards=1)
    job = Job.at(f"{path}.job")
    return open_source(job, plan.load(job))


def rate(function):
    os.sched_setaffinity(0, CORES[:1])
    rates = []
    for _ in range(3):
        began = time.perf_counter()
        rates.append(function() / (time.perf_counter() - began))
    return median(rates)


def stubbed_rate(folder, row_count, cores):
    os.sched_setaffinity(0, CORES[:cores])
    flags = f"-i features.tsv --model model.npz --cpu 1 --shards {SHARDS} --batch-size {BATCH}"
    if cores > 1:
        flags += f" --prepare-workers {cores}"
    run_gpushard("run", *flags.split(), cwd=folder, env={"PYTHONPATH": str(folder / "stub")})
    times = [path.stat().st_mtime for path in folder.glob("gpushard-job/results/1/*.json")]
    shutil.rmtree(folder / "gpushard-job")
    return row_count * (SHARDS - 1) / SHARDS / (max(times) - min(times))


def extracted_sites(reads):
    feed = ReadFeed(reads, settings.build_settings(WorkerSpec("."), SHAPE))
    return sum(batch.count for batch in feed.batches(0, BATCH, partial(map, feed.preparer), []))


def with_float(path):
    """It only parses."""
    rows = 0
    for line in path.open():
        rows += bool([[float(x) for x in cell.split(",")] for cell in line.split("\t")[7:11]])
    return rows


def parsing(folder):
    features = nanopore.features()
    (folder / "features.tsv").write_bytes(features * COPIES)
    (folder / "some.tsv").write_bytes(features * 20)
    (folder / "stub").mkdir()
    (folder / "stub/sitecustomize.py").write_text(STUB)
    seeded_model(folder / "model.npz")
    plain = rate(lambda: with_float(folder / "some.tsv"))
    measured = partial(stubbed_rate, folder, features.count(b"\n") * COPIES)
    one, two = map(median, zip(*((measured(1), measured(2)) for _ in range(5)), strict=True))
    print(f"rows/s: float() {plain:,.0f}; ours {one:,.0f} on one core, {two:,.0f} on two")
    report("one core, times float()", one / plain, least=8.6)
    report("two cores over one", two / one, least=1.7)


def extraction(folder):
    peer = deepsignal_peer()
    nanopore.reads(folder / "few")
    for copy in range(31):
        shutil.copytree(folder / "few", folder / "many" / str(copy))
    ours = rate(partial(extracted_sites, source(folder / "many")))
    seconds, rows = [], []
    for name in ("few", "many"):  # the difference leaves out its start-up
        words = [peer / "deepsignal", "extract", "-i", name, "-o", f"{name}.tsv"]
        seconds.append(measure(*words, cwd=folder).seconds)
        rows.append((folder / f"{name}.tsv").read_bytes().count(b"\n"))
    theirs = (rows[1] - rows[0]) / (seconds[1] - seconds[0])
    print(f"rows/s from fast5 on one core: ours {ours:,.0f}, deepsignal extract {theirs:,.0f}")
    report("times deepsignal extract", ours / theirs, least=15)


if __name__ == "__main__":
    with workspace() as folder:
        parsing(folder)
        if sys.argv[1:] != ["parsing"]:
            extraction(folder)
