"""How the user asked for the results to be merged."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from gpushard.base.errors import UsageError


@dataclass(frozen=True)
class MergeOptions:
    force: bool = False
    clean: bool = False
    partial: bool = False
    blend: bool = False
    labels: bool = False
    preview: str | None = None

    def __post_init__(self) -> None:
        if self.blend and self.labels:
            raise UsageError("--blend averages images and --labels joins segmentations. Give one.")
        if self.preview and not self.preview.lower().endswith(".png"):
            raise UsageError(f"--preview takes a name that ends in .png, not {self.preview}.")

    @property
    def method(self) -> list[str]:
        """What makes another output from the same results."""
        return [name for name in ("blend", "labels") if getattr(self, name)]


def merge_options(flags: Mapping[str, Any]) -> MergeOptions:
    """From the API's arguments. `run` has no --partial."""
    values = {field.name: flags.get(field.name, False) for field in fields(MergeOptions)}
    values["preview"] = os.path.abspath(flags["preview"]) if flags["preview"] else None
    return MergeOptions(**values)
