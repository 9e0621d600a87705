"""The flags that go with --model. The flags for fast5 files are in deepsignal/options.py."""

from dataclasses import dataclass

from gpushard.base import flags
from gpushard.base.flags import Options, Value, flag
from gpushard.models import pad_values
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
class FeedingOptions(Options):
    """The options that say how records are prepared, and how they are put into batches."""

    heading = "Feeding (for a model or Python worker)"
    # The identity covers the preparer's name and the content of its file, but not the file's path.
    prepare: str | None = flag(
        flags.FUNCTION,
        "A Python function or class to call with each record, in CPU processes that work ahead of "
        "the GPU.",
        changes_results=False,
    )
    batch_budget: int | None = flag(
        flags.number(1),
        "Batch records of similar length, so that their number times the longest is at most N.",
        changes_results=False,
    )

    def __post_init__(self) -> None:
        flags.check_function_name("--prepare", self.prepare)


@dataclass(frozen=True)
class PaddingOptions(Options):
    """The option that lets a model take records of unequal lengths."""

    heading = FeedingOptions.heading
    pad_value: str | None = flag(
        Value("VALUE", pad_values.read, on_repeat=flags.OnRepeat.ADDS_UP),
        "Pad a --model's records to one length with this number, or with a number for each input, "
        "as in input_ids=1,attention_mask=0.",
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
