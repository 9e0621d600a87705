"""Whether a column of text holds integers, floats or words, and its cells as that type."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import InputError
from gpushard.base.console import excerpt
from gpushard.formats import mixed_columns
from gpushard.formats.number_text import exact_numbers
from gpushard.formats.text import MISSING, NUMBER

Locate = Callable[[int], str]

#: A float64 holds every integer up to this one.
EXACT_INTEGERS = 2**53
_WHOLE = re.compile(r"[-+]?[0-9]+")
_PADDED = re.compile(r"[-+]?0[0-9]")  # a number with leading zeros is a code, such as 007


def judge(words: Sequence[str], *, decimal_comma: bool) -> Any:
    """The type of a column, from a sample of its cells. A few odd ones do not make it text."""
    filled = [word.strip() for word in words if word.strip().lower() not in MISSING]
    numbers = [word for word in filled if NUMBER.fullmatch(word)]
    if not numbers or 2 * len(numbers) < len(filled) or any(map(_is_code, numbers)):
        return pa.string()
    plain = (word for word in numbers if _is_number(word, decimal_comma))
    return pa.int64() if all(map(_WHOLE.fullmatch, plain)) else pa.float64()


def as_written(words: Any, kind: Any, locate: Locate) -> Any:
    """Return numbers only if each would be written back just as it stands, and otherwise text.

    Among numbers, a word such as NA is null in a typed output, and stays as it is in CSV or TSV.
    """
    text = _decoded(words, locate)
    if kind == pa.string():
        return text
    if (numbers := exact_numbers(text, kind)) is not None:
        return numbers
    missing = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(text)), pa.array(sorted(MISSING)))
    present = pc.if_else(missing, None, text)
    numbers = exact_numbers(present, kind)
    typed = present if numbers is None else numbers
    if not pc.max(pc.binary_length(text.filter(missing))).as_py():  # only empty cells, if any
        return typed
    return mixed_columns.of_values(text.to_pylist(), typed)


def _decoded(words: Any, locate: Locate) -> Any:
    try:
        return words.cast(pa.string())
    except pa.ArrowInvalid:
        at = next(at for at, word in enumerate(words.to_pylist()) if not _is_utf8(word))
        raise InputError(
            f"{locate(at)}: the text is not UTF-8. Convert the file, for example with "
            "`iconv -f WINDOWS-1252 -t UTF-8`."
        ) from None


def parse(name: str, words: Any, kind: Any, locate: Locate) -> Any:
    """Integers may turn out to be floats, or text, further on. Neither changes a value."""
    text = _decoded(words, locate)
    if kind == pa.string():
        return text
    if kind == pa.int64() and (numbers := exact_numbers(text, kind)) is not None:
        return numbers
    trimmed = pc.utf8_trim_whitespace(text)
    trimmed = pc.if_else(pc.is_in(pc.utf8_lower(trimmed), pa.array(sorted(MISSING))), None, trimmed)
    if kind == pa.int64():
        found = [word for word in trimmed.to_pylist() if word is not None]
        if not all(_is_number(word, False) for word in found):
            return text
        if all(map(_WHOLE.fullmatch, found)):
            return pc.utf8_ltrim(trimmed, "+").cast(kind)
        if any(_WHOLE.fullmatch(word) and abs(int(word)) > EXACT_INTEGERS for word in found):
            return text
    try:
        return trimmed.cast(pa.float64())
    except pa.ArrowInvalid:
        raise not_numbers(name, text, locate) from None


def check_not_rounded(name: str, words: Any, locate: Locate) -> None:
    """Refuse an integer that a column of floats cannot hold."""
    for row, word in enumerate(_decoded(words, locate).to_pylist()):
        if word and _WHOLE.fullmatch(word.strip()) and Decimal(word) != Decimal(float(word)):
            raise InputError(
                f"{locate(row)}: {name} is {excerpt(word)}, which would be rounded among the "
                f"column's floats. Select it as {name}:text, and parse it in the worker."
            )


def not_numbers(name: str, text: Any, locate: Locate) -> InputError:
    words = [(word or "").strip() for word in text.to_pylist()]
    odd = (
        at
        for at, word in enumerate(words)
        if word.lower() not in MISSING and not _is_number(word, False)
    )
    at = next(odd, 0)
    return InputError(
        f"{locate(at)}: {name} is {excerpt(words[at])}, though elsewhere it holds numbers. Correct "
        f"it; or if it is a column of text, select it as {name}:text."
    )


def _is_code(word: str) -> bool:
    is_huge = _WHOLE.fullmatch(word) and (len(word) > 20 or not -(2**63) <= int(word) < 2**63)
    return bool(is_huge or _PADDED.match(word))


def _is_number(word: str, decimal_comma: bool) -> bool:
    plain = word.isascii() and (decimal_comma or "," not in word)
    return plain and bool(NUMBER.fullmatch(word)) and not _is_code(word)


def _is_utf8(word: bytes) -> bool:
    return word.decode(errors="ignore").encode() == word
