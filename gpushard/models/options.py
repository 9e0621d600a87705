"""The flags that go with --model. The flags for fast5 files are in deepsignal/options.py."""

from dataclasses import dataclass

from gpushard.base import flags
from gpushard.base.flags import Options, Value, flag
from gpushard.models.runtimes.runtime_table import PRECISIONS, RUNTIMES


@dataclass(frozen=True)
class ModelOptions(Options):
    """The options that every kind of model takes."""

    heading = "Worker"
    # The identity covers the content of the model's files, so the path itself may change.
    model: str | None = flag(
        flags.WORKER,
        "Run a Keras, ONNX, torch.export, SavedModel, CARE, Noise2Void or deepsignal model.",
        changes_results=False,
    )
    precision: str | None = flag(
        flags.choice("TYPE", *PRECISIONS),
        "Numeric precision of the model: float32 (default), tf32, float16 or bfloat16.",
        usual="float32",
    )


@dataclass(frozen=True)
class ColumnOptions(Options):
    """The options that select columns of a table, or datasets of an HDF5 file."""

    heading = "Columns (for a model or Python worker)"
    columns: str | None = flag(
        flags.GROWING_LIST, "Columns to give the worker, by name, number or range, as in 2-9,x."
    )
    keep_columns: str | None = flag(
        flags.GROWING_LIST, "Columns or datasets to copy from the input to the output."
    )


@dataclass(frozen=True)
class SavedModelOptions(Options):
    """The options for a TensorFlow SavedModel."""

    heading = "Worker"
    signature: str | None = flag(Value("NAME"), "The signature of a SavedModel to call.")


@dataclass(frozen=True)
class RuntimeOptions(Options):
    """The options for a model that can run on any runtime."""

    heading = "Worker"
    runtime: str | None = flag(
        flags.choice("NAME", *(runtime.name for runtime in RUNTIMES)),
        "Runtime for a deepsignal model: tensorflow, onnx or torch. The default is the fastest.",
        changes_results=False,
    )
