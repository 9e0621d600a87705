"""Tiled images must equal untiled ones, in every format."""

import json
import sys
from pathlib import Path

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage
from support.helpers import cli, lines, write
from support.volumes import REAL, load, noise, save, store

import gpushard

COPY = ["cp", "{input}", "{output}"]


def function(expression):
    imports = "import numpy as np\n" + "from scipy import ndimage\n" * ("ndimage" in expression)
    return f"{write('w.py', f'{imports}f = lambda tile: {expression}')}:f"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_tiled_filter_equals_the_untiled_one_on_any_shape(seed):
    rng = np.random.default_rng(seed)
    axes, channels = rng.choice([2, 3]), [(), (), (2,)][seed % 3]
    image = noise(*rng.choice([1, 2, 7, 19, 30], axes), *channels, seed=seed)
    size = (5,) * axes + (1,) * len(channels)
    save("in.npy", image)
    output = "out" + [".npy", ".h5", ".zarr", ".n5"][seed % 4]
    gpushard.run(
        input="in.npy",
        tile=rng.choice([6, 11, 64], axes).tolist(),
        halo=int(rng.choice([2, 7])),
        python=function(f"ndimage.uniform_filter(tile, {size})"),
        output=output,
    )
    assert_allclose(load(output), ndimage.uniform_filter(image, size), atol=1e-6)


@pytest.mark.public_data
@pytest.mark.parametrize("name", ["em_image.h5", "nuclei_image_3d.tif", "EMD-3197.map"])
def test_real_volumes(name):
    output = "out" + Path(name).suffix
    worker = function("ndimage.gaussian_filter(tile.astype('f4'), 1)")
    cli(f"run --tile 13,37,45 --halo 4 --cpu 2 -o {output} --python {worker} -i", REAL / name)
    assert_array_equal(load(output), ndimage.gaussian_filter(load(REAL / name).astype("f4"), 1))
    if name.endswith(".map"):
        assert mrcfile.validate(output)
        with mrcfile.open(output) as ours, mrcfile.open(REAL / name) as original:
            assert ours.voxel_size == original.voxel_size
            assert ours.header.nxstart == original.header.nxstart


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".npy", ".h5", ".mrc", ".tif", ".zarr", ".n5"])
def test_a_command_gets_and_gives_the_inputs_format(suffix):
    image = (noise(9, 11, 13) * 999).astype("u2")
    save(f"in{suffix}", image)
    script = 'echo "${1##*/}" >name; cp "$1" "$2"'
    flags = f"run -i in{suffix} --tile 4,5,4 -o out{suffix}"
    assert "--labels" in cli(flags, "--", "sh", "-c", script, "sh", "{input}", "{output}")
    assert lines("name") == ["in" + (".npy" if suffix in (".zarr", ".n5") else suffix)]
    assert_array_equal(load(f"out{suffix}"), image)
    assert "already holds" in cli(f"merge -o out{suffix}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "options"),
    [((5, 40, 50), {"rowsperstrip": 7}), ((40, 50), {"tile": (16, 16)}), ((40, 50, 3), {})],
)
def test_compressed_tiff(shape, options):
    image = (noise(*shape) * 255).astype("u1")
    tifffile.imwrite("in.tif", image, compression="zlib", **options)
    gpushard.run(COPY, input="in.tif", tile=22, halo=3, output="out.tif")
    assert_array_equal(load("out.tif"), image)


def test_an_mrc_headers_geometry_carries_over_and_its_statistics_are_new():
    image = (noise(9, 20, 30) * 999).astype("i2")
    with mrcfile.new("in.mrc", image) as file:
        file.set_extended_header(np.ones(1024, "u1"))
        file.voxel_size, file.header.origin = (1.5, 2.5, 3.5), (10, 20, 30)
        file.header.mapc, file.header.mapr = 2, 1
    cli("run -i in.mrc --tile 8 --halo 1 -o out.mrc --python", function("tile.astype('f4') / 7"))
    assert mrcfile.validate("out.mrc")
    with mrcfile.open("out.mrc") as file:
        assert_array_equal(file.data, image.astype("f4") / 7)
        assert file.voxel_size.item() == (1.5, 2.5, 3.5)
        assert file.header.origin.item() == (10, 20, 30) and file.header.mapc == 2
        assert file.header.rms == pytest.approx(file.data.std())
    cli("merge -o out.h5")
    with h5py.File("out.h5") as file:
        assert file["data"].attrs["voxel_size"].tolist() == [3.5, 1.5, 2.5]


@pytest.mark.slow
def test_attributes_and_spacing_carry_over():
    save("in.h5", noise(6, 8, 8))
    with h5py.File("in.h5", "a") as file:
        file["raw"].attrs.update({"element_size_um": [2, 0.5, 0.25], "stain": "DAPI"})
    gpushard.run(COPY, input="in.h5", tile=4, output="out.h5")
    with h5py.File("out.h5") as file:
        assert file["raw"].attrs["stain"] == "DAPI"
    gpushard.merge("out.zarr"), gpushard.merge("out.tif")
    assert json.loads(Path("out.zarr/.zattrs").read_text())["stain"] == "DAPI"
    gpushard.run(COPY, input="out.tif", tile=4, output="again.tif", job="second")
    with tifffile.TiffFile("again.tif") as file:
        assert (file.imagej_metadata["spacing"], file.pages[0].resolution) == (2, (4, 2))


