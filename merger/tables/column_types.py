"""Choose the type of an output's column, from the types that the column has in the results.

A worker's types are inferred batch by batch, so one column can be int64 in one table, float64 in
the next and null in a third. The chosen type must hold every value without changing it.
"""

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

#: The errors that `convert` raises if a conversion would change a value.
CONVERSION_ERRORS = (*arrow.CONVERSION_ERRORS, UsageError)
#: The sources whose values may be written as JSON if they fit no single type.
_JSON_FALLBACK_SOURCES = (ValueSource.VALUES, ValueSource.JSON, ValueSource.UNMARKED)
#: The size that makes `pa.list_` return a list of variable length.
_VARIABLE_LENGTH = -1


@dataclass(frozen=True)
class TypePolicy:
    """What an output's format requires of the columns' types."""

    #: Values from these sources are written as they were given. For example, 1 never becomes 1.0.
    never_widened: Collection[ValueSource] = ()
    #: Whether the output holds arrays. If so, a column of equally shaped lists gets extra axes.
    is_arrays: bool = False
    #: Whether the format's readers fail on fixed-size lists that are null or empty.
    needs_complete_fixed_lists: bool = False
    #: Whether values that fit no single type may be written as JSON.
    allows_json: bool = True


@dataclass(frozen=True)
class _ColumnVariant:
    """One of the forms in which a column occurs in the results."""

    #: The first shard that has this form.
    shard: int
    field: Field
    #: The field's type, but with the null type in place of any part that holds no values.
    observed_type: DataType


@dataclass
class ColumnSurvey:
    """A summary of one column over all results."""

    #: The distinct variants. A key consists of the field, the observed type and the metadata.
    variants: dict[tuple[object, ...], _ColumnVariant] = field(default_factory=dict)
    #: The shapes of the column's lists (see `arrow.list_shape`). Any other value has the shape ().
    shapes: set[tuple[int | None, ...]] = field(default_factory=set)
    #: The total number of rows in the tables that have this column.
    row_count: int = 0
    has_null_rows: bool = False
    #: Whether a column of lists has a null at any depth.
    has_null_items: bool = False

    def add(self, shard: int, column_field: Field, array: Array | None, row_count: int) -> None:
        """Add one table's column. If `array` is None, rely on the field's type alone."""
        if row_count == 0:
            observed_type = pa.null()
        elif array is None:
            observed_type = column_field.type
            self.shapes.add(())
        else:
            observed_type = _observed_type(array)
            self._add_shape_and_nulls(array)
        metadata = sorted((column_field.metadata or {}).items())
        key = (column_field, observed_type, *metadata)
        self.variants.setdefault(key, _ColumnVariant(shard, column_field, observed_type))
        self.row_count += row_count

    def _add_shape_and_nulls(self, array: Array) -> None:
        if array.null_count:
            self.has_null_rows = True
        typed = mixed_columns.typed_values(array)
        if typed is not None and arrow.is_list(typed.type):
            self.shapes.add(arrow.list_shape(typed))
            self.has_null_items = self.has_null_items or arrow.has_nulls(typed)
        else:
            self.shapes.add(())

    def absorb(self, other: "ColumnSurvey") -> None:
        """Add the survey of another stored column that has the same name in the output."""
        self.variants = other.variants | self.variants
        self.shapes |= other.shapes
        self.row_count += other.row_count
        self.has_null_rows = self.has_null_rows or other.has_null_rows
        self.has_null_items = self.has_null_items or other.has_null_items

    @property
    def deciding_variants(self) -> list[_ColumnVariant]:
        """The variants that have values, or all variants if none has a value."""
        variants = list(self.variants.values())
        with_values = [
            variant for variant in variants if not pa.types.is_null(variant.observed_type)
        ]
        return with_values or variants

    @property
    def marks(self) -> list[ColumnMarks]:
        """The marks of each deciding variant."""
        return [result_tables.marks_of(variant.field) for variant in self.deciding_variants]

    @property
    def is_partly_unchanged(self) -> bool:
        """Whether the types differ because the worker returned only some batches unchanged.

        An unchanged batch keeps the input's Arrow type. A changed batch has a type from NumPy.
        """
        return len({marks.is_read for marks in self.marks}) > 1 and len(self.types) > 1

    @property
    def types(self) -> list[DataType]:
        """The types that the output's type must cover. There is only one if all results agree."""
        variants = self.deciding_variants
        declared = list(dict.fromkeys(variant.field.type for variant in variants))
        observed = list(dict.fromkeys(variant.observed_type for variant in variants))
        if len(declared) == 1:
            return declared
        if all(pa.types.is_null(arrow.leaf_type(data_type)) for data_type in observed):
            # No result has a value, so only the declared types say anything.
            with suppress(NoCommonTypeError):
                return [reduce(arrow_types.common_type, declared)]
        return observed


