"""How busy `--prepare` keeps a simulated card, against a DataLoader, Ray Data and Daft.

Every program decodes the same 4,000 JPEGs on the same cores. A card's busy share is the time that
its images should take, divided by the time from its first batch to the end of its last. A job's
time is that of the whole program. Ray's cluster is already running, and needs root. The figures
are the medians of three rounds.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow.parquet as pq
from common import GPUSHARD, HERE, confirm, measure, report, workspace
from image_pipelines import SECONDS_AN_IMAGE, decode
from PIL import Image

from gpushard.base import processes

IMAGES, DISTINCT_IMAGES, ROUNDS = 4000, 200, 3
PIPELINES = HERE / "image_pipelines.py"
NO_TELEMETRY = {"DO_NOT_TRACK": "true", "SCARF_NO_ANALYTICS": "true", "DAFT_ANALYTICS_ENABLED": "0"}


def make_photos(folder, count):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(count):
        path = folder / f"{number:06}.jpg"
        if number >= DISTINCT_IMAGES:
            path.hardlink_to(folder / f"{number % DISTINCT_IMAGES:06}.jpg")
            continue
        coarse = Image.fromarray(rng.integers(0, 256, (40, 54, 3), np.uint8))
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(path, quality=90)
    return folder


def busy_shares(folder):
    shares = []
    for log in folder.glob("card-*.log"):
        starts, ends, counts = np.loadtxt(log, ndmin=2).T
        shares.append(counts.sum() * SECONDS_AN_IMAGE / (ends.max() - starts.min()))
    return shares


def our_command(photos, preparer="decode"):
    files = ["-i", photos, "-o", "scores.parquet", "--keep-columns", "path"]
    functions = ["--prepare", f"{PIPELINES}:{preparer}", "--python", f"{PIPELINES}:card"]
    return [*GPUSHARD, "run", *files, *functions]


def daft_python():
    """Daft has an environment of its own, because it limits the version of PyArrow."""
    home = HERE.parent / "build" / "daft"
    if not home.exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", "-q", "daft", "pillow", "numpy"], check=True)
    return home / "bin/python"


def run_on_ray(photos, folder):
    timed = ["time", "--format=%e", "--output=seconds", sys.executable, PIPELINES, "ray", photos]
    local_ray = HERE.parent / "tests/support/local-ray"
    measure(local_ray, "run", *timed, cwd=folder, env={"LOCAL_RAY_PYTHON": sys.executable})
    return float((folder / "seconds").read_text())


def compare(root, photos):
    one_card = {"CUDA_VISIBLE_DEVICES": "0"}
    daft = ["unshare", "--net", daft_python(), PIPELINES, "daft", photos]
    programs = {
        "gpushard": lambda cwd: measure(*our_command(photos), cwd=cwd, env=one_card).seconds,
        "DataLoader": lambda cwd: (
            measure(sys.executable, PIPELINES, "loader", photos, cwd=cwd).seconds
        ),
        "Ray Data": lambda cwd: run_on_ray(photos, cwd),
        "Daft": lambda cwd: measure(*daft, cwd=cwd, env=NO_TELEMETRY).seconds,
    }
    seconds, shares, outputs = defaultdict(list), defaultdict(list), {}
    for _ in range(ROUNDS):
        for name, run in programs.items():
            folder = Path(tempfile.mkdtemp(dir=root))
            seconds[name].append(run(folder))
            shares[name] += busy_shares(folder)
            table = pq.read_table(next(folder.glob("scores*")))
            outputs[name] = table.sort_by("path")["score"].to_pylist()
    confirm("all give the same scores", all(one == outputs["gpushard"] for one in outputs.values()))
    for name in programs:
        print(f"{name}: {median(seconds[name]):.1f} s, the card {median(shares[name]):.1%} busy")
    report("the card's busy share", median(shares["gpushard"]), least=0.95)
    for name, least in (("DataLoader", 1), ("Ray Data", 1.3), ("Daft", 1.3)):
        ratio = median(seconds[name]) / median(seconds["gpushard"])
        report(f"times as fast as {name}", ratio, least=least)


def peak_megabytes(root, photos):
    """The peak of the proportional set size, summed over the run and all of its processes."""
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "0"}
    folder = tempfile.mkdtemp(dir=root)
    peak = 0
    with subprocess.Popen(
        our_command(photos), cwd=folder, env=variables, stderr=subprocess.DEVNULL
    ) as run:
        while run.poll() is None:
            peak = max(peak, sum(map(proportional_kilobytes, processes.descendants())))
            time.sleep(0.1)
    assert run.returncode == 0
    return peak * 1024 / 1e6


def proportional_kilobytes(pid):
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def main(root):
    photos = make_photos(root / "photos", IMAGES)
    began = time.perf_counter()
    for path in sorted(photos.iterdir())[:DISTINCT_IMAGES]:
        decode(path)
    print(
        f"Decoding takes {(time.perf_counter() - began) / DISTINCT_IMAGES * 1e3:.1f} ms an image."
    )
    compare(root, photos)

    many = make_photos(root / "many", 10 * IMAGES)
    small, large = peak_megabytes(root, photos), peak_megabytes(root, many)
    report(
        f"memory at ten times the images, times the original {small:.0f} MB",
        large / small,
        most=1.2,
    )

    folder = Path(tempfile.mkdtemp(dir=root))
    command = [*our_command(many, "pretend_to_decode"), "--prepare-workers", 8]
    measure(*command, cwd=folder, env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    shares = busy_shares(folder)
    confirm("four cards took part", len(shares) == 4)
    report("the least busy of four cards with eight preparers each", min(shares), least=0.95)


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
