"""Check the flags of a deepsignal training, and the checkpoint that it starts from."""

from pathlib import Path

from gpushard.base import UsageError, reading
from gpushard.formats.checkpoint import Checkpoint
from gpushard.models import files, model_table
from gpushard.models.deepsignal import weights
from gpushard.models.deepsignal.weights import Variant
from gpushard.models.files import ModelFiles
from gpushard.training.options import DeepsignalOptions, TrainerSettings


def check_flags(settings: TrainerSettings) -> None:
    """Raise UsageError if the flags contradict each other, or the checkpoint of --model."""
    options = settings.deepsignal
    if options.no_cnn and options.no_rnn:
        raise UsageError("--no-cnn and --no-rnn together leave no network. Give only one of them.")
    if not settings.training.model:
        return
    model = find_model(settings.training.model)
    _check_variant(options, model, read_variant(model))


def model_files(settings: TrainerSettings) -> list[Path]:
    """Return the files of the checkpoint that --model names, if it names one."""
    return find_model(settings.training.model).files if settings.training.model else []


def find_model(name: str) -> ModelFiles:
    """Return the one TensorFlow checkpoint that --model names."""
    _, model = model_table.find(Path(name).absolute())
    if files.folded_models(model.path):
        raise UsageError(
            f"--model {name} is a folded model, which has lost the layers that training needs. "
            "Name the checkpoint that it was made from."
        )
    if not files.checkpoints(model.path):
        raise UsageError(f"--model {name} is not a deepsignal checkpoint.")
    return model


def read_variant(model: ModelFiles) -> Variant:
    """Return the parts of the network that a checkpoint has."""
    try:
        with reading(model.path):
            variant = weights.detect_variant(Checkpoint(model.path).shapes)
    except (IndexError, ValueError) as error:
        raise damaged_error(model, error) from error
    if variant is None:
        raise UsageError(
            f"--model {model.path} is a TensorFlow checkpoint, but not one that deepsignal 0.2.0 "
            "could load. To train another network, use a Keras model or a script."
        )
    return variant


def damaged_error(model: ModelFiles, error: Exception) -> UsageError:
    """Return the error for a checkpoint that cannot be read."""
    return UsageError(f"--model {model.path} is damaged or incomplete: {error}. Copy it again.")


def _check_variant(options: DeepsignalOptions, model: ModelFiles, variant: Variant) -> None:
    contradictions = {
        "--no-cnn": options.no_cnn and variant.positions > 0,
        "--no-rnn": options.no_rnn and variant.sequence,
        "--no-base": options.no_base and variant.bases,
    }
    for flag, contradicts in contradictions.items():
        if contradicts:
            raise UsageError(
                f"{flag} leaves out a part that the checkpoint {model.path} has. Fine-tuning keeps "
                f"a checkpoint's network, so leave out either {flag} or --model."
            )