def _observed_type(column: Array) -> DataType:
    """Return a column's type, with the null type in place of any part that holds no values."""
    if column.null_count == len(column):
        return pa.null()
    if arrow.is_list(column.type):
        item_type = _observed_type(arrow.combine_chunks(column).flatten())
        if pa.types.is_null(arrow.leaf_type(item_type)):
            return pa.list_(item_type, getattr(column.type, "list_size", _VARIABLE_LENGTH))
    return column.type


def candidate_types(survey: ColumnSurvey, policy: TypePolicy) -> Iterator[DataType]:
    """Yield the types that might hold all values, best first. The caller must try each type."""
    types = survey.types
    sources = {marks.source for marks in survey.marks}
    if len(types) == 1 and not mixed_columns.is_mixed(types[0]):
        yield types[0]
        return
    are_strings = all(map(_is_text_or_bytes, types))
    are_integers = all(map(pa.types.is_integer, types))
    if policy.is_arrays and sources == {ValueSource.ARRAY} and not (are_strings or are_integers):
        return  # The worker chose these dtypes itself, so they have to agree.
    if sources.intersection(policy.never_widened) and not are_strings:
        yield mixed_columns.JSON_ONLY_TYPE
    widened = list(map(mixed_columns.widened_type, types))
    if all(data_type is not None for data_type in widened):
        yield from _wider_types(widened, sources)
    if policy.allows_json and sources.intersection(_JSON_FALLBACK_SOURCES):
        yield mixed_columns.JSON_ONLY_TYPE


def _wider_types(types: list[DataType], sources: set[str]) -> Iterator[DataType]:
    """Yield the ordinary Arrow types that might cover all of `types`, best first."""
    with suppress(NoCommonTypeError):
        yield reduce(arrow_types.common_type, types)
    if all(map(pa.types.is_integer, types)):
        yield pa.uint64()
    are_scalars = not any(map(pa.types.is_nested, types))
    if ValueSource.CELLS in sources and are_scalars:  # The cells of a CSV file were text anyway.
        yield pa.string()
    if ValueSource.UNMARKED in sources:
        # A command's files may mix numbers and text, as with the chromosomes 1, 2 and X.
        if any(map(arrow.is_text, types)) and all(map(_is_text_or_number, types)):
            yield pa.string()
        with suppress(NoCommonTypeError):
            yield reduce(arrow_types.promoted_type, types)


def _is_text_or_bytes(data_type: DataType) -> bool:
    return arrow.is_text(data_type) or arrow.is_bytes(data_type)


def _is_text_or_number(data_type: DataType) -> bool:
    return arrow.is_text(data_type) or pa.types.is_integer(data_type) or data_type == pa.float64()


def convert(column: Array, data_type: DataType) -> Array:
    """Return the same values in another type, or raise one of `CONVERSION_ERRORS`."""
    if column.type == data_type:
        return column
    if data_type == mixed_columns.JSON_ONLY_TYPE:
        return json_text.as_mixed(column)
    if column.null_count == len(column):
        return pa.nulls(len(column), data_type)
    column = arrow.combine_chunks(mixed_columns.typed_values(column))
    if arrow.is_text(data_type):
        return scalar_text.format_column(column, times_as_python=True).cast(data_type)
    return arrow_types.cast(column, data_type)


