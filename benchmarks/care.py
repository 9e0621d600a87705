"""CARE and Noise2Void models against the real csbdeep and n2v: results, time and memory.

Each is installed on first use, into build/ or into CSBDEEP_HOME or N2V_HOME. n2v needs Python 3.11
or earlier. With the argument `results` or `speed`, only that part is run. csbdeep is timed with two
tiles and with eight, and the quicker counts. All times include the start.
"""

import json
import os
import site
import sys
from pathlib import Path

import numpy as np
from common import HERE, gpushard, measure, report, workspace

MAKE = HERE.parent / "tests/support/make_care.py"
PACKAGES = {
    "csbdeep": ["csbdeep==0.8.2"],
    "n2v": ["n2v==0.3.3", "tensorflow-cpu==2.15.1", "bioimageio.core<0.6", "numpy<2"],
}
MODEL = f"""
import runpy, numpy as np, pathlib
make = runpy.run_path({str(MAKE)!r})
model = make["new_model"]("csbdeep", pathlib.Path("model"), "ZYX", None, {{"unet_n_first": 8}})
make["randomise"](model, np.random.default_rng(0))
"""
PREDICT = """
import sys, numpy as np
from csbdeep.models import CARE
tiles = eval(sys.argv[1])
np.save("theirs.npy", CARE(None, "model").predict(np.load("small.npy"), "ZYX", n_tiles=tiles))
"""


def peer(tool):
    """Its Python. csbdeep shares our TensorFlow."""
    home = Path(os.environ.get(f"{tool.upper()}_HOME", HERE.parent / "build" / tool))
    if not home.exists():
        measure(sys.executable, "-m", "venv", home)
        if tool == "csbdeep":
            (next(home.glob("lib/*/site-packages")) / "ours.pth").write_text(
                site.getsitepackages()[0]
            )
        measure(home / "bin/python", "-m", "pip", "install", *PACKAGES[tool])
    return home / "bin/python"


def error(ours, theirs):
    ours, theirs = np.load(ours), np.load(theirs)
    return np.abs(ours.reshape(theirs.shape) - theirs).max() / theirs.std()


def results(folder):
    for tool in PACKAGES:
        measure(peer(tool), MAKE, tool, folder / tool)
        for model in sorted((folder / tool).iterdir()):
            axes = json.loads((model / "axes.json").read_text())
            flags = ["-i", "image.npy", "--axes", axes, "--tile", 50, "--model", ".", "-o", "o.npy"]
            gpushard("run", *flags, cwd=model)
            found = error(model / "o.npy", model / "prediction.npy")
            report(f"{tool} {model.name}: largest error over the deviation", found, most=1e-3)


def speed(folder):
    python, rng = peer("csbdeep"), np.random.default_rng(0)
    measure(python, "-c", MODEL, cwd=folder)
    for name, shape in (("small", (256,) * 3), ("large", (512, 512, 640))):
        np.save(folder / f"{name}.npy", rng.integers(0, 4000, shape, "u2"))
    peers = {n: measure(python, "-c", PREDICT, n, cwd=folder) for n in ("2,2,2", "2,1,1")}
    small, large = (
        gpushard(
            "run",
            "-i",
            f"{n}.npy",
            "--job",
            n,
            "--model",
            "model",
            "-o",
            f"{n}.out.npy",
            cwd=folder,
        )
        for n in ("small", "large")
    )
    for name, cost in (
        *peers.items(),
        ("gpushard", small),
        ("gpushard, ten times the voxels", large),
    ):
        print(f"{name}: {cost.seconds:.1f} s, {cost.peak_mb:.0f} MB", flush=True)
    found = error(folder / "small.out.npy", folder / "theirs.npy")
    report("256^3: largest error over the deviation", found, most=1e-3)
    report(
        "time over csbdeep's", small.seconds / min(one.seconds for one in peers.values()), most=1
    )
    report("peak memory at ten times the voxels", large.peak_mb / small.peak_mb, most=1.2)


if __name__ == "__main__":
    with workspace() as folder:
        for part in (results, speed):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part(folder)
