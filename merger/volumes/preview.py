"""A picture of a merged volume's middle slices, with the tiles outlined so that seams show."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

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

_LONGEST_PIXELS = 512
_READ_VOXELS = 2048
_MARGIN = 16
_DASH = 3


def of_job(
    job: Job, plan: Plan, results: Sequence[Result], output: Path, options: MergeOptions
) -> None:
    assert options.preview
    details = plan.details_as(TileDetails)
    grid, axes = assembly.grid_of(plan, results), ""
    with volume_files.opened(output) as found:
        if details.view:
            planned = details.axes_of(0) or details.view
            fitting = (planned, planned.replace("C", ""), planned + "C", details.view)
            axes = found.axes or next((a for a in fitting if len(a) == len(found.shape)), "")
        elif volume_files.is_ome(output.name):
            axes = found.axes
    frames = details.time_axes
    cores = map(grid.core, range(math.prod(grid.counts[frames:])))
    outlines = [Box.of(core.spans[frames:]) for core in cores]
    save(job, output, outlines, options.preview, labels=options.labels, axes=axes)


def save(
    job: Job | None, output: Path, outlines: Sequence[Box], name: str, *, labels: bool, axes: str
) -> None:
    """`axes` names those of the output, if they are not plain."""
    with volume_files.opened(output, None, axes) as found:
        if axes and "T" in found.axes:
            whole, middle = found.get, slice(found.shape[0] // 2, found.shape[0] // 2 + 1)
            found = replace(found, shape=found.shape[1:], get=lambda at: whole((middle, *at))[0])
        sheet = _drawn(found, outlines, labels)
    _write(job, sheet, destination.resolve(name))


def _drawn(found: Volume, outlines: Sequence[Box], labels: bool) -> Image.Image:
    axes = len(outlines[0].shape)
    shape = found.shape[:axes] if len(found.shape) >= axes else (1, *found.shape)
    scale = _LONGEST_PIXELS / max(shape)
    across = [None] if axes == 2 else [0] if shape[0] == 1 else [0, 1, 2]
    planes = [_middle(found, shape, axis, math.ceil(1 / scale)) for axis in across]
    finite = np.concatenate([plane[np.isfinite(plane)] for plane in planes])
    limits = np.percentile(finite, [0.5, 99.5]) if finite.size else np.zeros(2)
    panels = []
    for axis, plane in zip(across, planes, strict=True):
        shown = [at for at in range(axes) if at != axis]
        size = [max(1, round(shape[at] * scale)) for at in shown[::-1]]
        pixels = _coloured(plane) if labels else _grey(plane, *limits)
        panel = Image.fromarray(pixels).resize((size[0], size[1]), Image.Resampling.NEAREST)
        cut = [
            box
            for box in outlines
            if axis is None or box.start[axis] <= shape[axis] // 2 < box.stop[axis]
        ]
        title = "" if axis is None else f"{'zyx'[axis]} = {shape[axis] // 2}"
        panels.append((title, _outlined(panel, cut, shown, scale)))
    return _sheet(panels)


def _middle(found: Volume, shape: Sequence[int], axis: int | None, step: int) -> Any:
    """Every `step`th voxel, read in blocks. Of channels, the first."""
    stride = step * max(1, _READ_VOXELS // step)
    spans = [
        [slice(n // 2, n // 2 + 1)]
        if at == axis
        else [slice(s, min(n, s + stride)) for s in range(0, n, stride)]
        for at, n in enumerate(shape)
    ]
    rows, columns = (one for at, one in enumerate(spans) if at != axis)
    blocks = []
    for slices in product(*spans):
        height, width = (s.stop - s.start for at, s in enumerate(slices) if at != axis)
        block = found.get(slices[-len(found.shape) :]).reshape(height, width, -1)
        blocks.append(np.real(block[::step, ::step, 0]).astype(np.float64))
    return np.block([blocks[n * len(columns) : (n + 1) * len(columns)] for n in range(len(rows))])


def _grey(plane: Any, low: float, high: float) -> Any:
    levels = np.nan_to_num(np.clip((plane - low) / (high - low or 1), 0, 1)) * 255
    return np.repeat(levels[..., None], 3, axis=2).astype(np.uint8)


def _coloured(plane: Any) -> Any:
    """Multiples of irrational numbers put consecutive labels far apart in colour."""
    mixed = plane[..., None] * np.array([0.8191725134, 0.6710436067, 0.5497004779]) % 1
    return ((60 + 195 * mixed) * (plane[..., None] > 0)).astype(np.uint8)


def _outlined(
    panel: Image.Image, boxes: Sequence[Box], shown: list[int], scale: float
) -> Image.Image:
    """Dashed, so that the lines do not hide the seams that they mark."""
    lines = Image.new("1", panel.size)
    for box in boxes:
        (top, bottom), (left, right) = ([round(n * scale) for n in box.spans[at]] for at in shown)
        ImageDraw.Draw(lines).rectangle((left or -1, top or -1, right, bottom), outline=1)
    pixels = np.array(panel)
    pixels[np.array(lines) & (np.indices(pixels.shape[:2]).sum(axis=0) // _DASH % 3 == 0)] = (
        255,
        255,
        0,
    )
    return Image.fromarray(pixels)


def _sheet(panels: Sequence[tuple[str, Image.Image]]) -> Image.Image:
    width = max(panel.width for _, panel in panels) + 2 * _MARGIN
    sheet = Image.new("RGB", (width, sum(p.height + _MARGIN for _, p in panels) + _MARGIN), "white")
    top = _MARGIN
    for title, panel in panels:
        ImageDraw.Draw(sheet).text((_MARGIN, top - _MARGIN + 3), title, "black")
        sheet.paste(panel, (_MARGIN, top))
        top += panel.height + _MARGIN
    return sheet


def _write(job: Job | None, picture: Image.Image, path: Path) -> None:
    with storage.drafting(path.parent) as draft:
        picture.save(draft, "PNG")
        if job:
            destination.remember(job, path, *storage.measure(draft), "preview")
        draft.replace(path)
    console.info(f"Wrote the preview {path}.")
