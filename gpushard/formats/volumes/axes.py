"""Named axes. Whatever their order in a file, the rest of gpushard sees T, Z, Y, X and then C."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from gpushard.formats.volumes.geometry import Box
from gpushard.formats.volumes.volume import Metadata, Plane, Put, Target, Volume, chunks

T = TypeVar("T")
ORDER = "TZYXC"
SPACE = "ZYX"


def are_valid(axes: str) -> bool:
    return set("YX") <= set(axes) <= set(ORDER) and len(set(axes)) == len(axes)


def shown(axes: str, shape: Sequence[int]) -> str:
    """The axes of the view. T, Z or C is left out if it has the length 1."""
    return "".join(a for a in ORDER if a in axes and (a in "YX" or shape[axes.index(a)] > 1))


def in_order(order: str, axes: str) -> str:
    return "".join(axis for axis in order if axis in axes)


def space(axes: str) -> str:
    return "".join(axis for axis in axes if axis in SPACE)


def moved(values: Sequence[T], source: str, target: str, missing: T) -> tuple[T, ...]:
    """Values for each axis, in another order."""
    known = dict(zip(source, values, strict=False))
    return tuple(known.get(axis, missing) for axis in target)


def transposed(array: Any, source: str, target: str) -> Any:
    """Axes that only one side has are of length 1."""
    order = [source.index(axis) for axis in target if axis in source]
    rest = [at for at in range(array.ndim) if at not in order]
    return array.transpose(order + rest).reshape(moved(array.shape, source, target, 1))


def viewed(volume: Volume, axes: str) -> Volume:
    """A volume whose stored axes are `axes`, in the order of the view."""
    view = shown(axes, volume.shape)

    def stored(slices: tuple[slice, ...]) -> tuple[slice, ...]:
        given = dict(zip(view, slices, strict=False))
        return tuple(given.get(a, slice(0, n)) for a, n in zip(axes, volume.shape, strict=True))

    return replace(
        volume,
        shape=moved(volume.shape, axes, view, 1),
        get=lambda slices: transposed(volume.get(stored(slices)), axes, view),
        files=lambda slices: volume.files(stored(slices)),
        metadata=_reordered(volume.metadata, volume.axes or axes, axes, space(view)),
        axes=view,
    )


def with_channels(volume: Volume, channels: Sequence[int]) -> Volume:
    """Some channels of a view, in the given order. A single one has no axis, as in any view."""
    *shape, _ = volume.shape
    first, last = min(channels), max(channels)

    def get(slices: tuple[slice, ...]) -> Any:
        box = (*slices[: len(shape)], *(slice(0, length) for length in shape[len(slices) :]))
        array = volume.get((*box, slice(first, last + 1)))
        if len(channels) == 1:
            return array[..., 0]
        chosen = array[..., [channel - first for channel in channels]]
        return chosen[..., slices[-1]] if len(slices) > len(shape) else chosen

    return replace(
        volume,
        shape=tuple(shape) if len(channels) == 1 else (*shape, len(channels)),
        axes=volume.axes[:-1] if len(channels) == 1 else volume.axes,
        get=get,
        files=lambda slices: volume.files(slices[: len(shape)]),
    )


def stored_target(target: Target, axes: str) -> Target:
    """The target, whose own axes are those of the view, as a file is to store it."""
    view = target.axes
    return replace(
        target,
        shape=moved(target.shape, view, axes, 1),
        block=moved((*target.block, *target.shape[len(target.block) :]), view, axes, 1),
        chunks=moved(chunks(target), view, axes, 1),
        metadata=_reordered(target.metadata, space(view), space(view), space(axes)),
        axes=axes,
    )


def putting(put: Put, target: Target, axes: str) -> Put:
    def put_stored(box: Box, array: Any) -> None:
        spans = box.spans + [(0, length) for length in target.shape[len(box.spans) :]]
        put(Box.of(moved(spans, target.axes, axes, (0, 1))), transposed(array, target.axes, axes))

    return put_stored


def _reordered(metadata: Metadata, said: str, axes: str, wanted: str) -> Metadata:
    """A file gives values for all axes, or for those of space. The user may name them otherwise."""

    def by_axis(values: tuple[float, ...] | None) -> dict[str, float]:
        if not values:
            return {}
        own = "".join(axis for axis, old in zip(axes, said, strict=True) if old in SPACE)
        own = next((one for one in (axes, own, space(axes)) if len(one) == len(values)), own)
        return dict(zip(own[-len(values) :], values[-len(own) :], strict=False))

    def ordered(values: dict[str, float]) -> tuple[float, ...] | None:
        return tuple(values.get(axis, 0.0) for axis in wanted) if values else None

    sizes, origin, plane = by_axis(metadata.voxel_size), by_axis(metadata.origin), metadata.plane
    if "Z" not in wanted and (sizes.get("Z") or origin.get("Z")):
        plane = Plane(sizes.get("Z", 0.0), origin.get("Z", 0.0))
    elif "Z" in wanted and plane:
        sizes.setdefault("Z", plane.thickness)
        if plane.position:
            origin.setdefault("Z", plane.position)
        plane = None
    return replace(metadata, voxel_size=ordered(sizes), origin=ordered(origin), plane=plane)
