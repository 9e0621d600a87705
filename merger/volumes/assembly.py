"""Write a mosaic, or a job's tiles, as one volume."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpushard.base import Error, InputError, console
from gpushard.formats.kinds import Format
from gpushard.formats.npy import NpyFile
from gpushard.formats.volumes import files as volume_files
from gpushard.formats.volumes.geometry import Box
from gpushard.formats.volumes.volume import Metadata, Target
from gpushard.job import Plan
from gpushard.merger.results import Merge
from gpushard.merger.volumes import images
from gpushard.merger.volumes.mosaic import Mosaic, Tile


def write(merge: Merge) -> None:
    plan, results, path, options = merge.plan, merge.results, merge.draft, merge.options
    format, grid = volume_files.format_for(merge.name), plan.grid
    assert grid
    shards = [result.receipt.shard for result in results]
    tiles = [
        Tile(grid.box(at), result.verified(), f"shard {at}")
        for at, result in zip(shards, results, strict=True)
    ]
    mosaic = Mosaic(grid, tiles, list(map(grid.core, shards)))
    metadata = _metadata(plan)
    metadata = replace(
        metadata, attributes=metadata.attributes | {"gpushard": json.dumps(merge.provenance)}
    )
    if options.labels:
        write_labels(mosaic, path, format, metadata)
        return
    dtype, channels = _agreed(mosaic)
    if dtype.kind in "iu" and len(tiles) > 1:
        console.say(
            "The tiles hold integers. If those are labels, merge with --labels to join them."
        )
    target = Target((*grid.shape, *channels), dtype, tuple(grid.tile), metadata)
    _put_all(path, format, target, (images.blended if options.blend else images.cores)(mosaic))


def write_labels(mosaic: Mosaic, path: Path, format: Format, metadata: Metadata) -> None:
    from gpushard.merger.volumes import labels

    stitching = labels.stitch(mosaic)
    grid = mosaic.grid
    target = Target(tuple(grid.shape), stitching.dtype, tuple(grid.tile), metadata, compress=True)
    _put_all(path, format, target, labels.relabelled(mosaic, stitching))
    stitching.report()


def _put_all(path: Path, format: Format, target: Target, blocks: Iterable[tuple[Box, Any]]) -> None:
    with volume_files.created(path, format, target) as put:
        for box, array in blocks:
            put(box, array)


def _agreed(mosaic: Mosaic) -> tuple[Any, tuple[int, ...]]:
    """The tiles' type and channels."""
    first = None
    for tile in mosaic.tiles:
        file = NpyFile(tile.path)
        found = file.dtype, file.shape[len(mosaic.grid.shape) :]
        first = first or found
        if found != first:
            raise Error(
                f"The results disagree: {tile.name} is {found[0]} with channels {list(found[1])}, "
                f"but {mosaic.tiles[0].name} is {first[0]} with {list(first[1])}. "
                "If they are labels, merge with --labels."
            )
    assert first is not None
    return first


def _metadata(plan: Plan) -> Metadata:
    try:
        with volume_files.opened(Path(plan.paths[0]), plan.details["inner"][0]) as original:
            return original.metadata
    except (OSError, InputError):
        console.warn(f"{plan.paths[0]} cannot be read, so its voxel size and attributes are lost.")
        return Metadata()
