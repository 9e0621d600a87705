"""The flags of `train`, but for those that choose its devices."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, Value, flag
from gpushard.job.paths import DEFAULT_JOB


def _rate(flag: str, given: object) -> float:
    if not isinstance(given, int | float) or not 0 < given < math.inf:
        raise UsageError(f"{flag} takes a number above 0, not {given!r}.")
    return float(given)


def _share_or_path(flag: str, given: object) -> float | str | None:
    try:
        share = float(given)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return flags.local_path(flag, given)
    if not 0 <= share < 1:
        raise UsageError(f"{flag} takes a share from 0 up to 1, or an input; not {given!r}.")
    return share


@dataclass(frozen=True)
class GangOptions(Options):
    heading = "Job"
    job: str = flag(flags.one_path("DIR"), "The job folder.", default=DEFAULT_JOB)
    retries: int = flag(flags.number(0), "Further starts after a process has failed.", default=2)
    parameter_servers: int = flag(
        flags.number(0), "Further processes of a script, which have no GPU.", default=0
    )


@dataclass(frozen=True)
class TrainOptions(Options):
    """What is not marked otherwise decides the model, and so cannot change on resuming."""

    heading = "Training"
    input: tuple[str, ...] = flag(
        flags.several_paths("PATH"),
        "The data. Repeat for more.",
        default=(),
        also=("-i",),
        changes_results=False,  # the data's plan watches them
    )
    output: str | None = flag(
        flags.one_path("PATH"),
        "A .keras file, or a denoiser's folder.",
        also=("-o",),
        changes_results=False,
    )
    epochs: int | None = flag(flags.number(1), "How long to train.", changes_results=False)
    steps: int | None = flag(flags.number(1), "Or for how many batches.", changes_results=False)
    batch_size: int | None = flag(flags.number(1), "Records in a step, over all devices.")
    learning_rate: float | None = flag(Value("RATE", _rate, float), "By default the model's own.")
    validation: float | str = flag(
        Value("SHARE|PATH", _share_or_path), "The share to hold out, or another input.", default=0.1
    )
    seed: int = flag(
        flags.number(0), "For shuffling and for a denoiser's first weights.", default=0
    )
    checkpoint_seconds: float = flag(
        flags.SECONDS, "The time between checkpoints.", default=60, changes_results=False
    )
    preview: str | None = flag(
        flags.absolute("FILE.png"), "Draw the losses, and a denoised patch.", changes_results=False
    )
    force: bool = flag(
        SWITCH, "Replace an output that this job did not write.", changes_results=False
    )
    restart: bool = flag(SWITCH, "Discard the checkpoints and begin again.", changes_results=False)
    accept_input: bool = flag(
        SWITCH, "Go on with data that were only touched or copied.", changes_results=False
    )

    def __post_init__(self) -> None:
        if self.epochs and self.steps:
            raise UsageError("Give --epochs or --steps, not both.")
        if self.preview and not self.preview.lower().endswith(".png"):
            raise UsageError(f"--preview takes a name that ends in .png, not {self.preview}.")


@dataclass(frozen=True)
class KerasOptions(Options):
    heading = "A Keras model"
    model: str | None = flag(flags.WORKER, "The model to begin from.", changes_results=False)
    targets: str | None = flag(flags.GROWING_LIST, "The columns or datasets that it is to predict.")
    columns: str | None = flag(flags.GROWING_LIST, "Its features; by default all but the targets.")
    loss: str | None = flag(Value("NAME"), "Such as mse; by default the one it was compiled with.")
    header: bool | None = flag(flags.YES_OR_NO, "Whether a table's first row is a header.")
    format: str | None = flag(Value("FORMAT"), "A table's format, such as csv, if it is unclear.")
    dataset: tuple[str, ...] = flag(
        flags.several("PATH"), "An HDF5 dataset to read. Repeat for each.", default=()
    )
    as_stored: bool = flag(SWITCH, "Read another program's HDF5 just as it is stored.")
    unsafe_model: bool = flag(
        SWITCH, "Let a model file that you trust run its own code.", changes_results=False
    )


@dataclass(frozen=True)
class DenoiseOptions(Options):
    heading = "A denoiser"
    denoise: bool = flag(SWITCH, "Train on two noisy halves, or on one noisy volume.")
    patch: int | None = flag(flags.number(2), "The side of a patch; by default 64.")
    depth: int | None = flag(flags.number(1), "The U-Net's levels of pooling; by default 2.")
    filters: int | None = flag(flags.number(1), "At its first level; by default 32, or 16 in 3-D.")
    axes: str | None = flag(Value("TCZYX"), "The volumes' axes, unless the files say them.")
    glob: tuple[str, ...] = flag(
        flags.several("PATTERN"), "The folders' files to take.", default=()
    )


@dataclass(frozen=True)
class TrainerSettings:
    """All that the built-in trainer is told."""

    training: TrainOptions
    keras: KerasOptions
    denoising: DenoiseOptions

    @property
    def groups(self) -> tuple[Options, ...]:
        return self.training, self.keras, self.denoising

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "TrainerSettings":
        training, keras = flags.build(TrainOptions, keywords), flags.build(KerasOptions, keywords)
        return cls(training, keras, flags.build(DenoiseOptions, keywords))

    def to_json(self) -> dict[str, Any]:
        return {one.name: value for one, value in flags.changed(*self.groups)}
