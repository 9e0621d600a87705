"""The flags of `train`, except for the flags that choose its devices."""

import math
from dataclasses import dataclass
from typing import Self

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Keywords, Options, Value, flag
from gpushard.base.json_types import JsonObject
from gpushard.job.paths import DEFAULT_JOB
from gpushard.models.runtimes.runtime_table import PRECISIONS


def _read_positive_number(flag: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise UsageError(f"{flag} must be a number above 0, not {value!r}.")
    return float(value)


def _read_share(flag: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value <= 1:
        raise UsageError(f"{flag} must be a number above 0 and at most 1, not {value!r}.")
    return float(value)


def _read_fraction_or_path(flag: str, value: object) -> float | str | None:
    """Parse the value as a fraction if it is a number, and otherwise as a path."""
    try:
        fraction = float(value)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return flags.local_path(flag, value)
    if not 0 <= fraction < 1:
        raise UsageError(
            f"{flag} must be a fraction that is at least 0 and below 1, or the path of an input, "
            f"not {value!r}."
        )
    return fraction


@dataclass(frozen=True)
class GangOptions(Options):
    """The flags that control a training's processes."""

    heading = "Job"
    job: str = flag(flags.one_path("DIR"), "The job folder.", default=DEFAULT_JOB)
    retries: int = flag(
        flags.number(0), "How many times to restart all processes after one fails.", default=2
    )
    stall_timeout: float | None = flag(
        flags.SECONDS,
        "Restart a training that shows no progress for this long; 0 means never. By default the "
        "limit adapts, and a silent script only gets a warning.",
    )
    torchrun: bool = flag(
        SWITCH, "Give a script torchrun's variables and devices, as Lightning and Accelerate need."
    )
    parameter_servers: int = flag(
        flags.number(0),
        "Number of extra processes of a training script to run as parameter servers, with no GPU.",
        default=0,
    )


@dataclass(frozen=True)
class TrainOptions(Options):
    """The flags for all kinds of built-in training.

    A flag that affects the model cannot be changed on resuming. The flags that can be changed are
    marked with `changes_results=False`.
    """

    heading = "Training"
    input: tuple[str, ...] = flag(
        flags.several_paths("PATH"),
        "The training data. Can be repeated.",
        default=(),
        also=("-i",),
        changes_results=False,  # The data's plan detects any change.
    )
    output: str | None = flag(
        flags.one_path("PATH"),
        "Where to write the model: a .keras file, or a folder for a denoiser or deepsignal.",
        also=("-o",),
        changes_results=False,
    )
    # The identity covers the content of the model's files, so the path itself may change.
    model: str | None = flag(
        flags.WORKER,
        "The Keras model file or deepsignal checkpoint to start from.",
        changes_results=False,
    )
    epochs: int | None = flag(
        flags.number(1), "Total number of epochs to train for.", changes_results=False
    )
    steps: int | None = flag(
        flags.number(1),
        "Total number of batches to train for, instead of --epochs.",
        changes_results=False,
    )
    batch_size: int | None = flag(
        flags.number(1), "Number of records in each step, summed over all devices."
    )
    learning_rate: float | None = flag(
        Value("RATE", _read_positive_number, float),
        "The learning rate. The default is the rate of the model's optimiser.",
    )
    precision: str | None = flag(
        flags.choice("TYPE", *PRECISIONS, "float64"),
        "Compute in float32 (default), tf32, float16 or bfloat16. deepsignal also has float64.",
        usual="float32",
    )
    validation: float | str = flag(
        Value("FRACTION|PATH", _read_fraction_or_path),
        "The fraction of the data to hold out for validation, or a separate input to validate on.",
        default=0.1,
    )
    seed: int = flag(
        flags.number(0),
        "Random seed for shuffling and dropout, and for any new weights.",
        default=0,
    )
    checkpoint_seconds: float = flag(
        flags.SECONDS, "Time between checkpoints.", default=60, changes_results=False
    )
    preview: str | None = flag(
        flags.absolute("FILE.png"),
        "Draw the loss curves into this image, with an example patch for a denoiser.",
        changes_results=False,
    )
    force: bool = flag(
        SWITCH, "Replace an output that this job did not write.", changes_results=False
    )
    restart: bool = flag(SWITCH, "Discard the checkpoints and begin again.", changes_results=False)
    accept_input: bool = flag(
        SWITCH, "Resume although the data files were touched or copied.", changes_results=False
    )

    def __post_init__(self) -> None:
        if self.epochs and self.steps:
            raise UsageError("Give --epochs or --steps, not both.")
        if self.preview and not self.preview.lower().endswith(".png"):
            raise UsageError(
                f"--preview must be a file name that ends in .png, not {self.preview}."
            )


@dataclass(frozen=True)
class KerasOptions(Options):
    """The flags for training a user's Keras model."""

    heading = "A Keras model"
    targets: str | None = flag(
        flags.GROWING_LIST, "The columns or datasets that the model should predict."
    )
    columns: str | None = flag(
        flags.GROWING_LIST, "The columns to use as features. The default is all but the targets."
    )
    loss: str | None = flag(
        Value("NAME"), "A Keras loss, such as mse. The default is the model's compiled loss."
    )
    header: bool | None = flag(flags.YES_OR_NO, "Whether a table's first row is a header.")
    format: str | None = flag(
        Value("FORMAT", choices=("csv", "tsv", "jsonl", "parquet")),
        "The format of a table, such as csv, if it cannot be detected.",
    )
    dataset: tuple[str, ...] = flag(
        flags.several("PATH"), "An HDF5 dataset to read. Can be repeated.", default=()
    )
    as_stored: bool = flag(SWITCH, "Read another program's HDF5 file exactly as it is stored.")
    unsafe_model: bool = flag(
        SWITCH, "Let a model file that you trust run its own code.", changes_results=False
    )


@dataclass(frozen=True)
class DenoiseOptions(Options):
    """The flags for training a denoiser."""

    heading = "A denoiser"
    denoise: bool = flag(SWITCH, "Train a denoiser on two noisy halves, or on one noisy volume.")
    patch: int | None = flag(flags.number(2), "Side of a training patch. The default is 64 voxels.")
    depth: int | None = flag(
        flags.number(1), "Number of pooling levels in the U-Net. The default is 2."
    )
    filters: int | None = flag(
        flags.number(1),
        "Number of filters at the U-Net's first level. The default is 32 in 2-D, and 16 in 3-D.",
    )
    axes: str | None = flag(Value("TCZYX"), "The volumes' axes, if the files do not state them.")
    glob: tuple[str, ...] = flag(
        flags.several("PATTERN"), "Use only the files of a folder that match PATTERN.", default=()
    )


@dataclass(frozen=True)
class DeepsignalOptions(Options):
    """The flags for training deepsignal's network. The defaults are deepsignal's."""

    heading = "deepsignal"
    deepsignal: bool = flag(SWITCH, "Train deepsignal's network on the rows that `extract` writes.")
    balance: bool = flag(SWITCH, "Leave out negatives until their k-mers match the positives'.")
    no_cnn: bool = flag(SWITCH, "Leave out the convolutions over the raw signal.")
    no_rnn: bool = flag(SWITCH, "Leave out the LSTM over the bases.")
    no_base: bool = flag(SWITCH, "Give the LSTM only the signal's statistics, and not the bases.")
    pos_weight: float = flag(
        Value("WEIGHT", _read_positive_number, float),
        "The weight of a positive in the loss. Use negatives / positives for uneven labels.",
        default=1,
        also=("--pos_weight",),
    )
    keep_prob: float = flag(
        Value("SHARE", _read_share, float),
        "The chance that dropout keeps a value. 1 turns dropout off.",
        default=0.5,
        also=("--keep_prob",),
    )
    decay_rate: float = flag(
        Value("FACTOR", _read_share, float),
        "The learning rate is multiplied by this factor once, after two epochs.",
        default=0.1,
        also=("--decay_rate",),
    )


@dataclass(frozen=True)
class TrainerSettings:
    """All of the built-in trainer's options."""

    training: TrainOptions
    keras: KerasOptions
    denoising: DenoiseOptions
    deepsignal: DeepsignalOptions

    @property
    def groups(self) -> tuple[Options, ...]:
        """The groups of options."""
        return self.training, self.keras, self.denoising, self.deepsignal

    @classmethod
    def from_keywords(cls, keywords: Keywords) -> Self:
        """Build the settings from a command's keywords, or from the result of `to_json`."""
        return cls(
            flags.build(TrainOptions, keywords),
            flags.build(KerasOptions, keywords),
            flags.build(DenoiseOptions, keywords),
            flags.build(DeepsignalOptions, keywords),
        )

    def to_json(self) -> JsonObject:
        """Return the flags that differ from their defaults, as keywords."""
        return {declared.name: value for declared, value in flags.changed(*self.groups)}
