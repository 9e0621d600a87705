"""How fast a GPU could be fed: features to calls with the network stubbed out, and extraction."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

import nanopore
import numpy as np
from common import deepsignal_peer, measure, report, workspace

import gpushard
from gpushard.job import plan
from gpushard.job.paths import Job
from gpushard.job.worker_spec import WorkerSpec
from gpushard.models.deepsignal import settings
from gpushard.models.deepsignal.caller import Caller
from gpushard.models.deepsignal.feature_feed import FeatureFeed
from gpushard.models.deepsignal.read_feed import ReadFeed
from gpushard.models.deepsignal.rows import Shape
from gpushard.runner.workers.feeding import pipeline
from gpushard.runner.workers.results.writer import ResultWriter
from gpushard.splitter.dispatch import open_source

CORES = sorted(os.sched_getaffinity(0))
SHAPE, BATCH, COPIES = Shape(17, 360), 1024, 60
PROBABILITIES = np.random.default_rng(0).random((BATCH, 2), "f4")


def source(path):
    gpushard.split(path, job=f"{path}.job", shards=1)
    job = Job.at(f"{path}.job")
    return open_source(job, plan.load(job))


def rate(function, cores):
    os.sched_setaffinity(0, CORES[:cores])
    os.environ["OMP_NUM_THREADS"] = str(cores)
    rates = []
    for _ in range(3):
        began = time.perf_counter()
        rates.append(function() / (time.perf_counter() - began))
    return median(rates)


def stubbed(features, output):
    """The worker's three overlapping steps."""
    caller = Caller(
        lambda bases, *_: lambda: PROBABILITIES[: len(bases)],
        FeatureFeed(features, SHAPE, allow_nan=False),
        allow_nan=False,
    )
    rows = 0
    output.unlink(missing_ok=True)
    with (
        closing(ResultWriter(output)) as results,
        ThreadPoolExecutor(1) as reader,
        ThreadPoolExecutor(1) as writer,
    ):
        with pipeline.background_calls(writer) as later:
            for batch in pipeline.prefetch(caller.batches(0, BATCH), reader):
                later(
                    lambda *both: results.write(caller.finish(*both)),
                    batch,
                    caller.compute(batch, BATCH),
                )
                rows += batch.count
        return rows


def with_float(path):
    """It only parses."""
    rows = 0
    for line in path.open():
        rows += bool([[float(x) for x in cell.split(",")] for cell in line.split("\t")[7:11]])
    return rows


def main(folder):
    peer = deepsignal_peer()
    table = folder / "features.tsv"
    table.write_bytes(nanopore.features() * COPIES)
    features = source(table)
    plain = rate(lambda: with_float(table), 1)
    fed = [rate(lambda: stubbed(features, folder / "calls"), n) for n in (1, len(CORES))]
    print(f"rows/s: float() {plain:,.0f}; ours {fed[0]:,.0f} on one core, {fed[1]:,.0f} on all")
    report("one core, times float()", fed[0] / plain, least=4)
    report("all cores over one", fed[1] / fed[0], least=1)

    nanopore.reads(folder / "few")
    for copy in range(31):
        shutil.copytree(folder / "few", folder / "many" / str(copy))
    chosen, reads = settings.build_settings(WorkerSpec("."), SHAPE), source(folder / "many")
    ours = rate(
        lambda: sum(b.count for b in ReadFeed(chosen).for_source(reads).batches(0, BATCH, [])), 1
    )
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
        main(folder)
