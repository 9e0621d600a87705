"""The table of file formats. A new format is a module and a row here.

Other code asks a row what it can do, and never what it is called.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from gpushard.base import InputError, extras
from gpushard.formats import sam, vcf
from gpushard.formats.array_folders import is_n5, is_zarr
from gpushard.formats.fasta_fastq import Fasta, Fastq, is_fasta, is_fastq
from gpushard.formats.text import BOM, Csv, Lines

if TYPE_CHECKING:
    from gpushard.formats.protocols import (
        ArrayFormat,
        Compression,
        HeadedFormat,
        PackedFormat,
        TableFormat,
        VolumeFormat,
    )

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_TIFF_MAGIC = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_ZIP_MAGIC = (b"PK\x03\x04",)
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"  # pzstd begins with the second
_BZIP2_MAGIC = tuple(b"BZh%d1AY&SY" % level for level in range(1, 10))
_CRAM_MAGIC = tuple(b"CRAM%c" % version for version in range(1, 5))
_PIPE = "Pipe its text in: `{} FILE | gpushard split -`"
_FOLDER = "Put such files into a folder, and name that. Each shard is then some of the files"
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
    inner_magic: tuple[bytes, ...] = ()  # the first bytes once gzip is undone
    # What can be done with it. All but the first are functions that import a module.
    framing: Callable[[str | None], Lines] | None = None  # where records end, given a delimiter
    compression: Callable[[], Compression] | None = None
    arrays: Callable[[], ArrayFormat] | None = None
    volume: Callable[[], VolumeFormat] | None = None
    table: Callable[[], TableFormat] | None = None
    headed: Callable[[], HeadedFormat] | None = None
    packed: Callable[[], PackedFormat] | None = None
    #: For a library that damage can hang or crash: it reads a file's structure. See inspection.py.
    look_through: Callable[[], Callable[[Path], None]] | None = None
    text_form: Format | None = None  # the text format that has the same records
    json_rows: bool = False  # whether each line of such an output is a JSON value
    concatenates: bool = False  # whether such files stay valid when their bytes are joined
    loose_suffixes: tuple[str, ...] = ()  # those that also name text, as PLINK's .map does
    delimiter: str = "\t"  # between the cells of an output that is named like this format
    is_one_record: bool = False  # whether such a file is given to a worker whole, by its path
    has_series: bool = False  # whether one file may hold several numbered volumes
    needs: tuple[str, ...] = ()  # an extra, then the modules that come with it
    advice: str = "Convert it to one of the formats in docs/inputs.md"  # if it is not read

    @property
    def is_text(self) -> bool:
        return bool(self.framing or (self.headed and not self.packed))

    @property
    def is_opaque(self) -> bool:
        """Whether gpushard knows this format only by sight, unless it is cut into tiles."""
        return not (self.is_text or self.compression or self.arrays or self.table or self.packed)

    def require(self) -> None:
        if self.needs:
            extras.require(*self.needs)


def _bgzf() -> Compression:
    from gpushard.formats import bgzf

    return bgzf


def _zstd() -> Compression:
    from gpushard.formats import zstd

    return zstd


def _parquet() -> TableFormat:
    from gpushard.formats import parquet

    return parquet


def _bam() -> PackedFormat:
    from gpushard.formats import bam

    return bam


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


def _look_through_hdf5() -> Callable[[Path], None]:
    from gpushard.formats import hdf5

    return hdf5.look_through


def _look_through_tiff() -> Callable[[Path], None]:
    from gpushard.formats.volumes import tiff

    return tiff.look_through


def _zarr_n5() -> VolumeFormat:
    from gpushard.formats.volumes import zarr_n5

    return zarr_n5


def _is_mrc(file: int) -> bool:
    head = os.pread(file, 211, 0)
    return head[208:] == b"MAP" and b"\0" in head[:16]


def _follows_user_block(file: int) -> bool:
    """HDF5 may begin after a block of other bytes, as in MATLAB's files."""
    return any(os.pread(file, len(_HDF5_MAGIC), 512 << n) == _HDF5_MAGIC for n in range(8))


def _is_parquet(file: int) -> bool:
    """A line of text can begin with PAR1 too, so the end is looked at as well."""
    end = max(0, os.fstat(file).st_size - 5)
    return os.pread(file, 4, 0) == b"PAR1" and os.pread(file, 5, end) == b"\0PAR1"


def _is_tar(file: int) -> bool:
    return os.pread(file, 8, 257) in (b"ustar\x0000", b"ustar  \0")


