"""The objects of JSON Lines as columns.

The keys of a sample of them are the columns that have numbers. Any other key can be selected by its
name, or by an open range such as 1-.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from gpushard.base import InputError
from gpushard.base.console import excerpt
from gpushard.formats import arrow, arrow_types, mixed_columns, python_values, result_tables
from gpushard.formats.arrow import DataType, NumpyArray, Table
from gpushard.formats.arrow_types import NoCommonTypeError
from gpushard.formats.result_tables import ValueSource
from gpushard.interfaces.batch import Batch, RawBatch
from gpushard.interfaces.columns import Features, Groups, NamedArrays, OpenSelection
from gpushard.splitter.text.json_digits import WrittenValues
from gpushard.splitter.text.reader import TextReader
from gpushard.splitter.typed_columns import TypedColumns

JsonObject = dict[str, Any]

_DEEPEST = 200  # levels of nesting, which Python's own limit on recursion leaves room for
_NUMBERS = {bool, int, float, type(None)}


class JsonColumns(TypedColumns):
    def __init__(self, source: TextReader, allow_nan: bool) -> None:
        super().__init__(source, allow_nan)
        self._source = source
        batches = source.parsed(source.samples(), _objects)
        self._sample = [one for batch in batches for one in batch.data or ()]
        self._features: set[str] = set()  # the columns that only a model gets
        self._number_types: dict[str, DataType | None] = {}
        self.shown = {name: name for one in self._sample for name in one}

    def has_unlisted(self, name: str) -> bool:
        """Search the whole input. Only lines that hold the name's text are parsed."""
        spellings = {json.dumps(name).encode(), mixed_columns.dumps(name).encode()}
        for index in range(len(self._source.plan.shards)):
            for block in self._source.blocks(index):
                if any(spelling in block for spelling in spellings) and _has_key(block, name):
                    return True
        return False

    def typed(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[NamedArrays]]:
        def arrays(batch: RawBatch) -> Batch[NamedArrays]:
            objects = _objects(batch)
            data = {
                name: self._given(name, self._values(name, objects))
                for name in self._with_late_keys(given, objects)
            }
            return batch.with_data(data, kept=self._table(kept, objects, batch) if kept else None)

        return self._source.converted(self._rows(index, size), arrays)

    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[Any], kept: Sequence[str]
    ) -> Iterator[Batch[Features]]:
        self._features = {name for group in groups for name in group} - set(kept)
        return super().batches(index, size, groups, dtypes, kept)

    def tables(self, index: int, names: Sequence[str], size: int) -> Iterator[Batch[Table]]:
        def table(batch: RawBatch) -> Table:
            return self._table(names, _objects(batch), batch)

        return self._source.parsed(self._rows(index, size), table)

    def _rows(self, index: int, size: int) -> Iterator[RawBatch]:
        return self._source.table_rows(index, size, whole_groups=True)

    def _with_late_keys(self, names: Sequence[str], objects: Sequence[JsonObject]) -> list[str]:
        if not isinstance(names, OpenSelection):
            return list(names)
        late = (key for key in dict.fromkeys(chain.from_iterable(objects)) if key not in self.shown)
        return list(dict.fromkeys([*names, *late]))

    def _values(self, name: str, objects: Sequence[JsonObject]) -> list[Any]:
        values = [one.get(name) for one in objects]
        if name in self.as_text:
            return [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
        return values

    def _table(self, names: Sequence[str], objects: Sequence[JsonObject], batch: RawBatch) -> Table:
        columns, written = [], WrittenValues(batch.data)
        for name in self._with_late_keys(names, objects):
            array = python_values.column_of(self._values(name, objects))
            if name not in self.as_text and name not in self._features:
                array = written.with_all_digits(name, array)
            try:
                columns.append(result_tables.column(name, array, ValueSource.JSON))
            except UnicodeEncodeError:
                row = next((row for row, one in enumerate(objects) if name in one), 0)
                raise InputError(
                    f"{batch.locate(row)}: the key {name!a} is not valid Unicode, so it cannot "
                    "name a column."
                ) from None
        return arrow.table_of(columns, batch.count)

    def _given(self, name: str, values: list[Any]) -> NumpyArray:
        """Numbers become an array of numbers. Anything else is given as it was written."""
        usual = self._number_type(name)
        if usual is not None and set(map(type, values)) <= _NUMBERS:
            column = mixed_columns.typed(python_values.column_of(values))
            if column is not None:
                # The sample counts too, or a batch of whole numbers would differ from the others.
                with suppress(NoCommonTypeError, *arrow.ERRORS):
                    column = arrow_types.cast(column, arrow_types.common_type(usual, column.type))
                return arrow.to_numpy(column)
        return np.fromiter(values, object, len(values))

    def _number_type(self, name: str) -> DataType | None:
        """Return the type that the sample's values have, if they are all numbers or null."""
        if name not in self._number_types:
            values = self._values(name, self._sample)
            kind = None
            if set(map(type, values)) <= _NUMBERS:
                kind = mixed_columns.widened_type(python_values.column_of(values).type)
            self._number_types[name] = kind
        return self._number_types[name]


def _has_key(block: bytes, name: str) -> bool:
    for line in block.splitlines():
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(line), dict) and name in value:
                return True
    return False


def _objects(batch: RawBatch) -> list[JsonObject]:
    found = []
    for at, line in enumerate(batch.data):
        try:
            value = json.loads(line) if line.strip() else {}
        except ValueError:
            value = None
        except RecursionError:
            raise _too_deep(batch.locate(at)) from None
        if isinstance(value, list):
            value = {f"column_{number}": item for number, item in enumerate(value, 1)}
        if not isinstance(value, dict):
            raise InputError(f"{batch.locate(at)}: {excerpt(line)} is not a whole JSON object.")
        may_be_deep = len(line) > 2 * _DEEPEST and line.count(b"[") + line.count(b"{") > _DEEPEST
        if may_be_deep and _is_too_deep(value):
            raise _too_deep(batch.locate(at))
        found.append(value)
    return found


def _is_too_deep(value: JsonObject) -> bool:
    level: list[Any] = [value]
    for _ in range(_DEEPEST):
        items = chain.from_iterable(one.values() if type(one) is dict else one for one in level)
        level = [item for item in items if type(item) in (dict, list)]
    return bool(level)


def _too_deep(place: str) -> InputError:
    return InputError(f"{place}: the JSON is nested more than {_DEEPEST} levels deep.")
