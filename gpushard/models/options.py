"""The flags of --model. Those for fast5 files are in deepsignal/options.py."""

from dataclasses import dataclass

from gpushard.base import flags
from gpushard.base.flags import Options, Value, flag
from gpushard.models.runtimes.runtime_table import PRECISIONS, RUNTIMES


@dataclass(frozen=True)
class ModelOptions(Options):
    heading = "Worker"
    model: str | None = flag(
        flags.WORKER,
        "A Keras, ONNX, torch.export, SavedModel, CARE, Noise2Void or deepsignal model.",
        changes_results=False,
    )
    precision: str | None = flag(
        flags.choice("TYPE", *PRECISIONS),
        "A model's: float32 (default), tf32, float16 or bfloat16.",
        usual="float32",
    )


@dataclass(frozen=True)
class ColumnOptions(Options):
    heading = "Columns (for a model or Python worker)"
    columns: str | None = flag(
        flags.GROWING_LIST, "The worker's features: names, numbers or ranges, as 2-9,x."
    )
    keep_columns: str | None = flag(
        flags.GROWING_LIST, "Columns or datasets to carry into the output."
    )


@dataclass(frozen=True)
class SavedModelOptions(Options):
    heading = "Worker"
    signature: str | None = flag(Value("NAME"), "Which of a SavedModel's signatures to call.")


@dataclass(frozen=True)
class RuntimeOptions(Options):
    heading = "Worker"
    runtime: str | None = flag(
        flags.choice("NAME", *(runtime.name for runtime in RUNTIMES)),
        "For deepsignal: tensorflow, onnx or torch; by default chosen for speed.",
        changes_results=False,
    )
