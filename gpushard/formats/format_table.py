"""The table of file formats, and the functions that detect a format.

To add a format, write a module and add a row to `FORMATS`. Other code tests a row's capabilities,
such as `format.table`, and never compares its name.
"""

from __future__ import annotations

import io
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, BinaryIO, cast

from gpushard.base import InputError, extras
from gpushard.base.remote import files
from gpushard.base.remote.files import File, Folder, RemoteFile
from gpushard.formats import arrow_layout, sam, saved_datasets, vcf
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
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ZIP_MAGIC = (b"PK\x03\x04",)
_ZSTD_MAGIC = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd writes the second
_BZIP2_MAGIC = tuple(b"BZh%d1AY&SY" % level for level in range(1, 10))
_CRAM_MAGIC = tuple(b"CRAM%c" % version for version in range(1, 5))
_TAR_MAGIC_OFFSET = 257
_MRC_MAGIC_OFFSET = 208

_HEAD_BYTES = 4096  # read from a file to detect its format
_INNER_HEAD_BYTES = 512  # decompressed from a gzip file to detect the format inside
_REMEMBERED_REMOTE_FILES = 100_000  # whose format need not be fetched again
_GZIP_WBITS = 31  # the value of zlib's `wbits` that selects gzip framing

_PIPE_ADVICE = "Pipe its text in: `{} FILE | gpushard split -`"
_FOLDER_ADVICE = "Put such files into a folder, and use the folder as the input"
_UNPACK_ADVICE = "Unpack it, and use the folder as the input"
_NEEDS_MRCFILE = ("volumes", "mrcfile")
_NEEDS_TENSORSTORE = ("volumes", "tensorstore")


@dataclass(frozen=True)
class Format:
    """One row of the table: how a format is recognised, and what gpushard can do with it."""

    #: The name that plans and receipts store, so it must never change.
    name: str
    #: The suffixes of file names. The first suffix is the usual one.
    suffixes: tuple[str, ...] = ()

    # The ways to recognise the format.
    #: Byte strings with which a file may begin.
    magic: tuple[bytes, ...] = ()
    #: A test of an open file, which may be at any position.
    file_test: Callable[[BinaryIO], bool] | None = None
    #: A test of a folder, for a format that is stored as a folder.
    folder_test: Callable[[Folder], bool] | None = None
    #: A test of the start of a text.
    text_test: Callable[[bytes], bool] | None = None
    #: Byte strings with which a gzip file's decompressed data may begin.
    inner_magic: tuple[bytes, ...] = ()

    # The capabilities of the format.
    #: For a text format: given a delimiter, returns the object that finds where records end.
    framing: Callable[[str | None], Lines] | None = None
    # Each of the next six functions imports and returns a module that implements the protocol.
    compression: Callable[[], Compression] | None = None
    arrays: Callable[[], ArrayFormat] | None = None
    volume: Callable[[], VolumeFormat] | None = None
    table: Callable[[], TableFormat] | None = None
    headed: Callable[[], HeadedFormat] | None = None
    packed: Callable[[], PackedFormat] | None = None
    #: Imports and returns a function that reads a file's structure. `inspection` runs that function
    #: in a helper process. Set only if a damaged file can hang or crash the format's library.
    structure_reader: Callable[[], Callable[[Path], None]] | None = None

    #: The text format that has the same records, such as SAM for BAM.
    text_form: Format | None = None
    #: Another format whose name, given to --format, covers this format too.
    variant_of: Format | None = None
    #: For a folder that is one table: the format of its files.
    part_format: Format | None = None
    #: Whether each line of an output in this format is a JSON value.
    json_rows: bool = False
    #: Whether concatenating the bytes of several files gives a valid file.
    concatenates: bool = False
    #: The suffixes that text files use too. For example, .map is both MRC and PLINK's text format.
    loose_suffixes: tuple[str, ...] = ()
    #: The separator between the cells of an output that has one of this format's suffixes.
    delimiter: str = "\t"
    #: Whether a whole file is one record, which is passed to a worker as a path.
    is_one_record: bool = False
    #: Whether one file may hold several numbered volumes.
    has_series: bool = False
    #: The name of the extra that the format needs, followed by the modules that the extra installs.
    needs: tuple[str, ...] = ()
    #: What to tell a user who gives an input in this format, if gpushard cannot read it.
    advice: str = "Convert it to one of the formats in docs/inputs.md"

    @property
    def is_text(self) -> bool:
        """Whether the format is uncompressed text."""
        return bool(self.framing or (self.headed and not self.packed))

    @property
    def is_opaque(self) -> bool:
        """Whether gpushard cannot read records from the format, except as tiles of a volume."""
        return not (self.is_text or self.compression or self.arrays or self.table or self.packed)

    def require(self) -> None:
        """Raise an error with the install command if the format's library is missing."""
        if self.needs:
            extras.require(*self.needs)


