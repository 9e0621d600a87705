"""Read --positions, select a read's sites by it, and notice if it does not fit the reads."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

import numpy as np

from gpushard.base import InputError
from gpushard.base.console import excerpt
from gpushard.formats import text_files
from gpushard.formats.text import Lines
from gpushard.models.deepsignal.fast5 import Read
from gpushard.models.deepsignal.rows import LABELS

#: A line such as `chr1 1000 +`, or `chr1 1000 + 1` with a label. The fields may be quoted, and may
#: be separated by whitespace, commas or semicolons. Any further fields are ignored.
_LINE = re.compile(
    rb"""
    "? (?P<contig>[^\s",;]+) "?      [\s,;]+
    "? (?P<position>[0-9]{1,18}) "?  [\s,;]+
    "? (?P<strand>[-+]) "?
    (?: (?:\ *[\t,;]\ *|\ +) "? (?P<fourth>[^\s",;]*) .* | \s .* )?
    """,
    re.DOTALL | re.VERBOSE,
)
_NO_LABEL = -1


class LabelUse(Enum):
    """What the fourth field of each line means."""

    IGNORED = auto()
    REQUIRED = auto()  # Every line must have a label.
    OPTIONAL = auto()  # Either every line has a label, or no line has a fourth field.


@dataclass(frozen=True)
class _Listed:
    """The positions that are listed for one strand of a contig, in ascending order."""

    positions: np.ndarray
    labels: np.ndarray  # 0, 1 or `_NO_LABEL`.


@dataclass(frozen=True)
class Positions:
    """The content of a file of positions."""

    by_strand: Mapping[tuple[str, str], _Listed]  # The key is the contig and the strand.

    @cached_property
    def distinct_labels(self) -> set[int]:
        """The labels that occur. The set is empty unless every position has a label."""
        labels: set[int] = set()
        for listed in self.by_strand.values():
            labels.update(np.unique(listed.labels).tolist())
        return set() if _NO_LABEL in labels else labels

    def select(self, read: Read, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the read's `positions` that are listed, and the labels of those."""
        listed = self._covered_by(read)
        is_listed = np.isin(positions, listed.positions)
        return is_listed, listed.labels[np.searchsorted(listed.positions, positions[is_listed])]

    def find_mismatch(self, read: Read, motif_positions: np.ndarray) -> str | None:
        """Return a remark if the file seems to be meant for the read, but does not match it."""
        if read.chrom not in self._contigs and _common_name(read.chrom) in self._common_names:
            return (
                "left out: --positions spells the name of its contig differently, as with chr1 "
                "and 1"
            )
        covered = self._covered_by(read).positions
        matches = np.isin(covered, motif_positions).sum()
        shifted_matches = np.isin(covered - 1, motif_positions).sum()
        if shifted_matches == len(covered) and matches < len(covered):
            return (
                "with motifs that lie one base before its --positions. Positions must count from "
                "0, and be those of the called base on the strand that is given"
            )
        return None

    def _covered_by(self, read: Read) -> _Listed:
        """Return the listed positions on the read's strand that lie within the read."""
        listed = self.by_strand.get((read.chrom, read.strand))
        if listed is None:
            return _Listed(np.empty(0, np.int64), np.empty(0, np.int8))
        ends = [read.mapped_start, read.mapped_start + len(read.bases)]
        start, stop = np.searchsorted(listed.positions, ends)
        return _Listed(listed.positions[start:stop], listed.labels[start:stop])

    @cached_property
    def _contigs(self) -> set[str]:
        return {contig for contig, _ in self.by_strand}

    @cached_property
    def _common_names(self) -> set[str]:
        return set(map(_common_name, self._contigs))


def _common_name(contig: str) -> str:
    """Return a contig's name without the differences between UCSC's and Ensembl's spelling."""
    name = contig.lower().removeprefix("chr")
    return "m" if name in ("mt", "mito") else name


def load(path: Path, label_use: LabelUse) -> Positions:
    """Read a file of positions. Raise InputError with the line of any fault."""
    positions: dict[tuple[bytes, bytes], array[int]] = defaultdict(lambda: array("q"))
    labels: dict[tuple[bytes, bytes], array[int]] = defaultdict(lambda: array("b"))
    has_fourth_field = False
    first_unlabelled = None
    for number, match in _matching_lines(path):
        contig, position, strand, fourth = match.groups()
        label = LABELS.get(fourth, _NO_LABEL)
        positions[contig, strand].append(int(position))
        labels[contig, strand].append(label)
        has_fourth_field = has_fourth_field or bool(fourth)
        if label == _NO_LABEL and first_unlabelled is None:
            first_unlabelled = f"line {number:,}: {excerpt(match.string)}"
    if not positions:
        raise InputError(
            f"--positions {path} holds no line with a contig, a position and a strand."
        )
    needs_labels = label_use is LabelUse.REQUIRED or (
        label_use is LabelUse.OPTIONAL and has_fourth_field
    )
    if needs_labels and first_unlabelled:
        advice = " To ignore that field, give --label." if label_use is LabelUse.OPTIONAL else ""
        raise InputError(
            f"--positions {path}, {first_unlabelled} has no label of 0 or 1 as its fourth "
            f"field.{advice}"
        )
    by_strand = {}
    for contig, strand in positions:
        key = (contig.decode(errors="replace"), strand.decode())
        unsorted = np.array(positions[contig, strand])
        order = np.argsort(unsorted)
        by_strand[key] = _Listed(unsorted[order], np.array(labels[contig, strand])[order])
        if needs_labels:
            _check_labels_agree(path, key, by_strand[key])
    return Positions(by_strand)


def _matching_lines(path: Path) -> Iterator[tuple[int, re.Match[bytes]]]:
    """Yield the number and the fields of each line, except blank lines, comments and headers."""
    blocks = text_files.read_blocks(path)
    lines = (line.strip() for block in blocks for line in Lines().split(block))
    has_positions = False
    for number, line in enumerate(lines, 1):
        if match := _LINE.fullmatch(line):
            has_positions = True
            yield number, match
            continue
        is_blank_or_comment = not line.strip(b",;") or line.startswith(b"#")
        is_header = not has_positions and not re.search(r"\b\d+\b", line.decode(errors="replace"))
        if not is_blank_or_comment and not is_header:
            raise InputError(
                f"--positions {path}, line {number:,}: {excerpt(line)} is not a contig, a position "
                "from 0, and + or -."
            )


def _check_labels_agree(path: Path, key: tuple[str, str], listed: _Listed) -> None:
    conflicts = (np.diff(listed.positions) == 0) & (np.diff(listed.labels) != 0)
    if conflicts.any():
        contig, strand = key
        raise InputError(
            f"--positions {path} gives {contig} {listed.positions[conflicts.argmax()]} {strand} "
            "both the label 0 and the label 1. Remove one of those lines."
        )
