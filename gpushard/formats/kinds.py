"""The table of file formats. A new format is a module and a row here.

Other code asks a row what it can do, and never what it is called.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from gpushard.base import extras
from gpushard.formats.fasta_fastq import Fasta, Fastq, is_fasta, is_fastq
from gpushard.formats.text import Csv, Lines

if TYPE_CHECKING:
    from gpushard.formats.abilities import ArrayFormat, Compression, VolumeFormat

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_TIFF_MAGIC = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_MRCFILE = "volumes", "mrcfile"
_TENSORSTORE = "volumes", "tensorstore"


@dataclass(frozen=True)
class Format:
    name: str  # plans and receipts hold it, so it must never change
    suffixes: tuple[str, ...] = ()  # the first is the usual one
    # How it is recognised: by first bytes, or by a test of an open file, a folder or some text.
    magic: tuple[bytes, ...] = ()
    file_test: Callable[[int], bool] | None = None
    folder_test: Callable[[Path], bool] | None = None
    text_test: Callable[[bytes], bool] | None = None
    # What can be done with it. The last three are functions that import a module.
    framing: Callable[[str | None], Lines] | None = None  # where records end, given a delimiter
    compression: Callable[[], Compression] | None = None
    arrays: Callable[[], ArrayFormat] | None = None
    volume: Callable[[], VolumeFormat] | None = None
    delimiter: str = "\t"  # between the cells of an output that is named like this format
    needs: tuple[str, ...] = ()  # an extra, then the modules that come with it
    unpacker: str | None = None  # for a format that is not read: a command that prints its text

    def require(self) -> None:
        if self.needs:
            extras.require(*self.needs)


def _bgzf() -> Compression:
    from gpushard.formats import bgzf

    return bgzf


def _hdf5_arrays() -> ArrayFormat:
    from gpushard.formats import hdf5_arrays

    return hdf5_arrays


def _npy_arrays() -> ArrayFormat:
    from gpushard.formats import npy

    return npy


def _hdf5_volume() -> VolumeFormat:
    from gpushard.formats.volumes import hdf5

    return hdf5


def _npy_volume() -> VolumeFormat:
    from gpushard.formats.volumes import raw

    return raw


def _mrc() -> VolumeFormat:
    from gpushard.formats.volumes import mrc

    return mrc


def _tiff() -> VolumeFormat:
    from gpushard.formats.volumes import tiff

    return tiff


def _zarr_n5() -> VolumeFormat:
    from gpushard.formats.volumes import zarr_n5

    return zarr_n5


def _is_mrc(file: int) -> bool:
    head = os.pread(file, 211, 0)
    return head[208:] == b"MAP" and b"\0" in head[:16]


def _follows_user_block(file: int) -> bool:
    """HDF5 may begin after a block of other bytes, as in MATLAB's files."""
    return any(os.pread(file, len(_HDF5_MAGIC), 512 << n) == _HDF5_MAGIC for n in range(8))


def _is_zarr(folder: Path) -> bool:
    return (folder / ".zarray").is_file() or _has_key(folder / "zarr.json", "shape")


def _is_n5(folder: Path) -> bool:
    return _has_key(folder / "attributes.json", "dataType")


def _has_key(path: Path, key: str) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return key in json.loads(path.read_bytes())
    return False


LINES = Format("lines", (".txt",), framing=lambda _: Lines())
GZIP = Format("gzip", (".gz", ".bgz", ".gzip"), (b"\x1f\x8b",), compression=_bgzf)
HDF5 = Format(
    "hdf5",
    (".h5", ".hdf5", ".hdf"),
    (_HDF5_MAGIC,),
    _follows_user_block,
    arrays=_hdf5_arrays,
    volume=_hdf5_volume,
)
NPY = Format("npy", (".npy",), (b"\x93NUMPY",), arrays=_npy_arrays, volume=_npy_volume)
ZIP = Format("zip", magic=(b"PK\x03\x04",), unpacker="unzip -p")

FORMATS = (
    LINES,
    Format("tsv", (".tsv",), framing=lambda _: Lines()),
    Format("csv", (".csv",), framing=lambda delimiter: Csv(delimiter or ","), delimiter=","),
    Format("jsonl", (".jsonl",), framing=lambda _: Lines()),
    Format("fasta", (".fasta",), text_test=is_fasta, framing=lambda _: Fasta()),
    Format("fastq", (".fastq",), text_test=is_fastq, framing=lambda _: Fastq()),
    GZIP,
    HDF5,
    NPY,
    Format("mrc", (".mrc", ".rec", ".map", ".mrcs"), (), _is_mrc, volume=_mrc, needs=_MRCFILE),
    Format("tiff", (".tif", ".tiff"), _TIFF_MAGIC, volume=_tiff, needs=("volumes", "tifffile")),
    Format("zarr", (".zarr",), folder_test=_is_zarr, volume=_zarr_n5, needs=_TENSORSTORE),
    Format("n5", (".n5",), folder_test=_is_n5, volume=_zarr_n5, needs=_TENSORSTORE),
    ZIP,
    Format("xz", magic=(b"\xfd7zXZ\0",), unpacker="xzcat"),
    Format("zstd", magic=(b"\x28\xb5\x2f\xfd",), unpacker="zstdcat"),
    Format("bzip2", magic=tuple(b"BZh%d1AY&SY" % n for n in range(1, 10)), unpacker="bzcat"),
)


def named(name: str) -> Format | None:
    return next((format for format in FORMATS if format.name == name), None)


def for_name(file_name: str) -> Format:
    """The format that a file's name asks for. An unknown suffix stands for lines of text."""
    suffix = PurePath(file_name).suffix.lower()
    return next((format for format in FORMATS if suffix in format.suffixes), LINES)


def of_bytes(head: bytes) -> Format | None:
    return next((format for format in FORMATS if head.startswith(format.magic)), None)


def of_text(head: bytes) -> Format | None:
    """The format of some text, if its records have a shape that gives it away."""
    return next((one for one in FORMATS if one.text_test and one.text_test(head)), None)


def of_file(path: Path) -> Format | None:
    """None for plain text, and for whatever is unknown."""
    with open(path, "rb", buffering=0) as file:
        tested = (one for one in FORMATS if one.file_test and one.file_test(file.fileno()))
        return of_bytes(file.read(1024)) or next(tested, None)


def of_folder(path: Path) -> Format | None:
    """None for a folder of separate files."""
    return next((one for one in FORMATS if one.folder_test and one.folder_test(path)), None)
