"""The time to read a tile of a compressed TIFF, as the file grows. The first tile is left out."""

import timeit

import numpy as np
import tifffile
from common import report, workspace

from gpushard.formats import volume_files


def milliseconds(path, array, box, **options):
    tifffile.imwrite(path, array, compression="lzw", **options)

    def read():
        with volume_files.open_volume(path) as volume:
            volume.get(box)

    first = timeit.timeit(read, number=1)
    later = min(timeit.repeat(read, number=1, repeat=20))
    print(f"{array.shape}: {1000 * later:.2f} ms, and {1000 * first:.0f} ms at first", flush=True)
    return later


if __name__ == "__main__":
    rng, part = np.random.default_rng(0), slice(32, 96)
    with workspace() as folder:
        stacks = (rng.integers(0, 99, (pages, 128, 128), "u1") for pages in (250, 4000))
        few, many = (milliseconds(folder / "stack.tif", one, (part,) * 3) for one in stacks)
        report("a tile of 4,000 pages over one of 250", many / few, most=1.2)
        planar = {"photometric": "rgb", "planarconfig": "separate", "tile": (128, 128)}
        images = (rng.integers(0, 99, (3, side, side), "u1") for side in (1024, 4096))
        box = slice(0, 3), part, part
        small, large = (milliseconds(folder / "rgb.tif", one, box, **planar) for one in images)
        report("a tile of planar RGB at 16 times the pixels", large / small, most=1.2)
