"""Read the losses and the optimiser that a saved Keras model was compiled with."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path

import keras

from gpushard.base import UsageError
from gpushard.base.json_types import JsonObject
from gpushard.formats import hdf5
from gpushard.models import keras_guard
from gpushard.models.files import KerasFile

_DEFAULT_OPTIMIZER = {"class_name": "Adam", "config": {"learning_rate": 1e-3}}
#: The settings of older optimisers that Keras 3 no longer has.
_REMOVED_SETTINGS = ("decay", "jit_compile", "is_legacy_optimizer")


def read_config(path: Path, keras_file: KerasFile, *, unsafe: bool) -> JsonObject:
    """Return the saved arguments of `compile`. Return {} if the model was never compiled.

    Unless `unsafe` is True, reject an HDF5 file whose arguments could run code.
    """
    if keras_file.suffix == ".keras":
        return json.loads(keras_file.architecture).get("compile_config") or {}
    with hdf5.open_for_reading(path) as file:
        text = file.attrs.get("training_config", "{}")
    if isinstance(text, bytes):
        text = text.decode()
    if not unsafe:
        danger = keras_guard.find_unsafe_code(text, tf_keras=True)
        if danger:
            raise UsageError(f"--model {path} {danger}. If you trust the file, add --unsafe-model.")
    config: JsonObject = json.loads(text)
    return config | {"optimizer": _upgrade_optimizer(config.get("optimizer_config"))}


def _upgrade_optimizer(optimizer: JsonObject | None) -> JsonObject | None:
    """Convert an optimiser that an older Keras has serialised to the form that Keras 3 reads."""
    if not optimizer:
        return None
    config = {
        key: value for key, value in optimizer["config"].items() if key not in _REMOVED_SETTINGS
    }
    config["learning_rate"] = config.pop("lr", config.get("learning_rate"))
    _, _, class_name = optimizer["class_name"].rpartition(">")  # As in "Custom>Adam".
    return {"class_name": class_name, "config": config}


def optimizer(compile_config: JsonObject) -> JsonObject:
    """Return the model's serialised optimiser, or Adam if the model has none."""
    saved: str | JsonObject = compile_config.get("optimizer") or copy.deepcopy(_DEFAULT_OPTIMIZER)
    if isinstance(saved, str):
        return {"class_name": saved, "config": {}}
    return saved


def inner_config(optimizer: JsonObject) -> JsonObject:
    """Return the config of a serialised optimiser, looking inside any LossScaleOptimizer."""
    inner = optimizer["config"].get("inner_optimizer") or optimizer
    config: JsonObject = inner["config"]
    return config


def per_output(setting: object, output_names: Sequence[str], default: object) -> list[object]:
    """Return one loss or one loss weight for each output.

    `setting` may have any form that `compile` accepts: a single value for all outputs, a list or
    tuple, or a dict by output name. An output that has no value gets `default`.
    """
    if isinstance(setting, dict) and setting.get("class_name") == "__tuple__":
        setting = setting["config"]["value"]
    if isinstance(setting, dict) and "class_name" not in setting:
        return [setting.get(name, default) for name in output_names]
    if isinstance(setting, list) and len(setting) == len(output_names):
        return setting
    if setting is None:
        setting = default
    return [setting] * len(output_names)


def unreduced_loss(identifier: object) -> keras.losses.Loss:
    """Return the loss with this name or serialised form, set up not to average over the batch.

    The loss then has a value for each record, or for each part of a record.
    """
    try:
        loss = keras.losses.get(identifier)
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"The loss {_name_of_loss(identifier)} is not one of Keras's built-in losses. Name a "
            "built-in loss with --loss, such as mse or sparse_categorical_crossentropy, or train "
            "with a script."
        ) from error
    # A plain function is wrapped, because only a Loss object ignores masked time steps.
    if not isinstance(loss, keras.losses.Loss):
        function = loss
        loss = keras.losses.Loss(name=function.__name__)
        loss.call = function
    loss.reduction = "none"
    return loss


def _name_of_loss(identifier: object) -> object:
    """Return the name of a loss.

    The "config" of a serialised loss is either the name itself, or a dict with a "name" key.
    """
    if not isinstance(identifier, dict):
        return identifier
    config = identifier.get("config")
    return config.get("name") if isinstance(config, dict) else config
