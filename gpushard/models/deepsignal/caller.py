"""The engine that joins a checkpoint to a job's feature rows or reads."""

import math
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from gpushard.base import InputError, UsageError, flags
from gpushard.formats import call_tables
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import BatchResults, Engine, Loaded, TableResults, refuse_nan
from gpushard.interfaces.record_kinds import Files, Rows, first_rows
from gpushard.interfaces.source import Source
from gpushard.job import InputWarning, WorkerSpec
from gpushard.job.result_details import TableForm
from gpushard.models.deepsignal import folded, rows
from gpushard.models.deepsignal.feature_feed import FeatureFeed
from gpushard.models.deepsignal.network import Forward
from gpushard.models.deepsignal.options import ReadOptions
from gpushard.models.deepsignal.rows import Shape
from gpushard.models.deepsignal.weights import SIGNALS_PER_POSITION, Weights
from gpushard.models.files import Model
from gpushard.models.options import ModelOptions, RuntimeOptions
from gpushard.models.runtimes import has_gpu, runtime_table
from gpushard.models.runtimes.operations import Floats
from gpushard.models.runtimes.runtime_table import Runtime

if TYPE_CHECKING:
    from gpushard.models.deepsignal.read_feed import ReadFeed


class Feed(Protocol):
    def batches(
        self, index: int, size: int, remarks: list[InputWarning]
    ) -> Iterator[Batch[Any]]: ...


def load(found: Model, worker: WorkerSpec) -> Loaded:
    return _Checkpoint(found, worker).engine


class _Checkpoint:
    """It starts its runtime only with its first dataset, as the feed for that may have to fork."""

    def __init__(self, found: Model, worker: WorkerSpec) -> None:
        self._found = found
        self._worker = worker
        self._note = ""
        if found.files == [found.path]:  # a checkpoint has several files, and a folded model one
            self._weights = folded.load(found.path)
        else:
            assert worker.job
            self._weights, path = folded.of_checkpoint(found.path, worker.job)
            self._note = f" The folded model is {path}."
        self._reads: ReadFeed | None = None
        self._runtime: Runtime | None = None
        self._networks: dict[Shape, Forward] = {}

    def engine(self, source: Source) -> Engine:
        feed, shape = self._feed(source)
        name = self._worker.options(RuntimeOptions).runtime
        precision = self._worker.options(ModelOptions).precision or "float32"
        runtime = self._runtime = self._runtime or runtime_table.choose(name, precision)
        if shape not in self._networks:
            self._networks[shape] = Forward(self._weights, shape, runtime, precision)
        caller = Caller(self._networks[shape], feed, self._worker.common.allow_nan)
        caller.note = f"Computing with {runtime.title}, in {precision}.{self._note}"
        if not (name or has_gpu() or runtime_table.ONNX.is_installed()):
            caller.note += " On the CPU, gpushard's `onnx` extra would be faster."
        return caller

    def _feed(self, source: Source) -> tuple[Feed, Shape]:
        options = self._worker.options(ReadOptions)
        feed: Feed
        if isinstance(source, Files):
            from gpushard.models.deepsignal import read_feed, settings  # these need HDF5

            named = _named_shape(self._weights) or Shape(17, 360)
            bases, signals = options.kmer_len, options.cent_signals_len
            shape = Shape(bases or named.bases, signals or named.signals)
            self._reads = self._reads or read_feed.ReadFeed(settings.of(self._worker, shape))
            feed, place = self._reads.turned_to(source), "--kmer-len and --cent-signals-len"
        elif not isinstance(source, Rows):
            raise UsageError(
                "A deepsignal checkpoint needs a feature file, or a folder of fast5 files."
            )
        elif given := [flag.spelled for flag, _ in flags.changed(options)]:
            raise UsageError(f"{', '.join(given)} applies to fast5 files, not to features.")
        else:
            _, first = first_rows(source, 1)
            shape, place = rows.shape_of(first.data[0], first.locate(0)), first.locate(0)
            feed = FeatureFeed(source, shape, self._worker.common.allow_nan)
        _check_fit(self._found, self._weights, shape, place)
        return feed, shape


class Caller(Engine):
    def __init__(
        self,
        forward: Callable[..., Callable[[], Floats]],
        feed: Feed,
        allow_nan: bool,
    ) -> None:
        self._forward = forward
        self._feed = feed
        self._allow_nan = allow_nan
        self._remarks: list[InputWarning] = []
        self.default_batch_size = 1024 if has_gpu() else 256

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        self._remarks = []
        return self._feed.batches(index, size, self._remarks)

    def remarks(self) -> list[InputWarning]:
        return self._remarks

    def names_records(self, batch: Batch[Any], results: BatchResults) -> bool:
        return True

    def compute(self, batch: Batch[Any], size: int) -> Callable[[], Floats]:
        data = batch.data
        wait = self._forward(data["bases"], data["events"], data["signals"], size)
        if batch.progress >= 1:  # no later batch would wait for it, and count the time as computing
            wait()
        return wait

    def finish(self, batch: Batch[Any], computed: Any) -> TableResults:
        probabilities = computed()
        if not self._allow_nan:
            refuse_nan(probabilities, batch)
        table = call_tables.of_sites(batch.data["site"], batch.data["kmer"], probabilities)
        return TableResults(table, TableForm.CALLS)


def _check_fit(model: Model, weights: Weights, shape: Shape, place: str) -> None:
    """A checkpoint fixes S only to within 16, and k not at all. Its name usually gives both."""
    variant = weights.variant
    most = variant.positions * SIGNALS_PER_POSITION
    if most and math.ceil(shape.signals / SIGNALS_PER_POSITION) != variant.positions:
        raise InputError(
            f"{place}: a row has {shape.signals} signals, and the model {model.path} takes "
            f"{most - SIGNALS_PER_POSITION + 1} to {most}. Extract with the --cent_signals_len "
            "that it was trained with."
        )
    named = _named_shape(weights)
    if not named or (most and not 0 <= most - named.signals < SIGNALS_PER_POSITION):
        return
    if (variant.sequence and named.bases != shape.bases) or (
        most and named.signals != shape.signals
    ):
        raise InputError(
            f"{place}: a row has {shape.bases} bases and {shape.signals} signals, but by its "
            f"name the model {weights.checkpoint} was trained on {named.bases} and "
            f"{named.signals}. Extract with those settings, or rename the checkpoint if its name "
            "is wrong."
        )


def _named_shape(weights: Weights) -> Shape | None:
    found = re.search(r"bn_(\d+)\.sn_(\d+)", weights.checkpoint)
    return Shape(int(found[1]), int(found[2])) if found else None
