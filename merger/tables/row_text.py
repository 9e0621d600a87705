"""Write values and tuples as CSV or TSV. Each is spelled as it was given, whatever others hold.

A list within a row takes a cell for each item, if a reader could still tell what belongs where:
either all lists at its position have one shape, or it is flat and no other position's length
varies. Any other list is one cell of JSON.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.formats import arrow, mixed_columns, result_rows, result_tables
from gpushard.formats.arrow import Array, NamedArray, Table
from gpushard.formats.result_rows import RowKind
from gpushard.merger.tables import byte_columns, delimited, json_text, line_text, scalar_text
from gpushard.merger.tables.delimited import TAB
from gpushard.merger.tables.stored import StoredTables


@dataclass
class _Lists:
    """What the lists at one position are like, in all results."""

    cells_by_shape: dict[Hashable, int] = field(default_factory=dict)
    is_ragged: bool = False  # within some table
    is_flat: bool = True
    has_objects: bool = False

    @property
    def is_regular(self) -> bool:
        return len(self.cells_by_shape) <= 1 and not self.is_ragged


@dataclass(frozen=True)
class _RowLayout:
    spread: frozenset[int]  # the positions whose lists take a cell for each item
    widths: Sequence[int]  # the number of empty cells that stand for None at each position
    none_width: int  # and for a row that is None


def chunks(parts: Sequence[StoredTables], delimiter: bytes) -> Iterator[bytes]:
    layout = _layout(parts)
    for part in parts:
        for table in part.read():
            yield byte_columns.as_lines(_lines(table, layout, delimiter))


def _layout(parts: Sequence[StoredTables]) -> _RowLayout:
    found: dict[int, _Lists] = defaultdict(_Lists)
    lengths: set[int] = set()
    for table in (table for part in parts for table in part.read()):
        for position, (_, column) in enumerate(result_rows.items(table)):
            _note_lists(column, found[position])
        kinds = set(np.unique(result_rows.kinds(table)).tolist()) - {RowKind.NONE, RowKind.LINE}
        lengths |= {1 if kind == RowKind.VALUE else kind for kind in kinds}
    plain = {position: lists for position, lists in found.items() if not lists.has_objects}
    spread = {position for position, lists in plain.items() if lists.is_regular}
    widths = [
        max(found[position].cells_by_shape.values(), default=1) if position in spread else 1
        for position in range(len(found))
    ]
    ragged = [position for position, lists in plain.items() if lists.is_flat]
    ragged = [position for position in ragged if position not in spread]
    if len(ragged) == 1:
        spread.update(ragged)
    widths = [max(1, width) for width in widths]
    none_width = sum(widths[: lengths.pop()]) if len(lengths) == 1 else 1
    return _RowLayout(frozenset(spread), widths, max(1, none_width))


def _note_lists(column: Array, lists: _Lists) -> None:
    if mixed_columns.is_mixed(column.type):
        for value in mixed_columns.given_values(column):
            if isinstance(value, list):
                _note_value(value, lists)
    elif shape := arrow.list_shape(column):
        lists.is_flat = lists.is_flat and len(shape) == 1
        lists.has_objects = lists.has_objects or pa.types.is_nested(arrow.leaf_type(column.type))
        if None in shape:
            lists.is_ragged = True
        else:
            lists.cells_by_shape[shape] = math.prod(length or 0 for length in shape)


def _note_value(value: list[Any], lists: _Lists) -> None:
    """A list such as ["read", [1, 2]] counts as flat, as a tuple with one list in it does."""
    leaves, inner = mixed_columns.leaves(value), [item for item in value if isinstance(item, list)]
    is_like_tuple = len(inner) == 1 < len(value) and inner[0] == mixed_columns.leaves(inner[0])
    lists.is_flat = lists.is_flat and (not inner or is_like_tuple)
    lists.has_objects = lists.has_objects or any(isinstance(leaf, dict) for leaf in leaves)
    lists.cells_by_shape[_shape(value)] = len(leaves)


def _shape(value: Any) -> tuple[Any, ...]:
    """Return a shape as an array has it, or the shapes of all items if they differ."""
    if not isinstance(value, list):
        return ()
    shapes = list(map(_shape, value))
    return (len(value), *(shapes[0] if shapes else ())) if len(set(shapes)) <= 1 else (*shapes,)


def _lines(table: Table, layout: _RowLayout, delimiter: bytes) -> Array:
    """Each piece begins with the delimiter, so that a piece with no cells is simply empty."""
    kinds = result_rows.kinds(table)
    lengths = np.where(kinds == RowKind.VALUE, 1, kinds)
    pieces = [byte_columns.repeated(b"", len(table))]
    for position, column in enumerate(result_rows.items(table)):
        piece = _piece(column, delimiter, is_spread=position in layout.spread)
        piece = byte_columns.filled(piece, delimiter * layout.widths[position])
        if (is_absent := lengths <= position).any():
            piece = byte_columns.where(arrow.from_numpy(is_absent), b"", piece)
        pieces.append(piece)
    lines = byte_columns.joined(pieces)
    if (is_none := kinds == RowKind.NONE).any():
        lines = byte_columns.where(arrow.from_numpy(is_none), delimiter * layout.none_width, lines)
    if (is_line := kinds == RowKind.LINE).any():
        texts = arrow.taken(table.column(0), np.flatnonzero(is_line))
        pieces_of_lines = _line_pieces(line_text.without_ends(texts), delimiter)
        lines = pc.replace_with_mask(lines, arrow.from_numpy(is_line), pieces_of_lines)
    has_no_cells = arrow.to_numpy(pc.binary_length(lines)) == 0
    lines = delimited.never_blank(pc.binary_replace_slice(lines, 0, len(delimiter), b""))
    if delimiter == TAB and has_no_cells.any():  # which tells [] from [""]
        return byte_columns.where(arrow.from_numpy(has_no_cells), b"", lines)
    return lines


def _line_pieces(texts: Array, delimiter: bytes) -> Array:
    """A line among tuples is cut at its tabs."""
    if delimiter != TAB:
        lines = pc.split_pattern(texts, "\n")
        cells = pc.split_pattern(lines.flatten(), "\t")
        words = delimited.quoted(cells.flatten(), delimiter)
        rows = byte_columns.joined_items(words, arrow.list_lengths(cells), delimiter)
        texts = byte_columns.joined_items(rows, arrow.list_lengths(lines), b"\n")
    return byte_columns.joined([delimiter, texts])


def _piece(column: NamedArray, delimiter: bytes, *, is_spread: bool) -> Array:
    """Return the cells of one position, each after a delimiter. None stays null."""
    array = arrow.decoded(column.array)
    if mixed_columns.is_mixed(array.type):
        return _mixed_piece(array, delimiter, is_spread=is_spread)
    if arrow.is_list(array.type) and is_spread:
        items = _piece(column._replace(array=array.flatten()), delimiter, is_spread=True)
        items = byte_columns.filled(items, delimiter)
        piece = byte_columns.joined_items(items, arrow.list_lengths(array), b"")
        return byte_columns.with_nulls_of(array, piece)
    if pa.types.is_nested(array.type):
        cells = json_text.of_column(array, is_strict=False)
    else:
        cells = scalar_text.of_column(array, times_as_python=True)
    is_verbatim = result_tables.marks_of(column.field).is_verbatim and delimiter == TAB
    if not (is_verbatim or arrow.is_number(array.type)):
        cells = delimited.quoted(cells, delimiter)
    return byte_columns.joined([delimiter, cells])


def _mixed_piece(column: Array, delimiter: bytes, *, is_spread: bool) -> Array:
    rows = [
        mixed_columns.leaves(one) if is_spread else [one]
        for one in mixed_columns.given_values(column)
    ]
    cells = delimited.quoted(arrow.of_bytes([_cell(one) for row in rows for one in row]), delimiter)
    lengths = np.array(list(map(len, rows)), np.int64)
    piece = byte_columns.joined_items(byte_columns.joined([delimiter, cells]), lengths, b"")
    return byte_columns.with_nulls_of(column, piece)


def _cell(value: Any) -> bytes:
    if isinstance(value, list | dict):
        return mixed_columns.dumps(value).encode()
    return b"" if value is None else scalar_text.encoded(str(value))
