"""`merge --labels` and `merge --ffn`."""

from pathlib import Path

import cc3d
import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage
from support.helpers import cli, leftovers, write
from support.volumes import REAL, load, save

import gpushard
from gpushard.formats.volumes.geometry import Grid
from gpushard.merger.volumes import labels
from gpushard.merger.volumes.mosaic import Mosaic, Tile


def pairs(one, other):
    """The different pairs of labels, as two rows, and how many voxels have each."""
    keys, counts = np.unique(one.astype("i8") << 32 | other.astype("i8"), return_counts=True)
    return np.stack([keys >> 32, keys & 0xFFFFFFFF]), counts


def assert_same_objects(found, truth):
    assert_array_equal(found > 0, truth > 0)
    assert pairs(found, truth)[0].shape[1] == len(np.unique(found)) == len(np.unique(truth))
    assert found.max() == len(np.unique(found[found > 0]))  # consecutive


def entropy_given(one, other):
    """H(one | other) in bits: half of the variation of information."""
    (_, given), counts = pairs(one, other)
    totals = np.bincount(given.astype(int), counts)[given.astype(int)]
    return -(counts * np.log2(counts / totals)).sum() / counts.sum()


def stitched(truth, tile, halo, change=lambda index, array: array):
    """Label each tile on its own, and join them."""
    grid = Grid(truth.shape, tile, [halo] * truth.ndim, [1] * truth.ndim)
    tiles = []
    for index in range(len(grid)):
        own = change(index, np.ascontiguousarray(truth[grid.box(index).slices]))
        np.save(f"{index}.npy", cc3d.connected_components(own))
        tiles.append(Tile(grid.box(index), Path(f"{index}.npy"), str(index)))
    mosaic = Mosaic(grid, tiles, list(map(grid.core, range(len(grid)))))
    stitching = labels.stitch(mosaic)
    result = np.zeros(truth.shape, stitching.dtype)
    for box, array in labels.relabelled_blocks(mosaic, stitching):
        result[box.slices] = array
    return result, mosaic


def segmenter(expression="cc3d.connected_components(tile)"):
    return f"{write('w.py', f'import cc3d, numpy as np{chr(10)}f = lambda tile: {expression}')}:f"


@pytest.mark.public_data
def test_real_neurites_are_stitched_back():
    flags = f"--tile 25,40,50 --halo 4 --labels --python {segmenter()} -i"
    said = cli(f"run --cpu 3 -o out.h5 --preview out.png {flags}", REAL / "em_labels.h5")
    assert "24 tiles" in said and "132 objects" in said
    assert_same_objects(load("out.h5"), load(REAL / "em_labels.h5"))
    cli(f"run --job serial -o serial.npy {flags}", REAL / "em_labels.h5")
    assert_array_equal(load("serial.npy"), load("out.h5"))


@pytest.mark.public_data
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("saturated", [False, True])
def test_shifted_boundaries_give_no_false_joins(seed, saturated):
    """The smooth field peaks at one voxel; or, saturated, it moves nearly every voxel by one."""
    truth, rng = load(REAL / "em_labels.h5"), np.random.default_rng(seed)
    shifted = {}

    def shift(index, array):
        field = ndimage.gaussian_filter(
            rng.normal(size=(3, *array.shape)), (0, 4, 4, 4), mode="wrap"
        )
        field /= field.std() if saturated else np.abs(field).max()
        at = np.indices(array.shape) + np.clip(np.rint(field), -1, 1)
        shifted[index] = ndimage.map_coordinates(array, at, order=0, mode="nearest")
        return shifted[index]

    found, mosaic = stitched(truth, (25, 40, 50), 4, shift)
    best = np.zeros_like(truth)  # each tile's voxels under their true names
    for index, (tile, core) in enumerate(zip(mosaic.tiles, mosaic.cores, strict=True)):
        best[core.slices] = shifted[index][core.slices_within(tile.box)]
    print(f"split {entropy_given(found, best):.4f}, false joins {entropy_given(best, found):.4f}")
    assert entropy_given(best, found) == 0
    assert saturated or entropy_given(found, best) <= 0.02


def test_a_u_that_leaves_a_tile_and_returns():
    truth = np.zeros((3, 20, 20), "u1")
    truth[1, 2:4, 2:18] = truth[1, 6:8, 2:18] = truth[1, 2:8, 16:18] = 1
    truth[1, 14:16, 2:4], truth[1, 14:16, 15:17] = 2, 3  # both 1 in their own tiles
    assert_same_objects(stitched(truth, (3, 10, 10), 2)[0], truth)


