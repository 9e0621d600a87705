"""Draw the report's charts with Matplotlib, each at a laptop's width and at a phone's."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

#: The two widths, in inches. Text keeps its size, so a narrow chart is not merely a scaled one.
_WIDE_INCHES = 10.0
_NARROW_INCHES = 4.0
_LINE_CHART_INCHES = 2.2
_DOTS_PER_INCH = 150
#: With more lines than this, a legend would be larger than its chart.
_MAX_NAMED_LINES = 8
_MAX_POINTS = 20_000
#: The space around the axes, in inches. Every chart has the same, so that their times line up.
_BOTTOM_INCHES, _TOP_INCHES, _RIGHT_INCHES = 0.47, 0.1, 0.15
_MIN_LEFT_INCHES = 0.8
_CHARACTER_INCHES = 0.068
_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # A host's name may have dollar signs.
    "svg.hashsalt": "gpushard",
}

#: The x and y values of a line.
Line = tuple[Sequence[float], Sequence[float]]


class Chart(NamedTuple):
    """A chart as data URLs. Inside an image, no text can become markup."""

    wide: str
    narrow: str


class TimeUnit(NamedTuple):
    """The unit of a time axis."""

    seconds: float
    label: str


def time_unit(total_seconds: float) -> TimeUnit:
    """Return a unit that suits an axis of this length."""
    for seconds, name in ((3600, "hours"), (60, "minutes")):
        if total_seconds >= 3 * seconds:
            return TimeUnit(seconds, f"{name} of running")
    return TimeUnit(1, "seconds of running")


def data_url(content: bytes, media_type: str) -> str:
    """Return a URL that holds its own content."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def draw(paint: Callable[[Axes], None], height_inches: float, name_length: int) -> Chart:
    """Return the chart that `paint` draws, with room on the left for names of `name_length`."""
    with _styled():
        wide, narrow = (
            _render(paint, (width, height_inches), name_length)
            for width in (_WIDE_INCHES, _NARROW_INCHES)
        )
    return Chart(wide, narrow)


def draw_lines(
    lines: Mapping[str, Line],
    x_label: str,
    y_label: str,
    *,
    x_max: float | None = None,
    name_length: int = 0,
) -> Chart:
    """Return a chart with a line for each name. With `x_max`, both axes begin at 0."""

    def paint(axes: Axes) -> None:
        are_named = 1 < len(lines) <= _MAX_NAMED_LINES
        for name, (x_values, y_values) in lines.items():
            step = 1 + len(x_values) * len(lines) // _MAX_POINTS
            axes.plot(
                x_values[::step],
                y_values[::step],
                label=name,
                marker="." if len(x_values) < 30 else "",
                color=None if are_named else "#2b6cb0",
                alpha=1 if len(lines) <= _MAX_NAMED_LINES else 0.3,
            )
        axes.set(xlabel=x_label, ylabel=y_label)
        if x_max:
            axes.set_xlim(0, x_max)
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.grid(axis="y", alpha=0.3)
        if are_named:
            axes.legend(frameon=False, fontsize=8, ncols=2)

    return draw(paint, _LINE_CHART_INCHES, name_length)


@contextmanager
def _styled() -> Iterator[None]:
    """Use gpushard's style, in place of the user's own settings for Matplotlib."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _render(
    paint: Callable[[Axes], None], size_inches: tuple[float, float], name_length: int
) -> str:
    width, height = size_inches
    figure = Figure(size_inches, _DOTS_PER_INCH)
    left = max(_MIN_LEFT_INCHES, _CHARACTER_INCHES * (name_length + 2))
    axes_size = (
        (width - left - _RIGHT_INCHES) / width,
        1 - (_BOTTOM_INCHES + _TOP_INCHES) / height,
    )
    paint(figure.add_axes((left / width, _BOTTOM_INCHES / height, *axes_size)))
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return data_url(buffer.getvalue(), "image/svg+xml")
