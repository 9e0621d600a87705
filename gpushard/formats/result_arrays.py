"""Read a shard's result that holds arrays: a command's file, or a resident worker's.

A resident worker's is HDF5. Its attribute `names` lists the arrays, and the dataset `N/M` is
the Mth run of rows of the Nth.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gpushard.formats import hdf5
from gpushard.formats.kinds import Format

NAMES, HEADER = "names", "header"


@dataclass(frozen=True)
class Runs:
    """Datasets that follow each other, as one array."""

    group: h5py.Group
    ends: list[int]
    shape: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, group: h5py.Group) -> "Runs":
        layouts = [(run.shape, run.dtype) for run in (group[str(n)] for n in range(len(group)))]
        ends = np.cumsum([shape[0] for shape, _ in layouts]).tolist()
        widest = max((dtype for _, dtype in layouts), key=lambda dtype: dtype.itemsize)
        return cls(group, ends, (ends[-1], *layouts[0][0][1:]), widest)

    def __getitem__(self, rows: slice) -> Any:
        pieces = [
            self.group[str(number)][max(rows.start, start) - start : min(rows.stop, stop) - start]
            for number, (start, stop) in enumerate(zip([0, *self.ends], self.ends, strict=False))
            if start < rows.stop and stop > rows.start
        ]
        return np.concatenate(pieces, dtype=self.dtype)


@contextmanager
def opened(path: Path, format: Format | None) -> Iterator[dict[str, Any]]:
    """A command's result has a format. A resident worker's has none."""
    if format and format.arrays:
        with format.arrays().opened(path) as arrays:
            yield arrays
        return
    with hdf5.read(path) as file:
        names = json.loads(file.attrs[NAMES])
        yield {name: Runs.of(file[str(number)]) for number, name in enumerate(names)}


def wants_header(path: Path) -> bool:
    """Whether a resident worker asked for a text output to begin with its arrays' names."""
    with hdf5.read(path) as file:
        return bool(file.attrs[HEADER])
