"""Make and read volumes, each with its format's own library."""

from pathlib import Path

import h5py
import mrcfile
import numpy as np
import tensorstore as ts
import tifffile

from support.places import PUBLIC

REAL = PUBLIC / "volumes"


def store(name, driver=None, **options):
    spec = {
        "driver": driver or Path(name).suffix[1:],
        "kvstore": f"file://{Path(name).absolute()}/",
    }
    return ts.open(spec, **options).result()


def load(name):
    """By each format's own library."""
    suffix = Path(name).suffix
    if suffix == ".h5":
        with h5py.File(name) as file:
            return next(iter(file.values()))[:]
    readers = {".npy": np.load, ".tif": tifffile.imread, ".mrc": mrcfile.read, ".map": mrcfile.read}
    return readers[suffix](name) if suffix in readers else store(name).read().result()


def save(name, array):
    suffix = Path(name).suffix
    if suffix == ".h5":
        with h5py.File(name, "w") as file:
            file["raw"] = array
    elif suffix in (".zarr", ".n5"):
        store(name, create=True, dtype=array.dtype, shape=array.shape).write(array).result()
    else:
        {".npy": np.save, ".mrc": mrcfile.write, ".tif": tifffile.imwrite}[suffix](name, array)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, "f4")
