"""Write values and tuples as CSV or TSV. Each value is formatted as given, and never widened.

A list within a row is "spread" over one cell for each item, if a reader can still tell which cell
belongs to which position of the tuple. That is so in two cases:

- All lists at that position have the same shape.
- The lists at that position are flat, and no other position has a varying number of cells.

Any other list becomes one cell of JSON.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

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
class _ListSurvey:
    """A summary of the lists at one position of the tuples, over all results."""

    #: For each shape that occurs, the number of cells that a spread list of that shape takes.
    cells_by_shape: dict[Hashable, int] = field(default_factory=dict)
    #: Whether the lists differ in length within a single table.
    is_ragged: bool = False
    #: Whether all lists are flat, meaning that they contain no other lists.
    is_flat: bool = True
    #: Whether some list contains dicts or other structures that cannot be spread.
    has_objects: bool = False

    @property
    def is_regular(self) -> bool:
        """Whether all lists have the same shape."""
        return len(self.cells_by_shape) <= 1 and not self.is_ragged

    def add_column(self, column: Array) -> None:
        """Add the lists in one table's column. Other values are ignored."""
        if mixed_columns.is_mixed(column.type):
            for value in mixed_columns.original_values(column):
                if isinstance(value, list):
                    self._add_list(value)
        elif shape := arrow.list_shape(column):
            if len(shape) > 1:
                self.is_flat = False
            if pa.types.is_nested(arrow.leaf_type(column.type)):
                self.has_objects = True
            if None in shape:
                self.is_ragged = True
            else:
                self.cells_by_shape[shape] = math.prod(length or 0 for length in shape)

    def _add_list(self, value: list[object]) -> None:
        """Add one list. ["read", [1, 2]] counts as flat, like a tuple that holds one flat list."""
        leaves = mixed_columns.leaves(value)
        sublists = [item for item in value if isinstance(item, list)]
        is_like_tuple = (
            len(value) > 1
            and len(sublists) == 1
            and sublists[0] == mixed_columns.leaves(sublists[0])
        )
        if sublists and not is_like_tuple:
            self.is_flat = False
        if any(isinstance(leaf, dict) for leaf in leaves):
            self.has_objects = True
        self.cells_by_shape[_shape(value)] = len(leaves)


@dataclass(frozen=True)
class _RowLayout:
    """How the positions of the tuples map to cells."""

    #: The positions whose lists take one cell for each item.
    spread_positions: frozenset[int]
    #: For each position, the number of empty cells that stand for None.
    cells_for_none: Sequence[int]
    #: The number of empty cells that stand for a whole row that is None.
    cells_for_none_row: int


def chunks(parts: Sequence[StoredTables], delimiter: bytes) -> Iterator[bytes]:
    """Yield the text of all results. A first pass over the results chooses the layout."""
    layout = _choose_layout(parts)
    for part in parts:
        for table in part.read():
            yield byte_columns.to_lines(_format_rows(table, layout, delimiter))


def _choose_layout(parts: Sequence[StoredTables]) -> _RowLayout:
    surveys: dict[int, _ListSurvey] = defaultdict(_ListSurvey)
    tuple_lengths: set[int] = set()  # A single value counts as a tuple of length 1.
    for part in parts:
        for table in part.read():
            for position, column in enumerate(result_rows.value_columns(table)):
                surveys[position].add_column(column.array)
            kinds = set(np.unique(result_rows.read_row_kinds(table)).tolist())
            kinds -= {RowKind.NONE, RowKind.LINE}
            tuple_lengths |= {1 if kind == RowKind.VALUE else kind for kind in kinds}
    spread_positions = set()
    flat_ragged_positions = []
    cells_for_none = [1] * len(surveys)
    for position, lists in surveys.items():
        if lists.has_objects:
            continue
        if lists.is_regular:
            spread_positions.add(position)
            cells_for_none[position] = max([1, *lists.cells_by_shape.values()])
        elif lists.is_flat:
            flat_ragged_positions.append(position)
    if len(flat_ragged_positions) == 1:
        spread_positions.update(flat_ragged_positions)
    cells_for_none_row = 1
    if len(tuple_lengths) == 1:
        (tuple_length,) = tuple_lengths
        cells_for_none_row = max(1, sum(cells_for_none[:tuple_length]))
    return _RowLayout(frozenset(spread_positions), cells_for_none, cells_for_none_row)


def _shape(value: object) -> tuple[object, ...]:
    """Return the shape of nested lists. If the items differ in shape, return all their shapes."""
    if not isinstance(value, list):
        return ()
    if not value:
        return (0,)
    item_shapes = list(map(_shape, value))
    if len(set(item_shapes)) > 1:
        return tuple(item_shapes)
    return (len(value), *item_shapes[0])


