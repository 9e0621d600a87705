"""The order in which records are trained on, and the patches of a denoiser."""

from itertools import islice

import numpy as np
import pytest

from gpushard.training import patches, records


@pytest.mark.parametrize("seed", range(12))
def test_each_record_comes_once_an_epoch_from_whichever_step(seed):
    rng = np.random.default_rng(seed)
    counts, size = rng.integers(0, 30, rng.integers(5, 60)).tolist(), int(rng.integers(1, 200))
    shards = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])

    def stream():
        division = records.divide_at_random(counts, 0.2, seed)
        settings = {"batch_size": size, "seed": seed}
        return records.Records(lambda at: [shards[at], -shards[at]], division, 1e9, **settings)

    steps = stream().steps_per_epoch
    batches = list(islice(stream().batches(0), 3 * steps))
    assert all((x == -y).all() for x, y in batches)
    assert {len(x) for x, _ in batches[: steps - 1]} <= {size}
    held = np.concatenate([x for x, _ in stream().validation()]).tolist()
    epochs = [np.concatenate([x for x, _ in batches[at:][:steps]]).tolist() for at in (0, steps)]
    assert len(held) == round(0.2 * sum(counts)) and epochs[0] != epochs[1]
    assert sorted(epochs[0] + held) == sorted(epochs[1] + held) == list(range(sum(counts)))
    for step in rng.integers(2 * steps, size=4):
        resumed = islice(stream().batches(int(step)), steps)
        assert [x.tolist() for x, _ in resumed] == [x.tolist() for x, _ in batches[step:][:steps]]


def test_a_masked_voxel_takes_a_near_neighbours_value_and_never_its_own():
    places = np.arange(3 * 20 * 30, dtype="f4").reshape(3, 20, 30, 1)
    changed, mask = patches.mask_voxels(places, np.random.default_rng(0))
    assert ((changed != places) == mask).all() and mask.sum((1, 2, 3)).min() >= 7
    moves = np.subtract(*(np.unravel_index(a.astype(int), (3, 20, 30)) for a in (changed, places)))
    assert not moves[0].any() and abs(moves).max() == 5
