"""Recognise SAM, count its reads, check its sort order, and unite its headers.

This module implements `protocols.HeadedFormat`. BAM shares the functions that work on headers.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

from gpushard.base.json_types import JsonObject
from gpushard.formats import headers
from gpushard.formats.fasta_fastq import count_reads
from gpushard.formats.headers import Header, Survey

HEADER_LINE = re.compile(rb"@(?:HD|SQ|RG|PG|CO)\t")
#: Matches the start of a record.
_RECORD = re.compile(
    rb"[!-?A-~]{1,254}\t"  # read name
    rb"\d{1,5}\t"  # flags
    rb"\S+\t"  # contig
    rb"\d+\t"  # position
    rb"\d{1,3}\t"  # mapping quality
    rb"(?:\*\t|\d+[MIDNSHP=X])"  # the start of the CIGAR string
)
#: The number of cells in a record before the optional tags.
FIXED_CELLS = 11
_PROBE_BYTES = 1024
_DIGITS = re.compile(r"[0-9]+")
#: The header fields that hold a date or a URL, and so may differ between shards.
_PROVENANCE_FIELDS = {b"DT", b"UR"}

#: The fields of a record that sorting depends on: the read name, the contig and the position.
Alignment = tuple[str, str | None, int]
#: A function that returns the value by which a record is sorted.
_SortKey = Callable[[Alignment], Any]


def is_record(line: bytes) -> bool:
    """Return whether a line begins like a SAM record."""
    return _RECORD.match(line) is not None


def is_sam(file: BinaryIO) -> bool:
    """Return whether an open file holds a SAM header, SAM records, or both."""
    file.seek(0)
    head = file.read(_PROBE_BYTES)
    if not HEADER_LINE.match(head):
        return is_record(head)
    file.seek(0)
    first_record = next((line for line in file if not line.startswith(b"@")), None)
    return first_record is None or is_record(first_record)


def header(path: Path) -> Header:
    """Read the header of a SAM file."""
    return headers.read_text_header(path, b"@")


def survey(path: Path, header_override: Header | None = None) -> Survey:
    """Count a file's records and reads, and check its order. Raise ValueError for a bad line."""
    file_header = header(path)
    line = b"\n"  # After the pass, this is the last line that was read.

    def read_alignments(file: BinaryIO) -> Iterator[Alignment]:
        nonlocal line
        for line in file:
            cells = line.split(b"\t", FIXED_CELLS - 1)
            if len(cells) == FIXED_CELLS and cells[3].isdigit():
                yield cells[0].decode("latin-1"), cells[2].decode("latin-1"), int(cells[3])
            elif line.strip():
                raise ValueError(f"the line {line[:60]!r} is not a whole SAM record")

    with open(path, "rb") as file:
        file.seek(file_header.size)
        result = survey_alignments(header_override or file_header, read_alignments(file))
    return replace(result, terminated=line.endswith(b"\n"))


def survey_alignments(file_header: Header, alignments: Iterable[Alignment]) -> Survey:
    """Count records and reads, and check the records against the header's sort order.

    `Survey.order` is empty unless the header declares an order and the records have that order.
    Then "keys" names the sort keys by which the records are sorted. If there are any records,
    "first" and "last" hold the first and the last `Alignment`.
    """
    valid_keys = _sort_keys(file_header.lines)
    order: JsonObject = {}
    records = 0

    def names_while_checking_order() -> Iterator[str]:
        nonlocal records
        previous_values: dict[str, object] = {}
        for alignment in alignments:
            records += 1
            if valid_keys:
                for key_name, key in list(valid_keys.items()):
                    value = key(alignment)
                    if value < previous_values.get(key_name, value):
                        del valid_keys[key_name]
                    previous_values[key_name] = value
                order.setdefault("first", alignment)
                order["last"] = alignment
            yield alignment[0]

    reads = count_reads(names_while_checking_order())
    if not valid_keys:
        return Survey(records, reads)
    return Survey(records, reads, order=order | {"keys": list(valid_keys)})


def unite(file_headers: Sequence[Header], *, first_wins: bool) -> list[bytes]:
    """Return a header that has each contig, read group, program and comment once.

    Several lines for one contig or read group are combined, and conflicting fields raise an error.
    For any other kind of line, the first line is kept. If `first_wins` is set, the first line is
    kept for contigs and read groups too.
    """
    # Maps the identity of each line to the origin of its first occurrence, and the combined text.
    united: dict[tuple[bytes, bytes], tuple[str, bytes]] = {}
    for file_header in headers.distinct(file_headers):
        for line in file_header.lines:
            identity = _line_identity(line)
            first_origin, first_line = united.setdefault(identity, (file_header.origin, line))
            if first_line != line and not first_wins and _line_kind(line) in (b"@SQ", b"@RG"):
                combined = _combine_lines(first_origin, first_line, file_header.origin, line)
                united[identity] = (first_origin, combined)
    lines = [line for _, line in united.values()]
    first_header_lines = set(file_headers[0].lines) if file_headers else set()
    return _arrange_lines(lines, first_header_lines)


def _line_kind(line: bytes) -> bytes:
    """Return the type of a header line, such as b"@SQ"."""
    return line[:3]


