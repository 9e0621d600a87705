"""Work out a volume's axes, and the grid of its tiles."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from gpushard.base import InputError, UsageError, console
from gpushard.base.json_types import JsonObject
from gpushard.formats import volume_files
from gpushard.formats.volumes import axis_order, levels
from gpushard.formats.volumes.geometry import Grid, TileRequirements
from gpushard.formats.volumes.volume import Choice, Volume
from gpushard.job import Job, Plan, Shard, inputs
from gpushard.job.plan_details import TileDetails
from gpushard.splitter.input_names import NamedInput
from gpushard.splitter.options import MAX_SHARDS, SHARD_SIZE_OPTIONS, TILE_OPTIONS, SplitOptions

#: Warn if the tiles, with their halos, hold more than this many times the volume's voxels.
_COSTLY_OVERLAP = 3
_MAX_CHANNELS_SHOWN = 8


def make_plan(job: Job, names: list[NamedInput], options: SplitOptions, folder: Path) -> Plan:
    """Plan one or more volumes of the same shape, which are all cut by one grid."""
    if options.to_json().keys() & SHARD_SIZE_OPTIONS:
        raise UsageError(
            "A volume's shards are its tiles, so use --tile and no other flag for the shard size."
        )
    options.allow_only("volumes", *TILE_OPTIONS, "tile", "inner", "paired")
    entries = [inputs.fingerprint(job, named.path) for named in names]
    stored_axes, volumes = zip(*(_inspect(named, options) for named in names), strict=True)
    _check_volumes(names, volumes)
    entries += [inputs.fingerprint(job, path) for volume in volumes for path in volume.linked]
    # If only some of the volumes name their axes, those names apply to all volumes.
    reference = next((volume for volume in volumes if volume.axes), volumes[0])
    grid = _make_grid(reference, names[0], options)
    channel_count = math.prod(reference.shape[len(grid.shape) :])
    voxel_bytes = channel_count * sum(volume.dtype.itemsize for volume in volumes)
    shards = tile_shards(grid, voxel_bytes)
    _announce(grid, reference, [shard.weight // voxel_bytes for shard in shards], options)
    details = TileDetails(
        grid,
        inner=[named.inner for named in names],
        formats=[volume_files.input_format(named.path).name for named in names],
        series=options.series,
        channels=options.channels or (),
    )
    if any(stored_axes):
        details = replace(details, axes=stored_axes, view=reference.axes)
    if options.needs:
        details = replace(details, needs=[options.needs.halo, options.needs.align])
    if options.normalize:
        measured = [
            _measure_levels(named, axes, grid, options)
            for named, axes in zip(names, stored_axes, strict=True)
        ]
        details = replace(details, levels=measured)
    return Plan("tiles", tuple(entries), options.to_json(), details, shards)


def tile_shards(grid: Grid, voxel_bytes: int) -> tuple[Shard, ...]:
    """Return one shard for each tile. A shard's weight is the size of the padded tile in bytes."""
    return tuple(
        Shard(0, index, index + 1, math.prod(grid.padded_shape(index)) * voxel_bytes)
        for index in range(len(grid))
    )


def format_shape(shape: Sequence[int]) -> str:
    """Format a shape for a message, as in "64 x 256 x 256"."""
    return " x ".join(map(str, shape))


def _inspect(named: NamedInput, options: SplitOptions) -> tuple[str, Volume]:
    """Return the names of the stored axes ("" if unnamed), and the volume as a worker sees it.

    The volume's file is closed again, so only the volume's description can be used.
    """
    with volume_files.open_volume(named.path, named.inner, "", Choice(options.series)) as stored:
        axes = _stored_axes(named, stored, options)
    with volume_files.open_volume(named.path, named.inner, axes, _choice(options)) as volume:
        has_usable_axes = bool(axes) or 2 <= len(volume.shape) <= 4
        if volume.dtype.kind not in "biufc" or not has_usable_axes or 0 in volume.shape:
            raise InputError(
                f"{named} holds {volume.dtype} of shape {volume.shape}. Tiling needs numbers along "
                "two or three axes, and perhaps channels after them. Name other axes with --axes."
            )
        # Read the last voxel, so that a truncated file is reported now.
        volume.get(tuple(slice(length - 1, length) for length in volume.shape))
        return axes, volume


