"""The objects of JSON Lines as columns. The keys of a sample of them are the columns' names."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from gpushard.base import InputError
from gpushard.base.console import excerpt
from gpushard.formats import arrow
from gpushard.interfaces.source import Batch
from gpushard.splitter.text.source import TextSource
from gpushard.splitter.typed_columns import TypedColumns


class JsonColumns(TypedColumns):
    def __init__(self, source: TextSource, allow_nan: bool) -> None:
        super().__init__(source, allow_nan)
        self._source = source
        self._sample = [
            one for batch in self._parsed(source.samples(), _objects) for one in batch.data or ()
        ]
        self._types: dict[str, Any] = {}
        self.shown = {name: name for one in self._sample for name in one}

    def tables(self, index: int, names: Sequence[str], size: int) -> Iterator[Batch]:
        def table(batch: Batch) -> Any:
            objects = _objects(batch)
            return pa.table({n: self._column(n, [o.get(n) for o in objects], batch) for n in names})

        return self._parsed(self._source.table_rows(index, size, whole_groups=True), table)

    def _column(self, name: str, values: list[Any], batch: Batch) -> Any:
        if name in self.as_text:
            plain = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
            return pa.array(plain, pa.string())
        try:
            column = arrow.from_python(values)
        except arrow.ERRORS as error:
            raise InputError(
                f"{batch.locate(0)}: in the lines from here, the values of {name} are not of one "
                f"type ({error}). To take them as text, select the column as {name}:text."
            ) from None
        # The sample's type counts too, or a batch of whole numbers would differ from the others.
        with suppress(*arrow.ERRORS):
            if name not in self._types:
                self._types[name] = arrow.from_python([one.get(name) for one in self._sample]).type
            return column.cast(arrow.common_type(self._types[name], column.type))
        return column


def _objects(batch: Batch) -> list[dict[str, Any]]:
    found = []
    for at, line in enumerate(batch.data):
        try:
            value = json.loads(line) if line.strip() else {}
        except ValueError:
            value = None
        if isinstance(value, list):
            value = {f"column_{number}": item for number, item in enumerate(value, 1)}
        if not isinstance(value, dict):
            raise InputError(f"{batch.locate(at)}: {excerpt(line)} is not a whole JSON object.")
        found.append(value)
    return found
