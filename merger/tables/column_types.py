"""Choose the one type of an output's column, from the types that it has in all results."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce

import pyarrow as pa

from gpushard.base import Error, UsageError
from gpushard.formats import arrow, arrow_types, mixed_columns, numpy_types, result_tables
from gpushard.formats.arrow import Array, DataType, Field
from gpushard.formats.arrow_types import NoCommonTypeError
from gpushard.formats.result_tables import ColumnMarks, ValueSource
from gpushard.merger.tables import json_text, scalar_text

#: What `converted` raises for a column whose values would change.
CONVERSION_ERRORS = (*arrow.ERRORS, UsageError)


@dataclass(frozen=True)
class TypePolicy:
    """What an output's format asks of the columns' types."""

    as_given: Collection[ValueSource] = ()  # values from these are never widened, as 1 to 1.0
    is_arrays: bool = False  # whether all lists of one shape become axes
    needs_whole_axes: bool = False  # whether readers fail on null or empty lists of a fixed size
    has_json: bool = True  # whether values that fit no one type may be written as JSON


@dataclass(frozen=True)
class _Sighting:
    shard: int
    field: Field
    telling: DataType  # its type, with null wherever it has no values to show for it


@dataclass
class ColumnSurvey:
    """What all results hold under one name."""

    sightings: dict[tuple[object, ...], _Sighting] = field(default_factory=dict)
    shapes: set[tuple[int | None, ...]] = field(default_factory=set)
    rows: int = 0
    has_null_rows: bool = False
    has_null_items: bool = False

    def note(self, shard: int, column: Field, array: Array | None, rows: int) -> None:
        """Take in one table's column. Without the `array`, its type is taken at its word."""
        telling = column.type if rows else pa.null()
        if array is not None and rows:
            telling = _telling_type(array)
            self.has_null_rows = self.has_null_rows or bool(array.null_count)
        typed = None if array is None else mixed_columns.typed(array)
        if rows and typed is not None and arrow.is_list(typed.type):
            self.shapes.add(arrow.list_shape(typed))
            self.has_null_items = self.has_null_items or arrow.has_nulls(typed)
        elif rows:
            self.shapes.add(())
        key = column, telling, *sorted((column.metadata or {}).items())
        self.sightings.setdefault(key, _Sighting(shard, column, telling))
        self.rows += rows

    def absorb(self, other: "ColumnSurvey") -> None:
        self.sightings = other.sightings | self.sightings
        self.shapes |= other.shapes
        self.rows += other.rows
        self.has_null_rows = self.has_null_rows or other.has_null_rows
        self.has_null_items = self.has_null_items or other.has_null_items

    @property
    def voters(self) -> list[_Sighting]:
        """Those that have values, unless none has."""
        found = list(self.sightings.values())
        return [one for one in found if not pa.types.is_null(one.telling)] or found

    @property
    def marks(self) -> list[ColumnMarks]:
        return [result_tables.marks_of(one.field) for one in self.voters]

    @property
    def is_partly_unchanged(self) -> bool:
        """Whether only some batches came back as they were read, and so have another type."""
        return len({marks.is_read for marks in self.marks}) > 1 and len(self.types) > 1

    @property
    def types(self) -> list[DataType]:
        """The types that the column's own must hold. There is one if all results agree."""
        declared = list(dict.fromkeys(one.field.type for one in self.voters))
        telling = list(dict.fromkeys(one.telling for one in self.voters))
        if len(declared) == 1:
            return declared
        if all(pa.types.is_null(arrow.leaf_type(kind)) for kind in telling):
            with suppress(NoCommonTypeError):
                return [reduce(arrow_types.common_type, declared)]
        return telling


def _telling_type(column: Array) -> DataType:
    if column.null_count == len(column):
        return pa.null()
    if arrow.is_list(column.type):
        item = _telling_type(arrow.combined(column).flatten())
        if pa.types.is_null(arrow.leaf_type(item)):
            return pa.list_(item, getattr(column.type, "list_size", -1))
    return column.type


def candidates(survey: ColumnSurvey, policy: TypePolicy) -> Iterator[DataType]:
    """Yield the types that may hold all values, the best first. Each must still be tried."""
    types, sources = survey.types, {marks.source for marks in survey.marks}
    if len(types) == 1 and not mixed_columns.is_mixed(types[0]):
        yield types[0]
        return
    are_words = all(arrow.is_text(kind) or arrow.is_bytes(kind) for kind in types)
    are_integers = all(map(pa.types.is_integer, types))
    if policy.is_arrays and sources == {ValueSource.ARRAY} and not (are_words or are_integers):
        return
    if sources.intersection(policy.as_given) and not are_words:
        yield mixed_columns.AS_GIVEN
    widened = list(map(mixed_columns.widened_type, types))
    if all(kind is not None for kind in widened):
        yield from _widenings(widened, sources)
    if policy.has_json and sources.intersection(
        (ValueSource.VALUES, ValueSource.JSON, ValueSource.UNMARKED)
    ):
        yield mixed_columns.AS_GIVEN


