"""`merge --ffn`: join the subvolumes that Google's flood-filling networks have written."""

import os
import re
import shutil
import zipfile
from dataclasses import replace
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

_NAME = re.compile(r"seg-(-?\d+)_(-?\d+)_(-?\d+)\.npz")
_BLOCK = (128, 128, 128)


def merge(folder: Path, output: str, options: MergeOptions) -> None:
    if options.blend or options.clean or options.partial:
        raise UsageError("--blend, --clean and --partial do not apply to --ffn.")
    extras.require("volumes", "cc3d", "scipy", *["PIL"] * bool(options.preview))
    format, corners = volume_files.format_for(output), _find(folder)
    inputs = list(map(str, corners.values()))
    path = destination.check(
        None, inputs, output, force=options.force, folder=bool(format.folder_test)
    )
    assert path is not None
    if options.preview:
        destination.check(None, inputs, options.preview, force=options.force, folder=False)
    with destination.writing(path) as draft, storage.drafting(path.parent) as workshop:
        workshop.mkdir()
        origin = tuple(map(min, zip(*corners, strict=True)))
        tiles = [
            _unpack(file, tuple(np.subtract(corner, origin).tolist()), workshop / f"{at}.npy")
            for at, (corner, file) in enumerate(corners.items())
        ]
        shape = tuple(map(max, zip(*(tile.box.stop for tile in tiles), strict=True)))
        console.info(
            f"Found {console.count(len(tiles), 'subvolume')}, which span z,y,x = {shape} "
            f"from the corner {origin}."
        )
        mosaic = Mosaic(Grid(shape, _BLOCK, (0, 0, 0), (1, 1, 1)), tiles, None)
        is_ome = volume_files.is_ome(output)
        target = Target(shape, None, _BLOCK, Metadata(origin=origin), is_ome=is_ome)
        assembly.write_labels(mosaic, draft, format, replace(target, axes="ZYX" * is_ome), "")
    if options.preview:
        from gpushard.merger.volumes import preview

        outlines = [tile.box for tile in tiles]
        preview.save(None, path, outlines, options.preview, labels=True, axes="")


def _find(folder: Path) -> dict[tuple[int, ...], Path]:
    """By corner, as z, y, x. The names have it as x, y, z."""
    found: dict[tuple[int, ...], Path] = {}
    for root, _, names in os.walk(folder):
        for match in filter(None, map(_NAME.fullmatch, names)):
            corner, file = tuple(map(int, match.groups()[::-1])), Path(root, match[0])
            if found.setdefault(corner, file) != file:
                raise InputError(f"{file} and {found[corner]} are the same subvolume. Remove one.")
    if not found:
        raise InputError(f"--ffn {folder}: there is no seg-X_Y_Z.npz file in that folder.")
    return dict(sorted(found.items()))


def _unpack(file: Path, start: tuple[int, ...], plain: Path) -> Tile:
    """Unpack the labels, so that boxes can be read. The other members are pickles: never read."""
    with reading(file, "from an FFN run that did not finish"):
        with (
            zipfile.ZipFile(file) as archive,
            archive.open("segmentation.npy") as packed,
            open(plain, "xb") as unpacked,
        ):
            shutil.copyfileobj(packed, unpacked, storage.CHUNK)
        shape = NpyFile(plain).shape
    if len(shape) != 3 or 0 in shape:
        raise InputError(f"{file} holds no 3-D segmentation: its shape is {shape}.")
    return Tile(Box(start, tuple(np.add(start, shape).tolist())), plain, str(file))
