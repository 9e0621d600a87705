"""The source for text: its reader, and a view of its records as columns."""

from gpushard.formats import format_table
from gpushard.interfaces.columns import Columns
from gpushard.splitter.text.reader import TextReader


class TextSource(TextReader):
    def as_columns(self, *, allow_nan: bool) -> Columns:
        from gpushard.splitter.text.columns import TableColumns
        from gpushard.splitter.text.json_columns import JsonColumns

        format = format_table.named(self.layout(0).format)
        return (JsonColumns if format and format.json_rows else TableColumns)(self, allow_nan)
