"""The objects of a JSON Lines input as columns.

The keys found in the first rows of some shards are the listed columns, which can be selected by
number. Any other key can be selected by name, or by an open range such as `1-`.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from gpushard.base import InputError
from gpushard.base.console import excerpt
from gpushard.base.json_types import JsonObject
from gpushard.formats import arrow, arrow_types, mixed_columns, python_values, result_tables
from gpushard.formats.arrow import DataType, NumpyArray, Table
from gpushard.formats.arrow_types import NoCommonTypeError
from gpushard.formats.result_tables import ValueSource
from gpushard.interfaces.batch import Batch, RawBatch
from gpushard.interfaces.columns import Features, Groups, NamedArrays, OpenSelection
from gpushard.splitter.text.json_digits import WrittenValues
from gpushard.splitter.text.reader import TextReader
from gpushard.splitter.typed_columns import TypedColumns

#: The deepest nesting that is accepted. It stays well within Python's recursion limit.
_MAX_DEPTH = 200
_NUMBER_OR_NULL_TYPES = {bool, int, float, type(None)}


class JsonColumns(TypedColumns):
    """The keys of JSON objects as columns. The items of an array are `column_1` and so on."""

    def __init__(self, source: TextReader, *, allow_nan: bool) -> None:
        super().__init__(source, allow_nan=allow_nan)
        self._source = source
        # A batch that holds a bad record has None as its data.
        batches = source.parsed(source.probe_rows(), _parse_objects)
        self._probed_rows = [row for batch in batches for row in batch.data or ()]
        # The columns that go only to a model. They are not kept, so exact digits do not matter.
        self._model_only_names: set[str] = set()
        self._number_type_cache: dict[str, DataType | None] = {}
        self.descriptions = {name: name for row in self._probed_rows for name in row}

    def has_unlisted(self, name: str) -> bool:
        """Search the whole input for the key. Only blocks that contain the name are parsed."""
        spellings = {json.dumps(name).encode(), mixed_columns.dumps(name).encode()}
        for index in range(len(self._source.plan.shards)):
            for block in self._source.blocks(index):
                if any(spelling in block for spelling in spellings) and _has_key(block, name):
                    return True
        return False

    def array_batches(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[NamedArrays]]:
        def to_arrays(batch: RawBatch) -> Batch[NamedArrays]:
            rows = _parse_objects(batch)
            data = {
                name: self._worker_array(name, self._values(name, rows))
                for name in self._with_unlisted_keys(given, rows)
            }
            return batch.with_data(data, kept=self._table(kept, rows, batch) if kept else None)

        return self._source.converted(self._lines(index, size), to_arrays)

    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[np.dtype], kept: Sequence[str]
    ) -> Iterator[Batch[Features]]:
        self._model_only_names = {name for group in groups for name in group} - set(kept)
        return super().batches(index, size, groups, dtypes, kept)

    def tables(self, index: int, names: Sequence[str], size: int) -> Iterator[Batch[Table]]:
        def to_table(batch: RawBatch) -> Table:
            return self._table(names, _parse_objects(batch), batch)

        return self._source.parsed(self._lines(index, size), to_table)

    def _lines(self, index: int, size: int) -> Iterator[RawBatch]:
        return self._source.table_rows(index, size, whole_groups=True)

    def _with_unlisted_keys(self, names: Sequence[str], rows: Sequence[JsonObject]) -> list[str]:
        """Return the selected names. An open selection also gets the unlisted keys in `rows`."""
        if not isinstance(names, OpenSelection):
            return list(names)
        keys = dict.fromkeys(chain.from_iterable(rows))
        unlisted = [key for key in keys if key not in self.descriptions]
        return list(dict.fromkeys([*names, *unlisted]))

    def _values(self, name: str, rows: Sequence[JsonObject]) -> list[object]:
        """Return a key's value in each row, or None where it is absent. Apply NAME:text."""
        values: list[object] = [row.get(name) for row in rows]
        if name not in self.as_text:
            return values
        return [
            value if value is None or isinstance(value, str) else json.dumps(value)
            for value in values
        ]

    def _table(self, names: Sequence[str], rows: Sequence[JsonObject], batch: RawBatch) -> Table:
        """Return the named columns as a table. `rows` are the parsed lines of `batch`."""
        written = WrittenValues(batch.data)
        columns = []
        for name in self._with_unlisted_keys(names, rows):
            array = python_values.column_from_values(self._values(name, rows))
            if name not in self.as_text and name not in self._model_only_names:
                array = written.with_all_digits(name, array)
            try:
                columns.append(result_tables.build_column(name, array, ValueSource.JSON))
            except UnicodeEncodeError:
                position = next((position for position, row in enumerate(rows) if name in row), 0)
                raise InputError(
                    f"{batch.locate(position)}: the key {name!a} is not valid Unicode, so it "
                    "cannot name a column."
                ) from None
        return arrow.build_table(columns, batch.count)

    def _worker_array(self, name: str, values: list[object]) -> NumpyArray:
        """Return numbers as a numeric array, and any other values as an array of objects."""
        probed_type = self._probed_number_type(name)
        if probed_type is not None and _are_numbers_or_null(values):
            column = mixed_columns.typed_values(python_values.column_from_values(values))
            if column is not None:
                # Widen to the probed type. Otherwise a batch that happens to hold only whole
                # numbers would get another dtype than the other batches.
                with suppress(NoCommonTypeError, *arrow.CONVERSION_ERRORS):
                    common_type = arrow_types.common_type(probed_type, column.type)
                    column = arrow_types.cast(column, common_type)
                return arrow.to_numpy(column)
        return np.fromiter(values, object, len(values))

    def _probed_number_type(self, name: str) -> DataType | None:
        """Return a column's type in the probed rows, or None if the column is not numeric."""
        if name not in self._number_type_cache:
            values = self._values(name, self._probed_rows)
            data_type = None
            if _are_numbers_or_null(values):
                data_type = mixed_columns.widened_type(
                    python_values.column_from_values(values).type
                )
            self._number_type_cache[name] = data_type
        return self._number_type_cache[name]


