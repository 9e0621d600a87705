"""Draw a merged volume's middle slices, with the tiles outlined so that seams are easy to find."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

from gpushard.base import console, storage
from gpushard.formats import volume_files
from gpushard.formats.volumes.geometry import Box
from gpushard.formats.volumes.volume import Volume
from gpushard.job import Job, Plan
from gpushard.job.plan_details import TileDetails
from gpushard.merger import destination
from gpushard.merger.options import MergeOptions
from gpushard.merger.results import Result
from gpushard.merger.volumes import assembly

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray

#: The volume's longest axis is drawn this many pixels long.
_LONGEST_SIDE_PIXELS = 512
#: A slice is read in blocks whose sides have about this many voxels.
_BLOCK_SIDE = 2048
_MARGIN_PIXELS = 16
#: The gap between the top of a margin and the title in that margin.
_TITLE_OFFSET_PIXELS = 3
#: An outline consists of dashes of this length, with gaps twice as long.
_DASH_PIXELS = 3
_OUTLINE_COLOUR = (255, 255, 0)
#: The percentiles of an image's values that are drawn as black and as white.
_CONTRAST_PERCENTILES = (0.5, 99.5)
#: How much red, green and blue change from one label to the next. The steps are irrational, so that
#: consecutive labels get very different colours.
_COLOUR_STEPS = (0.8191725134, 0.6710436067, 0.5497004779)
#: The lowest value of each colour component of a label, so that no label looks like background.
_MIN_LABEL_BRIGHTNESS = 60


def save_for_job(
    job: Job, plan: Plan, results: Sequence[Result], output: Path, options: MergeOptions
) -> None:
    """Save the --preview of a job's output."""
    assert options.preview
    picture = draw_output(plan, results, output, labels=options.labels)
    _write(job, picture, destination.resolve(options.preview))


def draw_tile(plan: Plan, result: Result) -> Image.Image:
    """Draw the middle slices of one tile's result, in its first time point and channel."""
    assert plan.grid
    time_axes = plan.details_as(TileDetails).time_axes
    array = np.load(result.verified_path(), mmap_mode="r")[(0,) * time_axes]
    shape = array.shape[: len(plan.grid.shape) - time_axes]
    volume = Volume(array.shape, array.dtype, get=lambda slices: np.array(array[tuple(slices)]))
    return _draw(volume, [Box.from_spans([(0, length) for length in shape])], labels=False)


def draw_output(
    plan: Plan, results: Sequence[Result], output: Path, *, labels: bool
) -> Image.Image:
    """Draw the middle slices of a job's output, with the cores of the job's tiles outlined."""
    details = plan.details_as(TileDetails)
    grid = assembly.output_grid(plan, results)
    axes = _output_axes(details, output)
    tiles_per_time_point = math.prod(grid.counts[details.time_axes :])
    outlines = [
        Box.from_spans(grid.core(index).spans[details.time_axes :])
        for index in range(tiles_per_time_point)
    ]
    return _draw_file(output, outlines, labels=labels, axes=axes)


def save(
    job: Job | None, output: Path, outlines: Sequence[Box], name: str, *, labels: bool, axes: str
) -> None:
    """Save a preview of a volume as a PNG file. For a time series, draw the middle time point.

    Args:
        job: The job that records the preview as one of its outputs, if there is a job.
        output: The merged volume.
        outlines: The boxes to outline.
        name: The path of the PNG file.
        labels: Whether to draw the values as coloured labels, and not as grey levels.
        axes: The names of the volume's stored axes, or "" if they are unnamed.
    """
    picture = _draw_file(output, outlines, labels=labels, axes=axes)
    _write(job, picture, destination.resolve(name))


def _draw_file(path: Path, outlines: Sequence[Box], *, labels: bool, axes: str) -> Image.Image:
    with volume_files.open_volume(path, None, axes) as volume:
        if axes and "T" in volume.axes:
            volume = _middle_time_point(volume)
        return _draw(volume, outlines, labels=labels)


def _output_axes(details: TileDetails, output: Path) -> str:
    """Return the names of the output's stored axes, or "" if they are unnamed."""
    with volume_files.open_volume(output) as volume:
        if not details.view:
            return volume.axes if volume_files.is_ome(output.name) else ""
        if volume.axes:
            return volume.axes
        # The format does not name its axes, so use the names from the input. The worker may have
        # added or removed the channel axis.
        input_axes = details.axes_of(0) or details.view
        candidates = (input_axes, input_axes.replace("C", ""), input_axes + "C", details.view)
        return next((axes for axes in candidates if len(axes) == len(volume.shape)), "")


def _middle_time_point(volume: Volume) -> Volume:
    middle = volume.shape[0] // 2
    time_slice = slice(middle, middle + 1)
    return replace(
        volume, shape=volume.shape[1:], get=lambda slices: volume.get((time_slice, *slices))[0]
    )


