"""Named axes, voxel sizes and normalisation."""

import json
import struct
import sys
from itertools import pairwise, permutations
from pathlib import Path

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from support.helpers import JOB, call, cli, lines, python, read, write
from support.volumes import load, noise, save, store

from gpushard.formats import volume_files
from gpushard.formats.volumes import levels, units
from gpushard.formats.volumes.volume import Volume

SIZES = dict(zip("TCZYX", (3, 2, 5, 9, 11), strict=True))
SPACING = {"Z": 0.47, "Y": 0.2, "X": 0.1}
# Smooths space alone, and shows which channel is which.
FILTER = "__import__('scipy.ndimage').ndimage.uniform_filter(b, (3, 3, 3, 1)) * np.float32([1, 2])"


def filtered(image, axes):
    factors = np.float32([1, 2]).reshape([2 if axis == "C" else 1 for axis in axes])
    return ndimage.uniform_filter(image, [3 if axis in "ZYX" else 1 for axis in axes]) * factors


def ome_zarr(name, image, axes, version="0.4"):
    driver = "zarr" if version == "0.4" else "zarr3"
    store(f"{name}/s0", driver, create=True, dtype=image.dtype, shape=image.shape).write(
        image
    ).result()
    kinds = {"T": {"type": "time", "unit": "minute"}, "C": {"type": "channel"}}
    listed = [
        {"name": a.lower(), **kinds.get(a, {"type": "space", "unit": "micrometer"})} for a in axes
    ]
    scale = [{"type": "scale", "scale": [SPACING.get(axis, 1) for axis in axes]}]
    said = {
        "multiscales": [
            {"axes": listed, "datasets": [{"path": "s0", "coordinateTransformations": scale}]}
        ]
    }
    if version == "0.4":
        write(f"{name}/.zattrs", json.dumps(said))
    else:
        write(f"{name}/zarr.json", json.dumps({"node_type": "group", "attributes": {"ome": said}}))


def saved(kind, image, axes):
    if kind.startswith("zarr"):
        ome_zarr("in.ome.zarr", image, axes, kind[4:])
        return "in.ome.zarr"
    if kind == "ome":
        sizes = {f"PhysicalSize{axis}": size for axis, size in SPACING.items()}
        sizes |= {"PhysicalSizeZ": 470, "PhysicalSizeZUnit": "nm"}
        tifffile.imwrite("in.ome.tif", image, metadata={"axes": axes, **sizes}, compression="lzw")
        return "in.ome.tif"
    said = {"axes": axes, "spacing": 0.47, "unit": "micron"}
    tifffile.imwrite("in.tif", image, imagej=True, resolution=(10, 5), metadata=said)
    return "in.tif"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "axes"),
    [("imagej", "TZCYX"), ("ome", "CZTYX"), ("zarr0.4", "TCZYX"), ("zarr0.5", "CXYZ")],
)
def test_axes_and_voxel_sizes_reach_every_format(kind, axes):
    image = noise(*map(SIZES.get, axes))
    cli(f"run -i {saved(kind, image, axes)} --tile 4,5,6 --halo 1", *python(FILTER))
    expected = filtered(image, axes)
    cli("merge -o out.npy --preview out.png")
    assert_allclose(load("out.npy"), expected, atol=1e-6)
    for name in ("out.tif", "out.ome.tif", "out.ome.zarr", "out.h5", "out.zarr", "out.n5"):
        cli(f"merge -o {name} --preview {name}.png")
        assert Path(f"{name}.png").read_bytes() == Path("out.png").read_bytes()
        with volume_files.open_volume(Path(name)) as found:
            stored = found.axes
            array = found.get(tuple(slice(0, length) for length in found.shape))
        assert stored == axes or ".ome" in name
        assert_array_equal(array.transpose([stored.index(axis) for axis in axes]), load("out.npy"))
        with volume_files.open_volume(Path(name), None, stored) as found:
            assert found.metadata.voxel_size == pytest.approx((0.47, 0.2, 0.1))
            assert found.metadata.unit == "um"
            assert found.metadata.interval == (60 if kind == "zarr0.4" else None)
    assert "MRC cannot hold" in cli("merge -o out.mrc", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("axes", list(map("".join, permutations("TCZYX")))[::17])
def test_the_flag_names_axes_in_any_order(axes):
    save("in.npy", image := noise(*map(SIZES.get, axes)))
    cli(f"run -i in.npy --axes {axes} --tile 6 --halo 1 -o out.npy --blend", *python("b * [1, 2]"))
    factors = np.reshape([1, 2], [2 if axis == "C" else 1 for axis in axes])
    assert_allclose(load("out.npy"), image * factors)
    assert json.loads(read(JOB / "plan.json"))["format"] == 4


def test_axes_of_length_one_are_hidden_from_the_worker_and_kept_in_the_output():
    ome_zarr("in.zarr", image := noise(1, 1, 5, 9, 11), "TCZYX")
    cli("run -i in.zarr/s0 --tile 6 -o out.npy", *python("b * (b.ndim == 3)"))
    assert_array_equal(load("out.npy"), image)
    cli("merge -o out.mrc")
    assert mrcfile.open("out.mrc").voxel_size.item() == (1000, 2000, 4700)
    cli("run --restart -o out.npy", *python("np.stack([b, -b], -1)"))
    assert_array_equal(load("out.npy"), np.concatenate([image, -image], 1))


def test_time_points_are_apart_for_commands_labels_and_trials():
    image = np.zeros((2, 8, 12), "u1")
    image[:, 2:4] = 1
    tifffile.imwrite("in.tif", image, imagej=True, metadata={"axes": "TYX"})
    script = 'echo {t0} {box} >>boxes; cp "$1" "$2"'
    cli(
        "run -i in.tif --tile 8 --halo 1 -o out.tif --labels -- sh -c",
        script,
        "sh",
        "{input}",
        "{output}",
    )
    assert_array_equal(load("out.tif"), image * [[[1]], [[2]]])
    assert (
        lines("boxes")[-1] == "1 0:8,7:12" and tifffile.TiffFile("out.tif").series[0].axes == "TYX"
    )
    assert "--halo" in call("trial", *python("b.cumsum(1)"), status=1).stderr
    assert "2 x 8 x 12 voxels" in cli("split in.tif --tile 2,8,8 --job deep")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"rowsperstrip": 4}, {"tile": (16, 16)}])
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_planar_colour(options, compression):
    image = (noise(2, 3, 20, 40) * 255).astype("u1")
    with tifffile.TiffWriter("in.tif", byteorder=">") as file:
        for plane in image:
            colour = {"photometric": "rgb", "planarconfig": "separate", "metadata": None}
            file.write(plane.astype("u2"), compression=compression, **colour, **options)
    cli("run -i in.tif --tile 13 -o out.npy", *python("b[..., ::-1]"))
    assert_array_equal(load("out.npy"), image[:, ::-1])


