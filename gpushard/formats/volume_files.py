"""Open or create a volume in any of the supported formats.

A "view" is a volume whose axes are in the standard order TZYXC. See `volumes.axis_order`.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path, PurePath

import numpy as np

from gpushard.base import InputError, UsageError, console, reading
from gpushard.formats import format_table
from gpushard.formats.format_table import Format
from gpushard.formats.protocols import VolumeFormat
from gpushard.formats.volumes import axis_order
from gpushard.formats.volumes.volume import WHOLE_FILE, Choice, Metadata, Plane, Put, Target, Volume


def input_format(path: Path) -> Format:
    """Detect the format of an input volume from its content, or raise InputError."""
    format = format_table.detect_folder(path) if path.is_dir() else format_table.detect_file(path)
    if not format or not format.volume:
        raise InputError(
            f"{path} is not a volume in any of the formats {_list_suffixes()}. For Zarr and N5, "
            "the input must be the folder of one array or of an OME-Zarr image."
        )
    return format


def output_format(name: str) -> Format:
    """Return the format of an output volume from its suffix, or raise UsageError."""
    format = format_table.for_file_name(name)
    if not format.volume:
        raise UsageError(f"A volume cannot be written to {name}. Use one of {_list_suffixes()}.")
    format.require()
    return format


def suffix_for(format: Format, name: str) -> str:
    """Return the suffix of `name` if it matches the format, or else the format's usual suffix."""
    return (
        PurePath(name).suffix if format_table.for_file_name(name) is format else format.suffixes[0]
    )


def is_ome(name: str) -> bool:
    """Return whether a file name asks for an OME format, as in "out.ome.tif" or "out.ome.zarr"."""
    return PurePath(name).stem.lower().endswith(".ome")


@contextmanager
def open_volume(
    path: Path, inner: str | None = None, axes: str = "", choice: Choice = WHOLE_FILE
) -> Iterator[Volume]:
    """Open a volume. Reads return contiguous arrays in native byte order.

    Opening or reading a damaged file raises InputError.

    Args:
        path: The file or folder.
        inner: The path of the dataset within an HDF5 file.
        axes: The names of the file's axes, in stored order. If given, the volume is a view.
        choice: The series and the channels to read.
    """
    format = input_format(path)
    if format.has_series:
        inner = None if choice.series is None else str(choice.series)
    elif choice.series is not None:
        raise UsageError(f"--series chooses one of a TIFF's images, but {path} is not a TIFF.")
    with ExitStack() as stack:
        with reading(path):
            volume = stack.enter_context(_load_module(format).opened(path, inner))
        if axes:
            volume = axis_order.to_view(volume, axes)
        if choice.channels:
            volume = _select_channels(path, volume, choice.channels)

        def get(slices: tuple[slice, ...]) -> np.ndarray:
            with reading(path):
                array = np.asarray(volume.get(slices))
            return np.ascontiguousarray(array, array.dtype.newbyteorder("="))

        yield replace(volume, get=get, dtype=volume.dtype.newbyteorder("="))


def _select_channels(path: Path, view: Volume, channels: Sequence[int]) -> Volume:
    """Return a view with only these channels. Raise UsageError if a channel does not exist."""
    count = view.shape[-1] if view.axes.endswith("C") else 1
    if max(channels) >= count:
        raise UsageError(
            f"--channels counts from 0, and {path} has {console.count(count, 'channel')}, so there "
            f"is no channel {max(channels)}. If the axes were detected wrongly, use --axes."
        )
    if count == 1:
        return view
    selected = axis_order.with_channels(view, channels)
    return replace(selected, metadata=_metadata_for_channels(view, channels))


def _metadata_for_channels(view: Volume, channels: Sequence[int]) -> Metadata:
    """Return a view's metadata, moved to the position and time of the first selected channel."""
    metadata = view.metadata
    space_axes = axis_order.only_space(view.axes)
    shift = metadata.channel_shifts.get(channels[0], {})
    origin = metadata.origin
    if any(shift.get(axis) for axis in space_axes):
        starts = origin or [0.0] * len(space_axes)
        origin = tuple(start + shift[axis] for start, axis in zip(starts, space_axes, strict=False))
    plane = metadata.plane
    if plane:
        plane = Plane(plane.thickness, plane.position + shift.get("Z", 0))
    return replace(
        metadata,
        origin=origin,
        plane=plane,
        start_time=metadata.start_time + shift.get("T", 0),
        chosen_channels=channels,
    )


def stored_axes(format: Format, target: Target, preferred_axes: str) -> str:
    """Return the order in which a format will store a target's axes.

    Raise UsageError if the format cannot hold the target.
    """
    return _load_module(format).stored_axes(target, preferred_axes)


@contextmanager
def create_volume(
    path: Path, format: Format, target: Target, preferred_axes: str = ""
) -> Iterator[Put]:
    """Create a volume, and provide a function that writes one box.

    If the target has named axes, the target and the boxes are in the order of a view. The file
    stores the axes in the order `preferred_axes`, as far as the format allows.
    """
    axes = stored_axes(format, target, preferred_axes or target.axes)
    module = _load_module(format)
    if axes:
        with module.created(path, format.name, axis_order.stored_target(target, axes)) as put:
            yield axis_order.wrap_put(put, target, axes)
    else:
        with module.created(path, format.name, target) as put:
            yield put


def _load_module(format: Format) -> VolumeFormat:
    assert format.volume
    format.require()
    return format.volume()


def _list_suffixes() -> str:
    return ", ".join(format.suffixes[0] for format in format_table.FORMATS if format.volume)