def _widenings(types: list[DataType], sources: set[str]) -> Iterator[DataType]:
    with suppress(NoCommonTypeError):
        yield reduce(arrow_types.common_type, types)
    if all(map(pa.types.is_integer, types)):
        yield pa.uint64()
    # Cells were text to begin with, and a command's files may have chromosomes 1, 2 and X.
    are_scalars = not any(map(pa.types.is_nested, types))
    if ValueSource.CELLS in sources and are_scalars:
        yield pa.string()
    if ValueSource.UNMARKED in sources:
        if any(map(arrow.is_text, types)) and all(map(_is_text_or_number, types)):
            yield pa.string()
        with suppress(NoCommonTypeError):
            yield reduce(arrow_types.promoted, types)


def _is_text_or_number(kind: DataType) -> bool:
    return arrow.is_text(kind) or pa.types.is_integer(kind) or kind == pa.float64()


def converted(column: Array, kind: DataType) -> Array:
    """Return the same values in that type, or raise one of `CONVERSION_ERRORS`."""
    if column.type == kind:
        return column
    if kind == mixed_columns.AS_GIVEN:
        return json_text.as_mixed(column)
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    column = arrow.combined(mixed_columns.typed(column))
    if arrow.is_text(kind):
        return scalar_text.of_column(column, times_as_python=True).cast(kind)
    return arrow_types.cast(column, kind)


def final_field(
    name: str, survey: ColumnSurvey, kind: DataType, policy: TypePolicy, rows: int
) -> Field:
    """Return the output's field. `kind` is the first of the `candidates` that held all values."""
    marks, is_everywhere = survey.marks, survey.rows == rows
    has_axes = any(one.has_axes for one in marks)
    if (has_axes or policy.is_arrays) and is_everywhere and not survey.has_null_items:
        kind = _with_fixed_axes(kind, survey.shapes)
    has_gaps = survey.has_null_rows or not is_everywhere
    types = {one.field.type for one in survey.sightings.values()}
    gains_nulls = not is_everywhere or (has_gaps and len(types) > 1)
    if policy.needs_whole_axes and (gains_nulls or 0 in arrow.fixed_axes(kind)):
        kind = _without_fixed_axes(kind)
    metadata = _shared_metadata(survey)
    is_nullable = has_gaps or any(one.field.nullable for one in survey.voters)
    dtype = numpy_types.widest({one.dtype for one in marks})
    return result_tables.marked(
        pa.field(name, kind, is_nullable or pa.types.is_null(kind), metadata),
        source=marks[0].source,
        has_axes=has_axes,
        is_verbatim=all(one.is_verbatim for one in marks),
        dtype="" if dtype is None else numpy_types.describe(dtype),
    )


def _shared_metadata(survey: ColumnSurvey) -> dict[bytes, bytes]:
    """An input's part may lack a description that others have. A computed column has none."""
    described = [result_tables.own_metadata(one.field) for one in survey.voters]
    may_lack = len(survey.types) == 1 and all(marks.is_read for marks in survey.marks)
    first = {key: value for one in reversed(described) for key, value in one.items()}
    return {
        key: value
        for key, value in first.items()
        if all(one.get(key, value if may_lack else None) == value for one in described)
    }


def _with_fixed_axes(kind: DataType, shapes: set[tuple[int | None, ...]]) -> DataType:
    leaf = arrow.leaf_type(kind)
    is_words = arrow.is_text(leaf) or arrow.is_bytes(leaf)
    is_plain = is_words or arrow.is_number(leaf) or arrow.numpy_only_dtype(leaf)
    if len(shapes) != 1 or not is_plain or not arrow.is_list(kind):
        return kind
    (shape,) = shapes
    if not shape or not all(shape):
        return kind
    for length in reversed(shape):
        leaf = pa.list_(leaf, length)
    return leaf


def _without_fixed_axes(kind: DataType) -> DataType:
    if not pa.types.is_fixed_size_list(kind):
        return kind
    return pa.list_(kind.value_field.with_type(_without_fixed_axes(kind.value_type)))


def no_type(name: str, survey: ColumnSurvey, policy: TypePolicy) -> Error:
    """Return the error for a column that none of its candidates could hold."""
    first, *others = survey.voters
    other = next((one for one in others if one.field.type != first.field.type), None)
    if other is None:
        return UsageError(
            f"The values of the result {name} have no one type, which this output needs. The "
            "results are kept: merge them into .parquet, .jsonl or .tsv."
        )
    error = disagreement(
        name, other.shard, _shown(other.field.type), first.shard, _shown(first.field.type)
    )
    if policy.is_arrays:
        return Error(f"{error} Or merge them into .parquet, where lists may differ in length.")
    return error


def disagreement(name: str, shard: int, kind: str, other_shard: int, other_kind: str) -> Error:
    elsewhere = "another of its batches" if shard == other_shard else f"shard {other_shard}"
    return Error(
        f"The results disagree: in shard {shard}, {name} is {kind}, but in {elsewhere} it is "
        f"{other_kind}. Make the worker give the same columns and types, and run it with --restart."
    )


def _shown(kind: DataType) -> str:
    """Spell arrays' types as NumPy does, as in float32[2, 3]."""
    if mixed_columns.is_mixed(kind):
        return "of several types"
    shape = arrow.fixed_axes(kind)
    for _ in shape:
        kind = kind.value_type
    name = f"float{kind.bit_width}" if pa.types.is_floating(kind) else str(kind)
    return name + (str(list(shape)) if shape else "")