def test_the_pyramid_halves_thin_axes_first():
    ome_zarr("in.zarr", image := noise(4, 300, 520), "ZYX")
    cli("run -i in.zarr --tile 200 -o out.ome.zarr", *python("b"))
    (said,) = json.loads(read("out.ome.zarr/.zattrs"))["multiscales"]
    scales = [level["coordinateTransformations"][0]["scale"] for level in said["datasets"]]
    assert scales == [[0.47, 0.2, 0.1], [0.47, 0.2, 0.2], [0.47, 0.4, 0.4]]
    assert_allclose(
        store("out.ome.zarr/1", "zarr").read().result(), image.reshape(4, 300, -1, 2).mean(-1)
    )
    assert max(store(f"out.ome.zarr/{len(scales) - 1}", "zarr").shape) <= 256


def test_units():
    for name in ("µm", "μm", "\\u00B5m", "microns", "Micrometre", "um"):
        assert units.angstroms(name) == 1e4
    assert [units.angstroms(name) for name in ("Å", "mm", "ms", "pixel", None)] == [
        1,
        1e7,
        *[None] * 3,
    ]
    save("in.h5", noise(4, 4, 4))
    with h5py.File("in.h5", "a") as file:
        file["raw"].attrs["voxel_size"] = 2, 2, 2
    assert "has no unit" in cli("run -i in.h5 --tile 4 -o out.mrc", *python("b"))
    assert mrcfile.open("out.mrc").voxel_size.item() == (0, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "imod", "expected"),
    [
        ((0, 200), None, 200),
        ((-56, 0), (1146047817, 0), -56),
        ((0, -1), (1146047817, 0), 200),
        ((0, -1), (1146047817, 1), -56),
        ((0, -1), None, -56),
    ],
)
def test_the_sign_of_mrcs_bytes(limits, imod, expected):
    with mrcfile.new("in.mrc", np.full((2, 2, 2), -56, "i1")) as file:
        file.header.dmin, file.header.dmax = limits
    with open("in.mrc", "r+b") as file:
        file.seek(152), file.write(struct.pack("<ii", *imod or (0, 0)))
    cli("run -i in.mrc --tile 2 -o out.mrc -- cp {input} {output}")
    assert (load("out.mrc") == expected).all()


