"""The engine that joins a checkpoint to a job's feature rows."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpushard.engine import Engine, Text, refuse_nan
from gpushard.errors import InputError, UsageError
from gpushard.models import runtime
from gpushard.models.catalogue import Model
from gpushard.models.deepsignal import rows, weights
from gpushard.models.deepsignal.rows import Shape
from gpushard.models.deepsignal.weights import SIGNALS_PER_POSITION, Floats, Variant, Weights
from gpushard.spec import WorkerSpec
from gpushard.splitter.source import Batch, Source
from gpushard.splitter.text import TextSource


def load(model: Model, worker: WorkerSpec, source: Source) -> Engine:
    if not isinstance(source, TextSource):
        raise UsageError("A deepsignal checkpoint needs a feature file as the job's input.")
    if worker.columns or worker.keep_columns:
        raise UsageError("A deepsignal checkpoint has fixed columns: --columns does not apply.")
    first = next(source.table_rows(0, 1))
    shape = rows.shape_of(first.data[0], first.locate(0))
    folded = _read(model)
    _check_fit(model, folded.variant, shape, first.locate(0))
    return Caller(folded, shape, source, worker.allow_nan)


class Caller(Engine):
    def __init__(self, folded: Weights, shape: Shape, source: TextSource, allow_nan: bool) -> None:
        from gpushard.models.deepsignal.network import Network

        self._shape = shape
        self._source = source
        self._allow_nan = allow_nan
        # On a CPU the LSTM wants a large batch, and the convolutions one that fits in the cache.
        self._network = Network(folded, signal_batch=None if runtime.has_gpu() else 32)
        self.default_batch_size = 1024 if runtime.has_gpu() else 256

    def batches(self, index: int, size: int) -> Iterator[Batch]:
        for batch in self._source.table_rows(index, size):
            parsed = rows.parse(batch.data, self._shape, batch.locate, allow_nan=self._allow_nan)
            yield replace(batch, data=parsed)

    def compute(self, batch: Batch, size: int) -> Floats:
        data = batch.data
        return self._network.probabilities(data["bases"], data["events"], data["signals"], size)

    def finish(self, batch: Batch, computed: Any) -> Text:
        if not self._allow_nan:
            refuse_nan(computed, batch)
        return Text(rows.calls(batch.data["site"], batch.data["kmer"], computed), batch.count)


def _read(model: Model) -> Weights:
    tf = runtime.tensorflow()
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
            f"{place}: the row has {shape.signals} signals, and the model {model.path} takes "
            f"{most - SIGNALS_PER_POSITION + 1} to {most}. Extract with the --cent_signals_len "
            "that it was trained with."
        )
    named = re.search(r"bn_(\d+)\.sn_(\d+)", model.path.name)
    if not named or (most and not 0 <= most - int(named[2]) < SIGNALS_PER_POSITION):
        return
    if (variant.sequence and int(named[1]) != shape.bases) or (
        most and int(named[2]) != shape.signals
    ):
        raise InputError(
            f"{place}: the row has {shape.bases} bases and {shape.signals} signals, but by its "
            f"name the model {model.path.name} was trained on {named[1]} and {named[2]}. Extract "
            "with those settings, or rename the checkpoint if its name is wrong."
        )
