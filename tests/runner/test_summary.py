"""The advice at the end of a run."""

import pytest

from gpushard.runner.messages import GpuLoad
from gpushard.runner.progress import summary


@pytest.mark.parametrize(
    ("share", "flag"),
    [("starting", "--shards"), ("waiting", "--workers-per-gpu"), ("other", "--shard-size")],
)
def test_a_dominant_share_suggests_a_flag(share, flag):
    usage = summary.Usage({0}, computing_seconds=10, **{f"{share}_seconds": 90})
    assert flag in summary.describe_devices({"GPU 0": usage}, stays_loaded=False)


@pytest.mark.parametrize(
    ("busy", "used", "advice"),
    [
        (0.95, 2, "only more GPUs"),
        (0.3, 2, "a higher --workers-per-gpu or --batch-size"),
        (0.3, 12, "no memory for twice"),
        (0, 0, "may be computing on the CPU"),
    ],
)
def test_nvmls_samples_decide_the_advice(busy, used, advice):
    usage = summary.Usage({0}, shards=1, busy_seconds=90, computing_seconds=90)
    for _ in range(20):
        usage.sample(GpuLoad(busy, used, 16))
    assert advice in summary.describe_devices({"GPU 0": usage}, stays_loaded=True)


def test_waiting_for_preparers_is_shown_apart_and_gets_its_own_advice():
    usage = summary.Usage({0}, preparing_seconds=30, computing_seconds=70)
    header, row, advice = summary.describe_devices({"GPU 0": usage}, stays_loaded=True).split("\n")
    assert header.split()[-3:] == ["preparing", "waiting", "computing"]
    assert row.split()[-3:] == ["30%", "0%", "70%"] and "more cores" in advice


@pytest.mark.parametrize("samples", [0, 20])
def test_a_python_worker_that_leaves_its_gpu_idle_is_told_of_prepare(samples):
    usage = summary.Usage({0}, shards=1, busy_seconds=90, computing_seconds=90)
    for _ in range(samples):
        usage.sample(GpuLoad(0.42, 2, 16))
    text = summary.describe_devices({"GPU 0": usage}, stays_loaded=True, could_prepare=True)
    assert "--prepare" in text
