"""Join tiles that were each labelled on their own into one segmentation.

Two tiles are cropped to the box that they share, and each label there is cut into its connected
pieces. Labels are joined when a piece of each has an intersection over union above a half. Pieces
keep an object whole that leaves a tile and returns; the threshold keeps touching objects apart.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cc3d
import numpy as np
from scipy.sparse import coo_array, csgraph

from gpushard.base import InputError, console
from gpushard.formats.volumes.geometry import Box
from gpushard.merger.volumes.mosaic import Mosaic, Tile

_JOIN = 0.5
_SURE = 0.7
_TABLE_SIZE = 1 << 22


@dataclass(frozen=True)
class Stitching:
    local: list[Any]  # for each tile, its sorted labels
    final: list[Any]  # and the object that each belongs to
    dtype: Any
    objects: int
    joins: int
    doubtful: int
    cut: bool  # whether any object lies at a seam

    def report(self) -> None:
        console.info(
            f"Stitched {console.count(self.objects, 'object')}, by "
            f"{console.count(self.joins, 'join')} between tiles; {self.doubtful:,} doubtful "
            f"(an overlap of {_JOIN:.0%} to {_SURE:.0%})."
        )
        if self.cut and not self.joins:
            console.warn(
                "seams cut through objects, but nothing was joined. The tiles must overlap "
                "(--halo), and be labelled there too."
            )


def stitch(mosaic: Mosaic) -> Stitching:
    written, cut = _written(mosaic)
    pairs, scores = _joins(mosaic)
    # A label that is only in a halo is no object, but it can still tie two others together.
    nodes, index = np.unique(
        np.concatenate([written, pairs.reshape(-1, 2)]), axis=0, return_inverse=True
    )
    shown, ends = index[: len(written)], index[len(written) :].reshape(-1, 2)
    graph = coo_array((np.ones(len(ends), bool), ends.T), shape=(len(nodes), len(nodes)))
    component = csgraph.connected_components(graph, directed=False)[1]
    objects = np.unique(component[shown])  # in the order of their first tile and label
    dtype = np.promote_types(np.uint16, np.min_scalar_type(len(objects)))
    final = (np.searchsorted(objects, component) + 1).astype(dtype)
    bounds = np.searchsorted(nodes[:, 0], np.arange(1, len(mosaic.tiles), dtype=np.uint64))
    doubtful = int((scores < _SURE).sum())
    local = np.split(nodes[:, 1], bounds)
    return Stitching(local, np.split(final, bounds), dtype, len(objects), len(pairs), doubtful, cut)


def relabelled(mosaic: Mosaic, stitching: Stitching) -> Iterator[tuple[Box, Any]]:
    for block, pieces in mosaic.blocks():
        result = np.zeros(block.shape, stitching.dtype)
        for piece in pieces:
            labels = _read(mosaic.tiles[piece.tile], piece.box, piece.mask)
            local, final = stitching.local[piece.tile], stitching.final[piece.tile]
            if len(local) and local[-1] < _TABLE_SIZE:
                table = np.zeros(int(local[-1]) + 1, stitching.dtype)
                table[local] = final
                result[piece.box.within(block)] += table[labels]
            elif len(local):
                result[piece.box.within(block)] += final[np.searchsorted(local, labels)] * (
                    labels > 0
                )
        yield block, result


def _read(tile: Tile, part: Box, mask: Any = None) -> Any:
    labels = tile.read(part)
    if labels.shape[len(part.shape) :] not in ((), (1,)):
        raise InputError(f"{tile.name} has channels, so it does not hold labels.")
    if labels.dtype.kind != "u":
        with np.errstate(invalid="ignore"):
            whole = labels.astype(
                f"u{labels.dtype.itemsize}" if labels.dtype.kind in "bif" else "u1"
            )
        if labels.dtype.kind == "c" or (whole != labels).any():
            raise InputError(f"{tile.name} holds negative or fractional values, so not labels.")
        labels = whole
    labels = labels.reshape(part.shape)
    return labels if mask is None else labels * mask


def _written(mosaic: Mosaic) -> tuple[Any, bool]:
    """The (tile, label) of all that reaches the output, and whether any of it lies at a seam."""
    rows, cut = [np.empty((0, 2), np.uint64)], False
    for _, pieces in mosaic.blocks():
        for piece in pieces:
            tile = mosaic.tiles[piece.tile]
            flat = _read(tile, piece.box, piece.mask).ravel()
            found = np.unique(flat[_run_starts(flat)]).astype(np.uint64)
            found = found[found > 0]
            rows.append(np.column_stack([np.full_like(found, piece.tile), found]))
    for at, tile in enumerate(mosaic.tiles):
        cut = cut or _reaches_seam(tile, mosaic.cores[at] if mosaic.cores else tile.box, mosaic)
    return np.concatenate(rows), cut


def _reaches_seam(tile: Tile, box: Box, mosaic: Mosaic) -> bool:
    spans = box.spans
    return any(
        tile.read(Box.of([*spans[:axis], (face, face + 1), *spans[axis + 1 :]])).any()
        for axis, (start, stop) in enumerate(spans)
        for face in [start] * (start > 0) + [stop - 1] * (stop < mosaic.grid.shape[axis])
    )


def _joins(mosaic: Mosaic) -> tuple[Any, Any]:
    """Rows of tile, label, tile, label; and for each the best overlap between its pieces."""
    rows, scores = [np.empty((0, 4), np.uint64)], [np.empty(0)]
    for first, tile in enumerate(mosaic.tiles):
        for second, shared in mosaic.neighbours.of(tile.box):
            if second > first:
                a, b, score = _matches(_read(tile, shared), _read(mosaic.tiles[second], shared))
                rows.append(
                    np.column_stack([np.full_like(a, first), a, np.full_like(b, second), b])
                )
                scores.append(score)
    pairs, index = np.unique(np.concatenate(rows), axis=0, return_inverse=True)
    best = np.zeros(len(pairs))
    np.maximum.at(best, index, np.concatenate(scores))
    return pairs, best


def _matches(a: Any, b: Any) -> tuple[Any, Any, Any]:
    a, b = (labels.reshape(labels.shape[-3:]) for labels in (a, b))  # they are of one time point
    connectivity = 26 if a.ndim == 3 else 8
    one, other = (
        cc3d.connected_components(labels, connectivity=connectivity).ravel() for labels in (a, b)
    )
    starts = _run_starts(one, other)  # labels come in runs, so this is far less to sort
    lengths = np.diff(starts, append=one.size)
    one, other = one[starts].astype(np.int64), other[starts].astype(np.int64)
    sizes, other_sizes = np.bincount(one, lengths), np.bincount(other, lengths)
    _, first, index = np.unique(
        one * len(other_sizes) + other, return_index=True, return_inverse=True
    )
    shared, one, other = np.bincount(index, lengths), one[first], other[first]
    score = shared / (sizes[one] + other_sizes[other] - shared)
    joined = (score > _JOIN) & (one > 0) & (other > 0)
    at = starts[first[joined]]
    return a.ravel()[at].astype(np.uint64), b.ravel()[at].astype(np.uint64), score[joined]


def _run_starts(*arrays: Any) -> Any:
    changed = np.zeros(arrays[0].size, bool)
    changed[0] = True
    for array in arrays:
        changed[1:] |= array[1:] != array[:-1]
    return np.flatnonzero(changed)