def _are_numbers_or_null(values: Sequence[object]) -> bool:
    return set(map(type, values)) <= _NUMBER_OR_NULL_TYPES


def _has_key(block: bytes, name: str) -> bool:
    for line in block.splitlines():
        with suppress(ValueError, RecursionError):
            value = json.loads(line)
            if isinstance(value, dict) and name in value:
                return True
    return False


def _parse_objects(batch: RawBatch) -> list[JsonObject]:
    """Parse each line as an object. Raise InputError if a line is not a JSON object or array."""
    rows = []
    for position, line in enumerate(batch.data):
        try:
            value = json.loads(line) if line.strip() else {}
        except ValueError:
            value = None
        except RecursionError:
            raise _too_deep_error(batch.locate(position)) from None
        if isinstance(value, list):
            value = {f"column_{number}": item for number, item in enumerate(value, 1)}
        if not isinstance(value, dict):
            raise InputError(
                f"{batch.locate(position)}: {excerpt(line)} is not a whole JSON object."
            )
        # These cheap tests rule out nearly every line, so that few values need to be walked.
        may_be_too_deep = (
            len(line) > 2 * _MAX_DEPTH and line.count(b"[") + line.count(b"{") > _MAX_DEPTH
        )
        if may_be_too_deep and _is_too_deep(value):
            raise _too_deep_error(batch.locate(position))
        rows.append(value)
    return rows


def _is_too_deep(row: JsonObject) -> bool:
    containers: list[JsonObject | list[object]] = [row]
    for _ in range(_MAX_DEPTH):
        children = chain.from_iterable(
            container.values() if isinstance(container, dict) else container
            for container in containers
        )
        containers = [child for child in children if isinstance(child, dict | list)]
    return bool(containers)


def _too_deep_error(place: str) -> InputError:
    return InputError(f"{place}: the JSON is nested more than {_MAX_DEPTH} levels deep.")
