"""Take what a Python worker returns as one result for each record: lines, or rows of cells."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import reduce
from typing import Any

from gpushard.base import AttemptError
from gpushard.formats import cells
from gpushard.formats.cells import Types
from gpushard.interfaces.engine import TextResults, nan_error
from gpushard.interfaces.source import Batch, Source

_TYPES = {"bool": "bool", "bool_": "bool", "int": "int", "float": "float", "float64": "float"}
_TYPES |= {"float32": "float32", "float16": "float32"}
_TYPES |= {f"{sign}int{bits}": "int" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def is_null(value: Any) -> bool:
    """It goes by the type's name, so that neither NumPy nor pandas need be imported."""
    return type(value).__name__ in ("NoneType", "MaskedConstant", "NAType")


@dataclass(frozen=True)
class RowTaker:
    source: Source
    one_each: bool  # whether each result must be a single record of the output
    allow_nan: bool

    def take(self, results: Sequence[Any], batch: Batch) -> TextResults:
        if all(result is None or isinstance(result, str | bytes) for result in results):
            lines = [
                cells.NO_ROW if result is None else self._line(_text(result), batch, at)
                for at, result in enumerate(results)
            ]
            return TextResults(
                _encoded(lines), len(lines), cells.LINES if None in results else None
            )
        lines, types, last = [], Types(), None
        for at, result in enumerate(results):
            if is_null(result):
                lines.append(cells.NO_ROW)
                continue
            words, kinds = self._row(result, batch, at)
            lines.append("\t".join(words))
            if kinds != last:
                types, last = types.joined(Types(kinds)), kinds
        return TextResults(_encoded(lines), len(lines), types)

    def _line(self, text: str, batch: Batch, at: int) -> str:
        line = text.removesuffix("\n")
        if self.one_each and "\n" in line:  # which is right within quotes, or in FASTA
            data = _encoded([line])
            framing = self.source.output_framing(0, data)
            if not framing.multiline or len(framing.split(data)) != 1:
                raise AttemptError(
                    f"the result for {_place(batch, at)} is several lines. If it is one value, "
                    "return it in a tuple, to have it quoted. If it is meant to be several "
                    "results, say --expect nonempty or any"
                )
        return line

    def _row(self, result: Any, batch: Batch, at: int) -> tuple[list[str], list[str]]:
        """A row's items as text, and their types."""
        if isinstance(result, str | bytes):
            result = self._line(_text(result), batch, at).split("\t")
        result = _from_tensor(result)
        items = list(getattr(result, "flat", result)) if _is_sequence(result) else [result]
        if items and isinstance(items[-1], str):
            items[-1] = items[-1].removesuffix("\n")
        own = batch.data[at] if isinstance(batch.data, list) and at < batch.count else None
        words, kinds = [], []
        for item in items:
            if type(item) is str and "\t" in item and item == own and "\n" not in item:
                # The record itself, passed on before or after new cells, keeps its own cells.
                words.append(item)
                kinds += ["str"] * (item.count("\t") + 1)
                continue
            values = list(self._values(item, batch, at))
            words.append(
                cells.INNER.join(word for word, _ in values) if values else cells.NO_VALUES
            )
            kind = reduce(cells.wider, (kind for _, kind in values), "null")
            kinds.append(cells.LIST + kind if _is_sequence(_from_tensor(item)) else kind)
        return words or [cells.NO_VALUES], kinds

    def _values(self, value: Any, batch: Batch, at: int) -> Iterator[tuple[str, str]]:
        """Each single value at any depth, as text with its type."""
        value = _from_tensor(value)
        name = type(value).__name__
        if isinstance(value, str | bytes):
            yield cells.escaped(_text(value)), "str"
        elif is_null(value):
            yield cells.NULL, "null"
        elif isinstance(value, Mapping | Set):
            raise AttemptError(
                f"the result for {_place(batch, at)} holds {name}. Return a dict for every record "
                "or for none, and a list in place of a set"
            )
        elif isinstance(value, Iterable):
            for item in getattr(value, "flat", value):
                yield from self._values(item, batch, at)
        elif value != value and not self.allow_nan:
            raise nan_error(batch, at)
        else:
            yield (
                str(value) if name in _TYPES else cells.escaped(str(value)),
                _TYPES.get(name, "str"),
            )


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)


def _from_tensor(value: Any) -> Any:
    """A framework's tensor as NumPy's, and an array without axes as its one value."""
    if not hasattr(value, "__array__") or is_null(value):
        return value
    array = value if type(value).__module__.startswith("numpy") else value.__array__()
    return array[()] if type(array).__name__ in ("ndarray", "MaskedArray") else array


def _text(value: str | bytes) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _encoded(lines: list[str]) -> bytes:
    return "\n".join([*lines, ""]).encode(errors="surrogateescape")


def _place(batch: Batch, at: int) -> str:
    return batch.locate(min(at, batch.count - 1))
