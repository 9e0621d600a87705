"""Apply --precision to a Keras model. Its weights keep their own precision."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import keras

_POLICIES = {"float16": "mixed_float16", "bfloat16": "mixed_bfloat16", "float64": "float64"}
_FULL_PRECISION = "float32"


def policy_name(precision: str | None) -> str:
    """Return the name of the Keras dtype policy for a value of --precision."""
    return _POLICIES.get(precision or "", _FULL_PRECISION)


def lower(model: keras.Model, precision: str | None) -> list[keras.Layer]:
    """Make a model's inner layers compute in 16 bits, if asked to. Return the changed layers.

    The inputs stay in float32 until they reach a layer with weights, because they may be large
    numbers or indices. The last layer with weights and the outputs stay in float32 too, so that the
    loss is accurate.
    """
    import keras

    policy = policy_name(precision)
    if policy == _FULL_PRECISION:
        return []
    layers = list(_layers_in_order(model))
    weighted = [index for index, layer in enumerate(layers) if _has_own_weights(layer)]
    outputs = [tensor._keras_history.operation for tensor in getattr(model, "outputs", None) or ()]
    lowered: list[keras.Layer] = []
    for layer in layers[: max(weighted, default=0)]:
        is_preprocessing = ".preprocessing." in type(layer).__module__
        if is_preprocessing or layer in outputs or isinstance(layer, keras.layers.InputLayer):
            continue
        if layer.weights or _follows_only(layer, lowered):
            lowered.append(layer)
    changed = []
    for layer in lowered:
        if not isinstance(layer, keras.Model):
            changed += [
                inner
                for inner in layer._flatten_layers()
                if inner.dtype_policy.name == _FULL_PRECISION
            ]
    for layer in changed:
        layer.dtype_policy = policy
    return changed


def restore(layers: list[keras.Layer]) -> None:
    """Undo `lower`, given the layers that it returned."""
    for layer in layers:
        layer.dtype_policy = _FULL_PRECISION


def _layers_in_order(model: keras.Model) -> Iterator[keras.Layer]:
    """Yield a model's layers from its inputs to its outputs. A nested model follows its layers."""
    import keras

    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from _layers_in_order(layer)
        yield layer


def _has_own_weights(layer: keras.Layer) -> bool:
    import keras

    return bool(layer.weights) and not isinstance(layer, keras.Model)


def _follows_only(layer: keras.Layer, others: list[keras.Layer]) -> bool:
    """Return whether every input of a layer comes from one of the other layers."""
    parents = [parent.operation for node in layer._inbound_nodes for parent in node.parent_nodes]
    return bool(parents) and all(parent in others for parent in parents)
