"""Refuse a TIFF of which tifffile would read only a part, as it does without raising an error."""

import struct
from pathlib import Path

from tifffile import TiffFile

from gpushard.base import InputError, console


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
    if not is_described and (file.is_shaped or claimed > planes):
        raise InputError(
            f"{path} holds {console.count(planes, 'plane')}, which is not what its description "
            "says, so it may be cut off. If only the description is wrong, give --series 0."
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
