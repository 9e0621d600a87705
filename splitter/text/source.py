"""The source for text inputs."""

from gpushard.formats import format_table
from gpushard.interfaces.columns import Columns
from gpushard.splitter.text.reader import TextReader


class TextSource(TextReader):
    """A `TextReader` that can also present its records as named columns."""

    def as_columns(self, *, allow_nan: bool) -> Columns:
        from gpushard.splitter.text.columns import TableColumns
        from gpushard.splitter.text.json_columns import JsonColumns

        format = format_table.find_by_name(self.layout(0).format)
        if format and format.json_rows:
            return JsonColumns(self, allow_nan=allow_nan)
        return TableColumns(self, allow_nan=allow_nan)
