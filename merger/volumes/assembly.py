"""Write a mosaic, or a job's tiles, as one volume."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.base import Error, InputError, console
from gpushard.formats import volume_files
from gpushard.formats.format_table import Format
from gpushard.formats.npy import NpyFile
from gpushard.formats.volumes import axes as named
from gpushard.formats.volumes.geometry import Grid
from gpushard.formats.volumes.volume import Choice, Metadata, Target
from gpushard.job import Plan
from gpushard.job.plan_details import TileDetails
from gpushard.job.result_details import TileResultDetails
from gpushard.merger.results import Merge, Result
from gpushard.merger.volumes import images
from gpushard.merger.volumes.mosaic import Mosaic, Tile


def prepare(merge: Merge) -> Callable[[], None]:
    """An output that cannot hold the results is refused at once."""
    plan, results, options = merge.plan, merge.results, merge.options
    format, grid = volume_files.format_for(merge.name), grid_of(merge.plan, merge.results)
    shards = [result.receipt.shard for result in results]
    tiles = [
        Tile(grid.box(at), result.verified(), f"shard {at}")
        for at, result in zip(shards, results, strict=True)
    ]
    mosaic = Mosaic(grid, tiles, list(map(grid.core, shards)))
    dtype, channels = (np.dtype(np.uint16), ()) if options.labels else _agreed(mosaic)
    metadata = _metadata(plan, _details(results[0]).scale, quietly=merge.is_trial)
    attributes = metadata.attributes | {"gpushard": json.dumps(merge.provenance)}
    target, wanted = target_of(plan, grid, merge.name, dtype, channels)
    target = replace(target, metadata=replace(metadata, attributes=attributes))
    if target.is_ome and not plan.details_as(TileDetails).view:
        target = _with_space_names(target, metadata.space_names)
    volume_files.stored_axes(format, target, wanted)
    if not merge.is_trial:
        is_ome_tiff = target.is_ome and not format.folder_test  # OME's other format is a folder
        _warn_of_uneven(metadata, merge.name, is_ome_tiff=is_ome_tiff)

    def write() -> None:
        if options.labels:
            write_labels(mosaic, merge.draft, format, target, wanted)
            return
        if dtype.kind in "iu" and len(tiles) > 1:
            console.info(
                "The tiles hold integers. If those are labels, merge with --labels to join them."
            )
        blends = options.blend and not all(_details(one).exact for one in results)
        if options.blend and not blends:
            console.info("This model's tiles have no seams, so they are not blended.")
        with volume_files.created(merge.draft, format, target, wanted) as put:
            for box, array in (images.blended if blends else images.cores)(mosaic):
                put(box, array)

    return write


def _warn_of_uneven(metadata: Metadata, name: str, *, is_ome_tiff: bool) -> None:
    """Only OME-TIFF has a time and a position for each plane."""
    if metadata.has_uneven_times and not is_ome_tiff:
        console.warn(
            f"The input's time points are not evenly spaced, which {name} cannot record. To keep "
            "the time of each, merge into .ome.tif."
        )
    if metadata.has_uneven_slices and not (is_ome_tiff and metadata.native_geometry):
        console.warn(
            f"The input's slices do not rise evenly by its voxel size, but {name} will say that "
            "they do. Only an .ome.tif of the input's size keeps the position of each."
        )


def check_axes(plan: Plan, name: str) -> None:
    """Refuse a format that could hold no results at all of this plan."""
    assert plan.grid
    target, wanted = target_of(plan, plan.grid, name, np.dtype(np.float32), ())
    volume_files.stored_axes(volume_files.format_for(name), target, wanted)


def grid_of(plan: Plan, results: Sequence[Result]) -> Grid:
    """The output's grid, which differs from the plan's if the model changes the size."""
    assert plan.grid
    scale = _details(results[0]).scale
    if odd := next((one for one in results if _details(one).scale != scale), None):
        raise Error(
            f"The results disagree: shards {results[0].receipt.shard} and {odd.receipt.shard} "
            "differ in size from their tiles by different factors. The model may be cropping them."
        )
    return plan.grid.scaled(scale) if scale else plan.grid


def target_of(
    plan: Plan, grid: Grid, name: str, dtype: Any, channels: tuple[int, ...]
) -> tuple[Target, str]:
    """The output without its metadata, and the order in which its axes should be stored."""
    details = plan.details_as(TileDetails)
    is_ome = volume_files.is_ome(name)
    view = details.view.replace("C", "") or "ZYX"[-len(grid.shape) :] * is_ome
    view += "C" * bool(view and channels)
    wanted = details.axes_of(0) or view
    if details.origin:  # a trial compares its samples as they are viewed
        wanted = view
    elif ("C" in details.view or details.channels) and not channels:
        wanted = wanted.replace("C", "")
    wanted += "C" * ("C" in view and "C" not in wanted)
    shape = (*grid.shape, *channels)
    return Target(shape, dtype, tuple(grid.tile), Metadata(), axes=view, is_ome=is_ome), wanted


def _with_space_names(target: Target, names: str) -> Target:
    """OME's formats name their axes, so those of a permuted map must get their true names."""
    space = named.space(target.axes)
    if sorted(names) != sorted(space):
        return target
    return replace(target, axes=target.axes.replace(space, names))


def write_labels(mosaic: Mosaic, path: Path, format: Format, target: Target, wanted: str) -> None:
    from gpushard.merger.volumes import labels

    stitching = labels.stitch(mosaic)
    target = replace(target, dtype=stitching.dtype, compress=True)
    with volume_files.created(path, format, target, wanted) as put:
        for box, array in labels.relabelled(mosaic, stitching):
            put(box, array)
    stitching.report()


def _details(result: Result) -> TileResultDetails:
    assert isinstance(result.receipt.details, TileResultDetails)
    return result.receipt.details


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


def _metadata(plan: Plan, scale: Sequence[Sequence[int]], *, quietly: bool) -> Metadata:
    details = plan.details_as(TileDetails)
    path, choice = Path(plan.paths[0]), Choice(details.series, details.channels)
    try:
        with volume_files.opened(path, details.inner[0], details.axes_of(0), choice) as original:
            metadata = original.metadata
    except (OSError, InputError):
        if not quietly:
            console.warn(f"{path} cannot be read, so its voxel size and attributes are lost.")
        return Metadata()
    space = len(details.grid.shape) - details.time_axes
    if sizes := metadata.voxel_size:
        sizes = (0.0,) * (space - len(sizes)) + sizes
    if not scale:
        return replace(metadata, voxel_size=sizes)
    # What else the input says of its geometry no longer holds.
    old, origin = sizes or (), metadata.origin
    if sizes := tuple(size * down / up for size, (up, down) in zip(old, scale, strict=False)):
        centres = zip(origin or [0] * len(sizes), sizes, old, strict=False)
        origin = tuple(at + (new - size) / 2 for at, new, size in centres)
    return replace(
        metadata, voxel_size=sizes or None, origin=origin, attributes={}, native_geometry={}
    )
