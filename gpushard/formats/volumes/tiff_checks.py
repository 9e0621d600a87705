"""Checks that reject a TIFF of which tifffile would silently read only a part."""

import math
import struct
from pathlib import Path

from tifffile import TiffFile

from gpushard.base import InputError, console

#: The code of the tag ImageDescription.
_DESCRIPTION_TAG = 270


def check_first_page(file: TiffFile) -> None:
    """Raise ValueError if the first page has a description that tifffile could not read.

    tifffile skips a description that lies past the end of the file, and the axes are then lost.
    """
    if not len(file.pages) or _DESCRIPTION_TAG in file.pages.first.tags:
        return
    layout = file.tiff
    handle = file.filehandle
    handle.seek(file.pages.first.offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    for _ in range(tag_count):
        (tag_code,) = struct.unpack_from(f"{file.byteorder}H", handle.read(layout.tagsize))
        if tag_code == _DESCRIPTION_TAG:
            raise ValueError("its description cannot be read")


def check_chain(file: TiffFile) -> None:
    """Raise ValueError if the last readable page points to a further page, as in a truncated file.

    Each page stores the offset of the next page, and the last page stores 0.
    """
    if file.is_scanimage or file.is_ndpi or file.is_lsm:
        return  # The offsets in these variants wrap around at 4 GiB.
    page_count = len(file.pages)
    pointer_position = file.pages.next_page_offset
    if pointer_position is None:
        return
    file.filehandle.seek(pointer_position)
    pointer = file.filehandle.read(file.tiff.offsetsize)
    if len(pointer) < file.tiff.offsetsize or any(pointer):
        raise ValueError(f"it ends after page {page_count:,}, although more pages should follow")


def check_description(path: Path, file: TiffFile) -> None:
    """Raise InputError unless the description of a file's only image matches the file's planes."""
    series = file.series[0]
    plane_count = series.size // series.keyframe.size
    # tifffile falls back to these kinds of series if a description is missing or unusable.
    uses_description = series.kind not in ("generic", "uniform")
    imagej_plane_count = (file.imagej_metadata or {}).get("images", 0)
    described_shape = file.shaped_metadata[0].get("shape", ()) if file.shaped_metadata else ()
    lacks_imagej_planes = imagej_plane_count > plane_count and not uses_description
    lacks_planes = lacks_imagej_planes or math.prod(described_shape) > series.size
    if not uses_description and "<OME" in file.pages.first.description:
        raise InputError(
            f"The OME-XML of {path} is damaged, or describes images that are not there. To read "
            "the file's pages as a plain stack, use --series 0."
        )
    if lacks_planes or (not uses_description and file.is_shaped):
        raise InputError(
            f"{path} holds {console.count(plane_count, 'plane')}, which is not what its "
            "description says, so it may be cut off or damaged. If only the description is wrong, "
            "use --series 0."
        )
    if len(file.pages) <= plane_count:
        return
    # Extra pages of another shape, such as thumbnails, are not planes of the image.
    pages = (file.pages.get(number) for number in range(len(file.pages)))
    stored_plane_count = sum(page.shape == series.keyframe.shape for page in pages)
    if stored_plane_count > plane_count:
        raise InputError(
            f"{path} holds {stored_plane_count:,} planes, but its description has only "
            f"{plane_count:,}. Save the file again as one stack, or use --series 0 to ignore the "
            "extra planes."
        )
