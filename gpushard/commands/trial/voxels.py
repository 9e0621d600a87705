"""Compare a sample's volumes voxel by voxel, and guess why they differ."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpushard.formats.volumes.geometry import Grid

_NEAR_SEAM = 0.75  # of a tile


def difference(
    whole: Any,
    parts: Any,
    again: Callable[[], Any],
    place: tuple[Grid, Sequence[int]],
    tolerance: float,
    *,
    labels: bool,
) -> str | None:
    """`again` computes the whole once more. `place` is the parts' grid, and where that begins."""
    grid, origin = place
    if whole.shape != parts.shape:
        return f"The whole gives the shape {list(whole.shape)}, and the tiles {list(parts.shape)}."
    apart = _apart(whole, parts, tolerance, labels)
    if not apart.any():
        return None
    noise = _apart(whole, again(), tolerance, labels)
    if noise.any():
        is_larger = apart.max() > 3 * noise.max() or apart.mean() > 2 * noise.mean()
        if not is_larger:
            return None
        apart = np.where(apart > noise.max(), apart, 0) if apart.max() > noise.max() else apart
    first = np.unravel_index(np.flatnonzero(apart)[0], apart.shape)
    voxel = ", ".join(str(at + start) for at, start in zip(first, origin, strict=False))
    wrong = apart.reshape(*grid.shape, -1).any(axis=-1)
    cause = _cause(whole, parts, wrong, grid, labels)
    return (
        f"{wrong.mean():.1%} of the voxels differ. The first is at {voxel}:\n"
        f"  whole:    {whole[first]}\n  in parts: {parts[first]}\nThe likely cause: {cause}."
    )


def _apart(one: Any, other: Any, tolerance: float, labels: bool) -> Any:
    """How far apart each voxel's values are; 0 where that is only rounding."""
    if labels:
        return _unmatched(one, other).astype(np.float32)
    same = (one == other) | ((one != one) & (other != other))
    wide = np.result_type(one.dtype, other.dtype, np.float64)
    with np.errstate(invalid="ignore"):
        apart = np.nan_to_num(np.abs(one.astype(wide) - other), nan=1e30, posinf=1e30)
    if one.dtype.kind not in "fc":
        return np.where(same, 0, np.maximum(apart, 1))
    sizes = np.nan_to_num(np.abs(one).astype(np.float64), posinf=0)
    scale = 10 * np.median(sizes[sizes > 0]) if sizes.any() else 0
    allowed = max(tolerance, 4 * float(np.finfo(one.dtype).eps)) * np.maximum(sizes, scale)
    return np.where(same | (apart <= allowed), 0, apart)


def _unmatched(one: Any, other: Any) -> Any:
    """The voxels whose two labels are not each other's largest overlap. Numbers do not matter."""
    ours, theirs = (np.unique(array, return_inverse=True)[1].ravel() for array in (one, other))
    width = int(theirs.max()) + 1
    pairs, places, sizes = np.unique(ours * width + theirs, return_inverse=True, return_counts=True)
    order = np.argsort(-sizes, kind="stable")
    votes = np.zeros(len(pairs), int)
    for side in divmod(pairs[order], width):
        votes[order[np.unique(side, return_index=True)[1]]] += 1
    return (votes[places] < 2).reshape(one.shape) | ((one == 0) != (other == 0))


def _cause(whole: Any, parts: Any, wrong: Any, grid: Grid, labels: bool) -> str:
    cores = [core.slices for core in map(grid.core, range(len(grid))) if wrong[core.slices].any()]
    if not labels and all(_is_rescaled(whole[core], parts[core]) for core in cores):
        return (
            "the worker normalises each tile by its own values, such as its maximum or mean. Give "
            "it fixed values that were taken from the whole volume"
        )
    cut = [axis for axis, count in enumerate(grid.counts) if count > 1]
    voxels = np.nonzero(wrong)
    depths = [np.abs(voxels[axis] + 0.5 - grid.tile[axis]) for axis in cut]  # from each seam
    reach = int(np.min(depths, axis=0).max()) + 1
    if reach > _NEAR_SEAM * min(grid.tile[axis] for axis in cut):
        return (
            "the differences fill whole tiles. Either the halo is far too small, or the worker "
            "normalises by tile, or it pools and needs --align"
        )
    halos = [str(halo + reach) for halo in grid.halo]
    halo = halos[0] if len(set(halos)) == 1 else ",".join(halos)
    return f"the halo is too small, as the differences lie along the seams. Try --halo {halo}"


def _is_rescaled(one: Any, other: Any) -> bool:
    """Whether a scale and an offset account for nearly all of the difference."""
    ours, theirs = (np.nan_to_num(np.real(a).astype(np.float64)).ravel() for a in (one, other))
    basis = np.stack([ours, np.ones_like(ours)], axis=1)
    rest = theirs - basis @ np.linalg.lstsq(basis, theirs)[0]
    return bool(np.linalg.norm(rest) < 0.1 * np.linalg.norm(theirs - ours))
