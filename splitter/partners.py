"""Tell by their names whether two lists of files are in step.

A file that is missing on one side shifts the rest, whose names then differ in other ways.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path, PurePath

from gpushard.formats import format_table

_WORD = re.compile(r"\d+|[^\W\d_]+")
_READ_NUMBER = re.compile(r"(?<![^\W_])R([12])(?![^\W_])")  # as in liver_R1_001


def bare_name(path: PurePath) -> str:
    """A file's name less its extension, and less .gz or .ome around that."""
    path = path.with_suffix("") if format_table.for_name(path.name).compression else path
    return path.stem.removesuffix(".ome") or path.stem


def mismatch(pairs: Iterable[tuple[Path, Path]]) -> str | None:
    """Names a pair that differs in more than one word, or in another way than the first."""
    usual = None
    for one, other in pairs:
        marks = _marks(bare_name(one), bare_name(other))
        if marks != (usual := usual or marks) or (all(marks) and sum(map(len, marks)) > 2):
            return f"In natural order {one} goes with {other}, whose names do not match"
    return None


def are_listed_by_side(paths: Sequence[Path]) -> bool:
    """Whether all first files come before all second files, as from `*_R1.fq *_R2.fq`."""
    half = len(paths) // 2
    if half < 2 or mismatch(zip(paths[:half], paths[half:], strict=True)):
        return False
    if mismatch(zip(paths[::2], paths[1::2], strict=True)):
        return True
    # Both readings are in step, as for two samples. Then only a read's number tells.
    one, other, partner = (bare_name(path) for path in (paths[0], paths[1], paths[half]))
    number = _READ_NUMBER.findall(one)
    return one != other and _READ_NUMBER.findall(other) == number != _READ_NUMBER.findall(partner)


def _marks(one: str, other: str) -> tuple[list[str], list[str]]:
    """The words that tell two names apart, as 1 and 2 do in a_R1 and a_R2."""
    words = [_WORD.findall(name) for name in (one, other)]
    for _ in ("start", "end"):
        shared = len([*takewhile(bool, map(str.__eq__, *words))])
        words = [own[shared:][::-1] for own in words]
    return words[0], words[1]
