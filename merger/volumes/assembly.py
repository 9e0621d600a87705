"""Write a job's tiles, or any other mosaic, as one volume with the input's metadata."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpushard.base import Error, InputError, console
from gpushard.formats import volume_files
from gpushard.formats.format_table import Format
from gpushard.formats.npy import NpyFile
from gpushard.formats.volumes import axis_order
from gpushard.formats.volumes.geometry import Grid
from gpushard.formats.volumes.volume import Choice, Metadata, Target
from gpushard.job import Plan
from gpushard.job.plan_details import TileDetails
from gpushard.job.result_details import TileResultDetails
from gpushard.merger.results import MergeRequest, Result
from gpushard.merger.volumes import images
from gpushard.merger.volumes.mosaic import Mosaic, Tile

#: A segmentation's dtype until the objects are counted. `write_labels` widens it if necessary.
SMALLEST_LABEL_DTYPE: np.dtype = np.dtype(np.uint16)


def prepare(request: MergeRequest) -> Callable[[], None]:
    """Check that the output's format can hold the tiles, and return a function that writes them."""
    plan = request.plan
    results = request.results
    format = volume_files.output_format(request.name)
    mosaic = _make_mosaic(output_grid(plan, results), results)
    dtype = SMALLEST_LABEL_DTYPE
    channel_shape: tuple[int, ...] = ()
    if not request.options.labels:
        dtype, channel_shape = _common_dtype_and_channels(mosaic)
    scale = _tile_details(results[0]).scale
    metadata = _output_metadata(plan, scale, quiet=request.is_early_check)
    attributes = metadata.attributes | {"gpushard": json.dumps(request.provenance)}
    target, stored_order = _describe_output(plan, mosaic.grid, request.name, dtype, channel_shape)
    target = replace(target, metadata=replace(metadata, attributes=attributes))
    if target.is_ome and not plan.details_as(TileDetails).view:
        target = _with_space_names(target, metadata.space_names)
    volume_files.stored_axes(format, target, stored_order)  # This rejects an unsuitable format.
    if not request.is_early_check:
        is_ome_tiff = target.is_ome and not format.folder_test  # OME-Zarr is a folder.
        _warn_of_uneven_spacing(metadata, request.name, is_ome_tiff=is_ome_tiff)

    def write() -> None:
        if request.options.labels:
            write_labels(mosaic, request.temp_path, format, target, stored_order)
        else:
            _write_image(request, mosaic, format, target, stored_order)

    return write


def check_axes(plan: Plan, name: str) -> None:
    """Reject, before any computing, an output whose format cannot hold this plan's axes."""
    assert plan.grid
    target, stored_order = _describe_output(plan, plan.grid, name, np.dtype(np.float32), ())
    volume_files.stored_axes(volume_files.output_format(name), target, stored_order)


def output_grid(plan: Plan, results: Sequence[Result]) -> Grid:
    """Return the output's grid. It differs from the plan's grid if the model resizes the tiles."""
    assert plan.grid
    first = results[0]
    scale = _tile_details(first).scale
    for result in results:
        if _tile_details(result).scale != scale:
            raise Error(
                f"The results disagree: the tiles of shards {first.receipt.shard} and "
                f"{result.receipt.shard} were resized by different factors. The model may be "
                "cropping the tiles."
            )
    return plan.grid.scaled(scale) if scale else plan.grid


def write_labels(
    mosaic: Mosaic, path: Path, format: Format, target: Target, stored_order: str
) -> None:
    """Stitch the tiles' labels, and write them compressed, in a dtype that holds every label."""
    from gpushard.merger.volumes import labels

    stitching = labels.stitch(mosaic)
    target = replace(target, dtype=stitching.dtype, compress=True)
    with volume_files.create_volume(path, format, target, stored_order) as put:
        for box, array in labels.relabelled_blocks(mosaic, stitching):
            put(box, array)
    stitching.report()


def _write_image(
    request: MergeRequest, mosaic: Mosaic, format: Format, target: Target, stored_order: str
) -> None:
    if target.dtype.kind in "iu" and len(mosaic.tiles) > 1:
        console.notice(
            "The tiles hold integers. If those are labels, merge with --labels to join them."
        )
    should_blend = request.options.blend
    if should_blend and all(_tile_details(result).exact for result in request.results):
        console.info("This model's tiles have no seams, so they are not blended.")
        should_blend = False
    blocks = images.blended_blocks(mosaic) if should_blend else images.cropped_blocks(mosaic)
    with volume_files.create_volume(request.temp_path, format, target, stored_order) as put:
        for box, array in blocks:
            put(box, array)


def _make_mosaic(grid: Grid, results: Sequence[Result]) -> Mosaic:
    """Verify the results, and place each on the grid."""
    tiles = []
    cores = []
    for result in results:
        shard = result.receipt.shard
        tiles.append(Tile(grid.box(shard), result.verified_path(), f"shard {shard}"))
        cores.append(grid.core(shard))
    return Mosaic(grid, tiles, cores)


