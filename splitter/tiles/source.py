"""Read the tiles of a plan for volumes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, NamedTuple

from gpushard.base import AttemptError, storage
from gpushard.formats import format_table, volume_files
from gpushard.formats.format_table import Format
from gpushard.formats.volumes import levels
from gpushard.formats.volumes.geometry import Box, Grid, scale_lengths
from gpushard.formats.volumes.levels import Levels
from gpushard.formats.volumes.volume import Choice, Target, Volume, pad_array
from gpushard.interfaces.batch import Batch, Data
from gpushard.interfaces.source import Source
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Job, Plan, inputs
from gpushard.job.leases import hold_lease
from gpushard.job.plan_details import TileDetails
from gpushard.splitter.tiles.plan import format_shape

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray


class _WatchedFolder(NamedTuple):
    """What is needed to check a Zarr or N5 input for changes."""

    watch: inputs.ArrayFolderWatch
    #: Returns the files that a part of the volume may be read from.
    files_for: Callable[[tuple[slice, ...]], Iterable[Path]]


class TileSource(Source):
    """The source for volumes.

    Only the plan has a time axis. The grid, the boxes and the arrays that a worker sees all belong
    to one time point. `number` is always the position of a volume among the inputs.
    """

    streams = False

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._details = plan.details_as(TileDetails)
        self._full_grid = self._details.grid
        self._time_axis_count = self._details.time_axes  # This is 0 or 1.
        self.grid = Grid(
            self._full_grid.shape[self._time_axis_count :],
            self._full_grid.tile[self._time_axis_count :],
            self._full_grid.halo[self._time_axis_count :],
            self._full_grid.align[self._time_axis_count :],
        )
        self.filling = plan.options.get("pad")
        self._volume_paths = [Path(entry.path) for entry in plan.inputs[: self._details.named]]
        self._watched_folders: dict[int, _WatchedFolder] = {}
        # The shard that was read last, and the box of the input that was read for that shard.
        self._last_read: tuple[int, Box] | None = None
        self.keys = _volume_names(self._volume_paths, self._details.inner)

    def batches(self, index: int, size: int) -> Iterator[Batch[NumpyArray | dict[str, NumpyArray]]]:
        tiles = {key: self._read_tile(index, number) for number, key in enumerate(self.keys)}
        yield self.make_batch(index, tiles if len(tiles) > 1 else tiles[self.keys[0]])

    def make_batch(self, index: int, data: Data) -> Batch[Data]:
        """Return a batch for the shard's tile, holding `data` that the caller has read."""
        return Batch(data, 1, 1.0, lambda _: self.plan.place(index), fit=partial(self.fit, index))

    def box(self, index: int) -> Box:
        """Return the box of the shard's tile, including the halo."""
        return self.grid.box(index % len(self.grid))

    def read(self, index: int, number: int, box: Box) -> NumpyArray:
        """Read any box of a volume at the shard's time point. Several threads may read at once."""
        input_box = self._box_in_input(index, box)
        self._last_read = (index, input_box)
        with self._open(number) as volume:
            array: NumpyArray = volume.get(input_box.slices)
        if self._time_axis_count:
            array = array[0]
        return array

    def levels(self, number: int, method: str | None = None) -> Levels | None:
        """Return the levels of --normalize, or else the levels that `method` gives, or None.

        The levels for `method` are measured once, and cached in the job folder.
        """
        if self._details.levels or not method:
            return self._planned_levels(number)
        path = self.job.levels(number, method)
        with hold_lease(self.job.lock("levels"), "measuring the volume"):
            with suppress(FileNotFoundError, ValueError, TypeError):
                return Levels(**storage.read_json(path))
            with self._open(number) as volume:
                measured = levels.measure(volume, len(self._full_grid.shape), method)
            inputs.verify(self.job, [self.plan.inputs[number]])
            storage.replace_json(path, asdict(measured))
        return measured

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        """Write the shard's tile of each volume to a file, with the volume's metadata."""
        tally.records = 1
        shape = self._padded_shape(index)
        corner = self._spatial_box_in_input(index).start
        for number, staged_path in enumerate(self._staged_paths(path)):
            array = self._read_tile(index, number)
            with self._open(number) as volume:
                metadata = volume.metadata
            attributes = {key: value for key, value in metadata.attributes.items() if key != "axes"}
            metadata = replace(metadata, attributes=attributes, interval=None, start_time=0.0)
            target = Target(array.shape, array.dtype, shape, metadata, corner=corner)
            with volume_files.create_volume(
                staged_path, self._staged_format(number), target
            ) as put:
                put(Box((0,) * len(shape), shape), array)
            alive()

    def placeholders(self, index: int, staged: Path) -> dict[str, str]:
        """Return {input1}, {input2} and so on, and the tile's position, such as {x0} and {nx}."""
        box = self._spatial_box_in_input(index)
        values = {
            f"input{number}": str(path) for number, path in enumerate(self._staged_paths(staged), 1)
        }
        # A box lists Z first and X last. An image has no Z, and counts as a single plane.
        spans = [*reversed(box.spans), (0, 1)]
        for axis, (start, stop) in zip("xyz", spans, strict=False):
            values[f"{axis}0"] = str(start)
            values[f"{axis}1"] = str(stop)
            values[f"n{axis}"] = str(stop - start)
        if self._time_axis_count:
            values["t0"] = str(self._box_in_input(index, self.box(index)).start[0])
        values["box"] = str(box)
        return values

    def name(self, index: int) -> str:
        path = self._volume_paths[0]
        stem = path.stem
        if volume_files.is_ome(path.name):  # A staged tile has no OME metadata.
            stem = stem[: -len(".ome")]
        return stem + volume_files.suffix_for(self._staged_format(0), path.name)

    def fit(
        self, index: int, result: NumpyArray, scale: Sequence[Sequence[int]] = ()
    ) -> NumpyArray:
        """Check a worker's array for a tile, crop the padding off, and restore any time axis.

        If the result differs in size from the tile, `scale` has a fraction for each axis.
        """
        scale = scale or [(1, 1)] * len(self.grid.shape)
        padded_shape = scale_lengths(self._padded_shape(index), scale)
        box_shape = scale_lengths(self.box(index).shape, scale)
        if result.dtype.kind not in "biufc":
            raise AttemptError(
                f"the result for a tile is {result.dtype}; it must be one array of numbers"
            )
        crop: tuple[slice | None, ...] = tuple(slice(length) for length in box_shape)
        if self._time_axis_count:
            crop = (None, *crop)
        for shape in (padded_shape, box_shape):
            if result.shape[: len(shape)] == shape and result.ndim <= len(shape) + 1:
                return result[crop]
            # File formats may add or drop axes of length 1.
            if _squeezed(result.shape) == _squeezed(shape):
                return result.reshape(shape)[crop]
        raise AttemptError(
            f"the result is {format_shape(result.shape)} for a tile of "
            f"{format_shape(padded_shape)}. It must keep the tile's shape, halo included, and may "
            "add channels after it. If the network pools, use --align. If the network crops, pad "
            "its result back to the tile's shape"
        )

    def check_untouched(self, index: int) -> None:
        """Reject inputs that have changed. In a Zarr or N5 folder, check the files just read."""
        box = self._box_in_input(index, self.box(index))
        if self._last_read:
            last_index, last_box = self._last_read
            if last_index == index:
                box = last_box
        for number, entry in enumerate(self.plan.inputs):
            if entry.kind != inputs.ARRAY_FOLDER:
                inputs.check_untouched(self.job, entry)
                continue
            if number not in self._watched_folders:
                watch = inputs.ArrayFolderWatch(self.job, entry)
                watch.check_untouched([])
                with self._open(number) as volume:
                    self._watched_folders[number] = _WatchedFolder(watch, volume.files)
            folder = self._watched_folders[number]
            folder.watch.check_untouched(folder.files_for(box.slices))

    def _open(self, number: int) -> AbstractContextManager[Volume]:
        details = self._details
        choice = Choice(details.series, details.channels)
        return volume_files.open_volume(
            self._volume_paths[number], details.inner[number], details.axes_of(number), choice
        )

    def _planned_levels(self, number: int) -> Levels | None:
        planned = self._details.levels
        return Levels(**planned[number]) if planned else None

    def _padded_shape(self, index: int) -> tuple[int, ...]:
        return self.grid.padded_shape(index % len(self.grid))

    def _box_in_input(self, index: int, box: Box) -> Box:
        """Convert a box of the grid to the input's coordinates, with the shard's time point.

        The coordinates differ in a trial, whose grid covers only a part of the input.
        """
        time_spans = self._full_grid.core(index).spans[: self._time_axis_count]
        origin = self._details.origin or [0] * len(self._full_grid.shape)
        axes = zip(time_spans + box.spans, origin, strict=True)
        return Box.from_spans([(start + offset, stop + offset) for (start, stop), offset in axes])

    def _spatial_box_in_input(self, index: int) -> Box:
        """Return the box of the shard's tile in the input's coordinates, without the time axis."""
        return Box.from_spans(
            self._box_in_input(index, self.box(index)).spans[self._time_axis_count :]
        )

    def _staged_format(self, number: int) -> Format:
        """Return the format of a command's {input}. A tile of a folder format is staged as .npy."""
        format = format_table.find_by_name(self._details.formats[number])
        if not format or format.folder_test:
            return format_table.NPY
        return format

    def _staged_paths(self, first: Path) -> list[Path]:
        """Return the staged file of each volume, given the staged file of the first volume."""
        paths = [first]
        for number, path in enumerate(self._volume_paths[1:], 1):
            suffix = volume_files.suffix_for(self._staged_format(number), path.name)
            paths.append(first.with_name(f"{number + 1}-{first.stem}{suffix}"))
        return paths

    def _read_tile(self, index: int, number: int) -> NumpyArray:
        """Read the shard's tile of a volume, apply --normalize, and pad to the aligned shape."""
        array = self.read(index, number, self.box(index))
        if planned_levels := self._planned_levels(number):
            array = planned_levels.normalise(array)
        lengths = zip(self._padded_shape(index), array.shape, strict=False)
        padding = [(0, padded - actual) for padded, actual in lengths]
        return pad_array(array, padding, self.filling or "edge")


def _volume_names(paths: Sequence[Path], inner_paths: Sequence[str | None]) -> list[str]:
    """Name each volume after its dataset or file. If names repeat, use input1, input2 and so on."""
    names = [PurePath(inner or path).stem for path, inner in zip(paths, inner_paths, strict=True)]
    if len(set(names)) < len(names):
        return [f"input{number}" for number in range(1, len(names) + 1)]
    return names


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length > 1]
