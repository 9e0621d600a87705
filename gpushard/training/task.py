"""What the training loop asks of a kind of training."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

#: The arrays of one global batch: the model's inputs, and then the targets.
Arrays = list[Any]


class Task(Protocol):
    """It is made within the strategy's scope. Nothing in it depends on the number of devices."""

    model: Any
    optimizer: dict[str, Any]  # as Keras serialises one
    steps_per_epoch: int
    usual_epochs: int
    note: str  # for the user

    def batches(self, step: int) -> Iterator[Arrays]:
        """Those from a step on, without end."""

    def validation(self) -> Iterator[Arrays]: ...

    def losses(self, arrays: Arrays, *, training: bool) -> Any:
        """Call the model, and give one loss for each record."""

    def check_untouched(self) -> None: ...

    def export(self, path: Path) -> None:
        """Write the model as it is now."""
