"""Weights from a bioimage.io package, whose description may ask for steps around the network."""

import re
from contextlib import suppress
from pathlib import Path

from gpushard.base import console

_DESCRIPTIONS = ("rdf.yaml", "rdf.yml", "bioimageio.yaml", "*.bioimageio.yaml")
#: The operations of the specification that change values. Its ensure_dtype does not.
_STEP = re.compile(
    r"\b(?:name|id)\W+((?:fixed_)?zero_mean_unit_variance|scale_(?:range|linear|mean_variance)"
    r"|clip|binarize|sigmoid|softmax)\b"
)


def warn_of_steps(model: Path) -> None:
    """gpushard runs the weights alone, so say what the description beside them asks for too."""
    for pattern in _DESCRIPTIONS:
        for description in model.absolute().parent.glob(pattern):
            with suppress(OSError):
                steps = dict.fromkeys(_STEP.findall(description.read_text(errors="replace")))
                if steps:
                    console.warn(
                        f"{description}, the model's bioimage.io description, asks for "
                        f"preprocessing or postprocessing ({', '.join(steps)}), which gpushard "
                        "does not apply. Without it the results may be meaningless. Give the "
                        "same with --normalize, or use a --python worker."
                    )
                    return
