"""Check by their names that the files of two lists are paired correctly.

If a file is missing from one list, all later files of that list get the wrong partner. A wrong
pair shows in its names: a_R1 and a_R2 differ only in the read number, but b_R1 and c_R2 do not.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

from gpushard.formats import format_table

#: A run of digits or a run of letters. The tokens of "liver_R1" are "liver", "R" and "1".
_TOKEN = re.compile(r"\d+|[^\W\d_]+")
#: R1 or R2 with no letter or digit on either side, as in "liver_R1_001".
_READ_NUMBER = re.compile(r"(?<![^\W_])R([12])(?![^\W_])")


def bare_name(path: PurePath) -> str:
    """Return a file's name without extensions: "a" for a.fq, a.fq.gz and a.ome.tif."""
    if format_table.for_file_name(path.name).compression:
        path = path.with_suffix("")
    return path.stem.removesuffix(".ome") or path.stem


def describe_mismatch(pairs: Iterable[tuple[Path, Path]]) -> str | None:
    """Return a message about the first pair whose names do not match, or None if all match.

    The names in every pair must differ in the same way as the names in the first pair. That
    difference must be either one replaced token (a_R1 and a_R2) or added tokens (a and a_mask).
    """
    expected = None
    for first, second in pairs:
        difference = _differing_tokens(bare_name(first), bare_name(second))
        if expected is None:
            expected = difference
        token_counts = [len(tokens) for tokens in difference]
        replaces_several_tokens = min(token_counts) > 0 and max(token_counts) > 1
        if difference != expected or replaces_several_tokens:
            return f"In natural order {first} goes with {second}, whose names do not match"
    return None


def are_listed_by_side(paths: Sequence[Path]) -> bool:
    """Return whether all first files come before all second files, as from `*_R1.fq *_R2.fq`."""
    half = len(paths) // 2
    if half < 2 or describe_mismatch(zip(paths[:half], paths[half:], strict=True)):
        return False
    if describe_mismatch(zip(paths[::2], paths[1::2], strict=True)):
        return True
    # The names match under both ways of pairing them, as can happen with two samples. Only the
    # read number (R1 or R2) can then tell the sides apart.
    first = bare_name(paths[0])
    second = bare_name(paths[1])
    partner = bare_name(paths[half])
    read_number = _READ_NUMBER.findall(first)
    return (
        first != second
        and _READ_NUMBER.findall(second) == read_number
        and _READ_NUMBER.findall(partner) != read_number
    )


def _differing_tokens(first_name: str, second_name: str) -> tuple[list[str], list[str]]:
    """Return each name's tokens, without those that both names begin or end with.

    For a_R1 and a_R2, the result is (["1"], ["2"]).
    """
    first = _TOKEN.findall(first_name)
    second = _TOKEN.findall(second_name)
    while first and second and first[0] == second[0]:
        del first[0], second[0]
    while first and second and first[-1] == second[-1]:
        del first[-1], second[-1]
    return first, second