def test_mrcs_cell_and_modes_and_types_that_it_cannot_hold():
    with mrcfile.new("in.mrc", noise(4, 6, 8)) as file:
        header = file.header
        header.mx, header.my, header.mz, header.cella, header.ispg = 20, 30, 40, (50, 60, 70), 19
    cli("run -i in.mrc --tile 4 -o out.mrc", *python("b"))
    found = mrcfile.open("out.mrc").header
    assert (found.mz, found.cella.item(), found.ispg) == (40, (50, 60, 70), 19)
    said = cli("run --restart -o out.mrc", *python("b.astype('i4')"), status=2)
    assert "cannot hold int32" in said and len(list(JOB.glob("results/*/*.json"))) < 3
    with open("in.mrc", "r+b") as file:
        file.seek(12), file.write(struct.pack("<i", 101))
    assert "mode 101 (4-bit" in cli("split in.mrc --tile 4 --job other", status=2)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "i2", "u2", "i4", "u8", "f2", "f4", "f8"])
def test_statistics_are_exact(monkeypatch, dtype):
    monkeypatch.setattr(levels, "_BLOCK_VOXELS", 500)
    image = (np.random.default_rng(0).normal(0, 40, (7, 9, 11, 2)) * [1, 0.5]).clip(-127, 127)
    image = (image > 0 if dtype == "?" else abs(image) if dtype[0] == "u" else image).astype(dtype)
    if dtype[0] == "f":
        image[0, 0, 0] = np.nan
    volume, exact = Volume(image.shape, image.dtype, image.__getitem__), image.astype(float)
    low, high = np.nanpercentile(exact, [2, 99.8], (0, 1, 2))
    found = levels.measure(volume, 3, "percentile:2,99.8")
    assert_allclose([found.offset, found.scale], [low, high - low])
    found = levels.measure(volume, 3, "zscore")
    assert_allclose(
        [found.offset, found.scale], [f(exact, (0, 1, 2)) for f in (np.nanmean, np.nanstd)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("worker", ["python", "command"])
def test_every_worker_gets_normalised_tiles(worker):
    save("in.tif", image := (noise(6, 9, 11) * 999).astype("u2"))
    words = python("b") if worker == "python" else ["--", "cp", "{input}", "{output}"]
    cli("run -i in.tif --tile 4 --normalize percentile:1,99.8 -o out.npy", *words)
    low, high = np.percentile(image, [1, 99.8])
    assert_allclose(load("out.npy"), (image - low) / (high - low), atol=1e-6)
    assert "would have no effect" in cli("run --restart -- echo {box}", status=2)


@pytest.mark.parametrize(("pad", "last"), [("edge", 6), ("reflect", 4), ("zero", 0)])
def test_the_filling(pad, last):
    save("in.npy", np.tile(np.arange(1, 7), (4, 1)))
    cli(f"run -i in.npy --tile 8 --align 4 --pad {pad} -o out.npy", *python("0 * b + b[0, -1]"))
    assert (load("out.npy") == last).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tile 4 --axes TZYX", "do not suit"),
        ("--tile 4 --axes ZZX", "such as TZCYX"),
        ("--tile 4,4 --axes ZYX", "write T instead of Z"),
        ("--tile 4 --normalize percentile:99,1", "two percentiles"),
        ("--normalize zscore", "needs --tile"),
    ],
)
def test_flags_that_do_not_suit(flags, message):
    save("in.npy", noise(4, 4, 4))
    assert message in cli(f"split in.npy {flags}", status=2)


def test_the_origin_passes_through_every_format():
    with mrcfile.new("0.mrc", noise(4, 6, 8)) as file:
        file.voxel_size, file.header.nxstart, file.header.nzstart = (2, 3, 4), -2, 5
    names = ["0.mrc", "1.tif", "2.ome.tif", "3.ome.zarr", "4.h5", "5.mrc"]
    for source, output in pairwise(names):
        cli(f"run -i {source} --job {source}.job --tile 9 -o {output}", *python("b"))
    with mrcfile.open("5.mrc") as file:
        assert (file.header.origin.item(), file.voxel_size.item()) == ((-4, 0, 20), (2, 3, 4))


@pytest.mark.slow
@pytest.mark.parametrize("channels", [2, 3])
def test_a_command_whose_library_guesses_the_axes(channels):
    tifffile.imwrite("in.ome.tif", image := noise(channels, 9, 11), metadata={"axes": "CYX"})
    code = "import sys, tifffile as t; t.imwrite(sys.argv[2], t.imread(sys.argv[1]))"
    cli(
        "run -i in.ome.tif --tile 11 -o out.npy --",
        sys.executable,
        "-c",
        code,
        "{input}",
        "{output}",
    )
    assert_array_equal(load("out.npy"), image)
