"""Feed the network from a file of features that `extract` wrote."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gpushard.base import InputError
from gpushard.interfaces.batch import Batch, RawBatch
from gpushard.interfaces.engine import PrepareEach
from gpushard.interfaces.record_kinds import Rows
from gpushard.job import InputWarning
from gpushard.models.deepsignal import rows, site_batches
from gpushard.models.deepsignal.rows import Shape, SiteArrays

#: The amount of text that the preparer reads in one call.
_PIECE_BYTES = 1 << 22
#: The number of rows that are parsed at once. Their text then stays in the CPU's cache.
_ROWS_AT_ONCE = 256


class _Piece(NamedTuple):
    """A part of a shard, with all that is needed to parse that part."""

    source: Rows
    shape: Shape
    allow_nan: bool
    with_labels: bool

    def raw_batches(self) -> Iterator[RawBatch]:
        return self.source.table_rows(0, _ROWS_AT_ONCE)

    def parse(self, batch: RawBatch) -> SiteArrays:
        arrays = rows.parse(batch.data, self.shape, batch.locate, allow_nan=self.allow_nan)
        if self.with_labels:
            arrays["label"] = rows.parse_labels(batch.data, batch.locate)
        return arrays

    def locate(self, position: int) -> str:
        """Describe the place of a row, by reading the piece again."""
        for batch in self.raw_batches():
            if position < batch.count:
                return batch.locate(position)
            position -= batch.count
        raise IndexError(position)


class _ParsedPiece(NamedTuple):
    arrays: SiteArrays
    blank_lines: int


def _parse_if_valid(piece: _Piece) -> _ParsedPiece | None:
    """Read and parse a piece. Return None if it has a bad row, or no row."""
    parts = []
    blank_lines = 0
    try:
        for batch in piece.raw_batches():
            parts.append(piece.parse(batch))
            blank_lines += batch.blank_lines
    except InputError:
        return None
    return _ParsedPiece(site_batches.concatenate(parts), blank_lines) if parts else None


class FeatureFeed:
    """A `SiteFeed` whose preparer reads and parses a few megabytes of feature rows."""

    def __init__(self, source: Rows, shape: Shape, *, allow_nan: bool, with_labels: bool) -> None:
        self.preparer = _parse_if_valid
        self._source = source
        self._make_piece = partial(
            _Piece, shape=shape, allow_nan=allow_nan, with_labels=with_labels
        )

    def batches(
        self, index: int, size: int, prepare_each: PrepareEach, warnings: list[InputWarning]
    ) -> Iterator[Batch[SiteArrays]]:
        """Yield a shard's rows as parsed batches. A feature file never gives any warnings."""
        return site_batches.regroup(self._parsed_pieces(index, prepare_each), size)

    def _parsed_pieces(self, index: int, prepare_each: PrepareEach) -> Iterator[Batch[SiteArrays]]:
        unanswered: deque[tuple[_Piece, float]] = deque()

        def pieces() -> Iterator[_Piece]:
            for source, progress in self._source.pieces(index, _PIECE_BYTES):
                piece = self._make_piece(source)
                unanswered.append((piece, progress))
                yield piece

        for parsed in prepare_each(pieces()):
            piece, progress = unanswered.popleft()
            if isinstance(parsed, _ParsedPiece):
                count = len(parsed.arrays["site"])
                yield Batch(
                    parsed.arrays, count, progress, piece.locate, blank_lines=parsed.blank_lines
                )
                continue
            # Parse the piece again here, where the source can report or isolate a bad row.
            for batch in self._source.parsed(piece.raw_batches(), piece.parse):
                yield replace(batch, progress=progress)
