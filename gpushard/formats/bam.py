"""BAM: cut it between reads, read it through pysam, and join files under one header.

Records are decoded only where they must be. Joining copies the compressed blocks as they are.
"""

import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from gpushard.base import InputError, reading, storage
from gpushard.formats import bgzf, sam
from gpushard.formats.fasta_fastq import read_name
from gpushard.formats.headers import Header, Part, Survey

unite, with_true_order = sam.unite, sam.with_true_order
HEADER_LINE, is_record = sam.HEADER_LINE, sam.is_record
_INT = struct.Struct("<i")
_FIXED_CELLS = 11  # of a SAM line, before its tags
_CONTIG_FIELDS = (4, 24)  # where in a record its contig's number is, and its mate's


def header(path: Path) -> Header:
    with reading(path), open(path, "rb") as file:
        return Header(str(path), _read_header(file)[0])


def survey(path: Path, above: Header | None = None) -> Survey:
    with _opened(path) as file:
        spots = ((one.query_name, one.reference_name, one.reference_start + 1) for one in file)
        return sam.survey_spots(above or header(path), spots)


def text(path: Path) -> Iterator[bytes]:
    with _opened(path) as file:
        while lines := [f"{record.to_string()}\n" for record in islice(file, 256)]:
            yield "".join(lines).encode()


def cuts(path: Path, count: int, each: int | None) -> list[tuple[int, int, int]]:
    """Where shards begin, and the last ends: a record's number, place and byte.

    There are up to `count` of them, or else they have `each` records.
    """
    header(path)  # first, as pysam prints a traceback of its own if it cannot unpack the header
    size, found = path.stat().st_size, list[tuple[int, int, int]]()
    with _opened(path) as file:
        place, previous, records = file.tell(), None, 0
        # A place's high bits are its block's byte. A small file has too few blocks to go by.
        first, last = place >> 16, size - len(bgzf.END)
        if small := last - first < count << 17:
            total = sum(1 for _ in file)
            file.seek(place)
        for records, record in enumerate(file, 1):
            name = read_name(record.query_name)
            passed = (records - 1) / total if small else ((place >> 16) - first) / (last - first)
            is_due = passed * count >= len(found)
            if each and found:
                is_due = records - found[-1][0] > each
            if is_due and (name != previous or name == "*"):
                found.append((records - 1, place, int(passed * size)))
            place, previous = file.tell(), name
    return [*found, (records, place, size)]


def first_cuts(path: Path, ends: Sequence[int]) -> list[tuple[int, int]]:
    """The first record, and the first read that begins at or after each of these record numbers.

    Each is a record's number and its place. The end of the file stands for those beyond it.
    """
    with _opened(path) as file:
        place, previous, records = file.tell(), None, 0
        found = [(0, place)]
        for records, record in enumerate(file, 1):
            name = read_name(record.query_name)
            is_due = any(found[-1][0] < end < records for end in ends)
            if is_due and (name != previous or name == "*"):
                found.append((records - 1, place))
                if records > max(ends):
                    return found
            place, previous = file.tell(), name
    return [*found, (records, place)]


def lines(path: Path, place: int, count: int) -> Iterator[str]:
    with _opened(path) as file:
        file.seek(place)
        yield from map(_exact_line, islice(file, count))


def names(path: Path, place: int, count: int) -> Iterator[str]:
    with _opened(path) as file:
        file.seek(place)
        yield from (record.query_name for record in islice(file, count))


def copy(path: Path, start: int, stop: int, target: Path, alive: Callable[[], None]) -> None:
    """Write a file with the header of `path`, and the records between two of its places."""
    with open(path, "rb") as file, open(target, "wb") as written:
        with reading(path):
            top = _read_header(file)[0]
        written.writelines(bgzf.blocks([_packed_header(top)]))
        first, last = start >> 16, stop >> 16

        def data(byte: int) -> bytes:
            with reading(path):
                file.seek(byte)
                return bgzf.read_block(file)

        if first == last:
            written.writelines(bgzf.blocks([data(first)[start & 0xFFFF : stop & 0xFFFF]]))
        else:
            written.writelines(bgzf.blocks([data(first)[start & 0xFFFF :]]))
            while chunk := file.read(min(storage.CHUNK, last - file.tell())):
                written.write(chunk)
                alive()
            written.writelines(bgzf.blocks([data(last)[: stop & 0xFFFF]] if stop & 0xFFFF else []))
        written.write(bgzf.END)


def joined(top: list[bytes], parts: Iterable[Part], scratch: Path) -> Iterator[bytes]:
    yield from bgzf.blocks([_packed_header(top)])
    numbers = {name: number for number, name in enumerate(sam.contigs(top))}
    for part in parts:
        if part.is_packed:
            yield from _records(part.path, part.chunks(), numbers)
            continue
        with storage.drafting(scratch) as packed:
            _pack(part, top, packed)
            yield from _records(packed, storage.chunks(packed), numbers)
    yield bgzf.END


