"""Make and read files of arrays."""

import h5py

from gpushard.formats import hdf5
from support.helpers import write

COPY = ["cp", "{input}", "{output}"]


def function(expression):
    write("w.py", f"import numpy as np\ndef f(batch):\n    return {expression}\n")
    return "w.py:f"


def save(name, **datasets):
    with h5py.File(name, "w") as file:
        file.update(datasets)


def load(name):
    with h5py.File(name) as file:
        return {key: dataset[()] for key, dataset in hdf5.datasets(file)}
