"""The source for array inputs."""

from gpushard.interfaces.columns import Columns
from gpushard.splitter.arrays.reader import ArrayReader


class ArraySource(ArrayReader):
    """An `ArrayReader` that can also present its records as named columns."""

    def as_columns(self, *, allow_nan: bool) -> Columns:
        from gpushard.splitter.arrays.columns import ArrayColumns

        return ArrayColumns(self)