def _is_riff(file: int) -> bool:
    head = os.pread(file, 12, 0)
    return head[:4] == b"RIFF" and head[8:] in (b"WAVE", b"WEBP", b"AVI ")


def _is_mp4(file: int) -> bool:
    head = os.pread(file, 8, 0)
    return head[:2] == b"\0\0" and head[4:] == b"ftyp"


LINES = Format("lines", (".txt",), framing=lambda _: Lines())
GZIP = Format(
    "gzip", (".gz", ".bgz", ".gzip"), (b"\x1f\x8b",), compression=_bgzf, concatenates=True
)
HDF5 = Format(
    "hdf5",
    (".h5", ".hdf5", ".hdf"),
    (_HDF5_MAGIC,),
    _follows_user_block,
    arrays=_hdf5_arrays,
    volume=_hdf5_volume,
    look_through=_look_through_hdf5,
)
NPY = Format("npy", (".npy",), (b"\x93NUMPY",), arrays=_npy_arrays, volume=_npy_volume)
ZIP = Format("zip", (".zip",), _ZIP_MAGIC, advice=_PIPE.format("unzip -p"))
TAR = Format("tar", (".tar", ".tgz"), file_test=_is_tar, advice="Unpack it, and name the folder")
SAM = Format("sam", (".sam",), file_test=sam.is_sam, headed=lambda: sam)
BAM = Format(
    "bam",
    (".bam", ".ubam"),
    inner_magic=(b"BAM\1",),
    headed=_bam,
    packed=_bam,
    text_form=SAM,
    needs=("bam", "pysam"),
)

FORMATS = (
    LINES,
    Format("tsv", (".tsv",), framing=lambda _: Lines()),
    Format("csv", (".csv",), framing=lambda delimiter: Csv(delimiter or ","), delimiter=","),
    Format("jsonl", (".jsonl", ".ndjson"), framing=lambda _: Lines(), json_rows=True),
    Format(
        "fasta",
        (".fasta", ".fa", ".fna", ".faa", ".fas", ".qual"),
        text_test=is_fasta,
        framing=lambda _: Fasta(),
    ),
    Format("fastq", (".fastq", ".fq"), text_test=is_fastq, framing=lambda _: Fastq()),
    GZIP,
    HDF5,
    NPY,
    Format(
        "mrc",
        (".mrc", ".rec", ".map", ".mrcs"),
        (),
        _is_mrc,
        volume=_mrc,
        needs=_MRCFILE,
        loose_suffixes=(".rec", ".map"),
    ),
    Format(
        "tiff",
        (".tif", ".tiff"),
        _TIFF_MAGIC,
        volume=_tiff,
        look_through=_look_through_tiff,
        has_series=True,
        needs=("volumes", "tifffile"),
    ),
    Format("zarr", (".zarr",), folder_test=is_zarr, volume=_zarr_n5, needs=_TENSORSTORE),
    Format("n5", (".n5",), folder_test=is_n5, volume=_zarr_n5, needs=_TENSORSTORE),
    Format("zstd", (".zst", ".zstd"), _ZSTD_MAGIC, compression=_zstd, concatenates=True),
    Format("parquet", (".parquet", ".pq", ".parq"), (b"PAR1\x15",), _is_parquet, table=_parquet),
    SAM,
    BAM,
    Format("vcf", (".vcf", ".gvcf"), (vcf.START,), headed=lambda: vcf),
    # The rest are known only so that they are never read as text, nor joined wrongly.
    Format("xz", (".xz",), (b"\xfd7zXZ\0",), concatenates=True, advice=_PIPE.format("xzcat")),
    Format("bzip2", (".bz2",), _BZIP2_MAGIC, concatenates=True, advice=_PIPE.format("bzcat")),
    Format(
        "lz4",
        (".lz4",),
        (b"\x04\x22\x4d\x18",),
        concatenates=True,
        advice=_PIPE.format("lz4cat"),
    ),
    ZIP,
    Format("xlsx", (".xlsx", ".ods"), _ZIP_MAGIC, advice="Save the sheet as CSV"),
    Format("xls", (".xls",), (b"\xd0\xcf\x11\xe0",), advice="Save the sheet as CSV"),
    Format("npz", (".npz",), _ZIP_MAGIC, advice="Unzip it, and name one of its .npy files"),
    TAR,
    Format("7z", (".7z",), (b"7z\xbc\xaf",), advice="Unpack it, and name the folder"),
    Format(
        "cram",
        (".cram",),
        _CRAM_MAGIC,
        advice="Convert it with `samtools view -b -o reads.bam FILE`",
    ),
    Format(
        "bcf",
        (".bcf",),
        (b"BCF\2",),
        inner_magic=(b"BCF\2",),
        advice=_PIPE.format("bcftools view"),
    ),
    Format(
        "pod5",
        (".pod5",),
        (b"\x8bPOD\r\n",),
        is_one_record=True,
        advice=_FOLDER + " (`pod5 subset` makes more files)",
    ),
    Format("blow5", (".blow5",), (b"BLOW5\1",), is_one_record=True, advice=_FOLDER),
    Format("arrow", (".arrow", ".feather"), (b"ARROW1\0", b"FEA1\0"), advice="Save it as Parquet"),
    Format("sqlite", (".sqlite", ".sqlite3"), (b"SQLite format 3\0",), advice="Export it as CSV"),
    Format("netcdf", (".nc",), (b"CDF\1", b"CDF\2", b"CDF\5")),
    Format("bigwig", (".bw", ".bigwig"), (b"\x26\xfc\x8f\x88",)),
    Format("avro", (".avro",), (b"Obj\1",), advice="Save it as Parquet"),
    Format("pickle", (".pkl", ".pickle"), (b"\x80\x04\x95", b"\x80\x05\x95"), concatenates=True),
    Format("png", (".png",), (b"\x89PNG\r\n",), is_one_record=True, advice=_FOLDER),
    Format("jpeg", (".jpg", ".jpeg"), (b"\xff\xd8\xff",), is_one_record=True, advice=_FOLDER),
    Format("gif", (".gif",), (b"GIF87a", b"GIF89a"), is_one_record=True, advice=_FOLDER),
    Format("pdf", (".pdf",), (b"%PDF-1.", b"%PDF-2."), is_one_record=True, advice=_FOLDER),
    Format(
        "riff", (".wav", ".webp", ".avi"), file_test=_is_riff, is_one_record=True, advice=_FOLDER
    ),
    Format("mp4", (".mp4", ".mov"), file_test=_is_mp4, is_one_record=True, advice=_FOLDER),
)