def _draw(volume: Volume, outlines: Sequence[Box], *, labels: bool) -> Image.Image:
    """Draw the middle slice across each axis of a volume, or the whole of a 2-D image."""
    axis_count = len(outlines[0].shape)
    # Some formats drop a first axis of length 1.
    shape = volume.shape[:axis_count] if len(volume.shape) >= axis_count else (1, *volume.shape)
    scale = _LONGEST_SIDE_PIXELS / max(shape)
    cut_axes: list[int | None]
    if axis_count == 2:
        cut_axes = [None]
    elif shape[0] == 1:
        cut_axes = [0]
    else:
        cut_axes = [0, 1, 2]
    planes = [_read_middle_plane(volume, shape, axis, math.ceil(1 / scale)) for axis in cut_axes]
    finite = np.concatenate([plane[np.isfinite(plane)] for plane in planes])
    black, white = np.percentile(finite, _CONTRAST_PERCENTILES) if finite.size else np.zeros(2)
    panels = []
    for cut_axis, plane in zip(cut_axes, planes, strict=True):
        drawn_axes = [axis for axis in range(axis_count) if axis != cut_axis]
        height, width = (max(1, round(shape[axis] * scale)) for axis in drawn_axes)
        pixels = _label_colours(plane) if labels else _grey_levels(plane, black, white)
        panel = Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)
        title = ""
        boxes = outlines
        if cut_axis is not None:
            middle = shape[cut_axis] // 2
            title = f"{'zyx'[cut_axis]} = {middle}"
            boxes = [box for box in outlines if box.start[cut_axis] <= middle < box.stop[cut_axis]]
        panels.append((title, _with_outlines(panel, boxes, drawn_axes, scale)))
    return _stack_panels(panels)


def _read_middle_plane(
    volume: Volume, shape: Sequence[int], cut_axis: int | None, step: int
) -> NumpyArray:
    """Read every `step`th voxel of the middle slice across `cut_axis`, in the first channel."""
    block_side = step * max(1, _BLOCK_SIDE // step)
    slices_by_axis = []
    for axis, length in enumerate(shape):
        if axis == cut_axis:
            slices_by_axis.append([slice(length // 2, length // 2 + 1)])
        else:
            starts = range(0, length, block_side)
            slices_by_axis.append(
                [slice(start, min(length, start + block_side)) for start in starts]
            )
    row_axis, column_axis = (axis for axis in range(len(shape)) if axis != cut_axis)
    blocks = []
    for slices in product(*slices_by_axis):
        height = slices[row_axis].stop - slices[row_axis].start
        width = slices[column_axis].stop - slices[column_axis].start
        # If the file lacks the first axis of `shape`, then that axis gets no slice.
        block = volume.get(slices[-len(volume.shape) :]).reshape(height, width, -1)
        blocks.append(np.real(block[::step, ::step, 0]).astype(np.float64))
    blocks_per_row = len(slices_by_axis[column_axis])
    row_starts = range(0, len(blocks), blocks_per_row)
    return np.block([blocks[start : start + blocks_per_row] for start in row_starts])


def _grey_levels(plane: NumpyArray, black: float, white: float) -> NumpyArray:
    """Return RGB pixels in which the values from `black` to `white` span all grey levels."""
    value_range = (white - black) or 1
    levels = np.nan_to_num(np.clip((plane - black) / value_range, 0, 1)) * 255
    return np.repeat(levels[..., None], 3, axis=2).astype(np.uint8)


def _label_colours(plane: NumpyArray) -> NumpyArray:
    """Return RGB pixels with a colour for each label, and black for the background."""
    labels = plane[..., None]
    fractions = labels * np.array(_COLOUR_STEPS) % 1
    colours = _MIN_LABEL_BRIGHTNESS + (255 - _MIN_LABEL_BRIGHTNESS) * fractions
    return np.where(labels > 0, colours, 0).astype(np.uint8)


def _with_outlines(
    panel: Image.Image, boxes: Sequence[Box], drawn_axes: list[int], scale: float
) -> Image.Image:
    """Outline the boxes. The lines are dashed, so that they do not hide the seams beneath them."""
    row_axis, column_axis = drawn_axes
    solid_lines = Image.new("1", panel.size)
    for box in boxes:
        top, bottom = (round(edge * scale) for edge in box.spans[row_axis])
        left, right = (round(edge * scale) for edge in box.spans[column_axis])
        # The volume's border is not a seam, so an edge at 0 moves to -1, outside the picture.
        ImageDraw.Draw(solid_lines).rectangle((left or -1, top or -1, right, bottom), outline=1)
    pixels = np.array(panel)
    rows, columns = np.indices(pixels.shape[:2])
    is_dash = (rows + columns) // _DASH_PIXELS % 3 == 0
    pixels[np.array(solid_lines) & is_dash] = _OUTLINE_COLOUR
    return Image.fromarray(pixels)


def _stack_panels(panels: Sequence[tuple[str, Image.Image]]) -> Image.Image:
    """Arrange the panels from top to bottom, each with its title in the margin above it."""
    width = max(panel.width for _, panel in panels) + 2 * _MARGIN_PIXELS
    height = sum(panel.height + _MARGIN_PIXELS for _, panel in panels) + _MARGIN_PIXELS
    picture = Image.new("RGB", (width, height), "white")
    top = _MARGIN_PIXELS
    for title, panel in panels:
        title_top = top - _MARGIN_PIXELS + _TITLE_OFFSET_PIXELS
        ImageDraw.Draw(picture).text((_MARGIN_PIXELS, title_top), title, "black")
        picture.paste(panel, (_MARGIN_PIXELS, top))
        top += panel.height + _MARGIN_PIXELS
    return picture


def _write(job: Job | None, picture: Image.Image, path: Path) -> None:
    with storage.drafting(path.parent) as temp_path:
        picture.save(temp_path, "PNG")
        if job:
            size, checksum = storage.measure(temp_path)
            destination.record_output(job, path, size, checksum, "preview")
        temp_path.replace(path)
    console.info(f"Wrote the preview {path}.")
