"""The preview of a training: its losses, and for a denoiser a patch before and after."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from gpushard.training.folder import TrainingRun

_WIDTH, _HEIGHT, _MARGIN, _SIDE = 640, 360, 56, 256
_CURVES = {"loss": "#1f77b4", "validation_loss": "#d95f02"}


def draw(training_run: TrainingRun, path: Path) -> None:
    has_patch = training_run.patch.exists()
    sheet = Image.new("RGB", (_WIDTH, _HEIGHT + has_patch * (_SIDE + 40)), "white")
    with open(training_run.history, newline="") as file:
        _curves(ImageDraw.Draw(sheet), list(csv.DictReader(file, delimiter="\t")))
    if has_patch:
        _patches(sheet, np.load(training_run.patch)[..., 0])
    sheet.save(path, "PNG")


def _curves(pen: ImageDraw.ImageDraw, rows: list[dict[str, str]]) -> None:
    curves = {
        name: [(int(row["step"]), float(row[name])) for row in rows if row[name]]
        for name in _CURVES
    }
    losses, last = [loss for curve in curves.values() for _, loss in curve], int(rows[-1]["step"])
    low, high = min(losses), max(losses)
    left, right, top, bottom = _MARGIN, _WIDTH - _MARGIN, 40, _HEIGHT - 40
    pen.line([(left, top), (left, bottom), (right, bottom)], "black")
    for share in np.linspace(0, 1, 5):
        pen.text(
            (left - 6, bottom - share * (bottom - top)),
            f"{low + share * (high - low):.4g}",
            "black",
            anchor="rm",
        )
        pen.text(
            (left + share * (right - left), bottom + 6),
            f"{share * last:,.0f}",
            "black",
            anchor="ma",
        )
    pen.text((right + 20, bottom + 6), "step", "black")
    for number, (name, curve) in enumerate(curves.items()):
        points = [
            (
                left + step / last * (right - left),
                bottom - (loss - low) / (high - low or 1) * (bottom - top),
            )
            for step, loss in curve
        ]
        if points:
            pen.line(points, _CURVES[name], 2)
            pen.circle(points[-1], 3, _CURVES[name])
            pen.text((left + 80 * number, 14), name.replace("_", " "), _CURVES[name])


def _patches(sheet: Image.Image, both: Any) -> None:
    """Their middle slices, on one scale of grey."""
    both = both[:, both.shape[1] // 2] if both.ndim == 4 else both
    low, high = np.percentile(both[0], [0.5, 99.5])
    for number, (title, plane) in enumerate(zip(("before", "after"), both, strict=True)):
        grey = Image.fromarray(
            (np.clip((plane - low) / (high - low or 1), 0, 1) * 255).astype("u1")
        )
        size = [_SIDE * side // max(grey.size) for side in grey.size]
        left = _MARGIN + number * (_SIDE + 16)
        ImageDraw.Draw(sheet).text((left, _HEIGHT + 4), title, "black")
        sheet.paste(grey.resize((size[0], size[1]), Image.Resampling.NEAREST), (left, _HEIGHT + 20))
