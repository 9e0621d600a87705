"""`--model` with an ONNX file and a torch.export file, against a plain loop over arrays in memory.

The ONNX model is the published one in basic-pitch's wheel, on tones with noise. Both sides load the
same file in a fresh process, have every core and the same batches, and take turns. gpushard's time
is that between its first and last shards' receipts, so it holds reading, writing, checking and
publishing, but not start-up. Its output is compared with one call on the first rows, as one on them
all would not fit in memory. PyTorch's loop is also timed with the settings of malloc that
gpushard's worker has, which shows what the rest of gpushard costs.
"""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from statistics import median
from unittest.mock import patch

import h5py
import numpy as np
from common import basic_pitch, gpushard, report, tones, workspace

SHARDS, ROUNDS = 10, 5
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}


def load_onnx(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names, (given,) = [output.name for output in session.get_outputs()], session.get_inputs()
    return lambda rows: dict(zip(names, session.run(names, {given.name: rows}), strict=True))


def load_torch(path):
    import torch

    module = torch.export.load(path).module()
    return torch.inference_mode()(lambda rows: {"output": module(torch.from_numpy(rows)).numpy()})


def export_torch(path):
    import torch

    nn, widths = torch.nn, (1, 32, 64, 64)
    layers = [one for a, b in pairwise(widths) for one in (nn.Conv1d(a, b, 5, 2), nn.ReLU())]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 2))
    example, rows = (torch.zeros(4, 1, 360),), [{0: torch.export.Dim("rows")}]
    torch.export.save(torch.export.export(network.eval(), example, dynamic_shapes=rows), path)
    return path


def loop(load, path, file, batch):
    call, data = load(path), np.load(file)
    call(data[:batch])
    began = time.perf_counter()
    kept = [call(data[at : at + batch]) for at in range(0, len(data), batch)]
    return len(kept) * batch / (time.perf_counter() - began)


def afresh(variables, *arguments):
    with patch.dict(os.environ, variables), ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(loop, *arguments).result()


def compare(name, folder, load, path, data, batch, compared, settings=({},)):
    np.save(file := folder / f"{name}.npy", data)
    ratios = []
    for job in (f"{name}{n}" for n in range(ROUNDS)):
        loops = [afresh(variables, load, path, file, batch) for variables in settings]
        flags = ["-i", file, "--job", job, "--shards", SHARDS, "--batch-size", batch]
        gpushard("run", *flags, "--cpu", 1, "--unsafe-model", "--model", path, cwd=folder)
        times = [path.stat().st_mtime for path in folder.glob(f"{job}/results/1/*.json")]
        ours = len(data) * (SHARDS - 1) / SHARDS / (max(times) - min(times))
        listed = " and ".join(f"{rate:,.1f}" for rate in loops)
        print(f"{name}: gpushard {ours:,.1f} rows/s, the loop {listed}", flush=True)
        ratios.append([ours / rate for rate in loops])
    gpushard("merge", "--job", job, "-o", f"{name}.h5", cwd=folder)
    with h5py.File(folder / f"{name}.h5") as merged:
        whole = load(path)(data[:compared])
        difference = max(np.abs(merged[key][:compared] - one).max() for key, one in whole.items())
    plain, *tuned = map(median, zip(*ratios, strict=True))
    report(f"{name}: largest difference from one call", difference, most=1e-5)
    report(f"{name}: share of the loop's rate (median)", plain, least=0.95)
    for share in tuned:
        print(f"{name}: share of the loop's rate with gpushard's settings of malloc: {share:.2f}")


def main(folder):
    path = basic_pitch(folder) / "nmp.onnx"
    compare("basic-pitch", folder, load_onnx, path, tones(800)[..., None], 8, 160)
    data = np.random.default_rng(0).random((256 * 600, 1, 360), "f4")
    path = export_torch(folder / "network.pt2")
    compare("torch", folder, load_torch, path, data, 256, 51200, ({}, MALLOC))


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