def _format_rows(table: Table, layout: _RowLayout, delimiter: bytes) -> Array:
    """Return each row of a row table as a line, without the line end.

    Every cell is first formatted with a delimiter before it, so that a position without cells is
    simply empty text. The first delimiter of each line is removed at the end.
    """
    kinds = result_rows.read_row_kinds(table)
    tuple_lengths = np.where(kinds == RowKind.VALUE, 1, kinds)
    texts_by_position = [byte_columns.repeat(b"", len(table))]
    for position, column in enumerate(result_rows.value_columns(table)):
        texts = _format_position(column, delimiter, is_spread=position in layout.spread_positions)
        texts = byte_columns.fill_nulls(texts, delimiter * layout.cells_for_none[position])
        lacks_position = tuple_lengths <= position
        if lacks_position.any():
            texts = byte_columns.where(arrow.from_numpy(lacks_position), b"", texts)
        texts_by_position.append(texts)
    lines = byte_columns.join(texts_by_position)
    is_none = kinds == RowKind.NONE
    if is_none.any():
        empty_cells = delimiter * layout.cells_for_none_row
        lines = byte_columns.where(arrow.from_numpy(is_none), empty_cells, lines)
    is_line = kinds == RowKind.LINE
    if is_line.any():
        given_lines = arrow.take_values(table.column(0), np.flatnonzero(is_line))
        formatted = _format_given_lines(line_text.strip_line_ends(given_lines), delimiter)
        lines = pc.replace_with_mask(lines, arrow.from_numpy(is_line), formatted)
    has_no_cells = arrow.to_numpy(pc.binary_length(lines)) == 0
    lines = pc.binary_replace_slice(lines, 0, len(delimiter), b"")
    lines = delimited.quote_blank_lines(lines)
    if delimiter == TAB and has_no_cells.any():
        # A row without cells stays an empty line in TSV, which distinguishes [] from [""].
        return byte_columns.where(arrow.from_numpy(has_no_cells), b"", lines)
    return lines


def _format_given_lines(texts: Array, delimiter: bytes) -> Array:
    """Format lines that occur among tuples. Their tabs separate the cells."""
    if delimiter != TAB:
        lines = pc.split_pattern(texts, "\n")
        cell_lists = pc.split_pattern(lines.flatten(), "\t")
        cells = delimited.quote_cells(cell_lists.flatten(), delimiter)
        rows = byte_columns.join_groups(cells, arrow.list_lengths(cell_lists), delimiter)
        texts = byte_columns.join_groups(rows, arrow.list_lengths(lines), b"\n")
    return byte_columns.join([delimiter, texts])


def _format_position(column: NamedArray, delimiter: bytes, *, is_spread: bool) -> Array:
    """Return the cells of one position in each row, each after a delimiter. None stays null."""
    array = arrow.decode_dictionary(column.array)
    if mixed_columns.is_mixed(array.type):
        return _format_mixed_position(array, delimiter, is_spread=is_spread)
    if arrow.is_list(array.type) and is_spread:
        items = _format_position(column._replace(array=array.flatten()), delimiter, is_spread=True)
        items = byte_columns.fill_nulls(items, delimiter)
        texts = byte_columns.join_groups(items, arrow.list_lengths(array), b"")
        return byte_columns.with_nulls_of(array, texts)
    if pa.types.is_nested(array.type):
        cells = json_text.format_column(array, is_strict=False)
    else:
        cells = scalar_text.format_column(array, times_as_python=True)
    is_already_quoted = result_tables.marks_of(column.field).is_verbatim and delimiter == TAB
    if not is_already_quoted and not arrow.is_number(array.type):
        cells = delimited.quote_cells(cells, delimiter)
    return byte_columns.join([delimiter, cells])


def _format_mixed_position(column: Array, delimiter: bytes, *, is_spread: bool) -> Array:
    values_by_row = [
        mixed_columns.leaves(value) if is_spread else [value]
        for value in mixed_columns.original_values(column)
    ]
    cells = arrow.from_bytes([_format_cell(value) for values in values_by_row for value in values])
    cells = byte_columns.join([delimiter, delimited.quote_cells(cells, delimiter)])
    cell_counts = np.array(list(map(len, values_by_row)), np.int64)
    return byte_columns.with_nulls_of(column, byte_columns.join_groups(cells, cell_counts, b""))


def _format_cell(value: object) -> bytes:
    if isinstance(value, list | dict):
        return mixed_columns.dumps(value).encode()
    return b"" if value is None else scalar_text.encode(str(value))
