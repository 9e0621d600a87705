"""VCF: count its records, and unite several headers into one."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from gpushard.formats import headers
from gpushard.formats.headers import Header, Survey
from gpushard.formats.text import Lines, blocks

START = b"##fileformat=VCF"
HEADER_LINE = re.compile(rb"##|#CHROM\t")
_RECORD = re.compile(rb"[^\t]+\t\d+(?:\t[^\t]+){6}")
_FIELD = re.compile(rb'[<,]\s*(\w+)=("(?:[^"\\]|\\.)*"|[^,>]*)')
#: The keys of lines that say when or how a file was made, and so differ between shards.
_INCIDENTAL = re.compile(rb"(?i)date|time|command|cmd|^##fileformat$")
#: The fields of a definition that give records their meaning.
_BINDING = (b"Number", b"Type", b"length", b"md5")


def is_record(line: bytes) -> bool:
    return _RECORD.match(line) is not None


def header(path: Path) -> Header:
    return headers.leading(path, b"#")


def survey(path: Path, above: Header | None = None) -> Survey:
    own, records, block = header(path), 0, b"\n"
    with open(path, "rb") as file:
        file.seek(own.size)
        for block in blocks(file.read, Lines()):
            if block.startswith(b"#CHROM") or b"\n#CHROM" in block:
                raise ValueError("it has a second header, in mid-file")
            records += Lines().count(block)[0]
    return Survey(records, terminated=block.endswith(b"\n"))


def unite(found: Sequence[Header], *, first_wins: bool) -> list[bytes]:
    """Each definition and remark once. Of dates and command lines, the first shard's are kept."""
    lines: dict[object, tuple[str, bytes]] = {}
    for one in headers.distinct(found):
        earlier_keys = {line.partition(b"=")[0] for _, line in lines.values()}
        for line in one.lines:
            key, _, value = line.partition(b"=")
            fields = dict(_FIELD.findall(value)) if value.startswith(b"<") else {}
            if _INCIDENTAL.search(key) and key in earlier_keys and line.startswith(b"##"):
                continue
            name = (key, fields[b"ID"]) if b"ID" in fields else line
            name = b"#CHROM" if line.startswith(b"#CHROM") else name
            origin, known = lines.setdefault(name, (one.origin, line))
            if known == line or first_wins:
                continue
            old = dict(_FIELD.findall(known))
            if not fields or any(
                old.get(f, fields[f]) != fields[f] for f in _BINDING if f in fields
            ):
                raise headers.conflict(origin, known, one.origin, line)
    return sorted((line for _, line in lines.values()), key=lambda line: line.startswith(b"#CHROM"))


def with_true_order(
    united: list[bytes], parts: Iterable[tuple[Header, Callable[[], dict[str, Any]]]]
) -> list[bytes]:
    return united  # a VCF header claims no order
