"""Stitch tiles that were labelled independently into one segmentation.

Each pair of overlapping tiles is cropped to the overlap, and each label there is divided into its
connected components. Two labels are joined if a component of one and a component of the other have
an intersection over union (IoU) above one half.

Components are compared, and not whole labels, so that an object stays in one piece even if it
leaves a tile and comes back. The threshold prevents objects that merely touch from being joined.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cc3d
import numpy as np
from scipy.sparse import coo_array, csgraph

from gpushard.base import InputError, console
from gpushard.formats.volumes.geometry import Box
from gpushard.merger.volumes.mosaic import Mosaic, Tile

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray

#: Labels are joined above this IoU.
_JOIN_IOU = 0.5
#: A join below this IoU is reported as doubtful.
_CONFIDENT_IOU = 0.7
#: A tile whose labels are all below this value is relabelled with a lookup table.
_MAX_LOOKUP_SIZE = 1 << 22


@dataclass(frozen=True)
class Stitching:
    """The mapping from each tile's labels to the objects of the output."""

    #: For each tile, its labels in ascending order.
    tile_labels: list[NumpyArray]
    #: For each tile, the output's label for each item of `tile_labels`.
    output_labels: list[NumpyArray]
    #: The smallest dtype, from uint16 up, that holds every label of the output.
    dtype: np.dtype
    object_count: int
    join_count: int
    doubtful_join_count: int
    #: Whether any object touches a seam between tiles.
    touches_seam: bool

    def report(self) -> None:
        """Tell the user what was stitched. Warn if objects touch seams but none was joined."""
        show = console.notice if self.doubtful_join_count else console.info
        show(
            f"Stitched {console.count(self.object_count, 'object')}, by "
            f"{console.count(self.join_count, 'join')} between tiles; "
            f"{self.doubtful_join_count:,} doubtful "
            f"(an overlap of {_JOIN_IOU:.0%} to {_CONFIDENT_IOU:.0%})."
        )
        if self.touches_seam and not self.join_count:
            console.warn(
                "seams cut through objects, but nothing was joined. The tiles must overlap "
                "(--halo), and the worker must label the overlaps too."
            )


def stitch(mosaic: Mosaic) -> Stitching:
    """Work out which labels of different tiles belong to the same object.

    Each (tile index, label) is a node of a graph, and each join is an edge. The objects are the
    connected components of that graph, numbered from 1 in the order of their first nodes.
    """
    visible = _visible_labels(mosaic)
    touches_seam = _any_object_touches_seam(mosaic)
    joins, ious = _find_joins(mosaic)
    # A label that occurs only in a halo is not an object, but it can still connect other labels.
    nodes, node_numbers = np.unique(
        np.concatenate([visible, joins.reshape(-1, 2)]), axis=0, return_inverse=True
    )
    visible_nodes = node_numbers[: len(visible)]
    edges = node_numbers[len(visible) :].reshape(-1, 2)
    graph = coo_array((np.ones(len(edges), bool), edges.T), shape=(len(nodes), len(nodes)))
    _, component_by_node = csgraph.connected_components(graph, directed=False)
    objects = np.unique(component_by_node[visible_nodes])
    dtype = np.promote_types(np.uint16, np.min_scalar_type(len(objects)))
    output_label_by_node = (np.searchsorted(objects, component_by_node) + 1).astype(dtype)
    # The nodes are sorted by tile, so each tile's nodes are consecutive.
    later_tiles = np.arange(1, len(mosaic.tiles), dtype=np.uint64)
    tile_starts = np.searchsorted(nodes[:, 0], later_tiles)
    return Stitching(
        tile_labels=np.split(nodes[:, 1], tile_starts),
        output_labels=np.split(output_label_by_node, tile_starts),
        dtype=dtype,
        object_count=len(objects),
        join_count=len(joins),
        doubtful_join_count=int((ious < _CONFIDENT_IOU).sum()),
        touches_seam=touches_seam,
    )


def relabelled_blocks(mosaic: Mosaic, stitching: Stitching) -> Iterator[tuple[Box, NumpyArray]]:
    """Yield the box and the stitched labels of each block of the output."""
    for block, pieces in mosaic.blocks():
        result = np.zeros(block.shape, stitching.dtype)
        for piece in pieces:
            labels = _read_labels(mosaic.tiles[piece.tile_index], piece.box, piece.mask)
            old = stitching.tile_labels[piece.tile_index]
            new = stitching.output_labels[piece.tile_index]
            if len(old):
                # The pieces' boxes can overlap, but only one piece is nonzero at any voxel.
                result[piece.box.slices_within(block)] += _replace_labels(labels, old, new)
        yield block, result


def _replace_labels(labels: NumpyArray, old: NumpyArray, new: NumpyArray) -> NumpyArray:
    """Replace each label of the sorted array `old` by its counterpart in `new`. 0 stays 0."""
    if old[-1] < _MAX_LOOKUP_SIZE:
        lookup = np.zeros(int(old[-1]) + 1, new.dtype)
        lookup[old] = new
        return lookup[labels]
    return np.where(labels > 0, new[np.searchsorted(old, labels)], 0)


