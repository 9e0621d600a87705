"""What every volume format offers, and the table of formats."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from gpushard.base.errors import InputError, UsageError
from gpushard.formats import kinds as formats
from gpushard.formats.volumes import require
from gpushard.formats.volumes.geometry import Box

Put = Callable[[Box, Any], None]


@dataclass(frozen=True)
class Metadata:
    """Sizes and origins are in the array's axis order."""

    voxel_size: tuple[float, ...] | None = None
    unit: str | None = None
    origin: tuple[float, ...] | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    native: dict[str, Any] = field(default_factory=dict)  # by format: what only that one can hold


@dataclass(frozen=True)
class Volume:
    format: str
    shape: tuple[int, ...]
    dtype: Any
    get: Callable[[tuple[slice, ...]], Any]
    metadata: Metadata = field(default_factory=Metadata)
    has_channels: bool = False  # where the format says so


@dataclass(frozen=True)
class Target:
    """A volume to be written. What is never put is zero."""

    shape: tuple[int, ...]
    dtype: Any
    block: tuple[int, ...]  # the size of the boxes that will be put, without channels
    metadata: Metadata
    compress: bool = False


@dataclass(frozen=True)
class _Format:
    module: str  # of this package, with `opened` and `created`
    suffixes: tuple[str, ...]
    needs: tuple[str, ...] = ()


_FORMATS = {
    "hdf5": _Format("hdf5", (".h5", ".hdf5", ".hdf")),
    "npy": _Format("raw", (".npy",)),
    "mrc": _Format("mrc", (".mrc", ".rec", ".map", ".mrcs"), ("mrcfile",)),
    "tiff": _Format("tiff", (".tif", ".tiff"), ("tifffile",)),
    "zarr": _Format("zarr_n5", (".zarr",), ("tensorstore",)),
    "n5": _Format("zarr_n5", (".n5",), ("tensorstore",)),
}


def format_for(name: str) -> str:
    """An output's format, by its extension."""
    for format, row in _FORMATS.items():
        if PurePath(name).suffix.lower() in row.suffixes:
            require(*row.needs)
            return format
    known = ", ".join(row.suffixes[0] for row in _FORMATS.values())
    raise UsageError(f"A volume cannot be written to {name}. Use one of {known}.")


def suffix_for(format: str, name: str) -> str:
    suffix, known = PurePath(name).suffix, _FORMATS[format].suffixes
    return suffix if suffix.lower() in known else known[0]


@contextmanager
def opened(path: Path, inner: str | None = None) -> Iterator[Volume]:
    format = formats.of_folder(path) if path.is_dir() else formats.of_file(path)
    if format not in _FORMATS:
        raise InputError(
            f"{path} is not a volume in HDF5, .npy, MRC, TIFF, Zarr or N5. For Zarr and N5, name "
            "the folder of one array, not of a group."
        )
    with _readable(path):
        manager = _module(format).opened(path, inner)
        volume = manager.__enter__()

    def get(slices: tuple[slice, ...]) -> Any:
        with _readable(path):
            array = np.asarray(volume.get(slices))
        return np.ascontiguousarray(array, array.dtype.newbyteorder("="))

    try:
        yield Volume(**{**vars(volume), "get": get, "dtype": volume.dtype.newbyteorder("=")})
    finally:
        manager.__exit__(None, None, None)


def created(path: Path, format: str, target: Target) -> AbstractContextManager[Put]:
    manager: AbstractContextManager[Put] = _module(format).created(path, format, target)
    return manager


def chunks(target: Target) -> tuple[int, ...]:
    """Of about 64 voxels a side, and where possible dividing the blocks: each is written once."""
    side = 64 if len(target.block) == 3 else 512
    spatial = [
        next((n for n in range(side, side // 4, -1) if block % n == 0), min(side, block))
        for block in map(min, target.block, target.shape)
    ]
    return (*spatial, *target.shape[len(spatial) :])


def neutral(attributes: dict[str, Any], **native: Any) -> Metadata:
    """The metadata of a format that has only free attributes."""

    def numbers(name: str) -> tuple[float, ...] | None:
        value = np.asarray(attributes.get(name, ""))
        return (
            tuple(value.astype(float).tolist())
            if value.ndim == 1 and value.dtype.kind in "iuf"
            else None
        )

    unit = attributes.get("unit")
    if numbers("voxel_size") or not numbers("element_size_um"):
        return Metadata(
            numbers("voxel_size"),
            unit if isinstance(unit, str) else None,
            numbers("origin"),
            attributes,
            native,
        )
    return Metadata(numbers("element_size_um"), "um", numbers("origin"), attributes, native)


def as_attributes(metadata: Metadata) -> dict[str, Any]:
    known = {"voxel_size": metadata.voxel_size, "unit": metadata.unit, "origin": metadata.origin}
    return {name: value for name, value in known.items() if value} | metadata.attributes


def _module(format: str) -> Any:
    require(*_FORMATS[format].needs)
    return import_module(f"gpushard.formats.volumes.{_FORMATS[format].module}")


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        ValueError,
        KeyError,
        IndexError,
        EOFError,
        RuntimeError,
        ImportError,
    ) as error:
        if getattr(error, "errno", None):
            raise  # the file system's fault, not the file's
        raise InputError(
            f"{path} cannot be read as a volume ({str(error)[:300]}). It may be cut off or damaged."
        ) from error
