"""The layout of a text file: its format, delimiter, leading lines and header."""

import csv
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from gpushard.base import UsageError
from gpushard.formats import format_table
from gpushard.formats.text import BOM, Lines, is_blank, without_line_end


@dataclass(frozen=True)
class Layout:
    """The layout of one text input, as saved in the plan."""

    #: The name of a format in `format_table`.
    format: str
    #: The separator between cells. None means any run of white space.
    delimiter: str | None = None
    #: The byte offset of the header. Comments and titles come before this offset.
    header_start: int = 0
    #: The byte offset of the first record. Equal to `header_start` if there is no header.
    data_start: int = 0
    #: The names of the columns, if they are known.
    names: Sequence[str] = ()
    #: The column, counted from 0, whose value keeps consecutive records in one shard.
    group_column: int | None = None
    #: Whether blank lines count as records.
    keep_blank: bool = False

    @property
    def has_header(self) -> bool:
        """Whether the file has a header row."""
        return self.data_start > self.header_start

    @cached_property
    def framing(self) -> Lines:
        """The framing that finds where this file's records end."""
        format = format_table.find_by_name(self.format)
        if not format or not format.framing:
            raise UsageError(f"This job's input is {self.format}, which needs a newer gpushard.")
        return replace(format.framing(self.delimiter), keep_blank=self.keep_blank)

    def to_json(self) -> dict[str, object]:
        """Return the layout as a JSON object for the plan."""
        saved = asdict(self)
        if not self.keep_blank:
            # Version 1 of the job folder's format lacks this key, so write it only when it is set.
            del saved["keep_blank"]
        return saved

    def cells(self, record: bytes) -> list[str]:
        """Split a record into cells, and remove the quotes around quoted cells."""
        text = without_line_end(record.removeprefix(BOM)).decode(errors="surrogateescape")
        if self.delimiter and '"' in text:
            try:
                return next(csv.reader([text], delimiter=self.delimiter))
            except csv.Error:
                pass  # The record has a bare CR, or a cell that exceeds the csv module's limit.
        return text.split(self.delimiter)

    def is_empty(self, row: bytes) -> bool:
        """Return whether a row is skipped as empty.

        A row is empty if it is blank, or has only delimiters, as in a spreadsheet's unused rows.
        """
        if self.keep_blank:
            return False
        separators = b" \r\n" + (self.delimiter or "").encode()
        return is_blank(row) or not row.strip(separators)

    def group_key(self, record: bytes) -> str | None:
        """Return a record's --group-by value, or None if the record has too few cells."""
        assert self.group_column is not None
        cells = self.cells(record)
        return cells[self.group_column] if self.group_column < len(cells) else None