# The following functions delay each import until the format is used. Their return types make mypy
# check each module against its protocol.


def _bgzf() -> Compression:
    from gpushard.formats import bgzf

    return bgzf


def _zstd() -> Compression:
    from gpushard.formats import zstd

    return zstd


def _parquet() -> TableFormat:
    from gpushard.formats import parquet

    return parquet


def _arrow_file() -> TableFormat:
    from gpushard.formats import arrow_file

    return arrow_file


def _arrow_stream() -> TableFormat:
    from gpushard.formats import arrow_stream

    return arrow_stream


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


def _hdf5_structure_reader() -> Callable[[Path], None]:
    from gpushard.formats import hdf5

    return hdf5.read_structure


def _tiff_structure_reader() -> Callable[[Path], None]:
    from gpushard.formats.volumes import tiff

    return tiff.read_structure


def _zarr_n5() -> VolumeFormat:
    from gpushard.formats.volumes import zarr_n5

    return zarr_n5


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _is_mrc(file: BinaryIO) -> bool:
    """Test for MRC's magic bytes, and for a zero byte in the first fields to rule out text."""
    head = _read_at(file, 0, _MRC_MAGIC_OFFSET + len(b"MAP"))
    return head[_MRC_MAGIC_OFFSET:] == b"MAP" and b"\0" in head[:16]


def _is_hdf5_after_user_block(file: BinaryIO) -> bool:
    """Test for HDF5 that begins after a block of other bytes, as in MATLAB's files."""
    block_sizes = (512 * 2**power for power in range(8))
    return any(_read_at(file, size, len(_HDF5_MAGIC)) == _HDF5_MAGIC for size in block_sizes)


def _is_parquet(file: BinaryIO) -> bool:
    """Test both ends of the file, because a line of text can also begin with PAR1."""
    head = b"PAR1"
    tail = b"\0PAR1"
    tail_offset = max(0, file.seek(0, os.SEEK_END) - len(tail))
    return _read_at(file, 0, len(head)) == head and _read_at(file, tail_offset, len(tail)) == tail


def _is_tar(file: BinaryIO) -> bool:
    return _read_at(file, _TAR_MAGIC_OFFSET, 8) in (b"ustar\x0000", b"ustar  \0")


def _is_riff(file: BinaryIO) -> bool:
    head = _read_at(file, 0, 12)
    return head[:4] == b"RIFF" and head[8:] in (b"WAVE", b"WEBP", b"AVI ")


def _is_mp4(file: BinaryIO) -> bool:
    head = _read_at(file, 0, 8)
    return head[:2] == b"\0\0" and head[4:] == b"ftyp"


LINES = Format("lines", (".txt",), framing=lambda _: Lines())
GZIP = Format(
    "gzip", (".gz", ".bgz", ".gzip"), (b"\x1f\x8b",), compression=_bgzf, concatenates=True
)
HDF5 = Format(
    "hdf5",
    (".h5", ".hdf5", ".hdf"),
    (_HDF5_MAGIC,),
    file_test=_is_hdf5_after_user_block,
    arrays=_hdf5_arrays,
    volume=_hdf5_volume,
    structure_reader=_hdf5_structure_reader,
)
NPY = Format("npy", (".npy",), (b"\x93NUMPY",), arrays=_npy_arrays, volume=_npy_volume)
ZIP = Format("zip", (".zip",), _ZIP_MAGIC, advice=_PIPE_ADVICE.format("unzip -p"))
TAR = Format(
    "tar",
    (".tar", ".tgz"),
    file_test=_is_tar,
    advice=f"If it is a WebDataset, add --format webdataset. Otherwise: {_UNPACK_ADVICE}",
)
PARQUET = Format(
    "parquet", (".parquet", ".pq", ".parq"), (b"PAR1\x15",), file_test=_is_parquet, table=_parquet
)
ARROW = Format("arrow", (".arrow", ".feather", ".ipc"), (b"ARROW1\0",), table=_arrow_file)
ARROW_STREAM = Format(
    "arrows",
    (".arrows",),
    file_test=arrow_layout.is_stream,
    table=_arrow_stream,
    variant_of=ARROW,
    concatenates=True,
)
SAVED_DATASET = Format(
    "saved dataset",
    (".hf",),
    folder_test=saved_datasets.is_dataset,
    table=_arrow_stream,
    part_format=ARROW_STREAM,
)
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

