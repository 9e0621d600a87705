"""The engine that joins a checkpoint to a job's feature rows or reads."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from gpushard.base import InputError, UsageError, flags
from gpushard.interfaces.engine import Engine, TextResults, refuse_nan
from gpushard.interfaces.source import Batch, Files, Rows, Source, first_rows
from gpushard.job import Remark, WorkerSpec
from gpushard.models.deepsignal import rows, settings, weights
from gpushard.models.deepsignal.feeds import FeatureFeed, ReadFeed
from gpushard.models.deepsignal.options import ReadOptions
from gpushard.models.deepsignal.rows import Shape
from gpushard.models.deepsignal.weights import SIGNALS_PER_POSITION, Floats, Variant, Weights
from gpushard.models.files import Model
from gpushard.models.options import ModelOptions
from gpushard.models.runtimes import has_gpu, tensorflow


def load(found: Model, worker: WorkerSpec, source: Source) -> Engine:
    options, allow_nan = worker.options(ReadOptions), worker.common.allow_nan
    feed: FeatureFeed | ReadFeed
    if isinstance(source, Files):
        named = _named_shape(found) or Shape(17, 360)
        shape = Shape(options.kmer_len or named.bases, options.cent_signals_len or named.signals)
        feed = ReadFeed(source, settings.of(worker, shape))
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
    folded = _read(found, worker)
    _check_fit(found, folded.variant, shape, place)
    from gpushard.models.deepsignal.network import Network

    # On a CPU the LSTM wants a large batch, and the convolutions one that fits in the cache.
    network = Network(folded, None if has_gpu() else 32, worker.options(ModelOptions).precision)
    return Caller(network.probabilities, feed, allow_nan)


class Caller(Engine):
    def __init__(
        self, forward: Callable[..., Floats], feed: FeatureFeed | ReadFeed, allow_nan: bool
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

    def compute(self, batch: Batch, size: int) -> Floats:
        data = batch.data
        return self._forward(data["bases"], data["events"], data["signals"], size)

    def finish(self, batch: Batch, computed: Any) -> TextResults:
        if not self._allow_nan:
            refuse_nan(computed, batch)
        return TextResults(
            rows.calls(batch.data["site"], batch.data["kmer"], computed), batch.count
        )


def _read(model: Model, worker: WorkerSpec) -> Weights:
    tf = tensorflow.start(worker)
    try:
        reader = tf.train.load_checkpoint(str(model.path))
        variant = weights.variant_of(reader.get_variable_to_shape_map())
        if variant is None:
            raise UsageError(
                f"--model {model.path} is a TensorFlow checkpoint, but not one that deepsignal "
                "0.2.0 could load; those from 0.1.6 and older name their variables differently. "
                "For another network, use --python."
            )
        return weights.fold(reader.get_tensor, variant)
    except (tf.errors.OpError, IndexError, ValueError) as error:
        raise UsageError(
            f"--model {model.path} is damaged or incomplete: {error}. Copy it again."
        ) from error


def _check_fit(model: Model, variant: Variant, shape: Shape, place: str) -> None:
    """A checkpoint fixes S only to within 16, and k not at all. Its name usually gives both."""
    most = variant.positions * SIGNALS_PER_POSITION
    if most and math.ceil(shape.signals / SIGNALS_PER_POSITION) != variant.positions:
        raise InputError(
            f"{place}: a row has {shape.signals} signals, and the model {model.path} takes "
            f"{most - SIGNALS_PER_POSITION + 1} to {most}. Extract with the --cent_signals_len "
            "that it was trained with."
        )
    named = _named_shape(model)
    if not named or (most and not 0 <= most - named.signals < SIGNALS_PER_POSITION):
        return
    if (variant.sequence and named.bases != shape.bases) or (
        most and named.signals != shape.signals
    ):
        raise InputError(
            f"{place}: a row has {shape.bases} bases and {shape.signals} signals, but by its "
            f"name the model {model.path.name} was trained on {named.bases} and {named.signals}. "
            "Extract with those settings, or rename the checkpoint if its name is wrong."
        )


def _named_shape(model: Model) -> Shape | None:
    found = re.search(r"bn_(\d+)\.sn_(\d+)", model.path.name)
    return Shape(int(found[1]), int(found[2])) if found else None
