"""SAM: recognise it, count its reads, check its order, and unite several headers into one."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from gpushard.formats import headers
from gpushard.formats.fasta_fastq import count_reads
from gpushard.formats.headers import Header, Survey

HEADER_LINE = re.compile(rb"@(?:HD|SQ|RG|PG|CO)\t")
_RECORD = re.compile(rb"[!-?A-~]{1,254}\t\d{1,5}\t\S+\t\d+\t\d{1,3}\t(?:\*\t|\d+[MIDNSHP=X])")
_DIGITS = re.compile(r"[0-9]+")
#: The fields that say when or from where something was made, and so may differ between shards.
_INCIDENTAL = {b"DT", b"UR"}

#: A record's name, contig and position.
Spot = Sequence[Any]


def is_record(line: bytes) -> bool:
    return _RECORD.match(line) is not None


def is_sam(descriptor: int) -> bool:
    """Whether a file is a header, records, or both."""
    head = os.pread(descriptor, 1024, 0)
    if not HEADER_LINE.match(head):
        return is_record(head)
    with open(os.dup(descriptor), "rb") as file:
        file.seek(0)
        first = next((line for line in file if line[:1] != b"@"), None)
    return first is None or is_record(first)


def header(path: Path) -> Header:
    return headers.leading(path, b"@")


def survey(path: Path, above: Header | None = None) -> Survey:
    own, last = header(path), b"\n"

    def spots() -> Iterator[Spot]:
        nonlocal last
        for last in file:
            cells = last.split(b"\t", 10)
            if len(cells) > 10 and cells[3].isdigit():
                yield cells[0].decode("latin-1"), cells[2].decode("latin-1"), int(cells[3])
            elif last.strip():
                raise ValueError(f"the line {last[:60]!r} is not a whole SAM record")

    with open(path, "rb") as file:
        file.seek(own.size)
        found = survey_spots(above or own, spots())
    return replace(found, terminated=last.endswith(b"\n"))


def survey_spots(above: Header, spots: Iterable[Spot]) -> Survey:
    """If the header claims an order, `order` has the sort keys that hold, and the two end spots."""
    keys, order, records = _sort_keys(above.lines), dict[str, Any](), 0

    def names() -> Iterator[str]:
        nonlocal records
        previous: dict[str, Any] = {}
        for records, spot in enumerate(spots, 1):  # noqa: B007
            for name, key in list(keys.items()) if keys else ():
                if (now := key(spot)) < previous.get(name, now):
                    del keys[name]
                previous[name] = now
                order.setdefault("first", spot)
                order["last"] = spot
            yield spot[0]

    reads = count_reads(names())
    return Survey(records, reads, order={**order, "keys": list(keys)} if keys else {})


def unite(found: Sequence[Header], *, first_wins: bool) -> list[bytes]:
    """Each contig, read group, program and comment once. Of one program, the first line is kept."""
    lines: dict[tuple[bytes, bytes], tuple[str, bytes]] = {}
    for one in headers.distinct(found):
        for line in one.lines:
            kind, fields = line[:3], _fields(line)
            name = {b"@HD": b"", b"@CO": line}.get(
                kind, fields.get(b"SN" if kind == b"@SQ" else b"ID", line)
            )
            origin, known = lines.setdefault((kind, name), (one.origin, line))
            if known == line or kind not in (b"@SQ", b"@RG") or first_wins:
                continue
            old = _fields(known)
            if any(old[key] != fields[key] for key in (old.keys() & fields.keys()) - _INCIDENTAL):
                raise headers.conflict(origin, known, one.origin, line)
            added = b"".join(b"\t%b:%b" % item for item in fields.items() if item[0] not in old)
            lines[kind, name] = origin, known + added
    # A later shard's lines go after the last of their own kind. @HD must be the very first.
    united: list[bytes] = [line for (kind, _), (_, line) in lines.items() if kind == b"@HD"]
    own = set(found[0].lines) if found else set()
    rest = [line for (kind, _), (_, line) in lines.items() if kind != b"@HD"]
    kinds = list(dict.fromkeys(line[:3] for line in rest))
    return united + (
        rest if own.issuperset(rest) else sorted(rest, key=lambda line: kinds.index(line[:3]))
    )


def with_true_order(
    united: list[bytes], parts: Iterable[tuple[Header, Callable[[], dict[str, Any]]]]
) -> list[bytes]:
    """Withdraw the header's claim of an order, unless the parts have that order together."""
    keys, names = _sort_keys(united), contigs(united)
    if not keys:
        return united
    ends, ranks = [], {name: rank for rank, name in enumerate(names)}
    for own, surveyed in parts:
        order, listed = surveyed(), [ranks.get(name, 0) for name in contigs(own.lines)]
        holding = order.get("keys", ()) if listed == sorted(listed) else ()
        if not (keys := {name: key for name, key in keys.items() if name in holding}):
            break
        ends += [(order["first"], order["last"])] if "first" in order else []
    if any(all(key(a[1]) <= key(b[0]) for a, b in pairwise(ends)) for key in keys.values()):
        return united
    line = re.sub(rb"\tSO:[^\t]*", b"\tSO:unsorted", united[0])
    return [re.sub(rb"\tSS:[^\t]*|\tGO:reference", b"", line), *united[1:]]


def contigs(lines: Iterable[bytes]) -> dict[str, int]:
    """Each contig's name and length, in the header's order."""
    listed = (_fields(line) for line in lines if line.startswith(b"@SQ"))
    return {one.get(b"SN", b"").decode("latin-1"): int(one.get(b"LN", 0)) for one in listed}


def _fields(line: bytes) -> dict[bytes, bytes]:
    return {field[:2]: field[3:] for field in line.split(b"\t")[1:]}


def _sort_keys(lines: Sequence[bytes]) -> dict[str, Callable[[Spot], Any]]:
    """The sort keys that would each bear out the header's claim. Tools sort names in two ways."""
    claim = _fields(lines[0]) if lines and lines[0].startswith(b"@HD") else {}
    if claim.get(b"SO") == b"coordinate":
        ranks = {name: rank for rank, name in enumerate(contigs(lines))}
        return {"coordinate": lambda s: (ranks[s[1]], s[2]) if s[1] in ranks else (len(ranks), 0)}
    if claim.get(b"SO") != b"queryname":
        return {}
    keys: dict[str, Callable[[Spot], Any]] = {
        "natural": lambda spot: _DIGITS.sub(lambda digits: digits[0].zfill(20), spot[0]),
        "lexicographical": lambda spot: spot[0],
    }
    return {
        name: key for name, key in keys.items() if name.encode() in claim.get(b"SS", b"")
    } or keys
