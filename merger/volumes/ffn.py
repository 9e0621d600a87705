"""Implement `merge --ffn`: join the subvolumes written by Google's flood-filling networks."""

import os
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np

from gpushard.base import InputError, UsageError, console, extras, reading, storage
from gpushard.formats import volume_files
from gpushard.formats.npy import NpyFile
from gpushard.formats.volumes.geometry import Box, Grid
from gpushard.formats.volumes.volume import Metadata, Target
from gpushard.merger import destination
from gpushard.merger.options import MergeOptions
from gpushard.merger.volumes import assembly
from gpushard.merger.volumes.mosaic import Mosaic, Tile

#: A subvolume's file name, such as seg-0_256_-128.npz. The numbers are its corner as x, y and z.
_FILE_NAME = re.compile(r"seg-(-?\d+)_(-?\d+)_(-?\d+)\.npz")
#: The output is written in blocks of this shape.
_BLOCK_SHAPE = (128, 128, 128)


def merge(folder: Path, output: str, options: MergeOptions) -> None:
    """Stitch the subvolumes under `folder` into one segmentation, and write it to `output`."""
    if options.blend or options.clean or options.partial:
        raise UsageError("--blend, --clean and --partial do not apply to --ffn.")
    modules = ["cc3d", "scipy"]
    if options.preview:
        modules.append("PIL")
    extras.require("volumes", *modules)
    format = volume_files.output_format(output)
    file_by_corner = _find_subvolumes(folder)
    inputs = list(map(str, file_by_corner.values()))
    path = destination.check(
        None, inputs, output, force=options.force, folder=bool(format.folder_test)
    )
    assert path is not None
    if options.preview:
        destination.check(None, inputs, options.preview, force=options.force, folder=False)
    with destination.writing_output(path) as temp_path, storage.drafting(path.parent) as scratch:
        scratch.mkdir()
        origin = tuple(min(coordinates) for coordinates in zip(*file_by_corner, strict=True))
        tiles = []
        for number, (corner, file) in enumerate(file_by_corner.items()):
            start = tuple(np.subtract(corner, origin).tolist())
            tiles.append(_unpack(file, start, scratch / f"{number}.npy"))
        far_corners = [tile.box.stop for tile in tiles]
        shape = tuple(max(coordinates) for coordinates in zip(*far_corners, strict=True))
        console.info(
            f"Found {console.count(len(tiles), 'subvolume')}, which span z,y,x = {shape} "
            f"from the corner {origin}."
        )
        grid = Grid(shape, _BLOCK_SHAPE, halo=(0, 0, 0), align=(1, 1, 1))
        is_ome = volume_files.is_ome(output)
        target = Target(
            shape,
            assembly.SMALLEST_LABEL_DTYPE,
            _BLOCK_SHAPE,
            Metadata(origin=origin),
            axes="ZYX" if is_ome else "",
            is_ome=is_ome,
        )
        mosaic = Mosaic(grid, tiles, cores=None)
        assembly.write_labels(mosaic, temp_path, format, target, stored_order="")
    if options.preview:
        from gpushard.merger.volumes import preview

        outlines = [tile.box for tile in tiles]
        preview.save(None, path, outlines, options.preview, labels=True, axes="")


def _find_subvolumes(folder: Path) -> dict[tuple[int, ...], Path]:
    """Map each subvolume's corner, as (z, y, x), to its file. The corners are in sorted order."""
    file_by_corner: dict[tuple[int, ...], Path] = {}
    for root, _, names in os.walk(folder):
        for name in names:
            match = _FILE_NAME.fullmatch(name)
            if not match:
                continue
            corner = tuple(map(int, reversed(match.groups())))
            file = Path(root, name)
            if corner in file_by_corner:
                raise InputError(
                    f"{file} and {file_by_corner[corner]} are the same subvolume. Remove one of "
                    "them."
                )
            file_by_corner[corner] = file
    if not file_by_corner:
        raise InputError(f"--ffn {folder}: there is no seg-X_Y_Z.npz file in that folder.")
    return dict(sorted(file_by_corner.items()))


def _unpack(file: Path, start: tuple[int, ...], npy_path: Path) -> Tile:
    """Extract a subvolume's labels to `npy_path`, so that parts of them can be read.

    The archive's other members are pickles, and are never read.
    """
    with reading(file, "from an FFN run that did not finish"):
        with (
            zipfile.ZipFile(file) as archive,
            archive.open("segmentation.npy") as packed,
            open(npy_path, "xb") as unpacked,
        ):
            shutil.copyfileobj(packed, unpacked, storage.CHUNK)
        shape = NpyFile(npy_path).shape
    if len(shape) != 3 or 0 in shape:
        raise InputError(f"{file} is not a 3-D segmentation: its shape is {shape}.")
    stop = tuple(np.add(start, shape).tolist())
    return Tile(Box(start, stop), npy_path, str(file))
