"""Read and write volumes in MRC. This module implements `protocols.VolumeFormat`.

The input's extended header is not copied to an output, because it describes the raw sections.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import mrcfile
import numpy as np
from mrcfile.mrcobject import MrcObject

from gpushard.base import InputError, UsageError, console
from gpushard.formats.volumes import raw, units
from gpushard.formats.volumes.geometry import Box
from gpushard.formats.volumes.volume import Metadata, Put, Target, Volume

_HEADER_BYTES = 1024
_MAX_LABELS = 10
#: The key in `Metadata.native_geometry` for the input's header and its voxel size along X, Y and Z.
_NATIVE_KEY = "mrc"
#: The header fields that are always copied from an input to an output.
_COPIED_FIELDS = ("mapc", "mapr", "maps", "cellb", "origin", "nxstart", "nystart", "nzstart")
#: The header fields that describe the unit cell. They are copied if the voxel size is finite.
_CELL_FIELDS = ("cella", "mx", "my", "mz", "ispg")
#: The values of the header field `nversion` in the MRC2014 standard.
_MRC2014_VERSIONS = (20140, 20141)

# A "mode" is MRC's code for the type of the values.
_BYTE_MODE = 0
_SUPPORTED_MODES = (_BYTE_MODE, 1, 2, 4, 6, 12)
_UNSUPPORTED_MODE_NAMES = {3: "complex 16-bit integers", 16: "RGB", 101: "4-bit values"}
#: Maps the code of each dtype that can be written to the code of the dtype in which it is stored.
_STORED_DTYPES = {
    "b1": "i1",
    "i1": "i1",
    "i2": "i2",
    "u1": "u2",
    "u2": "u2",
    "f2": "f2",
    "f4": "f4",
    "f8": "f4",
}

# IMOD marks its files with a stamp at a fixed offset in the header, followed by flags.
_IMOD_STAMP_OFFSET = 152
_IMOD_STAMP = 1146047817
_IMOD_SIGNED_BYTES_FLAG = 1
_IMOD_STANDARD_ORIGIN_FLAG = 4


class _BoxStatistics(NamedTuple):
    """The statistics of the values in one box of an output."""

    size: int
    minimum: float
    maximum: float
    mean: float
    variance: float


@contextmanager
def opened(path: Path, inner: str | None) -> Iterator[Volume]:
    """Open an MRC file. Raise InputError if its mode is not supported."""
    with warnings.catch_warnings(action="ignore"), mrcfile.mmap(path, permissive=True) as file:
        mode = int(file.header.mode)
        if mode not in _SUPPORTED_MODES:
            mode_name = _UNSUPPORTED_MODE_NAMES.get(mode, "unknown")
            raise InputError(
                f"{path} is MRC of mode {mode} ({mode_name}), which gpushard does not read. "
                "Convert it, for example with IMOD's `newstack -mode 2`."
            )
        if file.data is None:
            raise ValueError("it is shorter than its header says")
        header = file.header.copy()
        shape = file.data.shape
        dtype = file.data.dtype
        xyz_sizes = file.voxel_size.item()
    if _has_old_imod_origin(header):
        # Subtracting from 0 avoids the -0.0 that negation would give.
        header.origin = tuple(0 - value for value in header.origin.item())
    if mode == _BYTE_MODE and _has_unsigned_bytes(header):
        dtype = np.dtype(np.uint8)
    data_offset = _HEADER_BYTES + int(header.nsymbt)  # nsymbt is the size of the extended header
    get = raw.reader(path, data_offset, shape, dtype)
    yield Volume(shape, dtype, get, _parse_metadata(header, xyz_sizes, len(shape)))


def _parse_metadata(header: np.recarray, xyz_sizes: tuple[float, ...], axis_count: int) -> Metadata:
    """Return the voxel size and the origin, in the order of the array's axes."""
    # For the sections, rows and columns of the array: 0 if they run along X, 1 for Y and 2 for Z.
    directions = [int(header[name]) - 1 for name in ("maps", "mapr", "mapc")]
    if sorted(directions) != [0, 1, 2]:
        directions = [2, 1, 0]
    directions = directions[-axis_count:]
    sizes = tuple(xyz_sizes[direction] for direction in directions)
    has_sizes = all(size > 0 for size in sizes)
    xyz_origin = header.origin.item()
    origin = tuple(xyz_origin[direction] for direction in directions)
    if has_sizes and not any(origin):
        # A crystallographic map gives the index of its first voxel instead of an origin.
        starts = [int(header[name]) for name in ("nzstart", "nystart", "nxstart")][-axis_count:]
        origin = tuple(start * size for start, size in zip(starts, sizes, strict=True))
    return Metadata(
        voxel_size=sizes if has_sizes else None,
        unit="angstrom" if has_sizes else None,
        origin=origin,
        native_geometry={_NATIVE_KEY: (header, xyz_sizes)},
        space_names="".join("XYZ"[direction] for direction in directions),
    )


def _has_unsigned_bytes(header: np.recarray) -> bool:
    """Return whether a file of bytes holds unsigned values.

    The standard has signed bytes, but IMOD wrote unsigned bytes for a long time. If the header's
    range of values fits only one of the two types, that type is used. Otherwise IMOD's flag is.
    """
    has_valid_range = header.dmin <= header.dmax
    needs_signed = header.dmin < 0
    needs_unsigned = header.dmax > np.iinfo(np.int8).max
    if has_valid_range and needs_signed != needs_unsigned:
        return bool(needs_unsigned)
    flags = _imod_flags(header)
    return flags is not None and not flags & _IMOD_SIGNED_BYTES_FLAG


