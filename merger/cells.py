"""Join results that are rows of cells: as text with the quotes that it needs, or as columns."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

from gpushard.base import UsageError
from gpushard.formats import cells
from gpushard.formats.cells import ESCAPE, INNER, LIST, NO_ROW, Types
from gpushard.formats.kinds import Format
from gpushard.formats.text import Lines, blocks
from gpushard.job import ResultKind
from gpushard.merger import row_numbers, text
from gpushard.merger.results import Merge, Result

_PARSERS: dict[str, Callable[[str], Any]] = {
    "bool": "True".__eq__,
    "int": int,
    "float32": float,
    "float": float,
}


def prepare(
    merge: Merge, results: Sequence[Result], format: Format
) -> Iterator[bytes] | Callable[[], None]:
    types = reduce(Types.joined, map(_types, results), Types())
    if format.is_text and types == cells.LINES:
        if format.json_rows:
            for result in results:
                text.check_json(_first_line(result) or b"0")
        return _joined(merge, results, partial(_as_lines, format=format), format)
    if format.is_text and not format.json_rows:
        width = 1 if types.ragged else len(types.items or [""])
        body = partial(_text, delimiter=format.delimiter.encode(), width=width)
        return _joined(merge, results, body, format)
    from gpushard.merger import typed

    types = Types(["line"]) if types == cells.LINES else types
    schema = _schema(types)
    return typed.prepare(
        merge, schema, (table for one in results for table in _tables(one, types, schema)), format
    )


def _joined(
    merge: Merge,
    results: Sequence[Result],
    body: Callable[[Result], Iterator[bytes]],
    format: Format,
) -> Iterator[bytes]:
    return row_numbers.on_lines(merge, lambda: text.lines(b"", map(body, results)), format)


def _types(result: Result) -> Types:
    return (
        Types(**result.receipt.details.to_json())
        if result.receipt.kind == ResultKind.CELLS
        else cells.LINES
    )


def _blocks(result: Result) -> Iterator[bytes]:
    chunks = result.chunks()
    return blocks(lambda _: next(chunks, b""), Lines())


def _lines(block: bytes) -> list[str]:
    return block.decode(errors="surrogateescape").removesuffix("\n").split("\n")


def _first_line(result: Result) -> bytes:
    lines = next(_blocks(result), b"").splitlines()
    return next((line for line in lines if line.strip() and ESCAPE.encode() not in line), b"")


def _as_lines(result: Result, format: Format) -> Iterator[bytes]:
    """Lines stay as they are. A None is an empty row, or left out if the format has none."""
    empty = b"null\n" if format.json_rows else b'""\n' if format.delimiter != "\t" else b"\n"
    empty = b"" if format.text_test or format.headed else empty
    for block in _blocks(result):
        yield block.replace(f"{NO_ROW}\n".encode(), empty).replace(cells.NULL.encode(), b"")


def _text(result: Result, delimiter: bytes, width: int) -> Iterator[bytes]:
    is_tsv = delimiter == b"\t"
    for block in _blocks(result):
        if is_tsv and ESCAPE.encode() not in block:
            yield block.replace(INNER.encode(), delimiter)
        else:
            yield b"".join(_row(line, delimiter, width) + b"\n" for line in _lines(block))


def _row(line: str, delimiter: bytes, width: int) -> bytes:
    """In TSV, a value that was not escaped is left just as the worker gave it."""
    words = []
    for item in [cells.NULL] * width if line == NO_ROW else line.split("\t"):
        for value in cells.values(item):
            word = (value or "").encode(errors="surrogateescape")
            words.append(
                cells.quoted(word, delimiter) if ESCAPE in item or delimiter != b"\t" else word
            )
    # A reader would skip a blank line, and so lose the row.
    return delimiter.join(words) or (
        b"" if line == cells.NO_VALUES and delimiter == b"\t" else b'""'
    )


def _column_types(types: Types) -> Sequence[str]:
    """Rows that differ in length form one column of lists."""
    return [LIST + item for item in types.items or ()] if types.ragged else types.items or ["null"]


def _schema(types: Types) -> Any:
    import pyarrow as pa

    known = {"null": pa.null(), "bool": pa.bool_(), "int": pa.int64(), "str": pa.string()}
    known |= {"float32": pa.float32(), "float": pa.float64(), "line": pa.string()}
    items = _column_types(types)
    kinds = [
        pa.list_(known[item.removeprefix(LIST)]) if item.startswith(LIST) else known[item]
        for item in items
    ]
    return pa.schema(
        [("output" if len(kinds) == 1 else f"output_{n}", kind) for n, kind in enumerate(kinds)]
    )


def _tables(result: Result, types: Types, schema: Any) -> Iterator[Any]:
    import pyarrow as pa

    items = _column_types(types)
    uncut, count = types.ragged or items == ["line"], 0
    for block in _blocks(result):
        rows = [
            None if line == NO_ROW else [line] if uncut else line.split("\t")
            for line in _lines(block)
        ]
        count += len(rows)
        try:
            columns = [
                pa.array(
                    [
                        row and _value(row[at] if row[at:] else cells.NO_VALUES, item)
                        for row in rows
                    ],
                    field.type,
                )
                for at, (item, field) in enumerate(zip(items, schema, strict=True))
            ]
        except (OverflowError, UnicodeError) as error:
            raise UsageError(
                f"A result of shard {result.receipt.shard} does not fit its column ({error}). The "
                "results are kept: merge them into .tsv or .csv."
            ) from None
        yield pa.Table.from_arrays(columns, schema=schema)
    if count > result.receipt.records_out:
        raise UsageError(
            f"A result of shard {result.receipt.shard} is several lines, and so no row of a table. "
            "The results are kept: merge them into a text file."
        )


def _value(item: str, kind: str) -> Any:
    name = kind.removeprefix(LIST)
    if item == cells.NULL:
        return None
    if kind == "line":
        return item
    words = [word for part in item.split("\t") for word in cells.values(part)]
    found = [
        word if word is None or name not in _PARSERS else _PARSERS[name](word) for word in words
    ]
    if name == "float" and any(
        w and w.lstrip("-").isdigit() and int(w) != v for w, v in zip(words, found, strict=True)
    ):
        raise OverflowError("an integer is too large for the floats beside it")
    return found if kind.startswith(LIST) else found[0]
