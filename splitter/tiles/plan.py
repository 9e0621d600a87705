"""Work out a volume's axes, and the grid of its tiles."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gpushard.base import InputError, UsageError, console
from gpushard.formats import volume_files
from gpushard.formats.volumes import axes as named_axes, levels
from gpushard.formats.volumes.geometry import Grid, TileRequirements
from gpushard.formats.volumes.volume import Choice, Volume
from gpushard.job import Job, Plan, Shard, inputs
from gpushard.job.plan_details import TileDetails
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import FOR_TILES, MAX_SHARDS, SIZES, SplitOptions

_COSTLY = 3


def make_plan(job: Job, names: list[Named], options: SplitOptions, folder: Path) -> Plan:
    if options.given().keys() & SIZES:
        raise UsageError("A volume's shards are its tiles, so give --tile and no other size.")
    options.allow_only("volumes", *FOR_TILES, "tile", "inner", "paired")
    entries = tuple(inputs.fingerprint(job, named.path) for named in names)
    stored, found = zip(*(_inspect(named, options) for named in names), strict=True)
    for named, one in zip(names, found, strict=True):
        if one.shape != found[0].shape or len({one.axes, found[0].axes} - {""}) > 1:
            raise InputError(
                f"Volumes that are tiled together must have one shape, but {named} is "
                f"{_described(one)} and {names[0]} is {_described(found[0])}."
            )
        if one.warning:
            console.warn(f"{named} {one.warning}.")
    entries += tuple(inputs.fingerprint(job, path) for one in found for path in one.linked)
    first = next((one for one in found if one.axes), found[0])
    grid = _grid(first, names[0], options)
    channels = first.shape[len(grid.shape) :]
    voxel_bytes = math.prod(channels) * sum(one.dtype.itemsize for one in found)
    shards = shards_of(grid, voxel_bytes)
    _announce(grid, first, [shard.weight // voxel_bytes for shard in shards], options)
    details = TileDetails(
        grid,
        inner=[named.inner for named in names],
        formats=[volume_files.format_of(named.path).name for named in names],
        series=options.series,
        channels=options.channels or (),
    )
    if any(stored):
        details = replace(details, axes=stored, view=first.axes)
    if options.needs:
        details = replace(details, needs=[options.needs.halo, options.needs.align])
    if options.normalize:
        measured = [_levels(*both, grid, options) for both in zip(names, stored, strict=True)]
        details = replace(details, levels=measured)
    return Plan("tiles", entries, options.given(), details, shards)


def shards_of(grid: Grid, voxel_bytes: int) -> tuple[Shard, ...]:
    return tuple(
        Shard(0, at, at + 1, math.prod(grid.padded(at)) * voxel_bytes) for at in range(len(grid))
    )


def by(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def _inspect(named: Named, options: SplitOptions) -> tuple[str, Volume]:
    """The volume's axes as they are stored, if they are named, and its view."""
    with volume_files.opened(named.path, named.inner, "", Choice(options.series)) as found:
        axes = _axes(named, found, options)
    with volume_files.opened(named.path, named.inner, axes, _choice(options)) as found:
        is_shaped = axes or 2 <= len(found.shape) <= 4
        if found.dtype.kind not in "biufc" or not is_shaped or 0 in found.shape:
            raise InputError(
                f"{named} holds {found.dtype} of shape {found.shape}. Tiling needs numbers along "
                "two or three axes, and perhaps channels after them. Name other axes with --axes."
            )
        found.get(tuple(slice(n - 1, n) for n in found.shape))  # a cut-off file shows now
        return axes, found


def _choice(options: SplitOptions) -> Choice:
    return Choice(options.series, options.channels or ())


def _axes(named: Named, found: Volume, options: SplitOptions) -> str:
    axes = options.axes or found.axes
    if found.is_appended and not options.axes:
        raise UsageError(
            f"{named} holds {found.shape[0]:,} separate images of one size. If they are the slices "
            f"of one stack, say --axes {found.axes or 'ZYX'}. Or choose one with --series."
        )
    if options.channels and not axes:
        raise UsageError(
            f"{named} is {by(found.shape)}, and does not say which axis has the channels. For "
            "--channels, name its axes with --axes, as in CYX."
        )
    if axes and (len(axes) != len(found.shape) or not named_axes.are_valid(axes)):
        raise UsageError(
            f"The axes {axes} do not suit {named}, which is {by(found.shape)}. With --axes, name "
            "each once as T, C, Z, Y or X."
        )
    # Three lengths, or a network with three axes, take the frames of a stack for its depth.
    wants_depth = _given_axes(options) == 3 and "Z" not in axes and not options.axes
    wants_depth = wants_depth and not (options.channels and axes.startswith("C"))
    return axes[0].replace("T", "Z").replace("C", "Z") + axes[1:] if wants_depth and axes else axes


