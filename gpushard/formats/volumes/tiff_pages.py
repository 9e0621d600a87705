"""Read a box of a TIFF that is not one plain array, by decoding only the strips or tiles in it."""

import os
from itertools import product
from typing import Any

import numpy as np

from gpushard.formats.volumes import raw
from gpushard.formats.volumes.geometry import Box


class Pages:
    """It notes where every segment lies, once, so that a read never walks the chain of pages."""

    @staticmethod
    def can_read(series: Any) -> bool:
        key = series.keyframe
        return key.axes in ("YX", "YXS", "SYX") and series.shape[-key.ndim :] == key.shape

    def __init__(self, series: Any) -> None:
        self._key = key = series.keyframe
        self._outer = series.shape[: -key.ndim]
        self._decode = key.decode  # it is made now, while the file is open
        self._stored = key.dtype.newbyteorder(key.parent.byteorder) if key.is_final else None
        pages = list(series.pages)
        if any(page is None for page in pages) or len(pages) != np.prod(self._outer):
            raise ValueError("some of its planes are missing")
        self._paths = [page.parent.filehandle.path for page in pages]
        self._offsets = [np.array(page.dataoffsets) for page in pages]
        self._sizes = [np.array(page.databytecounts) for page in pages]

    def read(self, slices: tuple[slice, ...]) -> Any:
        shape = (*self._outer, *self._key.shape)
        slices += tuple(slice(0, length) for length in shape[len(slices) :])
        outer, inner = slices[: len(self._outer)], slices[len(self._outer) :]
        places = product(*(range(one.start, one.stop) for one in outer))
        numbers = (np.ravel_multi_index(place, self._outer) if place else 0 for place in places)
        parts = np.stack([self._of_page(int(number), inner) for number in numbers])
        return parts.reshape([one.stop - one.start for one in slices])

    def _of_page(self, number: int, slices: tuple[slice, ...]) -> Any:
        key, path, offsets = self._key, self._paths[number], self._offsets[number]
        is_one_piece = (np.diff(offsets) == self._sizes[number][:-1]).all()
        if self._stored and is_one_piece and self._sizes[number].all():
            return raw.reader(path, int(offsets[0]), key.shape, self._stored)(slices)
        wanted = Box.of([(one.start, one.stop) for one in slices[key.axes.index("Y") :][:2]])
        with open(path, "rb", buffering=0) as file:
            if key.axes == "SYX":
                planes = range(slices[0].start, slices[0].stop)
                return np.stack([self._of_plane(file, number, at, wanted)[..., 0] for at in planes])
            found = self._of_plane(file, number, 0, wanted)
        return found[..., slices[2]] if key.axes == "YXS" else found[..., 0]

    def _of_plane(self, file: Any, number: int, plane: int, wanted: Box) -> Any:
        key = self._key
        height, width = (
            (key.tilelength, key.tilewidth) if key.is_tiled else (key.rowsperstrip, key.imagewidth)
        )
        rows, columns = -(-key.imagelength // height), -(-key.imagewidth // width)
        found = np.zeros((*wanted.shape, key.shaped[-1]), key.dtype)
        (top, bottom), (left, right) = wanted.spans
        for y, x in product(
            range(top - top % height, bottom, height), range(left - left % width, right, width)
        ):
            index = (plane * rows + y // height) * columns + x // width
            if size := int(self._sizes[number][index]):
                data = os.pread(file.fileno(), size, int(self._offsets[number][index]))
                segment = self._decode(data, index, jpegtables=key.jpegtables)[0][0]
                here = Box((y, x), (y + height, x + width))
                shared = wanted.overlap(here) or wanted
                found[shared.within(wanted)] = segment[shared.within(here)]
        return found
