"""Write a resident worker's results to the shard's result file, as text or as arrays."""

from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from gpushard.base import AttemptError, storage_errors
from gpushard.interfaces.engine import ArrayResults, BatchResults, TextResults, TileResult
from gpushard.job import ResultKind

if TYPE_CHECKING:
    from gpushard.runner.workers.array_writer import ArrayWriter


class ResultWriter:
    """The first result decides the kind. A shard with none has an empty file."""

    def __init__(self, path: Path) -> None:
        self.count = 0
        self.kind = ResultKind.TEXT
        self._path = path
        self._text: BinaryIO | None = None
        self._arrays: ArrayWriter | None = None

    def write(self, results: BatchResults) -> None:
        if not results.count:
            return
        with storage_errors(self._path.parent):
            if isinstance(results, TileResult):
                from gpushard.formats import npy

                npy.save(self._path, results.array)
                self.kind = ResultKind.TILE
            elif isinstance(results, TextResults) and not self._arrays:
                self._text = self._text or open(self._path, "xb")  # noqa: SIM115
                self._text.write(results.data)
            elif isinstance(results, ArrayResults) and not self._text:
                from gpushard.runner.workers.array_writer import ArrayWriter

                self._arrays = self._arrays or ArrayWriter(self._path)
                self._arrays.write(results)
                self.kind = ResultKind.ARRAYS
            else:
                raise AttemptError("the worker gave arrays for one batch and lines for another")
        self.count += results.count

    def close(self) -> None:
        with storage_errors(self._path.parent):
            if writer := self._text or self._arrays:
                writer.close()
            else:
                self._path.touch()