def _line_identity(line: bytes) -> tuple[bytes, bytes]:
    """Return a value that is equal for two header lines if they describe the same thing."""
    kind = _line_kind(line)
    if kind == b"@HD":
        return kind, b""
    if kind == b"@CO":
        return kind, line
    name_field = b"SN" if kind == b"@SQ" else b"ID"
    return kind, _fields(line).get(name_field, line)


def _combine_lines(first_origin: str, first_line: bytes, origin: str, line: bytes) -> bytes:
    """Add the new fields of `line` to `first_line`. Raise an error if a shared field differs."""
    first_fields = _fields(first_line)
    combined = first_line
    for name, value in _fields(line).items():
        if name not in first_fields:
            combined += b"\t%b:%b" % (name, value)
        elif value != first_fields[name] and name not in _PROVENANCE_FIELDS:
            raise headers.conflict_error(first_origin, first_line, origin, line)
    return combined


def _arrange_lines(lines: list[bytes], first_header_lines: set[bytes]) -> list[bytes]:
    """Put @HD first, as SAM requires, and group the lines by kind if later headers added any."""
    hd_lines = [line for line in lines if _line_kind(line) == b"@HD"]
    other_lines = [line for line in lines if _line_kind(line) != b"@HD"]
    if not first_header_lines.issuperset(other_lines):
        kinds = list(dict.fromkeys(map(_line_kind, other_lines)))
        other_lines.sort(key=lambda line: kinds.index(_line_kind(line)))
    return hd_lines + other_lines


def with_true_order(
    united: list[bytes], parts: Iterable[tuple[Header, Callable[[], JsonObject]]]
) -> list[bytes]:
    """Mark the header as unsorted, unless the joined parts have the order that it declares."""
    keys = _sort_keys(united)
    contig_ranks = _contig_ranks(united)
    if not keys or _are_sorted_together(parts, keys, contig_ranks):
        return united
    hd_line = re.sub(rb"\tSO:[^\t]*", b"\tSO:unsorted", united[0])
    # The sub-sort order and the grouping by reference are no longer true either.
    hd_line = re.sub(rb"\tSS:[^\t]*|\tGO:reference", b"", hd_line)
    return [hd_line, *united[1:]]


def _are_sorted_together(
    parts: Iterable[tuple[Header, Callable[[], JsonObject]]],
    keys: dict[str, _SortKey],
    contig_ranks: dict[str, int],
) -> bool:
    """Return whether one of the sort keys holds both within every part and between the parts."""
    end_records = []  # the first and the last record of each part that has records
    for part_header, get_order in parts:
        order = get_order()
        # The part was checked against its own order of contigs, which must match the united order.
        ranks = [contig_ranks.get(name, 0) for name in contigs(part_header.lines)]
        if ranks != sorted(ranks):
            return False
        keys = {name: key for name, key in keys.items() if name in order.get("keys", ())}
        if not keys:
            return False
        if "first" in order:
            end_records.append((order["first"], order["last"]))
    seams = [(last, next_first) for (_, last), (next_first, _) in pairwise(end_records)]
    return any(all(key(before) <= key(after) for before, after in seams) for key in keys.values())


def contigs(lines: Iterable[bytes]) -> dict[str, int]:
    """Return the length of each contig by its name, in the order of the header."""
    definitions = (_fields(line) for line in lines if line.startswith(b"@SQ"))
    return {
        fields.get(b"SN", b"").decode("latin-1"): int(fields.get(b"LN", 0))
        for fields in definitions
    }


def _contig_ranks(lines: Iterable[bytes]) -> dict[str, int]:
    """Return the position of each contig in the header, by the contig's name."""
    return {name: rank for rank, name in enumerate(contigs(lines))}


def _fields(line: bytes) -> dict[bytes, bytes]:
    """Parse the fields of a header line. For example, "SN:chr1" becomes {b"SN": b"chr1"}."""
    return {field[:2]: field[3:] for field in line.split(b"\t")[1:]}


def _sort_keys(lines: Sequence[bytes]) -> dict[str, _SortKey]:
    """Return the possible sort keys for the order that a header declares, by name.

    Tools sort read names in two ways. Both are allowed, unless the header's SS field names one.
    """
    hd_fields = _fields(lines[0]) if lines and lines[0].startswith(b"@HD") else {}
    sort_order = hd_fields.get(b"SO")
    if sort_order == b"coordinate":
        return {"coordinate": _coordinate_key(_contig_ranks(lines))}
    if sort_order != b"queryname":
        return {}
    keys: dict[str, _SortKey] = {
        "natural": _natural_name_key,
        "lexicographical": lambda alignment: alignment[0],
    }
    sub_sort = hd_fields.get(b"SS", b"")
    declared_keys = {name: key for name, key in keys.items() if name.encode() in sub_sort}
    return declared_keys or keys


def _coordinate_key(contig_ranks: dict[str, int]) -> _SortKey:
    """Return the key that sorts by contig and position, with unmapped records last."""

    def key(alignment: Alignment) -> tuple[int, int]:
        _, contig, position = alignment
        if contig in contig_ranks:
            return contig_ranks[contig], position
        return len(contig_ranks), 0

    return key


def _natural_name_key(alignment: Alignment) -> str:
    """Pad the numbers in a read name with zeros, so that "read2" sorts before "read10"."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), alignment[0])
