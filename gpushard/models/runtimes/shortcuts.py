"""Use a faster way to compute a network on a GPU, but only if it proves itself on that GPU.

Such a shortcut depends on the card and on the versions of its libraries, and cannot be tested
without them. So the first batch is computed both ways, and the outputs and times are compared.
"""

import sys
import time
from collections.abc import Callable

import numpy as np

from gpushard.models.runtimes.operations import Compiled, Floats

#: For each precision, how far two ways may differ, relative to the largest output or to 1.
_TOLERANCES = {"float32": 1e-5, "tf32": 5e-3, "float16": 5e-3, "bfloat16": 5e-2}
_TIMED_CALLS = 3


class Shortcut:
    """A `Compiled` network that chooses between a plain way and a shortcut on its first batch.

    Args:
        name: The shortcut's name for the log.
        plain: The way that is known to be right.
        compile_shortcut: Builds the other way. It may raise.
        precision: The value of --precision.
    """

    def __init__(
        self, name: str, plain: Compiled, compile_shortcut: Callable[[], Compiled], precision: str
    ) -> None:
        self._name = name
        self._plain = plain
        self._compile_shortcut = compile_shortcut
        self._tolerance = _TOLERANCES[precision]
        self._chosen: Compiled | None = None

    def __call__(self, batch: Floats) -> Callable[[], Floats]:
        if self._chosen is None:
            self._chosen, verdict = self._choose(batch)
            print(f"gpushard: {self._name} {verdict}.", file=sys.stderr)
        return self._chosen(batch)

    def _choose(self, batch: Floats) -> tuple[Compiled, str]:
        """Return the way to use, and the reason. An error of the plain way is not caught."""
        expected = self._plain(batch)()
        try:
            shortcut = self._compile_shortcut()
            output = shortcut(batch)()
            allowed = self._tolerance * max(1.0, np.abs(expected).max())
            if output.shape != expected.shape or not np.abs(output - expected).max() <= allowed:
                return self._plain, "is not used, because its results differ"
            seconds = _best_seconds(shortcut, batch)
        except Exception as error:
            return self._plain, f"is not used, because it fails with {error!r}"
        speed_up = _best_seconds(self._plain, batch) / seconds
        if speed_up <= 1:
            return self._plain, "is not used, because it is not faster"
        return shortcut, f"is used, because it is {speed_up:.2f} times as fast"


def _best_seconds(compiled: Compiled, batch: Floats) -> float:
    times = []
    for _ in range(_TIMED_CALLS):
        start_time = time.perf_counter()
        compiled(batch)()
        times.append(time.perf_counter() - start_time)
    return min(times)
