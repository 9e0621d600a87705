"""`--model` with an ONNX file and a torch.export file, against a plain loop over arrays in memory.

The ONNX model is the published one in basic-pitch's wheel, on tones with noise. Both sides have
every core and the same batches, and take turns. gpushard's time is that between its first and last
shards' receipts, so it holds reading, writing, checking and publishing, but not start-up. Its
output is compared with one call on the first rows, as one on them all would not fit in memory.
"""

import time
from itertools import pairwise
from statistics import median

import h5py
import numpy as np
import onnxruntime
import torch
from common import basic_pitch, gpushard, report, tones, workspace

SHARDS, ROUNDS = 10, 5


def compare(name, folder, path, data, batch, call, compared):
    np.save(folder / f"{name}.npy", data)
    call(data[:batch])
    ratios = []
    for job in (f"{name}{n}" for n in range(ROUNDS)):
        began = time.perf_counter()
        kept = [call(data[at : at + batch]) for at in range(0, len(data), batch)]
        theirs = len(data) / (time.perf_counter() - began)
        del kept
        flags = ["-i", f"{name}.npy", "--job", job, "--shards", SHARDS, "--batch-size", batch]
        gpushard("run", *flags, "--cpu", 1, "--unsafe-model", "--model", path, cwd=folder)
        times = [path.stat().st_mtime for path in folder.glob(f"{job}/results/1/*.json")]
        ours = len(data) * (SHARDS - 1) / SHARDS / (max(times) - min(times))
        print(f"{name}: gpushard {ours:,.1f} rows/s, the loop {theirs:,.1f}", flush=True)
        ratios.append(ours / theirs)
    gpushard("merge", "--job", job, "-o", f"{name}.h5", cwd=folder)
    with h5py.File(folder / f"{name}.h5") as file:
        whole = call(data[:compared])
        difference = max(np.abs(file[key][:compared] - array).max() for key, array in whole.items())
    report(f"{name}: largest difference from one call", difference, most=1e-5)
    report(f"{name}: share of the loop's rate (median)", median(ratios), least=0.95)


def main(folder):
    path = basic_pitch(folder) / "nmp.onnx"
    session = onnxruntime.InferenceSession(path)
    names, (given,) = [output.name for output in session.get_outputs()], session.get_inputs()

    def pitch(rows):
        return dict(zip(names, session.run(names, {given.name: rows}), strict=True))

    compare("basic-pitch", folder, path, tones(800)[..., None], 8, pitch, 160)

    nn, widths = torch.nn, (1, 32, 64, 64)
    layers = [(nn.Conv1d(a, b, 5, 2), nn.ReLU()) for a, b in pairwise(widths)]
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 2)
    network = nn.Sequential(*(layer for pair in layers for layer in pair), *head).eval()
    rows = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(network, (torch.zeros(4, 1, 360),), dynamic_shapes=rows)
    torch.export.save(program, folder / "network.pt2")

    def forward(rows):
        with torch.inference_mode():
            return {"output": network(torch.from_numpy(rows)).numpy()}

    data = np.random.default_rng(0).random((256 * 1000, 1, 360), "f4")
    compare("torch", folder, "network.pt2", data, 256, forward, 51200)


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