def _check_volumes(names: Sequence[NamedInput], volumes: Sequence[Volume]) -> None:
    """Reject volumes that differ in shape or in named axes, and print each volume's warning."""
    first = volumes[0]
    for named, volume in zip(names, volumes, strict=True):
        axes_conflict = volume.axes and first.axes and volume.axes != first.axes
        if volume.shape != first.shape or axes_conflict:
            raise InputError(
                f"Volumes that are tiled together must have one shape, but {named} is "
                f"{_describe(volume)} and {names[0]} is {_describe(first)}."
            )
        if volume.warning:
            console.warn(f"{named} {volume.warning}.")


def _choice(options: SplitOptions) -> Choice:
    return Choice(options.series, options.channels or ())


def _stored_axes(named: NamedInput, volume: Volume, options: SplitOptions) -> str:
    """Return the names of the volume's axes, from --axes or from the file. Return "" if unnamed."""
    axes = options.axes or volume.axes
    if volume.is_stacked_from_images and not options.axes:
        raise UsageError(
            f"{named} holds {volume.shape[0]:,} separate images of one size. If they are the "
            f"slices of one stack, use --axes {volume.axes or 'ZYX'}. Otherwise, choose one image "
            "with --series."
        )
    if options.channels and not axes:
        raise UsageError(
            f"{named} is {format_shape(volume.shape)}, and does not say which axis has the "
            "channels. To use --channels, name the axes, for example with --axes CYX."
        )
    if axes and (len(axes) != len(volume.shape) or not axis_order.are_valid(axes)):
        raise UsageError(
            f"The axes {axes} do not suit {named}, which is {format_shape(volume.shape)}. With "
            "--axes, name each axis once, as T, C, Z, Y or X."
        )
    # If the flags or the model call for three axes and the file has no Z, then the file's first
    # axis is treated as Z. That does not apply to a channel axis from which --channels selects.
    needs_depth = _requested_axis_count(options) == 3 and "Z" not in axes and not options.axes
    can_be_depth = axes.startswith("T") or (axes.startswith("C") and not options.channels)
    if needs_depth and can_be_depth:
        return "Z" + axes[1:]
    return axes


def _requested_axis_count(options: SplitOptions) -> int:
    """Return the number of axes that the flags or the model imply, or 1 if they imply none."""
    counts = [len(lengths or ()) for lengths in (options.tile, options.halo, options.align)]
    if options.needs and "T" in options.needs.axes:
        counts.append(3)
    return max(1, *counts)


def _spatial_axis_count(volume: Volume, options: SplitOptions) -> int:
    """Return the number of axes along which the volume is tiled, not counting time."""
    if volume.axes:
        return len(axis_order.only_space(volume.axes))
    requested = _requested_axis_count(options)
    if requested > 1:
        return requested
    if options.needs:
        return len(options.needs.axes)
    return min(3, len(volume.shape))


def _make_grid(volume: Volume, named: NamedInput, options: SplitOptions) -> Grid:
    """Return the grid of tiles, from the flags or else from the model's requirements."""
    needs = options.needs
    time_axis_count = volume.axes.count("T")
    axis_count = _spatial_axis_count(volume, options)
    time_shape = volume.shape[:time_axis_count]
    space_shape = volume.shape[time_axis_count : time_axis_count + axis_count]
    channel_shape = volume.shape[time_axis_count + axis_count :]
    if needs:
        _check_suits_model(needs, named, volume, space_shape, channel_shape)
    lengths_by_flag = _requested_lengths(options, space_shape, math.prod(time_shape))
    is_tileable = axis_count <= 3 and len(space_shape) == axis_count and len(channel_shape) <= 1
    for flag, lengths in lengths_by_flag.items():
        if len(lengths) not in (1, axis_count) or not is_tileable:
            hint = ""
            if "Z" in volume.axes:
                hint = " To process each slice separately, write T instead of Z in --axes."
            raise UsageError(
                f"--{flag} {','.join(map(str, lengths))} does not suit {named}, which is "
                f"{_describe(volume)}. Give --tile, --halo and --align each as one number, or all "
                f"as Z,Y,X or Y,X. Do not include channels or time.{hint}"
            )
    tile = _for_each_axis(lengths_by_flag["tile"], axis_count)
    halo = _for_each_axis(lengths_by_flag["halo"], axis_count)
    align = _for_each_axis(lengths_by_flag["align"], axis_count)
    for step, volume_length, tile_length in zip(align, space_shape, tile, strict=True):
        if step > max(volume_length, tile_length):
            raise UsageError(
                f"--align {format_shape(align)} is larger than both the tile and the volume, "
                f"{format_shape(space_shape)}. --align should be the network's pooling factor, "
                "such as 8."
            )
    if needs:
        Grid(space_shape, tile, halo, align).check_halo(needs.halo)
    if time_axis_count:  # Each time point is tiled separately.
        grid = Grid(time_shape + space_shape, (1, *tile), (0, *halo), (1, *align))
    else:
        grid = Grid(space_shape, tile, halo, align)
    if len(grid) > MAX_SHARDS:
        raise UsageError(
            f"That makes {len(grid):,} tiles, and the limit is {MAX_SHARDS:,}. Raise --tile."
        )
    return grid