def _describe_output(
    plan: Plan, grid: Grid, name: str, dtype: np.dtype, channel_shape: tuple[int, ...]
) -> tuple[Target, str]:
    """Describe the output without its metadata, and return the order in which to store its axes.

    The target's axes are in the order that the worker saw. The output is stored in the input's
    order, with a channel axis added or removed to match the results.
    """
    details = plan.details_as(TileDetails)
    is_ome = volume_files.is_ome(name)
    axes = details.view.replace("C", "")
    if not axes and is_ome:  # OME formats always name their axes.
        axes = "ZYX"[-len(grid.shape) :]
    if axes and channel_shape:
        axes += "C"
    stored_order = details.axes_of(0) or axes
    input_has_channels = "C" in details.view or details.channels
    is_trial = bool(details.origin)  # Only a trial's plan covers a box within the volume.
    if is_trial:  # A trial compares its outputs in the worker's order.
        stored_order = axes
    elif input_has_channels and not channel_shape:
        stored_order = stored_order.replace("C", "")
    if "C" in axes and "C" not in stored_order:
        stored_order += "C"
    shape = (*grid.shape, *channel_shape)
    return Target(
        shape, dtype, tuple(grid.tile), Metadata(), axes=axes, is_ome=is_ome
    ), stored_order


def _with_space_names(target: Target, names: str) -> Target:
    """Give the spatial axes their true names, for an input such as an MRC map with permuted axes.

    This matters for the OME formats, which store the names.
    """
    space = axis_order.only_space(target.axes)
    if sorted(names) != sorted(space):
        return target
    return replace(target, axes=target.axes.replace(space, names))


def _warn_of_uneven_spacing(metadata: Metadata, name: str, *, is_ome_tiff: bool) -> None:
    """Warn if the output loses uneven time or slice spacing, which only OME-TIFF can store."""
    if metadata.has_uneven_times and not is_ome_tiff:
        console.warn(
            f"The input's time points are not evenly spaced, which {name} cannot record. To keep "
            "the time of each point, merge into .ome.tif."
        )
    if metadata.has_uneven_slices and not (is_ome_tiff and metadata.native_geometry):
        console.warn(
            f"The input's slices do not rise in even steps of one voxel, but {name} will record "
            "them as if they did. Only an .ome.tif output of the same size as the input keeps the "
            "position of each slice."
        )


def _tile_details(result: Result) -> TileResultDetails:
    assert isinstance(result.receipt.details, TileResultDetails)
    return result.receipt.details


def _common_dtype_and_channels(mosaic: Mosaic) -> tuple[np.dtype, tuple[int, ...]]:
    """Return the tiles' dtype and the shape of their channels. Raise an error if tiles differ."""

    def describe(tile: Tile) -> tuple[np.dtype, tuple[int, ...]]:
        file = NpyFile(tile.path)
        return file.dtype, file.shape[len(mosaic.grid.shape) :]

    first_tile, *other_tiles = mosaic.tiles
    first_dtype, first_channels = describe(first_tile)
    for tile in other_tiles:
        dtype, channels = describe(tile)
        if dtype != first_dtype or channels != first_channels:
            raise Error(
                f"The results disagree: {tile.name} is {dtype} with channels {list(channels)}, but "
                f"{first_tile.name} is {first_dtype} with {list(first_channels)}. If the tiles "
                "hold labels, merge with --labels."
            )
    return first_dtype, first_channels


def _output_metadata(plan: Plan, scale: Sequence[Sequence[int]], *, quiet: bool) -> Metadata:
    """Return the first input's metadata, adjusted if the results are resized by `scale`.

    If the input cannot be read, return empty metadata, with a warning unless `quiet` is set.
    """
    details = plan.details_as(TileDetails)
    path = Path(plan.inputs[0].path)
    choice = Choice(details.series, details.channels)
    try:
        with volume_files.open_volume(
            path, details.inner[0], details.axes_of(0), choice
        ) as original:
            metadata = original.metadata
    except (OSError, InputError):
        if not quiet:
            console.warn(f"{path} cannot be read, so its voxel size and attributes are lost.")
        return Metadata()
    if metadata.voxel_size:
        # The leading axes for which the input gives no size get 0, which means unknown.
        spatial_axis_count = len(details.grid.shape) - details.time_axes
        unknown_sizes = (0.0,) * (spatial_axis_count - len(metadata.voxel_size))
        metadata = replace(metadata, voxel_size=unknown_sizes + metadata.voxel_size)
    return _resized_metadata(metadata, scale) if scale else metadata


def _resized_metadata(metadata: Metadata, scale: Sequence[Sequence[int]]) -> Metadata:
    """Adjust the voxel size and the origin to resized voxels.

    The attributes and the format's own geometry are dropped, because they may no longer be true.
    """
    old_sizes = metadata.voxel_size or ()
    new_sizes = tuple(
        size * denominator / numerator
        for size, (numerator, denominator) in zip(old_sizes, scale, strict=False)
    )
    origin = metadata.origin
    if new_sizes:
        # The origin is the centre of the first voxel, so it moves by half of the change in size.
        axes = zip(origin or [0] * len(new_sizes), new_sizes, old_sizes, strict=False)
        origin = tuple(centre + (new - old) / 2 for centre, new, old in axes)
    return replace(
        metadata, voxel_size=new_sizes or None, origin=origin, attributes={}, native_geometry={}
    )