def _has_old_imod_origin(header: np.recarray) -> bool:
    """Return whether the origin is stored with the opposite sign, as IMOD did before MRC2014."""
    flags = _imod_flags(header)
    is_mrc2014 = int(header.nversion) in _MRC2014_VERSIONS
    return flags is not None and not flags & _IMOD_STANDARD_ORIGIN_FLAG and not is_mrc2014


def _imod_flags(header: np.recarray) -> int | None:
    """Return IMOD's flags, or None if IMOD did not write the file."""
    int32 = header.mode.dtype  # in the byte order of the file
    stamp, flags = np.frombuffer(header.tobytes(), int32, count=2, offset=_IMOD_STAMP_OFFSET)
    return int(flags) if stamp == _IMOD_STAMP else None


def stored_axes(target: Target, preferred_axes: str) -> str:
    """Return the preferred axes that the target has. Raise UsageError if MRC cannot hold it."""
    if _dtype_code(target.dtype) not in _STORED_DTYPES:
        unsupported = str(target.dtype)
    elif len(target.shape) > len(target.block):
        unsupported = "channels"
    elif len(target.shape) > 3:
        unsupported = "a time series of volumes"
    else:
        return "".join(axis for axis in preferred_axes if axis in target.axes or axis in "YX")
    raise UsageError(f"MRC cannot hold {unsupported}. Merge into .h5, .zarr, .tif or .npy instead.")


def _dtype_code(dtype: np.dtype) -> str:
    """Return a dtype's code without the byte order, such as "f4"."""
    return dtype.str[1:]


@contextmanager
def created(path: Path, format: str, target: Target) -> Iterator[Put]:
    """Create an MRC file. The statistics in its header are filled in at the end."""
    if target.dtype == np.float64:
        console.notice("MRC has no float64, so the volume is written as float32.")
    dtype = np.dtype(_STORED_DTYPES[_dtype_code(target.dtype)])
    with mrcfile.new_mmap(path, target.shape, mrcfile.utils.mode_from_dtype(dtype)) as file:
        _fill_header(file, target)
    write = raw.writer(path, _HEADER_BYTES, target.shape, dtype)
    statistics: list[_BoxStatistics] = []

    def put(box: Box, array: np.ndarray) -> None:
        array = array.astype(dtype, copy=False)
        write(box, array)
        mean = array.mean(dtype=np.float64)
        variance = array.var(dtype=np.float64)
        statistics.append(_BoxStatistics(array.size, array.min(), array.max(), mean, variance))

    yield put
    unwritten_voxels = math.prod(target.shape) - sum(box.size for box in statistics)
    if unwritten_voxels:
        statistics.append(_BoxStatistics(unwritten_voxels, 0, 0, 0, 0))  # These voxels are zero.
    _write_statistics(path, statistics)


def _write_statistics(path: Path, statistics: list[_BoxStatistics]) -> None:
    """Combine the statistics of all boxes, and store the result in the file's header."""
    sizes, minima, maxima, means, variances = np.array(statistics, np.float64).T
    with mrcfile.mmap(path, "r+") as file:
        mean = np.average(means, weights=sizes)
        variance = np.average(variances + (means - mean) ** 2, weights=sizes)
        file.header.dmin = minima.min()
        file.header.dmax = maxima.max()
        file.header.dmean = mean
        file.header.rms = math.sqrt(variance)


def _fill_header(file: MrcObject, target: Target) -> None:
    """Store the target's geometry and a label in the header of a new file."""
    # This replaces mrcfile's label, whose timestamp would make each merge give different bytes.
    file.header.label[0] = "Written by gpushard"
    if _NATIVE_KEY in target.metadata.native_geometry:
        _copy_input_header(file, target)
    else:
        _set_geometry(file, target)


def _copy_input_header(file: MrcObject, target: Target) -> None:
    """Copy the geometry and the labels from the header of an input that was MRC too."""
    input_header, xyz_sizes = target.metadata.native_geometry[_NATIVE_KEY]
    if len(target.shape) == 3 and input_header.ispg == 0:  # Space group 0 marks a stack of images.
        file.set_image_stack()
    if all(map(math.isfinite, xyz_sizes)):
        for name in _CELL_FIELDS:
            file.header[name] = input_header[name]
    for name in _COPIED_FIELDS:
        file.header[name] = input_header[name]
    for name, start in zip(("nxstart", "nystart", "nzstart"), target.corner[::-1], strict=False):
        file.header[name] += start
    input_labels = [label for label in input_header.label if label.strip()]
    labels = [*input_labels[: _MAX_LABELS - 1], file.header.label[0]]
    file.header.label[: len(labels)] = labels
    file.header.nlabl = len(labels)


def _set_geometry(file: MrcObject, target: Target) -> None:
    """Store the voxel size and the origin in angstroms, or warn if their unit is unknown."""
    metadata = target.metadata
    unit_angstroms = units.angstroms(metadata.unit)
    if not unit_angstroms:
        if metadata.voxel_size:
            reason = (
                f"the unit {metadata.unit!r} is unknown"
                if metadata.unit
                else "the size has no unit"
            )
            console.warn(
                f"the voxel size is left out, because MRC needs it in angstroms and {reason}."
            )
        return
    if metadata.voxel_size:
        file.voxel_size = _to_xyz(metadata.voxel_size[: len(target.shape)], unit_angstroms)
    if metadata.origin:
        file.header.origin = _to_xyz(metadata.origin[: len(target.shape)], unit_angstroms)


def _to_xyz(values: tuple[float, ...], scale: float) -> tuple[float, ...]:
    """Scale values in the order ZYX or YX, and return them as X, Y, Z. A missing axis gets 0."""
    padded = [*reversed(values), 0, 0]
    x, y, z = padded[:3]
    return x * scale, y * scale, z * scale
