"""Join results that are columns, whether they are kept as arrays, Arrow tables or Parquet files."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpushard.base import Error, UsageError
from gpushard.formats.kinds import Format
from gpushard.job import ResultKind
from gpushard.merger import row_numbers
from gpushard.merger.results import Merge, Result


def prepare(
    merge: Merge, results: Sequence[Result], format: Format
) -> Iterator[bytes] | Callable[[], None]:
    """Arrays that agree are joined as they are. All else goes through Arrow."""
    are_arrays = all(
        r.receipt.kind == ResultKind.ARRAYS or (r.format and r.format.arrays) for r in results
    )
    if are_arrays:
        from gpushard.merger import arrays

        results = [result for result in results if result.has_values] or results
        columns = arrays.survey(results)
        if columns is not None and format.arrays:
            return arrays.prepare(merge, results, columns, format)
        is_delimited = format.is_text and not format.json_rows
        if columns is not None and is_delimited and not row_numbers.are_needed(merge):
            return arrays.as_text(results, columns, format.delimiter.encode())
    from gpushard.formats import arrow
    from gpushard.merger import typed

    try:
        schema = _common_schema(results)
    except arrow.ERRORS as error:
        raise UsageError(
            f"The results cannot be made into a table ({error}). Merge them into .h5."
        ) from None
    return typed.prepare(
        merge, schema, (t for result in results for t in _conformed(result, schema)), format
    )


def _common_schema(results: Sequence[Result]) -> Any:
    """Only where types were inferred from Python's values may a result lack a column."""
    import pyarrow as pa

    from gpushard.formats import arrow, pandas_index

    # Each name, its field so far, and the shard that it came from.
    fields: dict[str, tuple[Any, int]] = {}
    metadata: dict[bytes, bytes] = {}
    indexed: list[Any] = []
    names: tuple[set[str], int] | None = None
    for result in [result for result in results if result.has_values] or results:
        shard = result.receipt.shard
        for schema in _schemas(result):
            if result.format:
                names = names or (set(schema.names), shard)
                if odd := names[0] ^ set(schema.names):
                    name = odd.pop()
                    here, there = (
                        ("absent", "present") if name in names[0] else ("present", "absent")
                    )
                    raise _disagreement(shard, name, here, names[1], there)
            indexed += [pa.schema([], schema.metadata)] if result.format else []
            metadata = (schema.metadata or {}) | metadata
            for field in schema:
                known, origin = fields.setdefault(field.name, (field, shard))
                try:
                    kind = arrow.common_type(known.type, field.type)
                except arrow.ERRORS:
                    raise _disagreement(shard, field.name, field.type, origin, known.type) from None
                nullable = known.nullable or field.nullable or not result.format
                fields[field.name] = known.with_type(kind).with_nullable(nullable), origin
    schema = pa.schema([field for field, _ in fields.values()], metadata)
    return pandas_index.of_parts(schema, indexed)


def _disagreement(shard: int, name: str, kind: object, other: int, other_kind: object) -> Error:
    return Error(
        f"The results disagree: in shard {shard}, {name} is {kind}, but in shard {other} it is "
        f"{other_kind}. Make the worker give the same "
        "columns and types, and run it with --restart."
    )


def _schemas(result: Result) -> Iterator[Any]:
    from gpushard.formats import result_tables

    path = result.verified()
    if result.format and result.format.table:
        yield result_tables.with_header(result.format.table().describe(path)[0])
        return
    for table in _tables(result):
        yield table.schema
        if result.receipt.kind != ResultKind.TABLE:  # arrays have one type throughout
            return


def _tables(result: Result) -> Iterator[Any]:
    from gpushard.formats import arrow, result_tables

    if result.format and result.format.table:
        return result.format.table().read(result.path, None, None)
    if result.receipt.kind == ResultKind.TABLE:
        return result_tables.tables(result.path)
    if result.receipt.kind == ResultKind.CELLS:  # whose every row is None
        return iter([arrow.table_of({}, result.receipt.records_out)])
    return result_tables.of_arrays(result.path, result.format)


def _conformed(result: Result, schema: Any) -> Iterator[Any]:
    from gpushard.formats import arrow

    try:
        yield from (arrow.conformed(table, schema) for table in _tables(result))
    except arrow.ERRORS as error:
        raise Error(
            f"The results disagree: a value of shard {result.receipt.shard} would change in the "
            f"type that its column has elsewhere ({error}). Make the worker give one type, and run "
            "it with --restart."
        ) from None
