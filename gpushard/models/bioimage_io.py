"""Warn if a model's bioimage.io description asks for processing that gpushard does not apply."""

import re
from contextlib import suppress
from pathlib import Path

from gpushard.base import console

_DESCRIPTION_PATTERNS = ("rdf.yaml", "rdf.yml", "bioimageio.yaml", "*.bioimageio.yaml")
#: A processing step that changes values, as in "name: scale_range" or "id: sigmoid". The step
#: ensure_dtype is left out because it changes only the type.
_STEP = re.compile(
    r"\b(?:name|id)\W+((?:fixed_)?zero_mean_unit_variance|scale_(?:range|linear|mean_variance)"
    r"|clip|binarize|sigmoid|softmax)\b"
)


def warn_about_processing(model: Path) -> None:
    """Warn if a description in the model's folder asks for preprocessing or postprocessing."""
    for pattern in _DESCRIPTION_PATTERNS:
        for description in model.absolute().parent.glob(pattern):
            with suppress(OSError):
                steps = dict.fromkeys(_STEP.findall(description.read_text(errors="replace")))
                if steps:
                    console.warn(
                        f"{description}, the model's bioimage.io description, asks for "
                        f"preprocessing or postprocessing ({', '.join(steps)}), which gpushard "
                        "does not apply. Without that processing, the results may be "
                        "meaningless. Reproduce it with --normalize, or use a --python worker."
                    )
                    return
