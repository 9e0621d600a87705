"""The advice at the end of a run."""

import pytest

from gpushard.runner.progress import summary


@pytest.mark.parametrize(
    ("share", "flag"),
    [("starting", "--shards"), ("waiting", "--workers-per-gpu"), ("other", "--shard-size")],
)
def test_a_dominant_share_suggests_a_flag(share, flag):
    usage = summary.Usage({0}, computing_seconds=10, **{f"{share}_seconds": 90})
    assert flag in summary.devices({"GPU 0": usage}, stays_loaded=False)