def _exact_line(record: Any) -> str:
    """Return a record as SAM. htslib gives a float six digits, which may be too few."""
    line: str = record.to_string()
    if ":f:" not in line and ":B:f" not in line:
        return line
    cells = line.split("\t")
    for position, cell in enumerate(cells[_FIXED_CELLS:], _FIXED_CELLS):
        if cell[2:5] == ":f:":
            cells[position] = cell[:5] + _float_text(record.get_tag(cell[:2]))
        elif cell[2:6] == ":B:f":
            cells[position] = ",".join([cell[:6], *map(_float_text, record.get_tag(cell[:2]))])
    return "\t".join(cells)


def _float_text(value: float) -> str:
    """Return the fewest digits, from six, that read back as the same float32."""
    for digits in (6, 7, 8):
        text = f"{value:.{digits}g}"
        if array("f", [float(text)])[0] == value:
            return text
    return f"{value:.9g}"


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pysam

    pysam.set_verbosity(0)  # or htslib would add lines of its own to our messages
    with reading(path):
        with open(path, "rb") as plain:
            _read_header(plain)  # pysam prints a traceback of its own if a block of it is damaged
        file = pysam.AlignmentFile(str(path), "rb", check_sq=False)
        try:
            yield file
        finally:
            # After a damaged block, closing fails too, with an unrelated errno.
            with suppress(OSError):
                file.close()


def _read_header(file: BinaryIO) -> tuple[list[bytes], bytes]:
    """The header's lines, and the records' bytes that share its last block."""
    data, at = bytearray(), 4

    def take(size: int) -> bytes:
        nonlocal at
        while len(data) < at + size:
            data.extend(bgzf.read_block(file))
        at += size
        return bytes(data[at - size : at])

    def number() -> int:
        return int(_INT.unpack(take(4))[0])

    top = take(number()).rstrip(b"\0").splitlines()
    listed = [(take(number())[:-1], number()) for _ in range(number())]
    # Records go by the binary list of contigs, which the text may lack or disagree with.
    if [(name.encode("latin-1"), size) for name, size in sam.contigs(top).items()] != listed:
        top = [line for line in top if not line.startswith(b"@SQ")]
        top += [b"@SQ\tSN:%b\tLN:%d" % contig for contig in listed]
    return [line for line in top if line], bytes(data[at:])


def _packed_header(top: Sequence[bytes]) -> bytes:
    whole, listed = b"".join(line + b"\n" for line in top), sam.contigs(top)
    pieces = [b"BAM\1", _INT.pack(len(whole)), whole, _INT.pack(len(listed))]
    for name, size in listed.items():
        pieces += [_INT.pack(len(name) + 1), name.encode("latin-1"), b"\0", _INT.pack(size)]
    return b"".join(pieces)


def _records(path: Path, chunks: Iterator[bytes], numbers: dict[str, int]) -> Iterator[bytes]:
    """A file's records as blocks. `chunks` are the file's bytes, and are read to their end."""
    with reading(path), open(path, "rb") as file:
        top, shared = _read_header(file)
        start, stop = file.tell(), path.stat().st_size - len(bgzf.END)
        file.seek(stop)
        if file.read() != bgzf.END:
            raise EOFError("it lacks the block that ends a BAM file")
        renumbered = [numbers[name] for name in sam.contigs(top)]
        if renumbered != list(range(len(renumbered))):
            file.seek(start)
            data = chain([shared], bgzf.decompressed(file, storage.CHUNK))
            yield from bgzf.blocks(_renumbered(data, renumbered))
            start = stop
        else:
            yield from bgzf.blocks([shared])
    at = 0
    for chunk in chunks:
        yield chunk[max(0, start - at) : max(0, stop - at)]
        at += len(chunk)


def _renumbered(chunks: Iterable[bytes], numbers: Sequence[int]) -> Iterator[bytes]:
    """The records, with each contig's number changed to the one that it has in a new header."""
    held = bytearray()
    for chunk in chunks:
        held += chunk
        at = 0
        while at + 4 <= len(held) and (end := at + 4 + _INT.unpack_from(held, at)[0]) <= len(held):
            for field in _CONTIG_FIELDS:
                if (old := _INT.unpack_from(held, at + field)[0]) >= 0:
                    _INT.pack_into(held, at + field, numbers[old])
            at = end
        yield bytes(held[:at])
        del held[:at]


def _pack(part: Part, top: list[bytes], path: Path) -> None:
    """Write a SAM file's records as BAM."""
    import pysam

    pysam.set_verbosity(0)
    listed, size = sam.contigs(top), sam.header(part.path).size
    known = {*listed, "*", "="}
    own = pysam.AlignmentHeader.from_references(list(listed), list(listed.values()))
    for _ in part.chunks():  # which verifies them
        pass
    with (
        open(part.path, "rb") as file,
        pysam.AlignmentFile(str(path), "wb", header=own, threads=2) as packed,
    ):
        file.seek(size)
        for line in filter(None, (line.decode(errors="replace").rstrip("\r\n") for line in file)):
            cells = line.split("\t", 7)
            try:
                # htslib would quietly make a record unmapped if its contig were unknown.
                if unknown := {cells[2], cells[6]} - known:
                    raise ValueError(f"no header has the contig {unknown.pop()}")
                packed.write(pysam.AlignedSegment.fromstring(line, own))
            except (ValueError, IndexError) as error:
                raise InputError(
                    f"{part.origin}: the line {line[:60]!r} cannot be written as BAM ({error}). "
                    "The results are kept: merge them into a .sam file to look at them."
                ) from None
