"""Choosing a volume's image and channels, and geometry that other programs spell their own way."""

import json
import os
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from support.helpers import JOB, cli, python, read, write
from support.volumes import load, noise, save


def ome_zarr(name, array, axes, units, scale, translation):
    save("level.zarr", array)
    os.mkdir(name), os.rename("level.zarr", f"{name}/0")
    steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}]
    listed = [{"name": axis, "unit": unit} for axis, unit in zip(axes, units, strict=True)]
    image = {"axes": listed, "datasets": [{"path": "0", "coordinateTransformations": steps}]}
    write(f"{name}/.zattrs", json.dumps({"multiscales": [image]}))


def test_a_series_is_chosen_with_its_own_voxel_size():
    images = noise(4, 4), noise(12, 10, seed=1)
    with tifffile.TiffWriter("in.ome.tif") as writer:
        for image, size in zip(images, (8, 0.5), strict=True):
            writer.write(image, metadata={"PhysicalSizeX": size, "PhysicalSizeY": size})
    assert "1 is 12 x 10" in cli("split in.ome.tif --tile 8", status=2)
    assert "--series" in cli("split in.ome.tif --tile 8 --series 2", status=2)
    cli("run -i in.ome.tif --tile 8 --series 1 -o out.tif", *python("b"))
    assert_array_equal(load("out.tif"), images[1])
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages.first.resolution == (2, 2)
    assert json.loads(read(JOB / "plan.json"))["format"] == 5


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}])
def test_a_stack_that_was_appended_slice_by_slice(options):
    volume = noise(5, 8, 6)
    for plane in volume:
        tifffile.imwrite("in.tif", plane, append=True, **options)
    assert "--axes ZYX" in cli("split in.tif --tile 4", status=2)
    cli("run -i in.tif --axes ZYX --tile 4 -o out.npy", *python("b"))
    assert_array_equal(load("out.npy"), volume)


@pytest.mark.slow
@pytest.mark.parametrize("axes", ["CZYX", "ZYXC", "TCYX"])
@pytest.mark.parametrize("channels", [[2], [2, 0]])
def test_channels_are_chosen_in_the_given_order(axes, channels):
    volume = noise(3, 3, 6, 3)
    save("in.npy", volume)
    flags = f"--axes {axes} --channels {','.join(map(str, channels))}"
    cli(f"run -i in.npy --tile 4 --halo 1 {flags} -o out.npy", *python("b"))
    chosen = channels if len(channels) > 1 else channels[0]
    assert_array_equal(load("out.npy"), volume.take(chosen, axes.index("C")))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tile 4 --channels 0", "--axes"),
        ("--tile 4 --channels 3 --axes CYX", "no channel 3"),
        ("--tile 4 --series 0", "not a TIFF"),
        ("--channels 0", "needs --tile"),
        ("--tile 4 --channels 1-2", "numbers counted from 0"),
    ],
)
def test_a_choice_that_does_not_suit_the_volume(flags, message):
    save("in.npy", noise(3, 4, 4))
    assert message in cli(f"split in.npy {flags}", status=2)


def test_a_store_is_named_through_the_parent_folder():
    save("in.zarr", noise(4, 4)), os.mkdir("work")
    cli("run -i ../in.zarr --tile 4 -o ../out.zarr -- cp {input} {output}", cwd="work")
    assert_array_equal(load("out.zarr"), noise(4, 4))


@pytest.mark.parametrize(("version", "flags", "sign"), [(0, 1, -1), (0, 5, 1), (20140, 1, 1)])
def test_imods_old_origin_has_the_opposite_sign(version, flags, sign):
    with mrcfile.new("in.mrc", noise(4, 4, 4)) as file:
        file.voxel_size, file.header.origin, file.header.nversion = 10, (80, 60, 40), version
    with open("in.mrc", "r+b") as file:
        file.seek(152), file.write(np.array([1146047817, flags], "<i4").tobytes())
    cli("run -i in.mrc --tile 4 -o out.mrc", *python("b"))
    with mrcfile.open("out.mrc") as file:
        assert file.header.origin.item() == (80 * sign, 60 * sign, 40 * sign)