def test_cells_that_touch_at_a_seam_stay_two():
    truth = np.ones((4, 4, 20), "u1")
    truth[..., 10:] = 2

    def shift(index, array):
        return np.concatenate([array[..., :1], array[..., :-1]], axis=2) if index else array

    found, _ = stitched(truth, (4, 4, 10), 3, shift)
    assert found[0, 0].tolist() == [1] * 11 + [2] * 9


@pytest.mark.slow
def test_a_thin_diagonal_process_among_empty_tiles():
    truth = np.eye(24, dtype="u1")[:, :, None] * np.eye(24, dtype="u1")
    assert_same_objects(stitched(truth, (6, 6, 6), 1)[0], truth)


def test_nothing_but_background():
    assert not stitched(np.zeros((9, 9), "u1"), (4, 4), 1)[0].any()


@pytest.mark.public_data
def test_real_nuclei_in_two_dimensions():
    truth = cc3d.connected_components(load(REAL / "nuclei_labels_2d.tif"))
    assert_same_objects(stitched(truth, (100, 70), 3)[0], truth)


@pytest.mark.slow
def test_more_objects_than_the_tiles_type_holds():
    dots = np.zeros((400, 800), "u1")
    dots[::2, ::2] = 1
    save("in.npy", dots)
    worker = segmenter("cc3d.connected_components(tile).astype('u2')")
    assert "80,000 objects" in cli(
        f"run -i in.npy --tile 400 --halo 2 --labels -o out.tif --python {worker}"
    )
    assert load("out.tif").dtype == np.uint32
    assert_same_objects(load("out.tif"), cc3d.connected_components(dots))
    assert "MRC cannot hold uint32" in cli("merge --labels -o out.mrc", status=2)


def test_huge_local_ids_and_values_that_are_no_labels():
    save("in.npy", np.array([[5, 5, 0, 7, 7, 7]] * 2))
    run = "run -i in.npy --tile 4 --halo 1 --labels --restart -o out.npy --python"
    cli(run, segmenter("tile.astype('u8') << 60"))
    assert load("out.npy")[0].tolist() == [1, 1, 0, 2, 2, 2]
    assert "not labels" in cli(run, segmenter("tile / 2"), status=2)


def test_seams_without_joins_are_warned_of():
    save("in.npy", np.ones((4, 8), "u1"))
    said = cli("run -i in.npy --tile 4 --labels -o out.npy -- cat")
    assert "2 objects" in said and "nothing was joined" in said


def test_ffn_subvolumes_that_lie_anyhow():
    blobs = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(20, 40, 150)), 2) > 0.05
    truth = cc3d.connected_components(blobs)
    boxes = [(0, 20, 0, 40, 0, 60), (0, 20, 0, 25, 50, 150), (0, 14, 17, 40, 45, 150)]
    for at, (z0, z1, y0, y1, x0, x1) in enumerate([*boxes, (8, 20, 19, 40, 52, 150)]):
        own = cc3d.connected_components(blobs[z0:z1, y0:y1, x0:x1].copy())
        name = f"seg-{x0 + 300}_{y0 + 20}_{z0 + 1}"
        folder = write(
            f"ffn/{x0 + 300}/{y0 + 20}/{name}.prob" if at else f"ffn/{name}.prob", ""
        ).parent
        own = own.astype(["u1", "u2", "u4", "u2"][at])
        np.savez_compressed(folder / name, segmentation=own, origins={"pickled": 1})
    cli("merge --ffn ffn -o out.h5 --preview out.png")
    assert_same_objects(load("out.h5"), truth)
    with h5py.File("out.h5") as file:
        assert file["data"].attrs["origin"].tolist() == [1, 20, 300]
    assert "--force" in cli("merge --ffn ffn -o out.h5", status=2)
    write("ffn/seg-0_0_0.npz", "cut off")
    assert "seg-0_0_0.npz" in cli("merge --ffn ffn -o other.h5", status=2)
    assert not leftovers() and not Path("gpushard-job").exists()
    with pytest.raises(gpushard.Error, match="no seg-X_Y_Z"):
        gpushard.merge("other.h5", ffn="tmp")
