"""The engine that joins a checkpoint to a job's feature rows or reads."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from gpushard.base import InputError, UsageError, flags
from gpushard.interfaces.engine import BatchResults, Engine, TextResults, refuse_nan
from gpushard.interfaces.source import Batch, Files, Rows, Source, first_rows
from gpushard.job import Remark, WorkerSpec
from gpushard.models.deepsignal import folded, rows
from gpushard.models.deepsignal.feature_feed import FeatureFeed
from gpushard.models.deepsignal.network import Forward
from gpushard.models.deepsignal.options import ReadOptions
from gpushard.models.deepsignal.rows import Shape
from gpushard.models.deepsignal.weights import SIGNALS_PER_POSITION, Weights
from gpushard.models.files import Model
from gpushard.models.options import ModelOptions, RuntimeOptions
from gpushard.models.runtimes import has_gpu, kinds as runtimes
from gpushard.models.runtimes.operations import Floats


class Feed(Protocol):
    def batches(self, index: int, size: int, remarks: list[Remark]) -> Iterator[Batch]: ...


def load(found: Model, worker: WorkerSpec, source: Source) -> Engine:
    if found.files == [found.path]:  # a checkpoint has several files, and a folded model one
        weights, note = folded.load(found.path), ""
    else:
        weights, path = folded.of_checkpoint(found.path, source.job)
        note = f" The folded model is {path}."
    feed, shape = _feed(found, weights, worker, source)  # it may fork, so no runtime is started yet
    name = worker.options(RuntimeOptions).runtime
    precision = worker.options(ModelOptions).precision or "float32"
    runtime = runtimes.choose(name, precision)
    caller = Caller(Forward(weights, shape, runtime, precision), feed, worker.common.allow_nan)
    caller.note = f"Computing with {runtime.title}, in {precision}.{note}"
    if not (name or has_gpu() or runtimes.ONNX.is_installed()):
        caller.note += " On the CPU, gpushard's `onnx` extra would be faster."
    return caller


def _feed(found: Model, weights: Weights, worker: WorkerSpec, source: Source) -> tuple[Feed, Shape]:
    options, allow_nan = worker.options(ReadOptions), worker.common.allow_nan
    feed: Feed
    if isinstance(source, Files):
        from gpushard.models.deepsignal import read_feed, settings  # these need HDF5

        named = _named_shape(weights) or Shape(17, 360)
        shape = Shape(options.kmer_len or named.bases, options.cent_signals_len or named.signals)
        feed = read_feed.ReadFeed(source, settings.of(worker, shape))
        place = "--kmer-len and --cent-signals-len"
    elif not isinstance(source, Rows):
        raise UsageError(
            "A deepsignal checkpoint needs a feature file, or a folder of fast5 files."
        )
    elif given := [flag.spelled for flag, _ in flags.given(options)]:
        raise UsageError(f"{', '.join(given)} applies to fast5 files, not to features.")
    else:
        _, first = first_rows(source, 1)
        shape, place = rows.shape_of(first.data[0], first.locate(0)), first.locate(0)
        feed = FeatureFeed(source, shape, allow_nan)
    _check_fit(found, weights, shape, place)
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
        self._remarks: list[Remark] = []
        self.default_batch_size = 1024 if has_gpu() else 256

    def batches(self, index: int, size: int) -> Iterator[Batch]:
        self._remarks = []
        return self._feed.batches(index, size, self._remarks)

    def remarks(self) -> list[Remark]:
        return self._remarks

    def names_records(self, batch: Batch, results: BatchResults) -> bool:
        return True

    def compute(self, batch: Batch, size: int) -> Callable[[], Floats]:
        data = batch.data
        wait = self._forward(data["bases"], data["events"], data["signals"], size)
        if batch.progress >= 1:  # no later batch would wait for it, and count the time as computing
            wait()
        return wait

    def finish(self, batch: Batch, computed: Any) -> TextResults:
        probabilities = computed()
        if not self._allow_nan:
            refuse_nan(probabilities, batch)
        return TextResults(
            rows.calls(batch.data["site"], batch.data["kmer"], probabilities), batch.count
        )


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
