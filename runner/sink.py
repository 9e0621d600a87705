"""Write a resident worker's results to the shard's result file."""

from pathlib import Path

from gpushard.engine import Text
from gpushard.errors import storage_errors


class Sink:
    kind = "text"

    def __init__(self, path: Path) -> None:
        self.count = 0
        self._folder = path.parent
        with storage_errors(self._folder):
            self._file = open(path, "xb")  # noqa: SIM115

    def write(self, results: Text) -> None:
        with storage_errors(self._folder):
            self._file.write(results.data)
        self.count += results.count

    def close(self) -> None:
        with storage_errors(self._folder):
            self._file.close()
