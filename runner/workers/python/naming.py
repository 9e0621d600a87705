"""Whether a Python worker's lines say which record each is for. Thin evidence counts as no."""

import re
from pathlib import Path
from typing import Any

from gpushard.formats.text import NUMBER
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import BatchResults, TableResults, TextResults
from gpushard.job.result_details import TableForm

_ENOUGH = 1000
_FEWEST_NUMBERS = 3  # as one or two could be among the results by chance
_WORD = re.compile(r"""[^\s\x00-\x1f,;/"'>@]+""")


class Naming:
    """A record's name is a file's name or a line's first word, if no other record has the same."""

    def __init__(self) -> None:
        self._owners: dict[tuple[str, ...], str | Path] = {}  # each name, and whose it is
        self._holds = True

    def seen(self, batch: Batch[Any], results: BatchResults) -> bool:
        """Take in one more batch, and give the answer so far."""
        if not _are_unnamed(results) or not isinstance(batch.data, list):
            self._holds = False
        elif self._holds and len(self._owners) < _ENOUGH:
            lines = _lines(results)
            pairs = list(zip(batch.data, lines, strict=False))
            self._holds = all(self._is_named(*pair) for pair in pairs) and len(pairs) == batch.count
        are_numbers = all(NUMBER.fullmatch(name[-1]) for name in self._owners)
        return self._holds and not (are_numbers and len(self._owners) < _FEWEST_NUMBERS)

    def _is_named(self, record: str | Path | tuple[object, ...], line: str) -> bool:
        words = set(_words(line))
        if isinstance(record, tuple):  # a pair goes by its first half
            return isinstance(record[0], str | Path) and self._is_named(record[0], line)
        if isinstance(record, Path):
            choices = [_words(str(record)), _words(record.name), _words(record.stem)]
        else:
            choices = [_words(record)[:1]]
        name = next((one for one in choices if one and words.issuperset(one)), None)
        return name is not None and self._owners.setdefault(name, record) == record


def _are_unnamed(results: BatchResults) -> bool:
    """Whether the results are lines, values or tuples, and not named columns."""
    if isinstance(results, TableResults):
        return results.form is not TableForm.COLUMNS
    return isinstance(results, TextResults)


def _lines(results: BatchResults) -> list[str]:
    """Return each result as a text that has its words."""
    if isinstance(results, TextResults):
        return results.data.decode(errors="surrogateescape").split("\n")
    from gpushard.formats import mixed_columns

    assert isinstance(results, TableResults)
    columns = [mixed_columns.values_of(column) for column in results.table.columns[:-1]]
    if not columns:
        return [""] * results.rows
    return [_spelled(list(row)) for row in zip(*columns, strict=True)]


def _spelled(value: object) -> str:
    if isinstance(value, list):
        return "\t".join(map(_spelled, value))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return "" if value is None else str(value)


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(text.lower()))