def test_a_voxel_size_in_metres_fits_into_a_tiff():
    ome_zarr("in.ome.zarr", noise(4, 4, 4), "zyx", ["meter"] * 3, [1.5e-10] * 3, [0] * 3)
    cli("run -i in.ome.zarr --tile 4 -o out.tif", *python("b"))
    with tifffile.TiffFile("out.tif") as file:
        assert file.imagej_metadata["unit"] == "um"
        assert 1 / file.pages.first.resolution[0] == pytest.approx(1.5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("between", ["a.ome.zarr", "a.ome.tif", "a.h5"])
def test_the_origin_of_time_is_kept(between):
    units = ["minute", "micrometer", "micrometer"]
    ome_zarr("in.ome.zarr", noise(3, 4, 4), "tyx", units, [2, 1, 1], [10, 0, 0])
    cli(f"run -i in.ome.zarr --tile 4 -o {between}", *python("b"))
    cli(f"run -i {between} --tile 4 -o out.ome.zarr --job second", *python("b"))
    level = json.loads(Path("out.ome.zarr/.zattrs").read_text())["multiscales"][0]["datasets"][0]
    scale, shift = level["coordinateTransformations"]
    assert (scale["scale"][0], shift["translation"][0]) == (120, 600)


def test_a_stack_whose_pages_break_off_is_refused():
    with tifffile.TiffWriter("whole.tif") as writer:
        for plane in noise(6, 8, 8):
            writer.write(plane, metadata=None, contiguous=False)
    with tifffile.TiffFile("whole.tif") as file:
        write("in.tif", Path("whole.tif").read_bytes()[: file.pages[4].offset])
    assert "ends after page 4" in cli("split in.tif --tile 4", status=2)


def test_planes_that_the_description_leaves_out_are_not_dropped_unasked():
    tifffile.imwrite("in.tif", noise(3, 8, 8), imagej=True, metadata={"axes": "ZYX"})
    tifffile.imwrite("in.tif", noise(8, 8), append="force", metadata=None)
    assert "holds 4 planes" in cli("split in.tif --tile 4", status=2)
    cli("run -i in.tif --tile 4 --series 0 -o out.npy", *python("b"))
    assert_array_equal(load("out.npy"), noise(3, 8, 8))


def test_each_planes_place_and_a_single_planes_depth_are_kept():
    planes = {"DeltaT": [0.0, 1.0, 5.0], "PositionX": [1.0, 2.0, 4.0], "PositionZ": [7.0] * 3}
    sizes = {f"PhysicalSize{axis}": size for axis, size in zip("XYZ", (1, 1, 3), strict=True)}
    metadata = {"axes": "TYX", "Plane": planes} | sizes
    tifffile.imwrite("in.ome.tif", noise(3, 8, 8), metadata=metadata, photometric="minisblack")
    cli("run -i in.ome.tif --tile 4 -o out.ome.tif", *python("b"))
    pixels = tifffile.xml2dict(tifffile.tiffcomment("out.ome.tif"))["OME"]["Image"]["Pixels"]
    assert pixels["PhysicalSizeZ"] == 3 and "TimeIncrement" not in pixels
    assert {name: [plane[name] for plane in pixels["Plane"]] for name in planes} == planes


def test_a_permuted_map_gets_its_true_axes_in_ome():
    with mrcfile.new("in.mrc", noise(2, 3, 5)) as file:
        file.header.mapc, file.header.mapr, file.header.maps = 3, 2, 1
    cli("run -i in.mrc --tile 4 -o out.ome.tif", *python("b"))
    assert_array_equal(tifffile.imread("out.ome.tif"), noise(2, 3, 5).transpose())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "result", "times"),
    [
        ("", "b", [0, 1, 10, 11, 50, 51]),
        ("--channels 1", "b", [1, 11, 51]),
        ("--channels 1,0", "b", [1, 0, 11, 10, 51, 50]),
        ("", "b.sum(-1)", [0, 10, 50]),
    ],
)
def test_each_plane_keeps_the_time_of_the_plane_that_it_was_made_from(flags, result, times):
    metadata = {"axes": "TCYX", "Plane": {"DeltaT": [0, 1, 10, 11, 50, 51]}}
    tifffile.imwrite("in.ome.tif", noise(3, 2, 8, 8), metadata=metadata)
    said = cli(f"run -i in.ome.tif --tile 4 {flags} -o out.ome.tif", *python(result))
    pixels = tifffile.xml2dict(tifffile.tiffcomment("out.ome.tif"))["OME"]["Image"]["Pixels"]
    assert [plane["DeltaT"] for plane in pixels["Plane"]] == times
    assert "evenly" not in said
    assert "not evenly spaced" in cli("merge -o out.ome.zarr")


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: data[:-9] + b"<" * 9])
def test_an_ome_tiff_without_its_whole_description_is_refused(damage):
    tifffile.imwrite("in.ome.tif", noise(2, 2, 8, 8), metadata={"axes": "ZCYX"})
    Path("in.ome.tif").write_bytes(damage(Path("in.ome.tif").read_bytes()))
    assert "damaged" in cli("split in.ome.tif --tile 4", status=2)


