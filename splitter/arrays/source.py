"""The source for arrays: its reader, and a view of its records as columns."""

from gpushard.interfaces.columns import Columns
from gpushard.splitter.arrays.reader import ArrayReader


class ArraySource(ArrayReader):
    def as_columns(self, *, allow_nan: bool) -> Columns:
        from gpushard.splitter.arrays.columns import ArrayColumns

        return ArrayColumns(self)
