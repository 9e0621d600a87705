"""Images and volumes: a shard is a tile, which is read with a halo of its neighbours' voxels."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from gpushard.base import AttemptError, InputError, UsageError, console
from gpushard.formats import kinds as formats
from gpushard.formats.kinds import Format
from gpushard.formats.volumes import files as volume_files
from gpushard.formats.volumes.geometry import Box, Grid
from gpushard.formats.volumes.volume import Metadata, Target, Volume
from gpushard.interfaces.source import Batch, Source, Tally
from gpushard.job import Job, Plan, Shard, inputs
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import MAX_SHARDS, SIZES, SplitOptions

_COSTLY = 3


def make_plan(job: Job, names: list[Named], options: SplitOptions, folder: Path) -> Plan:
    if options.given().keys() & SIZES:
        raise UsageError(
            "A volume's shards are its tiles, so give --tile without another size for them."
        )
    options.allow_only("volumes", "tile", "halo", "align", "inner", "paired")
    entries = tuple(inputs.fingerprint(job, named.path) for named in names)
    found = [_inspect(named) for named in names]
    for named, one in zip(names, found, strict=True):
        if one.shape != found[0].shape:
            raise InputError(
                f"Volumes that are tiled together must have one shape, but {named} is "
                f"{_by(one.shape)} and {names[0]} is {_by(found[0].shape)}."
            )
    grid = _grid(found[0], names[0], options)
    voxel_bytes = math.prod(found[0].shape[len(grid.shape) :]) * sum(
        v.dtype.itemsize for v in found
    )
    shards = shards_of(grid, voxel_bytes)
    sizes = [shard.weight // voxel_bytes for shard in shards]
    cost = sum(sizes) / math.prod(grid.shape)
    channels = "".join(f" with {length} channels" for length in found[0].shape[len(grid.shape) :])
    console.say(
        f"Read as {_by(grid.shape)} voxels of {found[0].dtype}{channels}: "
        f"{console.count(len(grid), 'tile')} ({_by(grid.counts)}), the largest "
        f"{_by(grid.padded(sizes.index(max(sizes))))} with its halo. "
        f"The overlap adds {cost - 1:.0%} to the voxels computed."
    )
    if cost > _COSTLY:
        console.warn("most of the work will go into halos. A larger --tile would save it.")
    if len(grid) > 1 and not any(grid.halo):
        console.warn("without --halo, seams may show, and labels cannot be joined across them.")
    details = {
        "grid": asdict(grid),
        "inner": [named.inner for named in names],
        "formats": [volume_files.format_of(named.path).name for named in names],
    }
    return Plan("tiles", "tiles", entries, options.given(), details, shards)


def shards_of(grid: Grid, voxel_bytes: int) -> tuple[Shard, ...]:
    return tuple(
        Shard(0, at, at + 1, math.prod(grid.padded(at)) * voxel_bytes) for at in range(len(grid))
    )


def _inspect(named: Named) -> Volume:
    with volume_files.opened(named.path, named.inner) as found:
        if found.dtype.kind not in "biufc" or not 2 <= len(found.shape) <= 4 or 0 in found.shape:
            raise InputError(
                f"{named} holds {found.dtype} of shape {found.shape}. Tiling needs numbers along "
                "two or three axes, and perhaps channels after them."
            )
        found.get(tuple(slice(n - 1, n) for n in found.shape))  # a cut-off file shows now
        return found


def _grid(found: Volume, named: Named, options: SplitOptions) -> Grid:
    given = {
        "tile": options.tile or (),
        "halo": options.halo or (0,),
        "align": options.align or (1,),
    }
    axes = max(map(len, given.values()))
    if axes == 1:
        axes = min(3, len(found.shape) - found.has_channels)
    for name, values in given.items():
        if len(values) not in (1, axes) or axes > 3 or len(found.shape) - axes not in (0, 1):
            raise UsageError(
                f"--{name} {','.join(map(str, values))} does not suit {named}, which is "
                f"{_by(found.shape)}. Give --tile, --halo and --align each as one number, or all "
                "as Z,Y,X or Y,X. Only a last axis of channels can be left out."
            )
    grid = Grid(found.shape[:axes], *(values * (axes // len(values)) for values in given.values()))
    if any(
        align > max(length, tile)
        for align, length, tile in zip(grid.align, grid.shape, grid.tile, strict=True)
    ):
        raise UsageError(
            f"--align {_by(grid.align)} is larger than both the tile and the volume, "
            f"{_by(grid.shape)}. It is the network's pooling factor, such as 8."
        )
    if math.prod(grid.counts) > MAX_SHARDS:
        raise UsageError(
            f"That makes {math.prod(grid.counts):,} tiles, and the limit is {MAX_SHARDS:,}. "
            "Raise --tile."
        )
    return grid


class TileSource(Source):
    streams = False

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self.grid = Grid(**plan.details["grid"])
        self._places = list(zip(map(Path, plan.paths), plan.details["inner"], strict=True))
        self._watches: dict[int, tuple[inputs.ArrayFolderWatch, Callable[[Any], Any]]] = {}
        keys = [PurePath(inner or path).stem for path, inner in self._places]
        self.keys = (
            keys if len(set(keys)) == len(keys) else [f"input{n + 1}" for n in range(len(keys))]
        )

    def batches(self, index: int, size: int) -> Iterator[Batch]:
        tiles = {key: self._read(index, number)[0] for number, key in enumerate(self.keys)}
        data = tiles if len(tiles) > 1 else tiles.popitem()[1]
        yield Batch(data, 1, 1.0, lambda _: self.plan.place(index), fit=partial(self.fit, index))

    def stage(self, index: int, path: Path, tally: Tally, alive: Callable[[], None]) -> None:
        tally.records = 1
        for number, other in enumerate(self._staged(path)):
            array, metadata = self._read(index, number)
            shape = self.grid.padded(index)
            corner = self._box(index).start
            target = Target(array.shape, array.dtype, shape, metadata, corner=corner)
            with volume_files.created(other, self._format(number), target) as put:
                put(Box((0,) * len(shape), shape), array)
            alive()

    def placeholders(self, index: int, staged: Path) -> dict[str, str]:
        box = self._box(index)
        values = {f"input{n}": str(path) for n, path in enumerate(self._staged(staged), 1)}
        for axis, (start, stop) in zip("xyz", [*box.spans[::-1], (0, 1)], strict=False):
            values |= {f"{axis}0": str(start), f"{axis}1": str(stop), f"n{axis}": str(stop - start)}
        return {**values, "box": str(box)}

    def name(self, index: int) -> str:
        path = self._places[0][0]
        return path.stem + volume_files.suffix_for(self._format(0), path.name)

    def fit(self, index: int, result: Any) -> Any:
        shape = self.grid.box(index).shape
        if result.dtype.kind not in "biufc":
            raise AttemptError(
                f"the result for a tile is {result.dtype}; it must be one array of numbers"
            )
        for spatial in (self.grid.padded(index), shape):
            if result.shape[: len(spatial)] == spatial and result.ndim <= len(spatial) + 1:
                return result[tuple(map(slice, shape))]
            # Formats add or drop axes of length 1.
            if [n for n in result.shape if n > 1] == [n for n in spatial if n > 1]:
                return result.reshape(spatial)[tuple(map(slice, shape))]
        raise AttemptError(
            f"the result is {_by(result.shape)} for a tile of {_by(self.grid.padded(index))}. It "
            "must keep the tile's shape, halo included, and may add channels after it. For a "
            "network that pools, split with --align"
        )

    def check_untouched(self, index: int) -> None:
        for number, entry in enumerate(self.plan.inputs):
            if entry.kind != inputs.ARRAY_FOLDER:
                inputs.check_untouched(self.job, entry)
                continue
            if number not in self._watches:
                watch = inputs.ArrayFolderWatch(self.job, entry)
                watch.check_untouched([])
                with volume_files.opened(*self._places[number]) as found:
                    self._watches[number] = watch, found.files
            watch, files = self._watches[number]
            watch.check_untouched(files(self._box(index).slices))

    def _box(self, index: int) -> Box:
        """Where a tile lies in the input. The grid of a trial covers only a part of that."""
        origin = self.plan.details.get("origin", [0] * len(self.grid.shape))
        spans = zip(self.grid.box(index).spans, origin, strict=True)
        return Box.of([(start + at, stop + at) for (start, stop), at in spans])

    def _format(self, number: int) -> Format:
        """Of a command's {input}, which is a single file even where the volume is a folder."""
        format = formats.named(self.plan.details["formats"][number])
        return formats.NPY if not format or format.folder_test else format

    def _staged(self, first: Path) -> list[Path]:
        paths = [first]
        for number, (path, _) in enumerate(self._places[1:], 1):
            suffix = volume_files.suffix_for(self._format(number), path.name)
            paths.append(first.with_name(f"{number + 1}-{first.stem}{suffix}"))
        return paths

    def _read(self, index: int, number: int) -> tuple[Any, Metadata]:
        box = self._box(index)
        with volume_files.opened(*self._places[number]) as found:
            array = found.get(box.slices)
        padding = [
            (0, want - has) for want, has in zip(self.grid.padded(index), box.shape, strict=True)
        ]
        if any(after for _, after in padding):
            array = np.pad(array, padding + [(0, 0)] * (array.ndim - len(padding)), "edge")
        return array, found.metadata


def _by(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))
