"""Refuse a TIFF of which tifffile would read only a part, as it does without raising an error."""

import math
import struct
from pathlib import Path

from tifffile import TiffFile

from gpushard.base import InputError, console

_DESCRIPTION = 270  # the tag


def check_first_page(file: TiffFile) -> None:
    """A description that lies past the file's end is skipped, and with it the axes are lost."""
    if not len(file.pages) or _DESCRIPTION in file.pages.first.tags:
        return
    layout, handle = file.tiff, file.filehandle
    handle.seek(file.pages.first.offset)
    (count,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    for _ in range(count):
        (code,) = struct.unpack_from(f"{file.byteorder}H", handle.read(layout.tagsize))
        if code == _DESCRIPTION:
            raise ValueError("its description cannot be read")


def check_chain(file: TiffFile) -> None:
    """Each page points to the next, and the last to nothing. In a cut-off file it points on."""
    if file.is_scanimage or file.is_ndpi or file.is_lsm:  # whose offsets wrap around at 4 GiB
        return
    count, pointer = len(file.pages), file.pages.next_page_offset
    if pointer is None:
        return
    file.filehandle.seek(pointer)
    stored = file.filehandle.read(file.tiff.offsetsize)
    if len(stored) < file.tiff.offsetsize or struct.unpack(file.tiff.offsetformat, stored)[0]:
        raise ValueError(f"its pages break off after {count:,}")


def check_description(path: Path, file: TiffFile) -> None:
    """The description of a file's one image must account for all of its planes, and no more."""
    series = file.series[0]
    planes = series.size // series.keyframe.size
    is_described = series.kind not in ("generic", "uniform")
    claimed = (file.imagej_metadata or {}).get("images", 0)
    shape = (file.shaped_metadata or [{}])[0].get("shape", ())
    is_short = (claimed > planes and not is_described) or math.prod(shape) > series.size
    if not is_described and "<OME" in file.pages.first.description:
        raise InputError(
            f"The OME-XML of {path} is damaged, or describes images that are not there. To read "
            "the file's pages as a plain stack, give --series 0."
        )
    if is_short or (not is_described and file.is_shaped):
        raise InputError(
            f"{path} holds {console.count(planes, 'plane')}, which is not what its description "
            "says, so it may be cut off or damaged. If only the description is wrong, give "
            "--series 0."
        )
    if len(file.pages) <= planes:
        return
    pages = (file.pages.get(number) for number in range(len(file.pages)))
    found = sum(page.shape == series.keyframe.shape for page in pages)
    if found > planes:
        raise InputError(
            f"{path} holds {found:,} planes, but its description has only {planes:,}. Save it anew "
            "as one stack, or give --series 0 to leave the others out."
        )
