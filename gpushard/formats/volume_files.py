"""Open or create a volume, in whichever format it has."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from gpushard.base import InputError, UsageError, console, reading
from gpushard.formats import format_table
from gpushard.formats.format_table import Format
from gpushard.formats.protocols import VolumeFormat
from gpushard.formats.volumes import axes as named
from gpushard.formats.volumes.volume import WHOLE, Choice, Metadata, Plane, Put, Target, Volume


def format_of(path: Path) -> Format:
    """An input's format, by its content."""
    format = format_table.of_folder(path) if path.is_dir() else format_table.of_file(path)
    if not format or not format.volume:
        raise InputError(
            f"{path} is not a volume in any of the formats {_suffixes()}. For Zarr and N5, name "
            "the folder of one array, or an OME-Zarr image."
        )
    return format


def format_for(name: str) -> Format:
    """An output's format, by its suffix."""
    format = format_table.for_name(name)
    if not format.volume:
        raise UsageError(f"A volume cannot be written to {name}. Use one of {_suffixes()}.")
    format.require()
    return format


def suffix_for(format: Format, name: str) -> str:
    """The suffix of `name` if it suits the format, and otherwise the format's usual one."""
    return PurePath(name).suffix if format_table.for_name(name) is format else format.suffixes[0]


def is_ome(name: str) -> bool:
    return PurePath(name).stem.lower().endswith(".ome")


@contextmanager
def opened(
    path: Path, inner: str | None = None, axes: str = "", choice: Choice = WHOLE
) -> Iterator[Volume]:
    """Its parts come in this machine's byte order, and a damaged file raises InputError.

    With `axes`, which names those of the file, they come in the order of the view.
    """

    def get(slices: tuple[slice, ...]) -> Any:
        with reading(path):
            array = np.asarray(volume.get(slices))
        return np.ascontiguousarray(array, array.dtype.newbyteorder("="))

    format = format_of(path)
    if format.has_series:
        inner = None if choice.series is None else str(choice.series)
    elif choice.series is not None:
        raise UsageError(f"--series chooses one of a TIFF's images, and {path} is not a TIFF.")
    with ExitStack() as stack:
        with reading(path):
            volume = stack.enter_context(_module(format).opened(path, inner))
        volume = named.viewed(volume, axes) if axes else volume
        if choice.channels:
            volume = _with_channels(path, volume, choice.channels)
        yield replace(volume, get=get, dtype=volume.dtype.newbyteorder("="))


def _with_channels(path: Path, view: Volume, channels: Sequence[int]) -> Volume:
    count = view.shape[-1] if view.axes.endswith("C") else 1
    if max(channels) >= count:
        raise UsageError(
            f"--channels counts from 0, and {path} has {console.count(count, 'channel')}, so there "
            f"is no channel {max(channels)}. If its axes are read wrongly, give --axes."
        )
    if count == 1:
        return view
    return replace(named.with_channels(view, channels), metadata=_of_channels(view, channels))


def _of_channels(view: Volume, channels: Sequence[int]) -> Metadata:
    """Return a view's metadata, with the place and time of the first of these channels."""
    metadata, space = view.metadata, named.space(view.axes)
    shift = metadata.channel_shifts.get(channels[0], {})
    origin, plane = metadata.origin, metadata.plane
    if any(shift.get(axis) for axis in space):
        starts = zip(origin or [0.0] * len(space), space, strict=False)
        origin = tuple(start + shift[axis] for start, axis in starts)
    if plane:
        plane = Plane(plane.thickness, plane.position + shift.get("Z", 0))
    return replace(
        metadata,
        origin=origin,
        plane=plane,
        start_time=metadata.start_time + shift.get("T", 0),
        chosen_channels=channels,
    )


def stored_axes(format: Format, target: Target, wanted: str) -> str:
    """The target's axes as the format will store them. A target that it cannot hold is refused."""
    return _module(format).stored_axes(target, wanted)


@contextmanager
def created(path: Path, format: Format, target: Target, wanted: str = "") -> Iterator[Put]:
    """A target with named axes has those of the view, and `wanted` is their order in the file."""
    if not (axes := stored_axes(format, target, wanted or target.axes)):
        with _module(format).created(path, format.name, target) as put:
            yield put
        return
    with _module(format).created(path, format.name, named.stored_target(target, axes)) as put:
        yield named.putting(put, target, axes)


def _module(format: Format) -> VolumeFormat:
    assert format.volume
    format.require()
    return format.volume()


def _suffixes() -> str:
    return ", ".join(format.suffixes[0] for format in format_table.FORMATS if format.volume)
