"""Volumes in MRC. The extended header is dropped, as it describes the acquisition's sections."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mrcfile
import numpy as np

from gpushard.base import InputError, UsageError, console
from gpushard.formats.volumes import raw, units
from gpushard.formats.volumes.geometry import Box
from gpushard.formats.volumes.volume import Metadata, Put, Target, Volume

_HEADER_BYTES = 1024
_CARRIED = ("mapc", "mapr", "maps", "cellb", "origin", "nxstart", "nystart", "nzstart")
_CELL = ("cella", "mx", "my", "mz", "ispg")
_MODES = (0, 1, 2, 4, 6, 12)
_OTHER_MODES = {3: "complex 16-bit integers", 16: "RGB", 101: "4-bit values"}
_IMOD_OFFSET, _IMOD_STAMP = 152, 1146047817
_IMOD_SIGNED_BYTES, _IMOD_STANDARD_ORIGIN = 1, 4  # bits of its flags
_TYPES = {"b1": "i1", "u1": "u2", "f8": "f4"} | {
    name: name for name in ("i1", "i2", "u2", "f2", "f4")
}


@contextmanager
def opened(path: Path, inner: str | None) -> Iterator[Volume]:
    with warnings.catch_warnings(action="ignore"), mrcfile.mmap(path, permissive=True) as file:
        if (mode := int(file.header.mode)) not in _MODES:
            what = _OTHER_MODES.get(mode, "unknown")
            raise InputError(
                f"{path} is MRC of mode {mode} ({what}), which gpushard does not read. Convert it, "
                "for example with IMOD's `newstack -mode 2`."
            )
        if file.data is None:
            raise ValueError("it is shorter than its header says")
        header, shape, dtype = file.header.copy(), file.data.shape, file.data.dtype
        sizes = file.voxel_size.item()
    if _has_old_imod_origin(header):
        header.origin = tuple(0 - value for value in header.origin.item())
    origin = header.origin.item()
    dtype = np.dtype(np.uint8) if mode == 0 and _is_unsigned(header) else dtype
    offset = _HEADER_BYTES + int(header.nsymbt)
    order = [int(header[name]) - 1 for name in ("maps", "mapr", "mapc")]
    order = (order if sorted(order) == [0, 1, 2] else [2, 1, 0])[-len(shape) :]
    known = all(sizes[axis] > 0 for axis in order)
    corner = [origin[axis] for axis in order]
    if known and not any(corner):  # a crystallographic map says where it starts instead
        starts = [int(header[name]) for name in ("nzstart", "nystart", "nxstart")][-len(order) :]
        corner = [start * sizes[axis] for start, axis in zip(starts, order, strict=True)]
    metadata = Metadata(
        tuple(sizes[axis] for axis in order) if known else None,
        "angstrom" if known else None,
        tuple(corner),
        native_geometry={"mrc": (header, sizes)},
        space_names="".join("XYZ"[axis] for axis in order),
    )
    yield Volume(shape, dtype, raw.reader(path, offset, shape, dtype), metadata)


def _is_unsigned(header: Any) -> bool:
    """The standard has signed bytes. IMOD long wrote unsigned ones, and marks which they are."""
    if header.dmin <= header.dmax and (header.dmin < 0) != (header.dmax > 127):
        return bool(header.dmax > 127)
    flags = _imod_flags(header)
    return flags is not None and not flags & _IMOD_SIGNED_BYTES


def _has_old_imod_origin(header: Any) -> bool:
    """Before MRC2014, IMOD stored the origin with the opposite sign. We write the standard's."""
    flags = _imod_flags(header)
    is_standard = int(header.nversion) in (20140, 20141)
    return flags is not None and not flags & _IMOD_STANDARD_ORIGIN and not is_standard


def _imod_flags(header: Any) -> int | None:
    """None if IMOD did not write the file."""
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, _IMOD_OFFSET)
    return int(flags) if stamp == _IMOD_STAMP else None


def stored_axes(target: Target, wanted: str) -> str:
    axes = "".join(axis for axis in wanted if axis in target.axes or axis in "YX")
    has_channels = len(target.shape) > len(target.block)
    if target.dtype.str[1:] not in _TYPES or has_channels or len(target.shape) > 3:
        what = "channels" if has_channels else "a time series of volumes"
        what = what if target.dtype.str[1:] in _TYPES else str(target.dtype)
        raise UsageError(f"MRC cannot hold {what}. Merge into .h5, .zarr, .tif or .npy instead.")
    return axes


@contextmanager
def created(path: Path, format: str, target: Target) -> Iterator[Put]:
    dtype = _storable(target)
    with mrcfile.new_mmap(path, target.shape, mrcfile.utils.mode_from_dtype(dtype)) as file:
        _describe(file, target)
    write = raw.writer(path, _HEADER_BYTES, target.shape, dtype)
    parts: list[tuple[int, float, float, float, float]] = []

    def put(box: Box, array: Any) -> None:
        array = array.astype(dtype, copy=False)
        write(box, array)
        mean, variance = array.mean(dtype=np.float64), array.var(dtype=np.float64)
        parts.append((array.size, array.min(), array.max(), mean, variance))

    yield put
    if unwritten := math.prod(target.shape) - sum(part[0] for part in parts):
        parts.append((unwritten, 0, 0, 0, 0))
    sizes, lows, highs, means, variances = np.array(parts, np.float64).T
    with mrcfile.mmap(path, "r+") as file:
        mean = np.average(means, weights=sizes)
        file.header.dmin, file.header.dmax, file.header.dmean = lows.min(), highs.max(), mean
        file.header.rms = math.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))


def _storable(target: Target) -> Any:
    if target.dtype == np.float64:
        console.info("MRC has no float64, so the volume is written as float32.")
    return np.dtype(_TYPES[target.dtype.str[1:]])


def _describe(file: Any, target: Target) -> None:
    metadata = target.metadata
    file.header.label[0] = "Written by gpushard"  # in place of a time, so that a merge repeats
    if "mrc" in metadata.native_geometry:
        header, sizes = metadata.native_geometry["mrc"]
        if len(target.shape) == 3 and header.ispg == 0:
            file.set_image_stack()
        for name in _CELL if all(map(math.isfinite, sizes)) else ():
            file.header[name] = header[name]
        for name in _CARRIED:
            file.header[name] = header[name]
        for name, start in zip(
            ("nxstart", "nystart", "nzstart"), target.corner[::-1], strict=False
        ):
            file.header[name] += start
        labels = [label for label in header.label if label.strip()][:9]
        file.header.label[: len(labels) + 1] = [*labels, file.header.label[0]]
        file.header.nlabl = len(labels) + 1
        return
    scale = units.angstroms(metadata.unit)
    if not scale:
        if metadata.voxel_size:
            unit = f"the unit {metadata.unit!r} is unknown" if metadata.unit else "it has no unit"
            console.warn(f"the voxel size is left out, as MRC's is in angstroms and {unit}.")
        return
    if metadata.voxel_size:
        file.voxel_size = _xyz(metadata.voxel_size[: len(target.shape)], scale)
    if metadata.origin:
        file.header.origin = _xyz(metadata.origin[: len(target.shape)], scale)


def _xyz(values: tuple[float, ...], scale: float) -> tuple[float, ...]:
    return tuple(value * scale for value in (*values[::-1], 0, 0)[:3])
