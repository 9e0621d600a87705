"""Convert columns that are read as Arrow tables into the arrays that a model takes."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from gpushard.base import InputError
from gpushard.formats import arrow, mixed_columns
from gpushard.formats.arrow import Array, NumpyArray, Table
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns, Features, Groups, OpenSelection
from gpushard.interfaces.source import Source


class TypedColumns(Columns):
    """The base class for inputs whose values already have types: Parquet and JSON Lines."""

    stackable = True
    has_header = True

    def __init__(self, source: Source, *, allow_nan: bool) -> None:
        self._converted = source.converted
        self._allow_nan = allow_nan

    @abstractmethod
    def tables(self, index: int, names: Sequence[str], size: int) -> Iterator[Batch[Table]]:
        """Yield batches with the named columns. A batch may hold several times `size` rows."""

    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[np.dtype], kept: Sequence[str]
    ) -> Iterator[Batch[Features]]:
        feature_names = [name for group in groups for name in group]
        names = list(dict.fromkeys([*feature_names, *kept]))
        selection = OpenSelection(names) if isinstance(kept, OpenSelection) else names

        def to_features(batch: Batch[Table]) -> Batch[Features]:
            data = {}
            for position, (group, dtype) in enumerate(zip(groups, dtypes, strict=True)):
                features = [self._feature(batch, name, dtype) for name in group]
                flat = [feature.reshape(batch.count, -1) for feature in features]
                data[position] = features[0] if len(group) == 1 else np.concatenate(flat, axis=1)
            # With an open selection, the table ends with any columns that turned up in this batch.
            late_names = batch.data.column_names[len(names) :]
            kept_table = batch.data.select([*kept, *late_names]) if kept else None
            return batch.with_data(data, kept=kept_table)

        for batch in self._converted(self.tables(index, selection, size), to_features):
            yield from batch.parts(size)

    def _feature(self, batch: Batch[Table], name: str, dtype: np.dtype) -> NumpyArray:
        """Return one column as an array, for a model input of the given dtype.

        Lists of equal length become an extra axis. A null is an error, unless --allow-nan turns it
        into NaN.
        """
        typed = mixed_columns.typed_values(batch.data[name])
        if typed is None:
            raise InputError(
                f"{batch.locate(0)}: starting at this line, the values of {name} are not of one "
                f"type. To read them as text, select the column as {name}:text."
            )
        values, shape = _flatten_lists(arrow.to_plain_array(typed), batch, name)
        has_values = values.null_count < len(values)
        if has_values and not arrow.is_number(values.type) and dtype.kind != "O":
            raise InputError(
                f"{batch.locate(0)}: {name} is {values.type}, but the model takes numbers. Choose "
                "the features with --columns."
            )
        if values.null_count and self._allow_nan and dtype.kind == "f":
            values = values.cast("float64", safe=False).fill_null(np.nan)
        first_missing = None if self._allow_nan else arrow.first_nan(values)
        if first_missing is None and values.null_count:
            first_missing = pc.index(values.is_null(), value=True).as_py()
        if first_missing is not None:
            row = first_missing * batch.count // len(values)
            raise InputError(
                f"{batch.locate(row)}: {name} is missing. Fill it in, or {self.nan_advice}."
            )
        return arrow.to_numpy(values).reshape(shape)


def _flatten_lists(column: Array, batch: Batch[Table], name: str) -> tuple[Array, list[int]]:
    """Return the innermost values of a column, and the shape of the array that they form.

    Raise InputError if a list is null, or if the lists at one depth differ in length.
    """
    shape = [batch.count]
    while arrow.is_list(column.type):
        lengths = pc.list_value_length(column).fill_null(-1).to_numpy()
        is_irregular = (lengths != lengths[0]) | (lengths < 0)
        if is_irregular.any():
            row = int(is_irregular.argmax()) * batch.count // len(lengths)
            raise InputError(
                f"{batch.locate(row)}: the lists of {name} are missing or differ in length, so a "
                "model cannot take them. Pad them with --pad-value, or in a preparer."
            )
        column = column.flatten()
        shape.append(int(lengths[0]))
    return column, shape
