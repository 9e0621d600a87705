"""Draw the preview of a training: its loss curves and, for a denoiser, a patch before and after."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from gpushard.training.folder import TrainingRun

# All lengths are in pixels.
_WIDTH = 640
_CHART_HEIGHT = 360
# The edges of the chart's plotting area.
_LEFT = 56
_RIGHT = _WIDTH - _LEFT
_TOP = 40
_BOTTOM = _CHART_HEIGHT - 40
_TICKS = 5
#: The distance between an axis and its labels.
_LABEL_GAP = 6
_LEGEND_TOP = 14
_LEGEND_SPACING = 80
_PATCH_SIDE = 256
_PATCH_GAP = 16
#: The space above and below the patches.
_PATCH_MARGIN = 20
#: The percentiles of the noisy patch that are shown as black and as white.
_GREY_PERCENTILES = (0.5, 99.5)
#: The colour of each column of the history that is drawn.
_CURVE_COLOURS = {"loss": "#1f77b4", "validation_loss": "#d95f02"}


@dataclass(frozen=True)
class _Scale:
    """The ranges of the chart's two axes. The steps start at 0."""

    last_step: int
    min_loss: float
    max_loss: float

    def to_pixel(self, step: int, loss: float) -> tuple[float, float]:
        """Return the position of a point in the image."""
        loss_range = (self.max_loss - self.min_loss) or 1
        x = _LEFT + step / self.last_step * (_RIGHT - _LEFT)
        y = _BOTTOM - (loss - self.min_loss) / loss_range * (_BOTTOM - _TOP)
        return x, y


def draw(training_run: TrainingRun, path: Path) -> None:
    """Write the preview of a finished training run to `path`, as PNG."""
    has_patch = training_run.patch.exists()
    height = _CHART_HEIGHT
    if has_patch:
        height += _PATCH_SIDE + 2 * _PATCH_MARGIN
    image = Image.new("RGB", (_WIDTH, height), "white")
    with open(training_run.history, newline="") as file:
        history = list(csv.DictReader(file, delimiter="\t"))
    _draw_chart(ImageDraw.Draw(image), history)
    if has_patch:
        first_channel = np.load(training_run.patch)[..., 0]
        _draw_patches(image, first_channel)
    image.save(path, "PNG")


def _draw_chart(pen: ImageDraw.ImageDraw, history: list[dict[str, str]]) -> None:
    """Draw the axes, and a curve with a legend for each loss that has values."""
    curves = {}
    for name in _CURVE_COLOURS:
        curves[name] = [(int(row["step"]), float(row[name])) for row in history if row[name]]
    losses = [loss for curve in curves.values() for _, loss in curve]
    scale = _Scale(int(history[-1]["step"]), min(losses), max(losses))
    _draw_axes(pen, scale)
    for number, (name, curve) in enumerate(curves.items()):
        if not curve:
            continue
        colour = _CURVE_COLOURS[name]
        points = [scale.to_pixel(step, loss) for step, loss in curve]
        pen.line(points, colour, width=2)
        pen.circle(points[-1], radius=3, fill=colour)
        pen.text((_LEFT + _LEGEND_SPACING * number, _LEGEND_TOP), name.replace("_", " "), colour)


def _draw_axes(pen: ImageDraw.ImageDraw, scale: _Scale) -> None:
    pen.line([(_LEFT, _TOP), (_LEFT, _BOTTOM), (_RIGHT, _BOTTOM)], "black")
    for share in np.linspace(0, 1, _TICKS):
        loss = scale.min_loss + share * (scale.max_loss - scale.min_loss)
        y = _BOTTOM - share * (_BOTTOM - _TOP)
        pen.text((_LEFT - _LABEL_GAP, y), f"{loss:.4g}", "black", anchor="rm")
        step = share * scale.last_step
        x = _LEFT + share * (_RIGHT - _LEFT)
        pen.text((x, _BOTTOM + _LABEL_GAP), f"{step:,.0f}", "black", anchor="ma")
    pen.text((_RIGHT + 20, _BOTTOM + _LABEL_GAP), "step", "black")


def _draw_patches(image: Image.Image, patches: np.ndarray) -> None:
    """Draw the noisy and the denoised patch below the chart, on the same scale of grey.

    The first axis of `patches` selects between the two. For 3-D patches, the middle slice is drawn.
    """
    is_3d = patches.ndim == 4
    planes = patches[:, patches.shape[1] // 2] if is_3d else patches
    black, white = np.percentile(planes[0], _GREY_PERCENTILES)
    grey_range = (white - black) or 1
    for number, (title, plane) in enumerate(zip(("before", "after"), planes, strict=True)):
        brightness = np.clip((plane - black) / grey_range, 0, 1)
        picture = Image.fromarray((brightness * 255).astype(np.uint8))
        width, height = (_PATCH_SIDE * side // max(picture.size) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.NEAREST)
        left = _LEFT + number * (_PATCH_SIDE + _PATCH_GAP)
        ImageDraw.Draw(image).text((left, _CHART_HEIGHT + 4), title, "black")
        image.paste(picture, (left, _CHART_HEIGHT + _PATCH_MARGIN))
