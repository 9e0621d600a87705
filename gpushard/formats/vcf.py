"""Count VCF records and unite VCF headers. This module implements `protocols.HeadedFormat`."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from gpushard.base.json_types import JsonObject
from gpushard.formats import headers
from gpushard.formats.headers import Header, Survey
from gpushard.formats.text import Lines, record_blocks

#: The first bytes of a VCF file.
MAGIC = b"##fileformat=VCF"
HEADER_LINE = re.compile(rb"##|#CHROM\t")
#: The start of the last header line, which names the columns.
_COLUMNS_LINE = b"#CHROM"
#: Matches the eight fixed columns of a record, of which the second is the position.
_RECORD = re.compile(rb"[^\t]+\t\d+(?:\t[^\t]+){6}")
#: Captures the name and value of each field in a definition such as <ID=DP,Description="Depth">.
_FIELD = re.compile(rb'[<,]\s*(\w+)=("(?:[^"\\]|\\.)*"|[^,>]*)')
#: Matches the keys of lines that say when or how a file was made. Such lines differ between shards.
_PROVENANCE_KEY = re.compile(rb"(?i)date|time|command|cmd|^##fileformat$")
#: The fields of a definition that affect the meaning of records, and so must agree between shards.
_SIGNIFICANT_FIELDS = (b"Number", b"Type", b"length", b"md5")


def is_record(line: bytes) -> bool:
    """Return whether a line begins like a VCF record."""
    return _RECORD.match(line) is not None


def header(path: Path) -> Header:
    """Read the header of a VCF file."""
    return headers.read_text_header(path, b"#")


def survey(path: Path, header_override: Header | None = None) -> Survey:
    """Count the records of a file. Raise ValueError if the file contains a second header."""
    header_size = header(path).size
    records = 0
    terminated = True
    with open(path, "rb") as file:
        file.seek(header_size)
        for block in record_blocks(file.read, Lines()):
            if block.startswith(_COLUMNS_LINE) or b"\n" + _COLUMNS_LINE in block:
                raise ValueError("it has a second header in the middle of the file")
            block_records, _ = Lines().count(block)
            records += block_records
            terminated = block.endswith(b"\n")
    return Survey(records, terminated=terminated)


def unite(file_headers: Sequence[Header], *, first_wins: bool) -> list[bytes]:
    """Return a header that has each definition, and each other line, once.

    Dates and command lines are taken from the first header that has them. Conflicting lines raise
    an error, unless `first_wins` is set.
    """
    # Maps the identity of each line to the origin and the text of its first occurrence.
    united: dict[object, tuple[str, bytes]] = {}
    for file_header in headers.distinct(file_headers):
        earlier_keys = {line.partition(b"=")[0] for _, line in united.values()}
        for line in file_header.lines:
            key, _, value = line.partition(b"=")
            if _PROVENANCE_KEY.search(key) and key in earlier_keys and line.startswith(b"##"):
                continue
            fields = dict(_FIELD.findall(value)) if value.startswith(b"<") else {}
            identity = _line_identity(line, key, fields)
            first_origin, first_line = united.setdefault(identity, (file_header.origin, line))
            if first_line != line and not first_wins and _contradicts(fields, first_line):
                raise headers.conflict_error(first_origin, first_line, file_header.origin, line)
    lines = [line for _, line in united.values()]
    # This stable sort moves the #CHROM line to the end.
    return sorted(lines, key=lambda line: line.startswith(_COLUMNS_LINE))


def with_true_order(
    united: list[bytes], parts: Iterable[tuple[Header, Callable[[], JsonObject]]]
) -> list[bytes]:
    """Return the header unchanged, because a VCF header does not declare a sort order."""
    return united


def _line_identity(line: bytes, key: bytes, fields: dict[bytes, bytes]) -> object:
    """Return a value that is equal for two header lines if they describe the same thing."""
    if line.startswith(_COLUMNS_LINE):
        return _COLUMNS_LINE
    if b"ID" in fields:
        return key, fields[b"ID"]
    return line


def _contradicts(fields: dict[bytes, bytes], first_line: bytes) -> bool:
    """Return whether a line with these fields contradicts a different line of the same identity."""
    if not fields:
        return True  # Two #CHROM lines must be identical.
    first_fields = dict(_FIELD.findall(first_line))
    shared_names = (name for name in _SIGNIFICANT_FIELDS if name in fields and name in first_fields)
    return any(fields[name] != first_fields[name] for name in shared_names)
