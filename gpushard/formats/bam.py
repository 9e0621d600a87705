"""Cut BAM files between reads, read them with pysam, and join them under one header.

This module implements `protocols.PackedFormat`. A "place" is a BGZF virtual offset: the high bits
are the file offset of a compressed block, and the low 16 bits are an offset in the block's data.

Records are decoded only when necessary. Joining usually copies the compressed blocks unchanged.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from gpushard.base import InputError, reading, storage
from gpushard.formats import bgzf, sam
from gpushard.formats.fasta_fastq import UNNAMED_READ, read_name
from gpushard.formats.headers import Header, Part, Survey

if TYPE_CHECKING:
    import pysam

# BAM's header and the text form of its records are the same as SAM's.
HEADER_LINE = sam.HEADER_LINE
is_record = sam.is_record
unite = sam.unite
with_true_order = sam.with_true_order

_MAGIC = b"BAM\1"
_INT32 = struct.Struct("<i")
#: The byte offsets, within a record, of the contig numbers of the read and of its mate.
_CONTIG_NUMBER_OFFSETS = (4, 24)
#: A place is `block_offset * _MAX_BLOCK_BYTES + offset_in_block`.
_MAX_BLOCK_BYTES = 1 << 16
#: Shards smaller than this have too few blocks to be balanced by their compressed sizes.
_MIN_BYTES_TO_BALANCE = 2 * _MAX_BLOCK_BYTES
_RECORDS_PER_TEXT_BLOCK = 256


def header(path: Path) -> Header:
    """Read the header of a BAM file."""
    with reading(path), open(path, "rb") as file:
        header_lines, _ = _read_header(file)
        return Header(str(path), header_lines)


def survey(path: Path, header_override: Header | None = None) -> Survey:
    """Count a file's records and reads, and check its sort order."""
    with _open_with_pysam(path) as file:
        alignments = (
            (record.query_name, record.reference_name, record.reference_start + 1)
            for record in file
        )
        return sam.survey_alignments(header_override or header(path), alignments)


def text(path: Path) -> Iterator[bytes]:
    """Yield all records as SAM, in blocks of whole lines."""
    with _open_with_pysam(path) as file:
        while True:
            block = [f"{record.to_string()}\n" for record in islice(file, _RECORDS_PER_TEXT_BLOCK)]
            if not block:
                return
            yield "".join(block).encode()


