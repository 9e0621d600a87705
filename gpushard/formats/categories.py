"""Columns of categories whose codes are too narrow for the categories of all their batches.

pandas numbers up to 127 categories with int8. Two such tables can together have more.
"""

from collections.abc import Iterable

import pyarrow as pa

from gpushard.formats.arrow import Array, DataType, Schema, Table


def widened(data_type: DataType) -> DataType:
    """Return the type with codes of at least 32 bits, at any depth."""
    if pa.types.is_dictionary(data_type) and data_type.index_type.bit_width < 32:
        return pa.dictionary(pa.int32(), data_type.value_type, data_type.ordered)
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(widened(field.type)) for field in data_type])
    if type(data_type) not in (pa.ListType, pa.LargeListType, pa.FixedSizeListType):
        return data_type
    item = data_type.value_field.with_type(widened(data_type.value_type))
    if pa.types.is_large_list(data_type):
        return pa.large_list(item)
    return pa.list_(item, getattr(data_type, "list_size", -1))


def narrow_columns(schema: Schema) -> list[str]:
    """Return the names of the columns that have narrow codes."""
    return [field.name for field in schema if widened(field.type) != field.type]


def overflowing_columns(names: Iterable[str], tables: Iterable[Table]) -> set[str]:
    """Return those of the named columns whose codes cannot number all of the tables' categories."""
    # For each column, arrays that hold all of its categories so far.
    seen: dict[str, list[Array]] = {name: [] for name in names}
    if not seen:
        return set()
    overflowing: set[str] = set()
    for table in tables:
        for name in seen.keys() - overflowing:
            # Taking no row keeps the categories, and frees the rest.
            chunks = [chunk.take(pa.array([], pa.int32())) for chunk in table[name].chunks]
            try:
                both = pa.chunked_array([*seen[name], *chunks], table[name].type)
                seen[name] = both.unify_dictionaries().chunks[:1]
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                overflowing.add(name)
    return overflowing
