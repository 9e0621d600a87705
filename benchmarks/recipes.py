"""Run the Hugging Face recipes of docs/recipes.md as they are written, and check their outputs.

The embeddings are also timed against `SentenceTransformer.encode` on the whole list. Both times are
those of a whole program, from Parquet to Parquet, and are the medians of three rounds. The texts
are passages of this manual, with log-normal lengths. The speech is made by espeak-ng.
"""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path
from runpy import run_path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from busy_card import make_photos
from common import HERE, confirm, measure, report, workspace

DOCS = HERE.parent / "docs"
TEXTS = 8000
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
VARIABLES = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
PEER = f"""
import pyarrow as pa, pyarrow.parquet as pq
from sentence_transformers import SentenceTransformer
vectors = SentenceTransformer("{MINI_LM}").encode(pq.read_table("docs.parquet")["text"].to_pylist())
pq.write_table(pa.table({{"embedding": list(vectors)}}), "peer.parquet")
"""
COUNTER = """
def count(records):
    padded = max(map(len, records))
    return {"real": list(map(len, records)), "padded": [padded] * len(records)}
"""
SENTENCES = ["The weather is cold today.", "Please open the window.", "Thank you very much."]


def recipe(heading, folder):
    """Write the recipe's files into the folder, and return its shell commands."""
    section = (DOCS / "recipes.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", section, re.DOTALL):
        (folder / name).write_text(code)
    return re.search(r"```sh\n(.*?)\n```", section, re.DOTALL)[1]


def shell(commands, folder):
    return measure("bash", "-ec", commands, cwd=folder, env=VARIABLES).seconds


def matrix(path, column):
    return np.array(pq.read_table(path)[column].to_pylist())


def embeddings(folder):
    words = re.findall(r"[A-Za-z]+[.,]?", (DOCS / "promises.md").read_text())
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(3, 1, TEXTS), 1, 400).astype(int)
    starts = rng.integers(len(words) - 400, size=TEXTS)
    texts = [" ".join(words[start : start + n]) for start, n in zip(starts, lengths, strict=True)]
    pq.write_table(pa.table({"id": range(TEXTS), "text": texts}), folder / "docs.parquet")
    command = recipe("Text embeddings into Parquet", folder) + " --restart"

    (folder / "counter.py").write_text(COUNTER)
    counting = command.replace("embed.py:Embed", "counter.py:count") + " --job counting"
    counting = counting.replace("embeddings.parquet", "counts.parquet")
    padding = {}
    for name, line in (
        ("budget", counting),
        ("plain", counting.replace("--batch-budget 16384", "")),
    ):
        shell(line, folder)
        real, padded = (matrix(folder / "counts.parquet", key).sum() for key in ("real", "padded"))
        padding[name] = padded / real - 1
    print(f"Without a budget, the batches hold {1 + padding['plain']:.1f} times the real tokens.")
    report("padding with a budget, as a share of the real tokens", padding["budget"], most=0.1)

    (folder / "peer.py").write_text(PEER)
    rounds = [(shell(command, folder), shell("python peer.py", folder)) for _ in range(3)]
    our_seconds, their_seconds = map(median, zip(*rounds, strict=True))
    print(f"{TEXTS:,} texts: gpushard {our_seconds:.1f} s, encode {their_seconds:.1f} s")
    report("times as fast as encode", their_seconds / our_seconds, least=1)
    ours, theirs = (
        matrix(folder / f"{name}.parquet", "embedding") for name in ("embeddings", "peer")
    )
    report("largest difference from encode", np.abs(ours - theirs).max(), most=1e-5)


def images(folder):
    import torch
    from transformers import AutoModelForImageClassification

    paths = sorted(make_photos(folder / "photos", 40).iterdir())
    shell(recipe("Image classification", folder), folder)
    load = run_path(folder / "decode.py")["load"]
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    with torch.inference_mode():
        expected = model(torch.tensor(np.stack([load(path) for path in paths]))).logits.numpy()
    names = pq.read_table(folder / "scores.parquet")["path"].to_pylist()
    confirm("the images are in order", names == [path.name for path in paths])
    error = np.abs(matrix(folder / "scores.parquet", "logits") - expected).max()
    report("largest difference from the model in PyTorch", error, most=1e-3)


def speech(folder):
    import soundfile
    from scipy.signal import resample_poly

    (folder / "recordings").mkdir()
    spoken = []
    for sentence in SENTENCES:
        subprocess.run(["espeak-ng", "-s", "130", "-w", folder / "one.wav", sentence], check=True)
        samples, rate = soundfile.read(folder / "one.wav")
        spoken.append(np.concatenate([resample_poly(samples, 16000, rate), np.zeros(32000)]))
    for number in range(3):
        soundfile.write(
            folder / f"recordings/{number}.flac", np.concatenate(spoken[number:]), 16000
        )
    shell(recipe("Speech, with a row for each segment", folder), folder)
    with open(folder / "segments.csv") as file:
        rows = list(csv.DictReader(file))
    print(*rows, sep="\n")
    paths = [row["path"] for row in rows]
    confirm(
        "the recordings are in order, and one has several rows",
        paths == sorted(paths) and len(paths) > len(set(paths)) == 3,
    )


if __name__ == "__main__":
    with workspace() as root:
        for part in (embeddings, images, speech):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                (root / part.__name__).mkdir()
                part(root / part.__name__)