def output_field(
    name: str, survey: ColumnSurvey, data_type: DataType, policy: TypePolicy, total_rows: int
) -> Field:
    """Return the column's field in the output, with its final axes, nullability and metadata.

    `data_type` is the first of the `candidate_types` that could hold all values.
    """
    all_marks = survey.marks
    is_in_every_table = survey.row_count == total_rows
    has_axes = any(marks.has_axes for marks in all_marks)
    if (has_axes or policy.is_arrays) and is_in_every_table and not survey.has_null_items:
        data_type = _with_fixed_axes(data_type, survey.shapes)
    has_nulls = survey.has_null_rows or not is_in_every_table
    stored_types = {variant.field.type for variant in survey.variants.values()}
    merge_adds_nulls = not is_in_every_table or (has_nulls and len(stored_types) > 1)
    if policy.needs_complete_fixed_lists and (
        merge_adds_nulls or 0 in arrow.fixed_list_shape(data_type)
    ):
        data_type = _without_fixed_axes(data_type)
    is_nullable = (
        has_nulls
        or pa.types.is_null(data_type)
        or any(variant.field.nullable for variant in survey.deciding_variants)
    )
    dtype = numpy_types.widest_dtype({marks.dtype for marks in all_marks})
    return result_tables.with_marks(
        pa.field(name, data_type, is_nullable, _shared_metadata(survey)),
        source=all_marks[0].source,
        has_axes=has_axes,
        is_verbatim=all(marks.is_verbatim for marks in all_marks),
        dtype="" if dtype is None else numpy_types.describe(dtype),
    )


def _shared_metadata(survey: ColumnSurvey) -> dict[bytes, bytes]:
    """Return the metadata entries on which the deciding variants agree.

    If the column was passed through unchanged, an entry is kept even if some input files lack it.
    Otherwise every variant must have the entry, so a computed column does not inherit metadata.
    """
    all_metadata = [
        result_tables.metadata_without_marks(variant.field) for variant in survey.deciding_variants
    ]
    is_passed_through = len(survey.types) == 1 and all(marks.is_read for marks in survey.marks)
    earliest_values: dict[bytes, bytes] = {}
    for metadata in reversed(all_metadata):
        earliest_values |= metadata
    shared = {}
    for key, value in earliest_values.items():
        values = [metadata[key] for metadata in all_metadata if key in metadata]
        is_everywhere = len(values) == len(all_metadata)
        if set(values) == {value} and (is_everywhere or is_passed_through):
            shared[key] = value
    return shared


def _with_fixed_axes(data_type: DataType, shapes: set[tuple[int | None, ...]]) -> DataType:
    """Turn lists into fixed-size lists, if all have the same shape and hold simple values."""
    item_type = arrow.leaf_type(data_type)
    has_simple_items = (
        _is_text_or_bytes(item_type)
        or arrow.is_number(item_type)
        or bool(arrow.numpy_only_dtype(item_type))
    )
    if len(shapes) != 1 or not has_simple_items or not arrow.is_list(data_type):
        return data_type
    (shape,) = shapes
    if not shape or None in shape or 0 in shape:
        return data_type
    fixed_type = item_type
    for length in reversed(shape):
        fixed_type = pa.list_(fixed_type, length)
    return fixed_type


def _without_fixed_axes(data_type: DataType) -> DataType:
    if not pa.types.is_fixed_size_list(data_type):
        return data_type
    return pa.list_(data_type.value_field.with_type(_without_fixed_axes(data_type.value_type)))


def no_type_error(name: str, survey: ColumnSurvey, policy: TypePolicy) -> Error:
    """Return the error for a column that none of the candidate types could hold."""
    first, *later = survey.deciding_variants
    other = next((variant for variant in later if variant.field.type != first.field.type), None)
    if other is None:
        return UsageError(
            f"The values of the result {name} have several types, but this output needs a single "
            "type. The results are kept: merge them into .parquet, .jsonl or .tsv."
        )
    error = disagreement_error(
        name, other.shard, _describe(other.field.type), first.shard, _describe(first.field.type)
    )
    if policy.is_arrays:
        return Error(
            f"{error} Alternatively, merge the results into .parquet, where lists may differ in "
            "length."
        )
    return error


def disagreement_error(
    name: str, shard: int, description: str, other_shard: int, other_description: str
) -> Error:
    """Return the error for a column that differs between two shards, or within one shard."""
    elsewhere = "another of its batches" if shard == other_shard else f"shard {other_shard}"
    return Error(
        f"The results disagree: in shard {shard}, {name} is {description}, but in {elsewhere} it "
        f"is {other_description}. Make the worker always return the same columns and types, and "
        "run it again with --restart."
    )


def _describe(data_type: DataType) -> str:
    """Describe a type for a message. Arrays are shown with NumPy's names, as in float32[2, 3]."""
    if mixed_columns.is_mixed(data_type):
        return "of several types"
    shape = arrow.fixed_list_shape(data_type)
    item_type = data_type
    for _ in shape:
        item_type = item_type.value_type
    name = f"float{item_type.bit_width}" if pa.types.is_floating(item_type) else str(item_type)
    return f"{name}{list(shape)}" if shape else name