#: Detection tries the rows in order, and the first match wins.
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
        file_test=_is_mrc,
        volume=_mrc,
        needs=_NEEDS_MRCFILE,
        loose_suffixes=(".rec", ".map"),
    ),
    Format(
        "tiff",
        (".tif", ".tiff"),
        _TIFF_MAGIC,
        volume=_tiff,
        structure_reader=_tiff_structure_reader,
        has_series=True,
        needs=("volumes", "tifffile"),
    ),
    Format("zarr", (".zarr",), folder_test=is_zarr, volume=_zarr_n5, needs=_NEEDS_TENSORSTORE),
    Format("n5", (".n5",), folder_test=is_n5, volume=_zarr_n5, needs=_NEEDS_TENSORSTORE),
    Format("zstd", (".zst", ".zstd"), _ZSTD_MAGIC, compression=_zstd, concatenates=True),
    PARQUET,
    ARROW,
    ARROW_STREAM,
    SAVED_DATASET,
    SAM,
    BAM,
    Format("vcf", (".vcf", ".gvcf"), (vcf.MAGIC,), headed=lambda: vcf),
    # gpushard cannot read the remaining formats. They are listed so that such files are never
    # mistaken for text or joined wrongly.
    Format(
        "xz", (".xz",), (b"\xfd7zXZ\0",), concatenates=True, advice=_PIPE_ADVICE.format("xzcat")
    ),
    Format(
        "bzip2", (".bz2",), _BZIP2_MAGIC, concatenates=True, advice=_PIPE_ADVICE.format("bzcat")
    ),
    Format(
        "lz4",
        (".lz4",),
        (b"\x04\x22\x4d\x18",),
        concatenates=True,
        advice=_PIPE_ADVICE.format("lz4cat"),
    ),
    ZIP,
    Format("xlsx", (".xlsx", ".ods"), _ZIP_MAGIC, advice="Save the sheet as CSV"),
    Format("xls", (".xls",), (b"\xd0\xcf\x11\xe0",), advice="Save the sheet as CSV"),
    Format("npz", (".npz",), _ZIP_MAGIC, advice="Unzip it, and use one of its .npy files"),
    TAR,
    Format("7z", (".7z",), (b"7z\xbc\xaf",), advice=_UNPACK_ADVICE),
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
        advice=_PIPE_ADVICE.format("bcftools view"),
    ),
    Format(
        "pod5",
        (".pod5",),
        (b"\x8bPOD\r\n",),
        is_one_record=True,
        advice=_FOLDER_ADVICE + " (`pod5 subset` makes more files)",
    ),
    Format("blow5", (".blow5",), (b"BLOW5\1",), is_one_record=True, advice=_FOLDER_ADVICE),
    Format("feather 1", magic=(b"FEA1\0",), advice="Save it as Parquet, or as Feather 2"),
    Format(
        "a DatasetDict",
        folder_test=saved_datasets.is_dataset_dict,
        advice="Name one split's folder, or all of them with --each -i 'FOLDER/*/'",
    ),
    Format("sqlite", (".sqlite", ".sqlite3"), (b"SQLite format 3\0",), advice="Export it as CSV"),
    Format("netcdf", (".nc",), (b"CDF\1", b"CDF\2", b"CDF\5")),
    Format("bigwig", (".bw", ".bigwig"), (b"\x26\xfc\x8f\x88",)),
    Format("avro", (".avro",), (b"Obj\1",), advice="Save it as Parquet"),
    Format("pickle", (".pkl", ".pickle"), (b"\x80\x04\x95", b"\x80\x05\x95"), concatenates=True),
    Format("png", (".png",), (b"\x89PNG\r\n",), is_one_record=True, advice=_FOLDER_ADVICE),
    Format(
        "jpeg", (".jpg", ".jpeg"), (b"\xff\xd8\xff",), is_one_record=True, advice=_FOLDER_ADVICE
    ),
    Format("gif", (".gif",), (b"GIF87a", b"GIF89a"), is_one_record=True, advice=_FOLDER_ADVICE),
    Format("pdf", (".pdf",), (b"%PDF-1.", b"%PDF-2."), is_one_record=True, advice=_FOLDER_ADVICE),
    Format(
        "riff",
        (".wav", ".webp", ".avi"),
        file_test=_is_riff,
        is_one_record=True,
        advice=_FOLDER_ADVICE,
    ),
    Format("mp4", (".mp4", ".mov"), file_test=_is_mp4, is_one_record=True, advice=_FOLDER_ADVICE),
)


