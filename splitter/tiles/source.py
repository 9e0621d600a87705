"""Read the tiles of a plan for volumes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from gpushard.base import AttemptError, storage
from gpushard.formats import format_table, volume_files
from gpushard.formats.format_table import Format
from gpushard.formats.volumes import levels
from gpushard.formats.volumes.geometry import Box, Grid, scaled
from gpushard.formats.volumes.levels import Levels
from gpushard.formats.volumes.volume import Choice, Target, Volume, filled
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.source import Source
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Job, Plan, inputs
from gpushard.job.leases import taking_turns
from gpushard.job.plan_details import TileDetails
from gpushard.splitter.tiles.plan import by


class TileSource(Source):
    """Time shows only in the plan. A worker's grid, boxes and arrays are of one time point."""

    streams = False

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._details = plan.details_as(TileDetails)
        self._whole = self._details.grid
        self._frames = self._details.time_axes
        self.grid = Grid(*(values[self._frames :] for values in vars(self._whole).values()))
        self.filling = plan.options.get("pad")
        axes = map(self._details.axes_of, range(self._details.named))
        paths = map(Path, plan.paths[: self._details.named])
        self._places = list(zip(paths, self._details.inner, axes, strict=True))
        self._watches: dict[int, tuple[inputs.ArrayFolderWatch, Callable[[Any], Any]]] = {}
        self._read_around: tuple[int, Box] | None = None  # the shard last read, and how far
        keys = [PurePath(inner or path).stem for path, inner, _ in self._places]
        self.keys = (
            keys if len(set(keys)) == len(keys) else [f"input{n + 1}" for n in range(len(keys))]
        )

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        tiles = {key: self._tile(index, number) for number, key in enumerate(self.keys)}
        yield self.batch_of(index, tiles if len(tiles) > 1 else tiles.popitem()[1])

    def batch_of(self, index: int, data: Any) -> Batch[Any]:
        return Batch(data, 1, 1.0, lambda _: self.plan.place(index), fit=partial(self.fit, index))

    def box(self, index: int) -> Box:
        return self.grid.box(index % len(self.grid))

    def read(self, index: int, number: int, box: Box) -> Any:
        """Several threads may read at once."""
        placed = self._placed(index, box)
        self._read_around = index, placed
        with self._opened(number) as found:
            array = found.get(placed.slices)
        return array[0] if self._frames else array

    def levels(self, number: int, method: str | None = None) -> Levels | None:
        if self._details.levels or not method:
            return self._planned_levels(number)
        path = self.job.levels(number, method)
        with taking_turns(self.job.lock("levels"), "measuring the volume"):
            with suppress(FileNotFoundError, ValueError, TypeError):
                return Levels(**storage.read_json(path))
            with self._opened(number) as volume:
                found = levels.measure(volume, len(self._whole.shape), method)
            inputs.verify(self.job, [self.plan.inputs[number]])
            storage.replace_json(path, asdict(found))
        return found

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        tally.records = 1
        shape, corner = self.grid.padded(index % len(self.grid)), self._in_file(index).start
        for number, other in enumerate(self._staged(path)):
            array = self._tile(index, number)
            with self._opened(number) as found:
                metadata = found.metadata
            attributes = {key: value for key, value in metadata.attributes.items() if key != "axes"}
            metadata = replace(metadata, attributes=attributes, interval=None, start_time=0.0)
            target = Target(array.shape, array.dtype, shape, metadata, corner=corner)
            with volume_files.created(other, self._format(number), target) as put:
                put(Box((0,) * len(shape), shape), array)
            alive()

    def placeholders(self, index: int, staged: Path) -> dict[str, str]:
        box = self._in_file(index)
        values = {f"input{n}": str(path) for n, path in enumerate(self._staged(staged), 1)}
        for axis, (start, stop) in zip("xyz", [*box.spans[::-1], (0, 1)], strict=False):
            values |= {f"{axis}0": str(start), f"{axis}1": str(stop), f"n{axis}": str(stop - start)}
        if self._frames:
            values["t0"] = str(self._placed(index, self.box(index)).start[0])
        return {**values, "box": str(box)}

    def name(self, index: int) -> str:
        path = self._places[0][0]
        stem = path.stem[
            : -len(".ome") if volume_files.is_ome(path.name) else None
        ]  # tiles are plain
        return stem + volume_files.suffix_for(self._format(0), path.name)

    def fit(self, index: int, result: Any, scale: Sequence[Sequence[int]] = ()) -> Any:
        scale = scale or [(1, 1)] * len(self.grid.shape)
        padded = scaled(self.grid.padded(index % len(self.grid)), scale)
        shape = scaled(self.box(index).shape, scale)
        if result.dtype.kind not in "biufc":
            raise AttemptError(
                f"the result for a tile is {result.dtype}; it must be one array of numbers"
            )
        kept = (None,) * self._frames + tuple(map(slice, shape))
        for spatial in (padded, shape):
            if result.shape[: len(spatial)] == spatial and result.ndim <= len(spatial) + 1:
                return result[kept]
            # Formats add or drop axes of length 1.
            if [n for n in result.shape if n > 1] == [n for n in spatial if n > 1]:
                return result.reshape(spatial)[kept]
        raise AttemptError(
            f"the result is {by(result.shape)} for a tile of {by(padded)}. It must keep the tile's "
            "shape, halo included, and may add channels after it. A network that pools needs "
            "--align, and one that crops must be padded back"
        )

    def check_untouched(self, index: int) -> None:
        box = self._placed(index, self.box(index))
        box = self._read_around[1] if self._read_around and self._read_around[0] == index else box
        for number, entry in enumerate(self.plan.inputs):
            if entry.kind != inputs.ARRAY_FOLDER:
                inputs.check_untouched(self.job, entry)
                continue
            if number not in self._watches:
                watch = inputs.ArrayFolderWatch(self.job, entry)
                watch.check_untouched([])
                with self._opened(number) as found:
                    self._watches[number] = watch, found.files
            watch, files = self._watches[number]
            watch.check_untouched(files(box.slices))

    def _opened(self, number: int) -> AbstractContextManager[Volume]:
        choice = Choice(self._details.series, self._details.channels)
        return volume_files.opened(*self._places[number], choice)

    def _planned_levels(self, number: int) -> Levels | None:
        planned = self._details.levels
        return Levels(**planned[number]) if planned else None

    def _placed(self, index: int, box: Box) -> Box:
        """Where a box lies in the input, with its time. The grid of a trial covers only a part."""
        time = self._whole.core(index).spans[: self._frames]
        origin = self._details.origin or [0] * len(self._whole.shape)
        spans = zip(time + box.spans, origin, strict=True)
        return Box.of([(start + at, stop + at) for (start, stop), at in spans])

    def _in_file(self, index: int) -> Box:
        return Box.of(self._placed(index, self.box(index)).spans[self._frames :])

    def _format(self, number: int) -> Format:
        """Of a command's {input}, which is a single file even where the volume is a folder."""
        format = format_table.named(self._details.formats[number])
        return format_table.NPY if not format or format.folder_test else format

    def _staged(self, first: Path) -> list[Path]:
        paths = [first]
        for number, (path, *_) in enumerate(self._places[1:], 1):
            suffix = volume_files.suffix_for(self._format(number), path.name)
            paths.append(first.with_name(f"{number + 1}-{first.stem}{suffix}"))
        return paths

    def _tile(self, index: int, number: int) -> Any:
        """Normalised, and filled up to its aligned shape."""
        array = self.read(index, number, self.box(index))
        array = found.applied(array) if (found := self._planned_levels(number)) else array
        sides = zip(self.grid.padded(index % len(self.grid)), array.shape, strict=False)
        return filled(array, [(0, want - has) for want, has in sides], self.filling or "edge")
