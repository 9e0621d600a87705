"""Read and write uncompressed arrays through memory maps.

This module implements `protocols.VolumeFormat` for .npy files. The MRC and TIFF modules use
`reader` and `writer` for the arrays within their files.

Each access maps the file again, so that pages do not accumulate in this process.
"""

import errno
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from gpushard.base import storage
from gpushard.formats import npy
from gpushard.formats.volumes.geometry import Box
from gpushard.formats.volumes.volume import Get, Put, Target, Volume


@contextmanager
def opened(path: Path, inner: str | None) -> Iterator[Volume]:
    """Open a .npy file as a volume."""
    file = npy.NpyFile(path)
    yield Volume(file.shape, file.dtype, get=file.__getitem__)


def stored_axes(target: Target, preferred_axes: str) -> str:
    """Return `preferred_axes`, because a .npy file can store any order."""
    return preferred_axes


@contextmanager
def created(path: Path, format: str, target: Target) -> Iterator[Put]:
    """Create a .npy file, and provide a function that writes one box."""
    with open(path, "xb") as file:
        npy.write_header(file, target.dtype, target.shape)
        offset = file.tell()
    yield writer(path, offset, target.shape, target.dtype)


def reader(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Get:
    """Return a function that reads a part of the array that begins `offset` bytes into a file."""

    def get(slices: tuple[slice, ...]) -> np.ndarray:
        return np.array(np.memmap(path, dtype, "r", offset, shape)[slices])

    return get


def writer(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Put:
    """Extend a file to hold an array at `offset`, and return a function that writes one box."""
    size = offset + math.prod(shape) * np.dtype(dtype).itemsize
    with open(path, "r+b") as file:
        # A write to a memory map on a full disk causes SIGBUS. So reserve the space, or if the file
        # system cannot do that, at least check that the space is free.
        if not storage.reserve(file, size):
            if size > shutil.disk_usage(path).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
            current_size = file.seek(0, os.SEEK_END)
            file.truncate(max(size, current_size))

    def put(box: Box, array: np.ndarray) -> None:
        np.memmap(path, dtype, "r+", offset, shape)[box.slices] = array

    return put