def _requested_lengths(
    options: SplitOptions, space_shape: Sequence[int], time_points: int
) -> dict[str, Sequence[int]]:
    """Return the values of --tile, --halo and --align, with defaults for flags not given."""
    needs = options.needs
    if not needs:
        return {
            "tile": options.tile or (),
            "halo": options.halo or (0,),
            "align": options.align or (1,),
        }
    return {
        "tile": options.tile or needs.choose_tile(space_shape, time_points),
        "halo": options.halo or (needs.halo,),
        "align": options.align or (needs.align,),
    }


def _for_each_axis(lengths: Sequence[int], axis_count: int) -> tuple[int, ...]:
    """Return one length for each axis. A single length applies to all axes."""
    if len(lengths) == 1:
        return (lengths[0],) * axis_count
    return tuple(lengths)


def _check_suits_model(
    needs: TileRequirements,
    named: NamedInput,
    volume: Volume,
    space_shape: Sequence[int],
    channel_shape: Sequence[int],
) -> None:
    if len(space_shape) != len(needs.axes) or needs.channels % math.prod(channel_shape) != 0:
        raise UsageError(
            f"The model takes {needs.axes} with {console.count(needs.channels, 'channel')}, but "
            f"{named} is {_describe(volume)}. If the axes were detected wrongly, use --axes. To "
            "run a 2-D model on each slice, write T instead of Z in --axes."
        )


def _measure_levels(named: NamedInput, axes: str, grid: Grid, options: SplitOptions) -> JsonObject:
    """Measure the offsets and scales for --normalize, and return them as the plan saves them."""
    assert options.normalize
    with volume_files.open_volume(named.path, named.inner, axes, _choice(options)) as volume:
        if volume.dtype.kind == "c":
            raise UsageError(f"--normalize needs real numbers, but {named} holds complex numbers.")
        measured = levels.measure(volume, len(grid.shape), options.normalize)
    shown = zip(measured.offset[:_MAX_CHANNELS_SHOWN], measured.scale, strict=False)
    formulas = [f"(x - {offset:g}) / {scale:g}" for offset, scale in shown]
    console.info(f"Normalising {named} as {', '.join(formulas)}.")
    return asdict(measured)


def _announce(grid: Grid, volume: Volume, tile_voxels: list[int], options: SplitOptions) -> None:
    """Tell the user how the volume is tiled, and warn about settings that look like mistakes."""
    overlap_factor = sum(tile_voxels) / math.prod(grid.shape)
    time_axis_count = volume.axes.count("T")
    largest_tile = grid.padded_shape(tile_voxels.index(max(tile_voxels)))
    channels = "".join(f" with {length} channels" for length in volume.shape[len(grid.shape) :])
    time_points = f"{grid.shape[0]:,} time points of " if time_axis_count else ""
    console.info(
        f"Read as {time_points}{format_shape(grid.shape[time_axis_count:])} voxels of "
        f"{volume.dtype}{channels}: {console.count(len(grid), 'tile')} "
        f"({format_shape(grid.counts)}), the largest "
        f"{format_shape(largest_tile[time_axis_count:])} with its halo. The overlap adds "
        f"{overlap_factor - 1:.0%} to the voxels computed."
    )
    if overlap_factor > _COSTLY_OVERLAP and options.tile:
        console.warn("most of the work will go into halos. A larger --tile would reduce that work.")
    if math.prod(grid.counts[time_axis_count:]) > 1 and not any(grid.halo):
        console.warn("without --halo, seams may show, and labels cannot be joined across them.")
    if options.pad and max(grid.align) == 1 and not options.needs:
        console.warn(
            "--pad has nothing to fill, because tiles extend past the volume's borders only with "
            "--align."
        )


def _describe(volume: Volume) -> str:
    shape = format_shape(volume.shape)
    return f"{shape} ({volume.axes})" if volume.axes else shape