def named(name: str) -> Format | None:
    return next((format for format in FORMATS if format.name == name), None)


def for_name(file_name: str) -> Format:
    """The format that a file's name asks for. An unknown suffix stands for lines of text."""
    suffix = PurePath(file_name).suffix.lower()
    return next((format for format in FORMATS if suffix in format.suffixes), LINES)


def of_bytes(head: bytes) -> Format | None:
    """A format within gzip is seen only if `head` is some hundreds of bytes long."""
    found = next((format for format in FORMATS if head.startswith(format.magic)), None)
    if found is GZIP:
        with suppress(zlib.error):
            inner = zlib.decompressobj(31).decompress(head, 512)
            if inner[257:262] == b"ustar" and b"\0" in inner:
                return TAR
            return next((one for one in FORMATS if inner.startswith(one.inner_magic)), found)
    return found


def of_text(head: bytes) -> Format | None:
    """The format of some text, if its records have a shape that gives it away."""
    return next((one for one in FORMATS if one.text_test and one.text_test(head)), None)


def framing_of(head: bytes) -> Lines:
    """How to count the results for sequences, which may be sequences again, or a table."""
    first, _, rest = head.removeprefix(BOM).partition(b"\n")
    is_table = b"\t" in first and b"\t" in rest[:200]
    if first.startswith(Fasta.marker) and not is_table:
        return Fasta()
    format = of_text(head)
    return format.framing(None) if format and format.framing else Lines()


def of_file(path: Path) -> Format | None:
    """None for plain text, and for whatever is unknown."""
    with open(path, "rb", buffering=0) as file:
        tested = (one for one in FORMATS if one.file_test and one.file_test(file.fileno()))
        found = of_bytes(file.read(4096)) or next(tested, None)
    # Only their names tell apart the formats that are zip files.
    return for_name(path.name) if found is ZIP and for_name(path.name).magic == ZIP.magic else found


def of_folder(path: Path) -> Format | None:
    """None for a folder of separate files."""
    return next((one for one in FORMATS if one.folder_test and one.folder_test(path)), None)


def unsupported_input_error(name: str, format: Format) -> InputError:
    """The error for an input in a format that is known only by sight."""
    return InputError(
        f"{name} is {format.name.upper()}, which gpushard does not read. {format.advice}."
    )
