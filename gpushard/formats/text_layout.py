"""How a text file is laid out: its format, delimiter, leading lines and header."""

import csv
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from gpushard.base import UsageError
from gpushard.formats import format_table
from gpushard.formats.text import BOM, Lines, is_blank, without_line_end


@dataclass(frozen=True)
class Layout:
    format: str
    delimiter: str | None = None  # None stands for any run of white space
    header_start: int = 0  # comments and titles come before this offset
    data_start: int = 0  # and the header, if there is one, between the two
    names: Sequence[str] = ()
    group_column: int | None = None  # from 0
    keep_blank: bool = False

    @property
    def has_header(self) -> bool:
        return self.data_start > self.header_start

    @cached_property
    def framing(self) -> Lines:
        format = format_table.named(self.format)
        if not format or not format.framing:
            raise UsageError(f"This job's input is {self.format}, which needs a newer gpushard.")
        return replace(format.framing(self.delimiter), keep_blank=self.keep_blank)

    def to_json(self) -> dict[str, object]:
        """What format 1 does not know is written only when it is set."""
        return {key: value for key, value in asdict(self).items() if key != "keep_blank" or value}

    def cells(self, record: bytes) -> list[str]:
        text = without_line_end(record.removeprefix(BOM)).decode(errors="surrogateescape")
        if self.delimiter and '"' in text:
            try:
                return next(csv.reader([text], delimiter=self.delimiter))
            except csv.Error:  # a bare CR, or a cell above the csv module's limit
                pass
        return text.split(self.delimiter)

    def is_empty(self, row: bytes) -> bool:
        """Whether a row is blank or, as spreadsheets leave them, has no cell filled."""
        filling = b" \r\n" + (self.delimiter or "").encode()
        return not self.keep_blank and (is_blank(row) or not row.strip(filling))

    def key(self, record: bytes) -> str | None:
        """The record's --group-by value, or None if it is too short to have one."""
        assert self.group_column is not None
        cells = self.cells(record)
        return cells[self.group_column] if self.group_column < len(cells) else None
