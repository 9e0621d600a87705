"""Compare a trial's two volumes voxel by voxel, and guess why they differ."""

from collections.abc import Callable, Sequence

import numpy as np

from gpushard.formats.volumes.geometry import Grid

#: A small halo is not blamed for differences that reach further into a tile than this fraction.
_MAX_SEAM_FRACTION = 0.75
#: Stands in for the difference between a finite value and NaN or infinity.
_HUGE = 1e30

#: The most differing voxels from which the precision of a result is judged.
_COMPARED_VALUES = 100_000


def differing_floats(left: np.ndarray, right: np.ndarray) -> list[float]:
    """Return both values at the first voxels in which two volumes of floats differ."""
    if left.shape != right.shape or left.dtype.kind != "f":
        return []
    differs = left != right
    return [*left[differs][:_COMPARED_VALUES].tolist(), *right[differs][:_COMPARED_VALUES].tolist()]


def describe_difference(
    whole: np.ndarray,
    parts: np.ndarray,
    recompute_whole: Callable[[], np.ndarray],
    grid: Grid,
    origin: Sequence[int],
    tolerance: float,
    *,
    labels: bool,
) -> str | None:
    """Describe how tiling changed a volume, or return None if it did not.

    Args:
        whole: The output from the trial's box as one tile.
        parts: The merged output from the same box in several tiles.
        recompute_whole: Computes `whole` again, to measure how much the worker varies by itself.
        grid: The grid of the tiles.
        origin: The position of the box in the input volume.
        tolerance: The relative difference that counts as rounding.
        labels: Whether the volumes are segmentations, whose label numbers are arbitrary.
    """
    if whole.shape != parts.shape:
        return (
            f"The output has the shape {list(whole.shape)} when computed whole, but "
            f"{list(parts.shape)} when computed in tiles."
        )
    distances = _distances(whole, parts, tolerance, labels=labels)
    if not distances.any():
        return None
    noise = _distances(whole, recompute_whole(), tolerance, labels=labels)
    if noise.any():
        exceeds_noise = distances.max() > 3 * noise.max() or distances.mean() > 2 * noise.mean()
        if not exceeds_noise:
            return None
        if distances.max() > noise.max():
            distances = np.where(distances > noise.max(), distances, 0)
    first = np.unravel_index(np.flatnonzero(distances)[0], distances.shape)
    position = ", ".join(str(index + start) for index, start in zip(first, origin, strict=False))
    differs = np.asarray(distances.reshape(*grid.shape, -1).any(axis=-1))  # in any channel
    cause = _likely_cause(whole, parts, differs, grid, labels=labels)
    return (
        f"{differs.mean():.1%} of the voxels differ. The first is at {position}:\n"
        f"  whole:    {whole[first]}\n  in parts: {parts[first]}\nThe likely cause: {cause}."
    )


def _distances(
    left: np.ndarray, right: np.ndarray, tolerance: float, *, labels: bool
) -> np.ndarray:
    """Return the absolute difference at each voxel, or 0 where the difference is only rounding."""
    if labels:
        return _mismatched_labels(left, right).astype(np.float32)
    both_nan = (left != left) & (right != right)
    is_equal = (left == right) | both_nan
    wide_type = np.result_type(left.dtype, right.dtype, np.float64)
    with np.errstate(invalid="ignore"):
        distances = np.nan_to_num(np.abs(left.astype(wide_type) - right), nan=_HUGE, posinf=_HUGE)
    if left.dtype.kind not in "fc":
        # Converting to float64 can hide the difference between two large integers.
        return np.where(is_equal, 0, np.maximum(distances, 1))
    magnitudes = np.nan_to_num(np.abs(left).astype(np.float64), posinf=0)
    volume_scale = 10 * np.median(magnitudes[magnitudes > 0]) if magnitudes.any() else 0
    tolerance = max(tolerance, 4 * float(np.finfo(left.dtype).eps))
    allowance = tolerance * np.maximum(magnitudes, volume_scale)
    return np.where(is_equal | (distances <= allowance), 0, distances)


def _mismatched_labels(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return a mask of the voxels at which two segmentations disagree, whatever their numbering.

    Labels A and B match if A overlaps B most, and B overlaps A most. Background, which is 0,
    matches only background.
    """
    left_labels = np.unique(left, return_inverse=True)[1].ravel()
    right_labels = np.unique(right, return_inverse=True)[1].ravel()
    # Encode each voxel's pair of labels as one integer, and count the voxels of each pair.
    right_count = int(right_labels.max()) + 1
    pairs, pair_of_voxel, overlaps = np.unique(
        left_labels * right_count + right_labels, return_inverse=True, return_counts=True
    )
    largest_first = np.argsort(-overlaps, kind="stable")
    # Each label, on either side, votes for the pair in which it has its largest overlap.
    votes = np.zeros(len(pairs), int)
    for labels_of_side in divmod(pairs[largest_first], right_count):
        first_occurrences = np.unique(labels_of_side, return_index=True)[1]
        votes[largest_first[first_occurrences]] += 1
    is_unmatched = (votes[pair_of_voxel] < 2).reshape(left.shape)
    return np.asarray(is_unmatched | ((left == 0) != (right == 0)))


def _likely_cause(
    whole: np.ndarray, parts: np.ndarray, differs: np.ndarray, grid: Grid, *, labels: bool
) -> str:
    """Guess the cause from the values and positions of the voxels that `differs` marks."""
    cores = [grid.core(index).slices for index in range(len(grid))]
    differing_cores = [core for core in cores if differs[core].any()]
    if not labels and all(_is_rescaled(whole[core], parts[core]) for core in differing_cores):
        return (
            "the worker normalises each tile by its own values, such as its maximum or mean. Give "
            "it fixed values that were taken from the whole volume"
        )
    # A trial's box has at most two tiles along an axis, so each axis has at most one seam.
    cut_axes = [axis for axis, count in enumerate(grid.counts) if count > 1]
    positions = np.nonzero(differs)
    seam_distances = [np.abs(positions[axis] + 0.5 - grid.tile[axis]) for axis in cut_axes]
    farthest_from_seam = int(np.min(seam_distances, axis=0).max()) + 1
    if farthest_from_seam > _MAX_SEAM_FRACTION * min(grid.tile[axis] for axis in cut_axes):
        return (
            "the differences fill whole tiles. Either the halo is far too small, or the worker "
            "normalises each tile separately, or it uses pooling and needs --align"
        )
    halos = [str(halo + farthest_from_seam) for halo in grid.halo]
    halo = halos[0] if len(set(halos)) == 1 else ",".join(halos)
    return f"the halo is too small, as the differences lie along the seams. Try --halo {halo}"


def _is_rescaled(left: np.ndarray, right: np.ndarray) -> bool:
    """Return whether a scale and an offset explain nearly all of the difference of two arrays."""
    left = np.nan_to_num(np.real(left).astype(np.float64)).ravel()
    right = np.nan_to_num(np.real(right).astype(np.float64)).ravel()
    basis = np.stack([left, np.ones_like(left)], axis=1)
    residual = right - basis @ np.linalg.lstsq(basis, right)[0]
    return bool(np.linalg.norm(residual) < 0.1 * np.linalg.norm(right - left))
