"""Read a box from a TIFF that is not one plain array, such as a compressed TIFF.

A TIFF stores each page as "segments", which are either strips or tiles. Only the segments that
overlap the box are decoded.
"""

import os
from itertools import product
from typing import BinaryIO

import numpy as np
from tifffile import TiffPageSeries

from gpushard.formats.volumes import raw
from gpushard.formats.volumes.geometry import Box, cells_touching, divide_up


class PageReader:
    """A reader of one image of a TIFF.

    The reader records the position of every segment once, so a read never walks the chain of pages.
    """

    @staticmethod
    def can_read(series: TiffPageSeries) -> bool:
        """Return whether each page is one 2-D plane of the image, in grey or in colour."""
        keyframe = series.keyframe
        if keyframe.axes not in ("YX", "YXS", "SYX"):
            return False
        return bool(series.shape[-keyframe.ndim :] == keyframe.shape)

    def __init__(self, series: TiffPageSeries) -> None:
        keyframe = series.keyframe
        self._keyframe = keyframe
        # The lengths of the axes along which the pages are arranged, such as T and Z.
        self._page_grid_shape = series.shape[: -keyframe.ndim]
        # tifffile builds this function on first access, which must happen while the file is open.
        self._decode = keyframe.decode
        # The dtype in the file, if the data need no decoding and so can be mapped directly.
        self._mappable_dtype = None
        if keyframe.is_final:
            self._mappable_dtype = keyframe.dtype.newbyteorder(keyframe.parent.byteorder)
        pages = list(series.pages)
        if any(page is None for page in pages) or len(pages) != np.prod(self._page_grid_shape):
            raise ValueError("some of its planes are missing")
        self._page_paths = [page.parent.filehandle.path for page in pages]
        self._segment_offsets = [np.array(page.dataoffsets) for page in pages]
        self._segment_sizes = [np.array(page.databytecounts) for page in pages]

    def read(self, slices: tuple[slice, ...]) -> np.ndarray:
        """Read a part of the image. Any axes after the given slices are read whole."""
        shape = (*self._page_grid_shape, *self._keyframe.shape)
        slices += tuple(slice(0, length) for length in shape[len(slices) :])
        grid_slices = slices[: len(self._page_grid_shape)]
        page_slices = slices[len(self._page_grid_shape) :]
        parts = []
        for position in product(*(range(part.start, part.stop) for part in grid_slices)):
            page = np.ravel_multi_index(position, self._page_grid_shape) if position else 0
            parts.append(self._read_page(int(page), page_slices))
        return np.stack(parts).reshape([part.stop - part.start for part in slices])

    def _read_page(self, page: int, slices: tuple[slice, ...]) -> np.ndarray:
        """Read a part of one page. `slices` has one slice for each of the page's axes."""
        keyframe = self._keyframe
        path = self._page_paths[page]
        offsets = self._segment_offsets[page]
        sizes = self._segment_sizes[page]
        is_contiguous = (np.diff(offsets) == sizes[:-1]).all() and sizes.all()
        if self._mappable_dtype is not None and is_contiguous:
            get = raw.reader(path, int(offsets[0]), keyframe.shape, self._mappable_dtype)
            return get(slices)

        slice_by_axis = dict(zip(keyframe.axes, slices, strict=False))
        box = Box.from_spans(
            [(slice_by_axis[axis].start, slice_by_axis[axis].stop) for axis in "YX"]
        )
        with open(path, "rb", buffering=0) as file:
            if keyframe.axes == "SYX":  # Each colour sample is stored as a separate plane.
                samples = range(slice_by_axis["S"].start, slice_by_axis["S"].stop)
                planes = [self._decode_plane(file, page, sample, box) for sample in samples]
                return np.stack([plane[..., 0] for plane in planes])
            pixels = self._decode_plane(file, page, 0, box)
        return pixels[..., slice_by_axis["S"]] if keyframe.axes == "YXS" else pixels[..., 0]

    def _decode_plane(self, file: BinaryIO, page: int, plane: int, box: Box) -> np.ndarray:
        """Decode a 2-D box of one plane of a page. The result has the axes Y, X and samples."""
        keyframe = self._keyframe
        height = keyframe.tilelength if keyframe.is_tiled else keyframe.rowsperstrip
        width = keyframe.tilewidth if keyframe.is_tiled else keyframe.imagewidth
        row_count = divide_up(keyframe.imagelength, height)
        column_count = divide_up(keyframe.imagewidth, width)
        samples_per_pixel = keyframe.shaped[-1]
        pixels = np.zeros((*box.shape, samples_per_pixel), keyframe.dtype)
        for row, column in cells_touching(box.spans, (height, width)):
            index = (plane * row_count + row) * column_count + column
            size = int(self._segment_sizes[page][index])
            if not size:
                continue  # A segment that was never written reads as zeros.
            data = os.pread(file.fileno(), size, int(self._segment_offsets[page][index]))
            decoded, _, _ = self._decode(data, index, jpegtables=keyframe.jpegtables)
            segment = decoded[0]  # The first axis is the depth, which has the length 1.
            top = row * height
            left = column * width
            segment_box = Box((top, left), (top + height, left + width))
            overlap = box.overlap(segment_box) or box  # Only an empty box has no overlap.
            pixels[overlap.slices_within(box)] = segment[overlap.slices_within(segment_box)]
        return pixels