def _read_labels(tile: Tile, part: Box, mask: NumpyArray | None = None) -> NumpyArray:
    """Read a part of a tile as unsigned integers, with 0 outside `mask`.

    Raise InputError if the tile's values cannot be labels.
    """
    labels = tile.read(part)
    channel_shape = labels.shape[len(part.shape) :]
    if channel_shape not in ((), (1,)):
        raise InputError(f"{tile.name} has channels, so it does not hold labels.")
    if labels.dtype.kind != "u":
        item_bytes = labels.dtype.itemsize if labels.dtype.kind in "bif" else 1
        with np.errstate(invalid="ignore"):
            unsigned = labels.astype(f"u{item_bytes}")
        if labels.dtype.kind == "c" or (unsigned != labels).any():
            raise InputError(
                f"{tile.name} holds negative or fractional values, which are not labels."
            )
        labels = unsigned
    labels = labels.reshape(part.shape)
    return labels if mask is None else np.where(mask, labels, 0)


def _visible_labels(mosaic: Mosaic) -> NumpyArray:
    """Return a row of (tile index, label) for each label that reaches the output."""
    rows = [np.empty((0, 2), np.uint64)]
    for _, pieces in mosaic.blocks():
        for piece in pieces:
            voxels = _read_labels(mosaic.tiles[piece.tile_index], piece.box, piece.mask).ravel()
            labels = np.unique(voxels[_run_starts(voxels)]).astype(np.uint64)
            labels = labels[labels > 0]
            rows.append(np.column_stack([np.full_like(labels, piece.tile_index), labels]))
    return np.concatenate(rows)


def _any_object_touches_seam(mosaic: Mosaic) -> bool:
    for index, tile in enumerate(mosaic.tiles):
        box = mosaic.cores[index] if mosaic.cores else tile.box
        if any(tile.read(face).any() for face in _inner_faces(box, mosaic)):
            return True
    return False


def _inner_faces(box: Box, mosaic: Mosaic) -> Iterator[Box]:
    """Yield each face of a box, one voxel thick, that does not lie on the volume's border."""
    spans = box.spans
    for axis, (start, stop) in enumerate(spans):
        if start > 0:
            yield Box.from_spans([*spans[:axis], (start, start + 1), *spans[axis + 1 :]])
        if stop < mosaic.grid.shape[axis]:
            yield Box.from_spans([*spans[:axis], (stop - 1, stop), *spans[axis + 1 :]])


def _find_joins(mosaic: Mosaic) -> tuple[NumpyArray, NumpyArray]:
    """Return the joins, and for each join the highest IoU between components of its two labels.

    A join is a row of (tile index, label, other tile index, other label).
    """
    rows = [np.empty((0, 4), np.uint64)]
    all_ious = [np.empty(0)]
    for index, tile in enumerate(mosaic.tiles):
        for other_index, overlap in mosaic.neighbours.overlapping(tile.box):
            if other_index <= index:
                continue
            labels, other_labels, ious = _match_labels(
                _read_labels(tile, overlap), _read_labels(mosaic.tiles[other_index], overlap)
            )
            indices = np.full_like(labels, index)
            other_indices = np.full_like(other_labels, other_index)
            rows.append(np.column_stack([indices, labels, other_indices, other_labels]))
            all_ious.append(ious)
    joins, join_numbers = np.unique(np.concatenate(rows), axis=0, return_inverse=True)
    best_ious = np.zeros(len(joins))
    np.maximum.at(best_ious, join_numbers, np.concatenate(all_ious))
    return joins, best_ious


def _match_labels(
    first: NumpyArray, second: NumpyArray
) -> tuple[NumpyArray, NumpyArray, NumpyArray]:
    """Compare two tiles' labels for the same box, and find the components that match.

    Return three arrays with an item for each match: the label in `first`, the label in `second`,
    and the IoU.
    """
    first_components = _flat_components(first)
    second_components = _flat_components(second)
    # Labels come in long runs. Working with runs, and not with voxels, leaves far less to sort.
    run_starts = _run_starts(first_components, second_components)
    run_lengths = np.diff(run_starts, append=first_components.size)
    first_by_run = first_components[run_starts].astype(np.int64)
    second_by_run = second_components[run_starts].astype(np.int64)
    first_sizes = np.bincount(first_by_run, run_lengths)
    second_sizes = np.bincount(second_by_run, run_lengths)
    # Find each distinct pair of components that share voxels, and one example run of that pair.
    pair_codes = first_by_run * len(second_sizes) + second_by_run
    _, example_runs, pair_by_run = np.unique(pair_codes, return_index=True, return_inverse=True)
    first_by_pair = first_by_run[example_runs]
    second_by_pair = second_by_run[example_runs]
    intersections = np.bincount(pair_by_run, run_lengths)
    unions = first_sizes[first_by_pair] + second_sizes[second_by_pair] - intersections
    ious = intersections / unions
    is_match = (ious > _JOIN_IOU) & (first_by_pair > 0) & (second_by_pair > 0)
    example_voxels = run_starts[example_runs[is_match]]
    return (
        first.ravel()[example_voxels].astype(np.uint64),
        second.ravel()[example_voxels].astype(np.uint64),
        ious[is_match],
    )


def _flat_components(labels: NumpyArray) -> NumpyArray:
    """Number the connected components of the labels, and return the numbers as a flat array."""
    labels = labels.reshape(labels.shape[-3:])  # A fourth axis is time, and has the length 1.
    connectivity = 26 if labels.ndim == 3 else 8  # Diagonal neighbours count as connected.
    components: NumpyArray = cc3d.connected_components(labels, connectivity=connectivity)
    return components.ravel()


def _run_starts(*arrays: NumpyArray) -> NumpyArray:
    """Return 0, and each position at which any of the flat arrays changes its value."""
    is_start = np.zeros(arrays[0].size, bool)
    is_start[0] = True
    for array in arrays:
        is_start[1:] |= array[1:] != array[:-1]
    return np.flatnonzero(is_start)
