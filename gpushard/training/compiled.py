"""The losses and the optimiser that a Keras file was compiled with."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from gpushard.base import UsageError
from gpushard.formats import hdf5
from gpushard.models import keras_guard
from gpushard.models.files import KerasFile

ADAM = {"class_name": "Adam", "config": {"learning_rate": 1e-3}}


def settings(path: Path, saved: KerasFile, *, unsafe: bool) -> dict[str, Any]:
    """Empty if it was never compiled."""
    if saved.suffix == ".keras":
        return json.loads(saved.architecture).get("compile_config") or {}
    with hdf5.read(path) as file:
        text = file.attrs.get("training_config", "{}")
    text = text.decode() if isinstance(text, bytes) else text
    if not unsafe and (code := keras_guard.own_code(text, tf_keras=True)):
        raise UsageError(f"--model {path} {code}. If you trust it, say --unsafe-model.")
    found: dict[str, Any] = json.loads(text)
    return found | {"optimizer": _as_keras_3(found.get("optimizer_config"))}


def _as_keras_3(optimizer: dict[str, Any] | None) -> dict[str, Any] | None:
    if not optimizer:
        return None
    gone = ("decay", "jit_compile", "is_legacy_optimizer")
    config = {key: value for key, value in optimizer["config"].items() if key not in gone}
    config["learning_rate"] = config.pop("lr", config.get("learning_rate"))
    return {"class_name": optimizer["class_name"].rpartition(">")[2], "config": config}


def optimizer(found: dict[str, Any]) -> dict[str, Any]:
    given = found.get("optimizer") or ADAM
    return {"class_name": given, "config": {}} if isinstance(given, str) else given


def for_each(given: Any, names: Sequence[str], missing: Any) -> list[Any]:
    """A loss or a weight for each output, from any of the forms that `compile` takes."""
    if isinstance(given, dict) and given.get("class_name") == "__tuple__":
        given = given["config"]["value"]
    if isinstance(given, dict) and "class_name" not in given:
        return [given.get(name, missing) for name in names]
    if isinstance(given, list) and len(given) == len(names):
        return given
    return [missing if given is None else given] * len(names)


def loss_of(given: Any) -> Any:
    """It gives the losses of the single records, or of their parts."""
    try:
        loss = keras.losses.get(given)
    except (ValueError, TypeError) as error:
        name = given.get("config") if isinstance(given, dict) else given
        name = name.get("name") if isinstance(name, dict) else name
        raise UsageError(
            f"The loss {name} is not one of Keras's own. Name one with --loss, such as mse or "
            "sparse_categorical_crossentropy, or train with a script."
        ) from error
    if not isinstance(loss, keras.losses.Loss):  # only such an object leaves masked steps out
        function, loss = loss, keras.losses.Loss(name=loss.__name__)
        loss.call = function
    loss.reduction = "none"
    return loss