def test_zarr_3_and_a_store_that_changes():
    image = noise(8, 8)
    array = store("in.zarr", "zarr3", create=True, dtype=image.dtype, shape=image.shape)
    array.write(image).result()
    cli("run -i in.zarr --tile 4 -o out.zarr -- cat")
    assert_array_equal(store("out.zarr", "zarr3").read().result(), image)
    assert "is an input" in cli("merge -o in.zarr --force", status=2)
    array.write(image + 1).result()
    assert "changed after it was split" in cli("run -i in.zarr", status=2)


def test_align_keeps_a_pooling_worker_on_the_untiled_grid():
    image = noise(37, 53, 71)
    save("in.npy", image)
    pool = "tile.reshape([m for n in tile.shape for m in (n // 4, 4)]).max((1, 3, 5))"
    worker = function(f"np.kron({pool}, np.ones((4, 4, 4), 'f4'))")
    cli(f"run -i in.npy --tile 18,30,30 --halo 1 --align 4 -o out.npy --python {worker}")
    whole = np.pad(image, [(0, 3), (0, 3), (0, 1)], "edge").reshape(10, 4, 14, 4, 18, 4)
    assert_array_equal(
        load("out.npy"), np.kron(whole.max((1, 3, 5)), np.ones((4, 4, 4)))[:37, :53, :71]
    )


def test_two_volumes_are_tiled_together():
    even, odd = noise(5, 9, 9), noise(5, 9, 9, seed=1)
    save("even.mrc", even), save("odd.mrc", odd)
    cli("split even.mrc odd.mrc --tile 5 --halo 1")
    cli("run -o out.npy --python", function("tile['even'] - tile['odd']"))
    assert_array_equal(load("out.npy"), even - odd)
    cli("run --restart -o out.npy -- cp {input2} {output}")
    assert_array_equal(load("out.npy"), odd)


@pytest.mark.slow
def test_a_tool_can_read_its_box_itself():
    image = noise(4, 6, 9)
    save("in.npy", image)
    script = "import numpy as np; print('{box}|{x0},{y0},{z0}|{nx},{ny},{nz}|{x1}', "
    script += "file=open('boxes', 'a')); np.save('{output}', np.load('in.npy')[{box}])"
    cli("run -i in.npy --tile 4,6,5 --halo 1 -o out.npy --", sys.executable, "-c", script)
    assert lines("boxes") == ["0:4,0:6,0:6|0,0,0|6,6,4|6", "0:4,0:6,4:9|4,0,0|5,6,4|9"]
    assert_array_equal(load("out.npy"), image)


def test_blending_ramps_across_the_overlap():
    save("in.npy", np.tile(np.arange(16.0), (3, 1)))
    cli(
        "run -i in.npy --tile 8 --halo 2 -o out.npy --python",
        function("0 * tile + (tile[0, 0] > 0)"),
    )
    assert load("out.npy")[1].tolist() == [0] * 8 + [1] * 8
    cli("merge -o out.npy --blend --preview look.png")
    assert load("out.npy")[1].tolist() == [0] * 6 + [1 / 8, 3 / 8, 5 / 8, 7 / 8] + [1] * 6
    pixels = np.array(Image.open("look.png"))
    assert {(0, 0, 0), (255, 255, 0)} <= set(map(tuple, pixels.reshape(-1, 3).tolist()))
    cli("merge -o out.npy --preview look.png")
    assert "--force" in cli("merge -o out.npy --preview", write("mine.png", "mine"), status=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("split in.npy --tile 0", "whole number of at least 1"),
        ("split in.npy --tile 4,4,4,4", "does not suit"),
        ("split in.npy --tile 4,4,4 --halo 1,1", "does not suit"),
        ("split in.npy --halo 2", "needs --tile"),
        ("split in.npy --tile 4 --align 99", "pooling factor"),
        ("split in.npy other.mrc --tile 4", "one shape"),
        ("split other.mrc", "--tile"),
        ("split cut.mrc --tile 4", "cut off"),
        ("run -i in.npy --tile 4 -o out.txt -- cat", "Use one of .h5"),
        ("run -i in.npy -o out.npy --labels -- cat", "split with --tile"),
    ],
)
def test_what_cannot_be_tiled_is_explained(words, message):
    save("in.npy", noise(8, 8, 8)), save("other.mrc", noise(8, 8, 9))
    write("cut.mrc", Path("other.mrc").read_bytes()[:-9])
    assert message in cli(words, status=2)


def test_split_says_what_the_overlap_costs():
    save("in.npy", noise(20, 20))
    said = cli("split in.npy --tile 10 --halo 2")
    assert "4 tiles (2 x 2)" in said and "adds 44%" in said


@pytest.mark.parametrize(
    ("expression", "message"),
    [("tile[1:]", "is 3 x 4 for a tile of 4 x 4"), ("tile * np.nan", "NaN")],
)
def test_a_wrong_tile_fails(expression, message):
    save("in.npy", noise(4, 4))
    said = cli("run -i in.npy --tile 4 --retries 0 --python", function(expression), status=1)
    assert message in said and "the tile 0:4,0:4" in said
