"""deepsignal's network on TensorFlow 2: from its checkpoints and features to its calls."""

from gpushard.models.deepsignal.caller import load

__all__ = ["load"]