@pytest.mark.parametrize(("depths", "is_lost"), [([7, 6], True), ([6, 7], False), ([6, 6], False)])
def test_slices_that_an_origin_cannot_describe_get_a_warning(depths, is_lost):
    sizes = {f"PhysicalSize{axis}": 1 for axis in "XYZ"}
    planes = {"PositionZ": depths, "PositionZUnit": ["µm"] * 2}
    metadata = {"axes": "ZYX", "Plane": planes} | sizes
    tifffile.imwrite("in.ome.tif", noise(2, 8, 8), metadata=metadata)
    assert "do not rise" not in cli("run -i in.ome.tif --tile 4 -o out.ome.tif", *python("b"))
    assert ("slices do not rise" in cli("merge -o out.ome.zarr")) == is_lost


def test_a_chosen_channel_brings_its_own_origin_and_time():
    keys = list(np.ndindex(2, 2, 2))
    planes = {"DeltaT": [10 * t + 2 * c for t, _, c in keys]}
    planes |= {"PositionZ": [z + 3 * c for _, z, c in keys], "PositionZUnit": ["µm"] * 8}
    metadata = {"axes": "TZCYX", "Plane": planes} | {f"PhysicalSize{axis}": 1 for axis in "XYZ"}
    tifffile.imwrite("in.ome.tif", noise(2, 2, 2, 8, 8), metadata=metadata)
    cli("run -i in.ome.tif --tile 8 --channels 1 -o out.ome.zarr", *python("b"))
    level = json.loads(read("out.ome.zarr/.zattrs"))["multiscales"][0]["datasets"][0]
    assert level["coordinateTransformations"][1]["translation"] == [2, 3, 0, 0]


def test_a_tiff_that_is_not_shown_as_it_is_stored_gets_a_warning():
    tifffile.imwrite("in.tif", np.zeros((8, 8), "u1"), photometric="miniswhite")
    assert "shows 0 as white" in cli("split in.tif --tile 4")


def test_the_other_files_of_an_ome_tiff_are_inputs_too():
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID>'
        "</TiffData>"
        for z in range(2)
    )
    sizes = 'SizeX="8" SizeY="8" SizeZ="2" SizeC="1" SizeT="1"'
    image = f'<Image><Pixels DimensionOrder="XYZCT" Type="uint8" {sizes}>{planes}</Pixels></Image>'

    def save_plane(z, value):
        description = f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}">{image}</OME>'
        plane = np.full((8, 8), value, "u1")
        tifffile.imwrite(f"{z}.ome.tif", plane, description=description, metadata=None)

    save_plane(0, 1), save_plane(1, 2)
    run = "run -i 0.ome.tif --tile 4 -o out.npy"
    cli(run, *python("b"))
    assert "Nothing to run" in cli(run)
    save_plane(1, 9)
    assert "1.ome.tif" in cli(run, status=2)
    cli(f"{run} --rerun-changed", *python("b"))
    assert load("out.npy")[:, 0, 0].tolist() == [1, 9]
