"""Columns that are read as Arrow tables, and how a model is given them."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from gpushard.base import InputError
from gpushard.formats import arrow, mixed_columns
from gpushard.formats.arrow import NumpyArray, Table
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns, Features, Groups, OpenSelection
from gpushard.interfaces.source import Source


class TypedColumns(Columns):
    stackable = has_header = True

    def __init__(self, source: Source, allow_nan: bool) -> None:
        self._converted = source.converted
        self._allow_nan = allow_nan

    @abstractmethod
    def tables(self, index: int, names: Sequence[str], size: int) -> Iterator[Batch[Table]]:
        """Yield batches with those columns. A batch may hold several times `size` rows."""

    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[Any], kept: Sequence[str]
    ) -> Iterator[Batch[Features]]:
        names = [*dict.fromkeys([*(name for group in groups for name in group), *kept])]
        is_open = isinstance(kept, OpenSelection)

        def arrays(batch: Batch[Table]) -> Batch[Features]:
            data = {}
            for at, (group, dtype) in enumerate(zip(groups, dtypes, strict=True)):
                features = [self._feature(batch, name, dtype) for name in group]
                flat = [feature.reshape(batch.count, -1) for feature in features]
                data[at] = features[0] if len(group) == 1 else np.concatenate(flat, axis=1)
            late = batch.data.column_names[len(names) :]
            return batch.with_data(data, kept=batch.data.select([*kept, *late]) if kept else None)

        tables = self.tables(index, OpenSelection(names) if is_open else names, size)
        for whole in self._converted(tables, arrays):
            yield from whole.parts(size)

    def _feature(self, batch: Batch[Table], name: str, dtype: Any) -> NumpyArray:
        """Lists of one length become an axis. A null is an error, or with --allow-nan NaN."""
        if (typed := mixed_columns.typed(batch.data[name])) is None:
            raise InputError(
                f"{batch.locate(0)}: in the lines from here, the values of {name} are not of one "
                f"type. To take them as text, select the column as {name}:text."
            )
        column, shape = arrow.whole(typed), [batch.count]
        while arrow.is_list(column.type):
            lengths = pc.list_value_length(column).fill_null(-1).to_numpy()
            if (odd := (lengths != lengths[0]) | (lengths < 0)).any():
                place = batch.locate(int(odd.argmax()) * batch.count // len(lengths))
                raise InputError(
                    f"{place}: the lists of {name} are missing or differ in length, so a model "
                    "cannot take them. Pad them in a --python worker."
                )
            column, shape = column.flatten(), [*shape, int(lengths[0])]
        if (
            not arrow.is_number(column.type)
            and dtype.kind != "O"
            and column.null_count < len(column)
        ):
            raise InputError(
                f"{batch.locate(0)}: {name} is {column.type}, and the model takes numbers. Choose "
                "the features with --columns."
            )
        if column.null_count and self._allow_nan and dtype.kind == "f":
            column = column.cast("float64", safe=False).fill_null(np.nan)
        nan = None if self._allow_nan else arrow.first_nan(column)
        if column.null_count or nan is not None:
            at = pc.index(column.is_null(), True).as_py() if nan is None else nan
            raise InputError(
                f"{batch.locate(at * batch.count // len(column))}: {name} is missing. Fill it in, "
                f"or {self.nan_advice}."
            )
        return arrow.to_numpy(column).reshape(shape)
