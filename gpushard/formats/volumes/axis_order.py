"""Convert between the order in which a file stores its axes and gpushard's standard order.

Axes are named by a string with one letter for each axis, such as "TCZYX". The rest of gpushard sees
only the "view" of a volume, whose axes are always in the order T, Z, Y, X, C.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from gpushard.formats.volumes.geometry import Box
from gpushard.formats.volumes.volume import Metadata, Plane, Put, Target, Volume, chunk_shape

T = TypeVar("T")
#: The order of the axes in a view.
ORDER = "TZYXC"
#: The axes of space.
SPACE = "ZYX"


def are_valid(axes: str) -> bool:
    """Return whether the axes include Y and X, are all known, and have no repeats."""
    return set("YX") <= set(axes) <= set(ORDER) and len(set(axes)) == len(axes)


def axes_of_view(axes: str, shape: Sequence[int]) -> str:
    """Return the axes of a stored array's view, which omits T, Z and C if their length is 1."""
    view_axes = ""
    for axis in in_order(ORDER, axes):
        if axis in "YX" or shape[axes.index(axis)] > 1:
            view_axes += axis
    return view_axes


def in_order(order: str, axes: str) -> str:
    """Sort axes into the given order. For example, `in_order("TZYXC", "CYX")` is "YXC"."""
    return "".join(axis for axis in order if axis in axes)


def only_space(axes: str) -> str:
    """Return only the axes of space, in their existing order."""
    return "".join(axis for axis in axes if axis in SPACE)


def reorder_values(values: Sequence[T], source: str, target: str, missing: T) -> tuple[T, ...]:
    """Reorder per-axis values from the axes `source` to the axes `target`.

    An axis of `target` that has no value gets the value `missing`.
    """
    values_by_axis = dict(zip(source, values, strict=False))
    return tuple(values_by_axis.get(axis, missing) for axis in target)


def transposed(array: np.ndarray, source: str, target: str) -> np.ndarray:
    """Transpose an array from the axes `source` to the axes `target`.

    An axis that only `source` has must have the length 1. An axis that only `target` has is added
    with the length 1.
    """
    kept_axes = [source.index(axis) for axis in target if axis in source]
    dropped_axes = [position for position in range(array.ndim) if position not in kept_axes]
    target_shape = reorder_values(array.shape, source, target, missing=1)
    return array.transpose(kept_axes + dropped_axes).reshape(target_shape)


def to_view(volume: Volume, axes: str) -> Volume:
    """Return the view of a volume whose stored axes are `axes`."""
    view_axes = axes_of_view(axes, volume.shape)

    def to_stored_slices(slices: tuple[slice, ...]) -> tuple[slice, ...]:
        slices_by_axis = dict(zip(view_axes, slices, strict=False))
        return tuple(
            slices_by_axis.get(axis, slice(0, length))
            for axis, length in zip(axes, volume.shape, strict=True)
        )

    def get(slices: tuple[slice, ...]) -> np.ndarray:
        return transposed(volume.get(to_stored_slices(slices)), axes, view_axes)

    def files(slices: tuple[slice, ...]) -> Iterable[Path]:
        return volume.files(to_stored_slices(slices))

    return replace(
        volume,
        shape=reorder_values(volume.shape, axes, view_axes, missing=1),
        get=get,
        files=files,
        metadata=_reorder_metadata(
            volume.metadata, volume.axes or axes, axes, only_space(view_axes)
        ),
        axes=view_axes,
    )


def with_channels(view: Volume, channels: Sequence[int]) -> Volume:
    """Select channels of a view, in the given order. As in any view, one channel has no C axis."""
    shape = view.shape[:-1]  # without the channels
    lowest = min(channels)
    highest = max(channels)

    def get(slices: tuple[slice, ...]) -> np.ndarray:
        whole_axes = [slice(0, length) for length in shape[len(slices) :]]
        array = view.get((*slices[: len(shape)], *whole_axes, slice(lowest, highest + 1)))
        if len(channels) == 1:
            return array[..., 0]
        selected = array[..., [channel - lowest for channel in channels]]
        has_channel_slice = len(slices) > len(shape)
        return selected[..., slices[-1]] if has_channel_slice else selected

    def files(slices: tuple[slice, ...]) -> Iterable[Path]:
        return view.files(slices[: len(shape)])

    if len(channels) == 1:
        return replace(view, shape=shape, axes=view.axes[:-1], get=get, files=files)
    return replace(view, shape=(*shape, len(channels)), get=get, files=files)


def stored_target(target: Target, axes: str) -> Target:
    """Convert a target from the order of the view to the stored order `axes`."""
    view_axes = target.axes
    block_with_channels = (*target.block, *target.shape[len(target.block) :])
    view_space = only_space(view_axes)
    return replace(
        target,
        shape=reorder_values(target.shape, view_axes, axes, missing=1),
        block=reorder_values(block_with_channels, view_axes, axes, missing=1),
        chunks=reorder_values(chunk_shape(target), view_axes, axes, missing=1),
        metadata=_reorder_metadata(target.metadata, view_space, view_space, only_space(axes)),
        axes=axes,
    )


def wrap_put(put: Put, target: Target, axes: str) -> Put:
    """Wrap `put`, which takes the stored order `axes`, so that it takes the order of the view."""

    def put_view(box: Box, array: np.ndarray) -> None:
        channel_spans = [(0, length) for length in target.shape[len(box.spans) :]]
        stored_spans = reorder_values(box.spans + channel_spans, target.axes, axes, missing=(0, 1))
        put(Box.from_spans(stored_spans), transposed(array, target.axes, axes))

    return put_view


def _reorder_metadata(metadata: Metadata, file_axes: str, axes: str, new_space: str) -> Metadata:
    """Reorder the voxel size and the origin. Values for an absent Z axis are kept in `plane`.

    Args:
        metadata: The metadata in its present order.
        file_axes: The names that the file gives to its axes.
        axes: The names that are used for the same axes, which the user may have changed.
        new_space: The axes of space, in the new order.
    """
    sizes = _values_by_axis(metadata.voxel_size, file_axes, axes)
    origin = _values_by_axis(metadata.origin, file_axes, axes)
    plane = metadata.plane
    if "Z" not in new_space and (sizes.get("Z") or origin.get("Z")):
        plane = Plane(sizes.get("Z", 0.0), origin.get("Z", 0.0))
    elif "Z" in new_space and plane:
        sizes.setdefault("Z", plane.thickness)
        if plane.position:
            origin.setdefault("Z", plane.position)
        plane = None

    def in_new_order(values: dict[str, float]) -> tuple[float, ...] | None:
        return tuple(values.get(axis, 0.0) for axis in new_space) if values else None

    return replace(
        metadata, voxel_size=in_new_order(sizes), origin=in_new_order(origin), plane=plane
    )


def _values_by_axis(
    values: tuple[float, ...] | None, file_axes: str, axes: str
) -> dict[str, float]:
    """Match voxel sizes or coordinates to the names of their axes.

    A file gives values either for all axes or only for the axes of space, so the number of values
    decides. If that number matches neither, the last values go to the last axes of space.
    """
    if not values:
        return {}
    # The names in use for the axes that the file regards as space.
    file_space = "".join(
        axis for axis, file_axis in zip(axes, file_axes, strict=True) if file_axis in SPACE
    )
    for names in (axes, file_space, only_space(axes)):
        if len(names) == len(values):
            return dict(zip(names, values, strict=True))
    return dict(zip(reversed(file_space), reversed(values), strict=False))
