"""Which of a Ray cluster's nodes get workers."""

import pytest

import gpushard


@pytest.mark.slow
def test_a_cluster_without_a_live_gpu():
    pytest.importorskip("ray")
    from gpushard.runner.clusters.ray import cluster

    nodes = [
        {"Alive": True, "Resources": {"CPU": 8.0}},
        {"Alive": False, "Resources": {"GPU": 2.0}},
    ]
    with pytest.raises(gpushard.Error, match="No node of the Ray cluster has a GPU"):
        cluster.gpu_groups(nodes, 1)