def find_by_name(name: str) -> Format | None:
    """Return the format with this name, or None if there is no such format."""
    return _first_format(lambda format: format.name == name)


def for_file_name(file_name: str) -> Format:
    """Return the format that a file name's suffix indicates, or `LINES` for an unknown suffix."""
    suffix = PurePath(file_name).suffix.lower()
    return _first_format(lambda format: suffix in format.suffixes) or LINES


def detect_in_bytes(head: bytes) -> Format | None:
    """Detect a format from the first bytes of a file. Return None if no format matches.

    To detect a format inside gzip, such as BAM, `head` must be several hundred bytes long.
    """
    format = _first_format(lambda format: head.startswith(format.magic))
    if format is GZIP:
        return _format_inside_gzip(head) or GZIP
    return format


def _format_inside_gzip(head: bytes) -> Format | None:
    try:
        inner = zlib.decompressobj(_GZIP_WBITS).decompress(head, _INNER_HEAD_BYTES)
    except zlib.error:
        return None
    if inner.startswith(b"ustar", _TAR_MAGIC_OFFSET) and b"\0" in inner:
        return TAR
    return _first_format(lambda format: inner.startswith(format.inner_magic))


def detect_compression(head: bytes) -> Format | None:
    """Detect a compression that gpushard can undo, whatever format lies inside it."""
    return _first_format(lambda format: bool(format.compression) and head.startswith(format.magic))


def detect_in_text(head: bytes) -> Format | None:
    """Detect a text format, such as FASTQ, from its first records. Return None if none matches."""
    return _first_format(lambda format: format.text_test is not None and format.text_test(head))


def sequence_output_framing(head: bytes) -> Lines:
    """Return the framing for the output of a command whose input was sequences.

    The output may hold sequences too, or it may be a table. `head` is the start of the output.
    """
    first_line, _, rest = head.removeprefix(BOM).partition(b"\n")
    is_table = b"\t" in first_line and b"\t" in rest[:200]
    if first_line.startswith(Fasta.marker) and not is_table:
        return Fasta()
    format = detect_in_text(head)
    if format and format.framing:
        return format.framing(None)
    return Lines()


def detect_file(file: File) -> Format | None:
    """Detect a file's format from its content. Return None for plain text or an unknown format."""
    return _detect_remote_file(file) if isinstance(file, RemoteFile) else _detect_file(file)


@lru_cache(_REMEMBERED_REMOTE_FILES)
def _detect_remote_file(file: RemoteFile) -> Format | None:
    return _detect_file(file)


def _detect_file(file: File) -> Format | None:
    with io.BufferedReader(cast(io.RawIOBase, files.open_file(file))) as stream:
        format = detect_in_bytes(stream.read(_HEAD_BYTES))
        if format is None:
            format = _first_format(lambda row: row.file_test is not None and row.file_test(stream))
    if format is ZIP:
        # Only the suffix distinguishes the formats that are zip files, such as .xlsx and .npz.
        format_by_suffix = for_file_name(file.name)
        if format_by_suffix.magic == ZIP.magic:
            return format_by_suffix
    return format


def detect_folder(path: Folder) -> Format | None:
    """Detect a format that is stored as a folder, such as Zarr. Return None for a plain folder."""
    return _first_format(lambda format: format.folder_test is not None and format.folder_test(path))


def unsupported_input_error(name: str, format: Format) -> InputError:
    """Return the error for an input in a format that gpushard recognises but does not read."""
    shown = format.name if format.folder_test else format.name.upper()
    return InputError(f"{name} is {shown}, which gpushard does not read. {format.advice}.")


def _first_format(matches: Callable[[Format], bool]) -> Format | None:
    """Return the first row of the table that matches, or None."""
    return next(filter(matches, FORMATS), None)
