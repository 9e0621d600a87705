"""Detect whether each of a Python worker's results contains the name of its record.

Once --skip-bad has skipped a record, results can be matched to records only by name, not by
position. In case of doubt, the results are assumed to have no names.
"""

import re
from pathlib import Path

from gpushard.formats.text import NUMBER
from gpushard.formats.webdataset import KEY
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import BatchResults, TableResults, TextResults
from gpushard.job.result_details import TableForm
from gpushard.runner.workers.results.forms import BatchData

#: After this many names have been found, no further results are examined.
_ENOUGH_NAMES = 1000
#: If all names are numbers, at least this many are needed, as one or two could match by chance.
_MIN_NUMERIC_NAMES = 3
#: Matches a word. The markers that begin a FASTA or FASTQ name, > and @, are not part of a word.
_WORD = re.compile(r"""[^\s\x00-\x1f,;/"'>@]+""")


class NameDetector:
    """The evidence so far that a worker's results name their records.

    A record's name is its file's name, or the first word of its line. No two different records may
    have the same name.
    """

    def __init__(self) -> None:
        self._records_by_name: dict[tuple[str, ...], str | Path] = {}  # A name is a tuple of words.
        self._all_named = True

    def update(self, batch: Batch[BatchData], results: BatchResults) -> bool:
        """Examine one more batch, and return whether all results so far name their records."""
        if not _has_no_column_names(results) or not isinstance(batch.data, list):
            self._all_named = False
        elif self._all_named and len(self._records_by_name) < _ENOUGH_NAMES:
            pairs = list(zip(batch.data, _as_lines(results), strict=False))
            are_named = all(self._contains_name(line, record) for record, line in pairs)
            self._all_named = are_named and len(pairs) == batch.count
        are_numbers = all(NUMBER.fullmatch(name[-1]) for name in self._records_by_name)
        may_be_chance = are_numbers and len(self._records_by_name) < _MIN_NUMERIC_NAMES
        return self._all_named and not may_be_chance

    def _contains_name(self, line: str, record: object) -> bool:
        """Return whether a result's line has the record's name, and that name is unique."""
        if isinstance(record, tuple):  # A pair is named after its first half.
            return isinstance(record[0], str | Path) and self._contains_name(line, record[0])
        if isinstance(record, dict):  # A sample of a WebDataset is named after its key.
            record = Path(record[KEY])
        if isinstance(record, Path):
            possible_names = [_words(str(record)), _words(record.name), _words(record.stem)]
        else:
            assert isinstance(record, str)
            possible_names = [_words(record)[:1]]
        line_words = set(_words(line))
        for name in possible_names:
            if name and line_words.issuperset(name):
                first_record_with_name = self._records_by_name.setdefault(name, record)
                return first_record_with_name == record
        return False


def _has_no_column_names(results: BatchResults) -> bool:
    """Return whether the results are lines, values or tuples, rather than named columns."""
    if isinstance(results, TableResults):
        return results.form is not TableForm.COLUMNS
    return isinstance(results, TextResults)


def _as_lines(results: BatchResults) -> list[str]:
    """Return a text for each result that contains all of the result's words."""
    if isinstance(results, TextResults):
        return results.data.decode(errors="surrogateescape").split("\n")
    from gpushard.formats import mixed_columns

    assert isinstance(results, TableResults)
    # In the layout of `result_rows`, the last column describes each row and holds no values.
    columns = [mixed_columns.to_values(column) for column in results.table.columns[:-1]]
    if not columns:
        return [""] * results.rows
    return [_as_text(list(row)) for row in zip(*columns, strict=True)]


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return "\t".join(map(_as_text, value))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return "" if value is None else str(value)


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(text.lower()))
