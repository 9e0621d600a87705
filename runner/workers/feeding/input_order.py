"""Put the results of batches that --batch-budget has sorted back into the order of the input."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from gpushard.interfaces.engine import BatchResults, SeveralResults, TableResults, TextResults

_Results = TextResults | TableResults


class _Row(NamedTuple):
    """Where one row of the results is. Rows sort into the order of the input."""

    position: int  # The index of the row's record within the shard.
    pile: int
    index_in_pile: int


@dataclass
class _Pile:
    """Results that are alike enough to be joined: all lines, or tables with the same schema."""

    members: list[_Results] = field(default_factory=list)
    rows: int = 0

    def accepts(self, results: _Results) -> bool:
        first = self.members[0]
        if isinstance(first, TextResults) or isinstance(results, TextResults):
            return type(first) is type(results)
        has_same_schema = first.table.schema.equals(results.table.schema, check_metadata=True)
        return has_same_schema and first.form is results.form


def restore(parts: Sequence[tuple[Sequence[int], BatchResults]]) -> Iterator[BatchResults]:
    """Yield results in the order of the input, given each batch's `positions` and results."""
    piles: list[_Pile] = []
    rows: list[_Row] = []
    for positions, batch_results in parts:
        remaining_positions = iter(positions)
        for results in _flatten(batch_results):
            number = _find_pile(piles, results)
            pile = piles[number]
            pile.members.append(results)
            row_counts = [1] * results.rows if results.row_counts is None else results.row_counts
            for row_count in row_counts:
                position = next(remaining_positions)
                rows += [_Row(position, number, pile.rows + row) for row in range(row_count)]
                pile.rows += row_count
        assert next(remaining_positions, None) is None
    joined = [_join(pile.members) for pile in piles]
    if not rows:  # A table without rows still supplies a schema.
        yield from (pile.members[0] for pile in piles)
    for number, run in groupby(sorted(rows), attrgetter("pile")):
        yield _take(joined[number], [row.index_in_pile for row in run])


def _flatten(results: BatchResults) -> Iterator[_Results]:
    if isinstance(results, SeveralResults):
        for part in results.parts:
            yield from _flatten(part)
    else:
        assert isinstance(results, TextResults | TableResults)
        yield results


def _find_pile(piles: list[_Pile], results: _Results) -> int:
    """Return the number of the pile that accepts the results, after adding a pile if none does."""
    for number, pile in enumerate(piles):
        if pile.accepts(results):
            return number
    piles.append(_Pile())
    return len(piles) - 1


def _join(members: Sequence[_Results]) -> list[bytes] | TableResults:
    """Join a pile's results into a list of lines without their ends, or into one table."""
    tables = [member for member in members if isinstance(member, TableResults)]
    if not tables:
        text = b"".join(member.data for member in members if isinstance(member, TextResults))
        return text.split(b"\n")
    import pyarrow as pa

    return TableResults(
        pa.concat_tables([member.table for member in tables]),
        tables[0].form,
        several_lines=max(member.several_lines for member in tables),
        warnings=[warning for member in tables for warning in member.warnings],
    )


def _take(joined: list[bytes] | TableResults, indices: Sequence[int]) -> _Results:
    if isinstance(joined, list):
        lines = [joined[index] for index in indices]
        text = TextResults(b"\n".join([*lines, b""]), len(lines))
        # The merge would drop a byte order mark at the start of a text.
        return text.as_table() if text.data.startswith(codecs.BOM_UTF8) else text
    from gpushard.formats import arrow

    table = arrow.take_rows(joined.table, indices)
    return replace(joined, table=table.replace_schema_metadata(joined.table.schema.metadata))
