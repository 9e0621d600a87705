"""Whether a column of text holds integers, floats or words, and its cells as that type."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import InputError
from gpushard.base.console import excerpt
from gpushard.formats.text import MISSING, NUMBER

Locate = Callable[[int], str]

_WHOLE = re.compile(r"[-+]?[0-9]+")
_PADDED = re.compile(r"[-+]?0[0-9]")  # a number with leading zeros is a code, such as 007


def judge(words: Sequence[str], *, decimal_comma: bool) -> Any:
    """The type of a column, from a sample of its cells."""
    filled = [word.strip() for word in words if word.strip().lower() not in MISSING]
    if not filled or not all(_is_number(word, decimal_comma) for word in filled):
        return pa.string()
    return pa.int64() if all(map(_WHOLE.fullmatch, filled)) else pa.float64()


def parse(name: str, words: Any, kind: Any, locate: Locate) -> Any:
    """Integers may turn out to be floats, or text, further on. Neither changes a value."""
    try:
        text = words.cast(pa.string())
    except pa.ArrowInvalid:
        at = next(at for at, word in enumerate(words.to_pylist()) if not _is_utf8(word))
        raise InputError(
            f"{locate(at)}: the text is not UTF-8. Convert the file, for example with "
            "`iconv -f WINDOWS-1252 -t UTF-8`."
        ) from None
    if kind == pa.string():
        return text
    if kind == pa.int64():
        with suppress(pa.ArrowInvalid):
            if (numbers := text.cast(kind)).cast(pa.string()).equals(text):
                return numbers
    trimmed = pc.utf8_trim_whitespace(text)
    trimmed = pc.if_else(pc.is_in(pc.utf8_lower(trimmed), pa.array(sorted(MISSING))), None, trimmed)
    if kind == pa.int64():
        found = [word for word in trimmed.to_pylist() if word is not None]
        kind = judge(found, decimal_comma=False) if found else kind
        if kind == pa.string():
            return text
        if kind == pa.int64():
            return pc.utf8_ltrim(trimmed, "+").cast(kind)
        if any(_WHOLE.fullmatch(word) and abs(int(word)) > 2**53 for word in found):
            return text
    try:
        return trimmed.cast(pa.float64())
    except pa.ArrowInvalid:
        raise not_numbers(name, text, locate) from None


def not_numbers(name: str, text: Any, locate: Locate) -> InputError:
    words = [word.strip() for word in text.to_pylist()]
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


def _is_number(word: str, decimal_comma: bool) -> bool:
    if _WHOLE.fullmatch(word) and (len(word) > 20 or not -(2**63) <= int(word) < 2**63):
        return False
    plain = word.isascii() and (decimal_comma or "," not in word)
    return plain and bool(NUMBER.fullmatch(word)) and not _PADDED.match(word)


def _is_utf8(word: bytes) -> bool:
    return word.decode(errors="ignore").encode() == word
