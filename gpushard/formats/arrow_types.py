"""Find an Arrow type that can hold the values of two types, and cast columns to that type."""

import pyarrow as pa

from gpushard.formats import arrow
from gpushard.formats.arrow import Array, DataType, Field

#: Tests for families of types. Two types of one family have a common type that holds both.
_FAMILY_TESTS = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_date,
    pa.types.is_time,
    pa.types.is_duration,
    pa.types.is_timestamp,
)


class NoCommonTypeError(Exception):
    """An error for two types that hold different kinds of value, such as numbers and text."""


def common_type(first: DataType, second: DataType, *, mixes_kinds: bool = True) -> DataType:
    """Return a type for the values of both types, or raise NoCommonTypeError.

    With `mixes_kinds`, integers may become floats or decimals, and text may become bytes. A cast to
    the returned type can then still fail, if an integer is too large.
    """
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if pa.types.is_dictionary(first) or pa.types.is_dictionary(second):
        return _common_dictionary(first, second, mixes_kinds=mixes_kinds)
    if arrow.is_list(first) and arrow.is_list(second):
        return _common_list(first, second, mixes_kinds=mixes_kinds)
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        return _common_struct(first, second, mixes_kinds=mixes_kinds)
    if pa.types.is_map(first) and pa.types.is_map(second):
        key_type = common_type(first.key_type, second.key_type, mixes_kinds=mixes_kinds)
        item_type = common_type(first.item_type, second.item_type, mixes_kinds=mixes_kinds)
        return pa.map_(key_type, item_type)
    return _common_scalar(first, second, mixes_kinds=mixes_kinds)


def _common_field(first: Field, second: Field, *, mixes_kinds: bool) -> Field:
    """Return the first field, widened in type and nullability to hold the second's values too."""
    data_type = common_type(first.type, second.type, mixes_kinds=mixes_kinds)
    return first.with_type(data_type).with_nullable(first.nullable or second.nullable)


def _common_list(first: DataType, second: DataType, *, mixes_kinds: bool) -> DataType:
    """Return a list type, which has a fixed size only if both types have the same fixed size."""
    item = _common_field(first.value_field, second.value_field, mixes_kinds=mixes_kinds)
    if pa.types.is_large_list(first) or pa.types.is_large_list(second):
        return pa.large_list(item)
    are_fixed = pa.types.is_fixed_size_list(first) and pa.types.is_fixed_size_list(second)
    if are_fixed and first.list_size == second.list_size:
        return pa.list_(item, first.list_size)
    return pa.list_(item)


def _common_struct(first: DataType, second: DataType, *, mixes_kinds: bool) -> DataType:
    """Return a struct type. Both structs must have the same field names, in any order."""
    if sorted(first.names) != sorted(second.names):
        raise NoCommonTypeError
    fields = [
        _common_field(field, second.field(field.name), mixes_kinds=mixes_kinds) for field in first
    ]
    return pa.struct(fields)


def _common_dictionary(first: DataType, second: DataType, *, mixes_kinds: bool) -> DataType:
    """Return a type for the decoded values. It is a dictionary type only if both types are."""
    value_type = common_type(_decoded_type(first), _decoded_type(second), mixes_kinds=mixes_kinds)
    if pa.types.is_dictionary(first) and pa.types.is_dictionary(second):
        return pa.dictionary(pa.int32(), value_type, ordered=first.ordered and second.ordered)
    return value_type


def _decoded_type(data_type: DataType) -> DataType:
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def _common_scalar(first: DataType, second: DataType, *, mixes_kinds: bool) -> DataType:
    both = (first, second)
    if all(map(arrow.is_text, both)):
        return pa.large_string()
    if all(map(arrow.is_bytes, both)):
        return pa.large_binary()
    if mixes_kinds and all(map(_is_text_or_bytes, both)):
        return pa.binary()
    if all(map(pa.types.is_timestamp, both)) and first.tz and second.tz and first.tz != second.tz:
        return promoted_type(pa.timestamp(first.unit, "UTC"), pa.timestamp(second.unit, "UTC"))
    if any(is_in_family(first) and is_in_family(second) for is_in_family in _FAMILY_TESTS):
        return promoted_type(first, second)
    if mixes_kinds and any(map(pa.types.is_integer, both)):
        if any(map(pa.types.is_floating, both)):
            return pa.float64()
        if any(map(pa.types.is_decimal, both)):
            return promoted_type(first, second)
    raise NoCommonTypeError


def _is_text_or_bytes(data_type: DataType) -> bool:
    return arrow.is_text(data_type) or arrow.is_bytes(data_type)


def promoted_type(first: DataType, second: DataType) -> DataType:
    """Return the type to which pyarrow promotes both types, or raise NoCommonTypeError.

    Unlike `common_type`, this function gives two structs the union of their fields.
    """
    schemas = [pa.schema([("", data_type)]) for data_type in (first, second)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except arrow.CONVERSION_ERRORS:
        raise NoCommonTypeError from None


def cast(column: Array, data_type: DataType) -> Array:
    """Cast a column to a common type.

    Raise one of `arrow.CONVERSION_ERRORS` if a value would change.
    """
    if column.type == data_type:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), data_type)
    try:
        result = column.cast(data_type)
    except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
        # pyarrow lacks some casts of nested types, such as from an empty list of another type.
        return pa.array(column.to_pylist(), data_type)
    try:
        result.validate()
    except pa.ArrowInvalid:
        # pyarrow can return an invalid array, as when it reorders a struct with lists of nulls.
        return pa.array(column.to_pylist(), data_type)
    return result