def cuts(path: Path, shard_count: int, shard_records: int | None) -> list[tuple[int, int, int]]:
    """Return the start of each shard, followed by the end of the last shard.

    Each entry is a record number, a place and an approximate byte offset. If `shard_records` is
    set, each shard has about that many records. Otherwise there are up to `shard_count` shards.
    Consecutive records of one read always stay in one shard.
    """
    # Read the header first, because pysam prints its own traceback for a damaged header.
    header(path)
    file_size = path.stat().st_size
    starts: list[tuple[int, int, int]] = []
    with _open_with_pysam(path) as file:
        place = file.tell()
        data_start = place // _MAX_BLOCK_BYTES
        data_bytes = file_size - len(bgzf.END) - data_start
        # Measure a small file's progress in records, and a large file's in compressed bytes.
        is_small = data_bytes < shard_count * _MIN_BYTES_TO_BALANCE
        if is_small:
            total_records = sum(1 for _ in file)
            file.seek(place)
        records_read = 0
        previous_name = None
        for record in file:
            name = read_name(record.query_name)
            if is_small:
                progress = records_read / total_records
            else:
                progress = (place // _MAX_BLOCK_BYTES - data_start) / data_bytes
            if shard_records and starts:
                is_cut_due = records_read - starts[-1][0] >= shard_records
            else:
                is_cut_due = progress * shard_count >= len(starts)
            if is_cut_due and _begins_new_read(name, previous_name):
                starts.append((records_read, place, int(progress * file_size)))
            records_read += 1
            place = file.tell()
            previous_name = name
    return [*starts, (records_read, place, file_size)]


def first_cuts(path: Path, ends: Sequence[int]) -> list[tuple[int, int]]:
    """Return the shard boundaries for a trial, each as a record number and a place.

    The first boundary is the first record. Then, for each record number in `ends`, comes the first
    read that begins at or after that number, or the end of the file if there is no such read.
    """
    with _open_with_pysam(path) as file:
        place = file.tell()
        boundaries = [(0, place)]
        records_read = 0
        previous_name = None
        for record in file:
            name = read_name(record.query_name)
            last_boundary, _ = boundaries[-1]
            is_cut_due = any(last_boundary < end <= records_read for end in ends)
            if is_cut_due and _begins_new_read(name, previous_name):
                boundaries.append((records_read, place))
                if records_read >= max(ends):
                    return boundaries
            records_read += 1
            place = file.tell()
            previous_name = name
    return [*boundaries, (records_read, place)]


def _begins_new_read(name: str, previous_name: str | None) -> bool:
    return name != previous_name or name == UNNAMED_READ


def lines(path: Path, place: int, count: int) -> Iterator[str]:
    """Yield `count` records as lines of SAM, starting at `place`."""
    with _open_with_pysam(path) as file:
        file.seek(place)
        yield from map(_to_exact_line, islice(file, count))


def names(path: Path, place: int, count: int) -> Iterator[str]:
    """Yield the read names of `count` records, starting at `place`."""
    with _open_with_pysam(path) as file:
        file.seek(place)
        yield from (record.query_name for record in islice(file, count))


def copy(path: Path, start: int, stop: int, target: Path, alive: Callable[[], None]) -> None:
    """Write the header of `path` and its records between two places to `target`.

    Only the first and the last block are recompressed. `alive` is called to report progress.
    """
    first_block, start_in_block = divmod(start, _MAX_BLOCK_BYTES)
    last_block, stop_in_block = divmod(stop, _MAX_BLOCK_BYTES)
    with open(path, "rb") as source, open(target, "wb") as output:

        def read_block(offset: int) -> bytes:
            with reading(path):
                source.seek(offset)
                return bgzf.read_block(source)

        def write_compressed(data: bytes) -> None:
            output.writelines(bgzf.blocks([data]))

        with reading(path):
            header_lines, _ = _read_header(source)
        write_compressed(_encode_header(header_lines))
        if first_block == last_block:
            write_compressed(read_block(first_block)[start_in_block:stop_in_block])
        else:
            write_compressed(read_block(first_block)[start_in_block:])
            while chunk := source.read(min(storage.CHUNK, last_block - source.tell())):
                output.write(chunk)
                alive()
            if stop_in_block:
                write_compressed(read_block(last_block)[:stop_in_block])
        output.write(bgzf.END)


def joined(header_lines: list[bytes], parts: Iterable[Part], scratch: Path) -> Iterator[bytes]:
    """Yield the bytes of one BAM file with this header and the records of all parts.

    A part that is SAM is first converted to a temporary BAM file in the folder `scratch`.
    """
    yield from bgzf.blocks([_encode_header(header_lines)])
    contig_numbers = {name: number for number, name in enumerate(sam.contigs(header_lines))}
    for part in parts:
        if part.is_packed:
            yield from _record_blocks(part.path, part.chunks(), contig_numbers)
            continue
        with storage.drafting(scratch) as bam_path:
            _convert_sam_to_bam(part, header_lines, bam_path)
            yield from _record_blocks(bam_path, storage.chunks(bam_path), contig_numbers)
    yield bgzf.END


def _to_exact_line(record: pysam.AlignedSegment) -> str:
    """Return a record as SAM, with exact float tags. htslib would round them to six digits."""
    line: str = record.to_string()
    if ":f:" not in line and ":B:f" not in line:
        return line
    cells = line.split("\t")
    for position, cell in enumerate(cells[sam.FIXED_CELLS :], sam.FIXED_CELLS):
        tag = cell[:2]
        if cell.startswith(":f:", len(tag)):  # one float, as in de:f:0.25
            cells[position] = f"{tag}:f:{_format_float32(record.get_tag(tag))}"
        elif cell.startswith(":B:f", len(tag)):  # an array of floats, as in xs:B:f,0.5,1.5
            cells[position] = ",".join([f"{tag}:B:f", *map(_format_float32, record.get_tag(tag))])
    return "\t".join(cells)


def _format_float32(value: float) -> str:
    """Format a value with the lowest precision, from six digits, that preserves it as a float32."""
    for digits in (6, 7, 8):
        formatted = f"{value:.{digits}g}"
        parsed_float32 = array("f", [float(formatted)])[0]
        if parsed_float32 == value:
            return formatted
    return f"{value:.9g}"


@contextmanager
def _open_with_pysam(path: Path) -> Iterator[pysam.AlignmentFile]:
    """Open a BAM file. Errors that occur while the file is open are reported as InputError."""
    import pysam

    pysam.set_verbosity(0)  # Otherwise htslib prints its own messages beside ours.
    with reading(path):
        # Read the header first, because pysam prints its own traceback for a damaged header.
        with open(path, "rb") as raw_file:
            _read_header(raw_file)
        file = pysam.AlignmentFile(str(path), "rb", check_sq=False)
        try:
            yield file
        finally:
            # After a damaged block, closing fails too, with an unrelated errno.
            with suppress(OSError):
                file.close()


def _read_header(file: BinaryIO) -> tuple[list[bytes], bytes]:
    """Return the header's lines, and the bytes of any records in the header's last block."""
    data = bytearray()
    position = len(_MAGIC)

    def read_bytes(size: int) -> bytes:
        nonlocal position
        while len(data) < position + size:
            data.extend(bgzf.read_block(file))
        position += size
        return bytes(data[position - size : position])

    def read_int() -> int:
        return int(_INT32.unpack(read_bytes(_INT32.size))[0])

    text_size = read_int()
    header_lines = read_bytes(text_size).rstrip(b"\0").splitlines()
    contig_count = read_int()
    binary_contigs = []
    for _ in range(contig_count):
        name_size = read_int()
        name = read_bytes(name_size)[:-1]  # without the final zero byte
        length = read_int()
        binary_contigs.append((name, length))

    # Records refer to the binary list of contigs, so that list overrides the header's text.
    text_contigs = [
        (name.encode("latin-1"), length) for name, length in sam.contigs(header_lines).items()
    ]
    if text_contigs != binary_contigs:
        header_lines = [line for line in header_lines if not line.startswith(b"@SQ")]
        header_lines += [b"@SQ\tSN:%b\tLN:%d" % contig for contig in binary_contigs]
    return [line for line in header_lines if line], bytes(data[position:])


def _encode_header(header_lines: Sequence[bytes]) -> bytes:
    """Return the uncompressed bytes of a BAM header."""
    header_text = b"".join(line + b"\n" for line in header_lines)
    contigs = sam.contigs(header_lines)
    pieces = [_MAGIC, _INT32.pack(len(header_text)), header_text, _INT32.pack(len(contigs))]
    for name, length in contigs.items():
        pieces += [_INT32.pack(len(name) + 1), name.encode("latin-1"), b"\0", _INT32.pack(length)]
    return b"".join(pieces)


def _record_blocks(
    path: Path, chunks: Iterator[bytes], contig_numbers: dict[str, int]
) -> Iterator[bytes]:
    """Yield the records of a BAM file as compressed blocks, without the header and the end block.

    Args:
        path: The file.
        chunks: The file's bytes. They are always read to the end, so that they are verified.
        contig_numbers: The number of each contig in the header of the joined file.
    """
    with reading(path), open(path, "rb") as file:
        header_lines, first_records = _read_header(file)
        copy_start = file.tell()
        copy_stop = path.stat().st_size - len(bgzf.END)
        file.seek(copy_stop)
        if file.read() != bgzf.END:
            raise EOFError("it lacks the block that ends a BAM file")
        new_numbers = [contig_numbers[name] for name in sam.contigs(header_lines)]
        if new_numbers == list(range(len(new_numbers))):
            yield from bgzf.blocks([first_records])
        else:
            file.seek(copy_start)
            records = chain([first_records], bgzf.decompressed(file, storage.CHUNK))
            yield from bgzf.blocks(_renumber_contigs(records, new_numbers))
            copy_start = copy_stop  # Every record was rewritten, so nothing is left to copy.
    offset = 0
    for chunk in chunks:
        yield chunk[max(0, copy_start - offset) : max(0, copy_stop - offset)]
        offset += len(chunk)


def _renumber_contigs(chunks: Iterable[bytes], new_numbers: Sequence[int]) -> Iterator[bytes]:
    """Yield uncompressed records, with each contig number `n` replaced by `new_numbers[n]`."""
    int_size = _INT32.size
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        start = 0
        while start + int_size <= len(buffer):
            # Each record begins with the size of the rest of the record.
            end = start + int_size + _INT32.unpack_from(buffer, start)[0]
            if end > len(buffer):
                break
            for offset in _CONTIG_NUMBER_OFFSETS:
                old_number = _INT32.unpack_from(buffer, start + offset)[0]
                if old_number >= 0:  # -1 means that there is no contig
                    _INT32.pack_into(buffer, start + offset, new_numbers[old_number])
            start = end
        yield bytes(buffer[:start])
        del buffer[:start]


def _convert_sam_to_bam(part: Part, header_lines: list[bytes], bam_path: Path) -> None:
    """Write the records of a SAM file as BAM, with the contigs of `header_lines`."""
    import pysam

    pysam.set_verbosity(0)
    contigs = sam.contigs(header_lines)
    sam_header_size = sam.header(part.path).size
    valid_contigs = {*contigs, "*", "="}
    bam_header = pysam.AlignmentHeader.from_references(list(contigs), list(contigs.values()))
    for _ in part.chunks():
        pass  # Reading the chunks verifies the part.
    with (
        open(part.path, "rb") as sam_file,
        pysam.AlignmentFile(str(bam_path), "wb", header=bam_header, threads=2) as bam_file,
    ):
        sam_file.seek(sam_header_size)
        for raw_line in sam_file:
            line = raw_line.decode(errors="replace").rstrip("\r\n")
            if not line:
                continue
            cells = line.split("\t", 7)
            try:
                # htslib would silently mark a record as unmapped if its contig were unknown.
                contig = cells[2]
                mate_contig = cells[6]
                if unknown := {contig, mate_contig} - valid_contigs:
                    raise ValueError(f"no header has the contig {unknown.pop()}")
                bam_file.write(pysam.AlignedSegment.fromstring(line, bam_header))
            except (ValueError, IndexError) as error:
                raise InputError(
                    f"{part.origin}: the line {line[:60]!r} cannot be written as BAM ({error}). "
                    "The results are kept. To inspect them, merge them into a .sam file."
                ) from None