def _given_axes(options: SplitOptions) -> int:
    """The number of axes that the flags have a length for; 1 if they do not tell."""
    lengths = [len(values or ()) for values in (options.tile, options.halo, options.align)]
    is_over_time = options.needs and "T" in options.needs.axes
    return max(1, *lengths, 3 * bool(is_over_time))


def _grid(found: Volume, named: Named, options: SplitOptions) -> Grid:
    needs, time = options.needs, found.shape[: found.axes.count("T")]
    if found.axes:
        axes = len(named_axes.space(found.axes))
    elif (axes := _given_axes(options)) == 1:
        axes = len(needs.axes) if needs else min(3, len(found.shape))
    space, channels = found.shape[len(time) :][:axes], found.shape[len(time) + axes :]
    if needs:
        _check_suits(needs, named, found, space, channels)
    given = {
        "tile": options.tile or (needs.tile_for(space, math.prod(time)) if needs else ()),
        "halo": options.halo or (needs.halo if needs else 0,),
        "align": options.align or (needs.align if needs else 1,),
    }
    for name, values in given.items():
        if len(values) not in (1, axes) or axes > 3 or len(space) < axes or len(channels) > 1:
            slices = " For slice by slice, name Z as T in --axes." * ("Z" in found.axes)
            raise UsageError(
                f"--{name} {','.join(map(str, values))} does not suit {named}, which is "
                f"{_described(found)}. Give --tile, --halo and --align each as one number, or all "
                f"as Z,Y,X or Y,X. Channels and time are left out.{slices}"
            )
    tile, halo, align = (tuple(values) * (axes // len(values)) for values in given.values())
    if any(step > max(sides) for step, *sides in zip(align, space, tile, strict=True)):
        raise UsageError(
            f"--align {by(align)} is larger than both the tile and the volume, "
            f"{by(space)}. It is the network's pooling factor, such as 8."
        )
    if needs:
        Grid(space, tile, halo, align).check_halo(needs.halo)
    frames = len(time)
    grid = Grid(time + space, (1,) * frames + tile, (0,) * frames + halo, (1,) * frames + align)
    if len(grid) > MAX_SHARDS:
        raise UsageError(
            f"That makes {len(grid):,} tiles, and the limit is {MAX_SHARDS:,}. Raise --tile."
        )
    return grid


def _check_suits(
    needs: TileRequirements,
    named: Named,
    found: Volume,
    space: Sequence[int],
    channels: Sequence[int],
) -> None:
    if len(space) != len(needs.axes) or needs.channels % math.prod(channels):
        raise UsageError(
            f"The model takes {needs.axes} with {console.count(needs.channels, 'channel')}, and "
            f"{named} is {_described(found)}. If that is read wrongly, give --axes. For a 2-D "
            "model slice by slice, name Z as T there."
        )


def _levels(named: Named, axes: str, grid: Grid, options: SplitOptions) -> dict[str, Any]:
    assert options.normalize
    with volume_files.opened(named.path, named.inner, axes, _choice(options)) as volume:
        if volume.dtype.kind == "c":
            raise UsageError(f"--normalize needs real numbers, and {named} holds complex ones.")
        found = levels.measure(volume, len(grid.shape), options.normalize)
    sums = (f"(x - {a:g}) / {b:g}" for a, b in zip(found.offset[:8], found.scale, strict=False))
    console.info(f"Normalising {named} as {', '.join(sums)}.")
    return asdict(found)


def _announce(grid: Grid, found: Volume, sizes: list[int], options: SplitOptions) -> None:
    cost, frames = sum(sizes) / math.prod(grid.shape), found.axes.count("T")
    channels = "".join(f" with {length} channels" for length in found.shape[len(grid.shape) :])
    time = f"{grid.shape[0]:,} time points of " * frames
    console.info(
        f"Read as {time}{by(grid.shape[frames:])} voxels of {found.dtype}{channels}: "
        f"{console.count(len(grid), 'tile')} ({by(grid.counts)}), the largest "
        f"{by(grid.padded(sizes.index(max(sizes)))[frames:])} with its halo. "
        f"The overlap adds {cost - 1:.0%} to the voxels computed."
    )
    if cost > _COSTLY and options.tile:
        console.warn("most of the work will go into halos. A larger --tile would save it.")
    if math.prod(grid.counts[frames:]) > 1 and not any(grid.halo):
        console.warn("without --halo, seams may show, and labels cannot be joined across them.")
    if options.pad and max(grid.align) == 1 and not options.needs:
        console.warn("--pad has nothing to fill, as only --align makes tiles pass the borders.")


def _described(found: Volume) -> str:
    return by(found.shape) + f" ({found.axes})" * bool(found.axes)
