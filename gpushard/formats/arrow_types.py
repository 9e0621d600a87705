"""Find the Arrow type that holds the values of two others, and cast columns to it."""

import pyarrow as pa

from gpushard.formats import arrow
from gpushard.formats.arrow import Array, DataType, Field

#: Types within one of these families have a common type that holds the values of both.
_FAMILIES = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_date,
    pa.types.is_time,
    pa.types.is_duration,
    pa.types.is_timestamp,
)


class NoCommonTypeError(Exception):
    """Two types hold different kinds of value, such as numbers and text."""


def common_type(one: DataType, other: DataType, *, mixes_kinds: bool = True) -> DataType:
    """Return a type for the values of both types.

    With `mixes_kinds`, integers may become floats or decimals, and text may become bytes. A cast to
    the result can then still fail, for an integer that is too large.
    """
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if pa.types.is_dictionary(one) or pa.types.is_dictionary(other):
        return _common_dictionary(one, other, mixes_kinds=mixes_kinds)
    if arrow.is_list(one) and arrow.is_list(other):
        item = common_field(one.value_field, other.value_field, mixes_kinds=mixes_kinds)
        if pa.types.is_large_list(one) or pa.types.is_large_list(other):
            return pa.large_list(item)
        sizes = {getattr(kind, "list_size", -1) for kind in (one, other)}
        return pa.list_(item, sizes.pop() if len(sizes) == 1 else -1)
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        if sorted(one.names) != sorted(other.names):
            raise NoCommonTypeError
        fields = [common_field(own, other.field(own.name), mixes_kinds=mixes_kinds) for own in one]
        return pa.struct(fields)
    if pa.types.is_map(one) and pa.types.is_map(other):
        keys = common_type(one.key_type, other.key_type, mixes_kinds=mixes_kinds)
        return pa.map_(keys, common_type(one.item_type, other.item_type, mixes_kinds=mixes_kinds))
    return _common_scalar(one, other, mixes_kinds=mixes_kinds)


def common_field(one: Field, other: Field, *, mixes_kinds: bool) -> Field:
    kind = common_type(one.type, other.type, mixes_kinds=mixes_kinds)
    return one.with_type(kind).with_nullable(one.nullable or other.nullable)


def _common_dictionary(one: DataType, other: DataType, *, mixes_kinds: bool) -> DataType:
    values = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in (one, other)]
    kind = common_type(values[0], values[1], mixes_kinds=mixes_kinds)
    if pa.types.is_dictionary(one) and pa.types.is_dictionary(other):
        return pa.dictionary(pa.int32(), kind, ordered=one.ordered and other.ordered)
    return kind


def _common_scalar(one: DataType, other: DataType, *, mixes_kinds: bool) -> DataType:
    both = (one, other)
    if all(map(arrow.is_text, both)):
        return pa.large_string()
    if all(map(arrow.is_bytes, both)):
        return pa.large_binary()
    if mixes_kinds and all(arrow.is_text(kind) or arrow.is_bytes(kind) for kind in both):
        return pa.binary()
    if all(map(pa.types.is_timestamp, both)) and one.tz and other.tz and one.tz != other.tz:
        return promoted(pa.timestamp(one.unit, "UTC"), pa.timestamp(other.unit, "UTC"))
    if any(all(map(is_in_family, both)) for is_in_family in _FAMILIES):
        return promoted(one, other)
    if mixes_kinds and any(map(pa.types.is_integer, both)):
        if any(map(pa.types.is_floating, both)):
            return pa.float64()
        if any(map(pa.types.is_decimal, both)):
            return promoted(one, other)
    raise NoCommonTypeError


def promoted(one: DataType, other: DataType) -> DataType:
    """Return the type that pyarrow promotes both to. It gives structs each other's fields."""
    schemas = [pa.schema([("", kind)]) for kind in (one, other)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except arrow.ERRORS:
        raise NoCommonTypeError from None


def cast(column: Array, kind: DataType) -> Array:
    """Cast a column to a common type. A value that would change raises one of `arrow.ERRORS`."""
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    try:
        result = column.cast(kind)
    except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
        # pyarrow lacks some casts of nested types, such as from an empty list of another type.
        return pa.array(column.to_pylist(), kind)
    try:
        result.validate()
    except pa.ArrowInvalid:  # as after it has reordered a struct that holds lists of nulls
        return pa.array(column.to_pylist(), kind)
    return result
