""".npy volumes, and the plain arrays inside MRC and TIFF files.

Each access maps the file afresh, so that the pages touched do not pile up in this process.
"""

import errno
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.base import storage
from gpushard.formats import npy
from gpushard.formats.volumes.geometry import Box
from gpushard.formats.volumes.volume import Put, Target, Volume


@contextmanager
def opened(path: Path, inner: str | None) -> Iterator[Volume]:
    file = npy.NpyFile(path)
    yield Volume(file.shape, file.dtype, file.__getitem__)


def stored_axes(target: Target, wanted: str) -> str:
    return wanted


@contextmanager
def created(path: Path, format: str, target: Target) -> Iterator[Put]:
    with open(path, "xb") as file:
        npy.write_header(file, target.dtype, target.shape)
        offset = file.tell()
    yield writer(path, offset, target.shape, target.dtype)


def reader(path: Path, offset: int, shape: tuple[int, ...], dtype: Any) -> Callable[[Any], Any]:
    return lambda slices: np.array(np.memmap(path, dtype, "r", offset, shape)[slices])


def writer(path: Path, offset: int, shape: tuple[int, ...], dtype: Any) -> Put:
    size = offset + math.prod(shape) * np.dtype(dtype).itemsize
    with open(path, "r+b") as file:
        if not storage.reserve(file, size):  # without that, a full disk would show as SIGBUS
            if size > shutil.disk_usage(path).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
            file.truncate(max(size, file.seek(0, os.SEEK_END)))

    def put(box: Box, array: Any) -> None:
        np.memmap(path, dtype, "r+", offset, shape)[box.slices] = array

    return put
