"""`extract` and `train --deepsignal`, against deepsignal 0.2.0 on the same cores.

The parts are `extracting`, `gradients`, `loading`, `speed`, `memory`, `devices`, `rounding` and
`study`. Name some to run only those.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import chdir
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import nanopore
import numpy as np
from common import GPUSHARD, HERE, confirm, deepsignal_peer, gpushard, measure, report, workspace
from deepsignal_calls import largest_difference as largest_difference_in_calls
from support.chaos import descendants, kill
from support.deepsignal_training import first_step, largest_difference
from support.fast5 import simulated_sample
from support.training import progress

import gpushard as api
from gpushard.training import checkpoints

CORES = len(os.sched_getaffinity(0))
TRAIN = ["train", "--deepsignal", "--validation", 0]
CHECKPOINT = "bn_17.sn_360.ckpt"
PEERS_CHECKPOINT = "bn_17.sn_360.epoch_0.ckpt"


def write_features(name, count, stride=1):
    """Write rows with alternating labels, and a new read name for every hundred."""
    rows = islice(cycle(nanopore.features().splitlines()[::stride]), count)
    with open(name, "wb") as file:
        for number, row in enumerate(rows):
            cells = row.split(b"\t")
            cells[4], cells[-1] = b"read%d" % (number // 100), b"%d\n" % (number % 2)
            file.write(b"\t".join(cells))


def peer_training(features, output, *flags):
    words = [deepsignal_peer() / "deepsignal", "train", "--train_file", features, "-o", output]
    return [*words, "--max_epoch_num", 1, "--min_epoch_num", 1, "--display_step", 1, *flags]


def extracting(folder):
    nanopore.reads(folder / "few")
    for copy in range(200):
        shutil.copytree("few", f"reads/{copy}")
    # One of deepsignal's processes only writes, so it gets one more than there are cores.
    peer = [deepsignal_peer() / "deepsignal", "extract", "-i", "reads", "-p", CORES + 1]
    theirs = measure(*peer, "-o", "theirs.tsv").seconds
    ours = {
        name: median(
            gpushard("extract", "-i", "reads", "-o", name, "--restart", cwd=folder).seconds
            for _ in range(3)
        )
        for name in ("ours.tsv", "ours.tsv.gz")
    }
    our_rows, their_rows = (
        sorted(Path(name).read_bytes().splitlines()) for name in ("ours.tsv", "theirs.tsv")
    )
    confirm(f"all {len(our_rows):,} rows are the same, byte for byte", our_rows == their_rows)
    for name, seconds in {"deepsignal": theirs, **ours}.items():
        print(f"{name}: {len(our_rows) / seconds:,.0f} rows/s")
    report("rate of the whole command, times deepsignal's", theirs / ours["ours.tsv"], least=10)


def gradients(folder):
    """In float32, rounding flips some ReLUs. deepsignal against itself shows how much that does."""
    write_features("batch.tsv", 64, stride=17)
    variants = {
        "full": ([], {}),
        "no-cnn": (["--is_cnn", "no", "--pos_weight", 3], {"pos_weight": 3}),
    }
    for name, (peers_flags, keywords) in variants.items():
        peers_flags += ["--valid_file", "batch.tsv", "--learning_rate", 1e-6]
        measure(*peer_training("batch.tsv", name, *peers_flags))
        model = f"{name}/{PEERS_CHECKPOINT}"
        flags = ["-i", "batch.tsv", "--model", model, "--steps", 1, "--job", f"{name}.job"]
        gpushard(*TRAIN, *flags, "-o", f"{name}.tuned", cwd=folder)
        for precision in ("float64", "float32"):
            batch, ours = first_step(
                f"{name}.job", model=model, keep_prob=1, precision=precision, **keywords
            )
            theirs = peers_first_step(model, batch, precision)
            loss, averages, gradient = largest_differences(ours, theirs, ours)
            report(f"{name}, {precision}: difference in the loss", loss, most=1e-4)
            report(f"{name}, {precision}: in a moving average", averages, most=1e-4)
            report(f"{name}, {precision}: in a gradient", gradient, most=1e-4)
        reversed_batch = {key: array[::-1] for key, array in batch.items()}
        again = peers_first_step(model, reversed_batch, "float32")
        *_, gradient = largest_differences(again, theirs, ours)
        print(f"{name}, float32: deepsignal against itself with the rows reversed: {gradient:.3g}")


def peers_first_step(model, batch, precision):
    os.environ.pop("TF2_BEHAVIOR", None)  # TensorFlow 2 has set this, and the peer obeys it.
    np.savez("batch.npz", **batch)
    script = [deepsignal_peer() / "python", HERE / "deepsignal_gradients.py"]
    measure(*script, model, "batch.npz", precision, "theirs.npz")
    with np.load("theirs.npz") as theirs:
        return dict(theirs)


def largest_differences(one, other, names):
    """Return the difference in the loss, and the largest in a moving average and in a gradient."""
    apart = {name: np.abs(one[name] - other[name]).max() for name in names}
    loss = apart.pop("loss")
    averages = [apart.pop(name) for name in list(apart) if "moving_" in name]
    return loss, max(averages, default=0), max(apart.values())


def loading(folder):
    write_features("rows.tsv", 256, stride=4)
    variants = {
        "full": (["--learning-rate", 1e-5], []),
        "no-cnn": (["--no-cnn", "--pos-weight", 2], ["--is_cnn", "no"]),
    }
    for name, (flags, peers_flags) in variants.items():
        job = ["--job", f"loading-{name}"]
        length = ["--batch-size", 16, "--steps", 48]
        gpushard(*TRAIN, "-i", "rows.tsv", *flags, *length, *job, "-o", f"{name}.ours", cwd=folder)
        run = ["run", "-i", "rows.tsv", "--model", f"{name}.ours", *job]
        gpushard(*run, "-o", f"{name}.ours.tsv", cwd=folder)
        call = [deepsignal_peer() / "deepsignal", "call_mods", "-i", "rows.tsv", "--is_gpu", "yes"]
        measure(*call, "-m", f"{name}.ours/{CHECKPOINT}", "-o", f"{name}.theirs.tsv", *peers_flags)
        difference = largest_difference_in_calls(
            Path(f"{name}.ours.tsv"), Path(f"{name}.theirs.tsv")
        )
        report(f"{name}: `call_mods` on our checkpoint against `run`", difference, most=1e-5)


def speed(folder):
    steps = 6
    write_features("steps.tsv", 512 * steps)
    write_features("two.tsv", 2)
    # The rate that deepsignal prints includes its validation, which is therefore of two rows.
    peer = peer_training("steps.tsv", "timed", "--valid_file", "two.tsv")
    said = subprocess.run(list(map(str, peer)), capture_output=True, text=True, check=True).stdout
    theirs = min(map(float, re.findall(r"time_cost: ([\d.]+)s", said)[1:]))
    flags = ["-i", "steps.tsv", "--steps", steps + 1, "--job", "speed", "-o", "m"]
    run = subprocess.Popen([*GPUSHARD, *map(str, TRAIN + flags)], stderr=subprocess.DEVNULL)
    finished_at = {}
    saved = Path("speed/training/1/progress.json")
    while run.poll() is None:
        if saved.exists():
            finished_at.setdefault(json.loads(saved.read_text())["step"], time.monotonic())
        time.sleep(0.02)
    confirm("the training succeeded", run.returncode == 0, quietly=True)
    ours = np.diff(list(finished_at.values())).min()
    print(f"the fastest step of 512 rows: {ours:.2f} s, and {theirs:.2f} s in deepsignal")
    report("speed, times deepsignal's", theirs / ours, least=2)


def memory(folder):
    peaks = []
    for count in (150_000, 1_500_000):
        write_features("many.tsv", count)
        flags = ["--deepsignal", "--no-cnn", "--balance", "--validation", 0.001, "--steps", 200]
        job = ["--job", f"memory{count}", "-o", f"model{count}"]
        peaks.append(gpushard("train", "-i", "many.tsv", *flags, *job, cwd=folder).peak_mb)
    os.remove("many.tsv")
    report(f"memory at ten times the rows, over {peaks[0]:.0f} MB", peaks[1] / peaks[0], most=1.1)


def devices(folder):
    write_features("hundred.tsv", 100, stride=11)
    for name, flags in {"no-cnn": ["--no-cnn"], "full": []}.items():
        words = [*TRAIN, "-i", "hundred.tsv", "--keep-prob", 1, "--batch-size", 20, *flags]
        words += ["--steps", 10]
        for count in (1, 2, 3):
            output = f"{name}{count}"
            gpushard(*words, "--cpu", count, "--job", f"{output}.job", "-o", output, cwd=folder)
        for count in (2, 3):
            apart = largest_difference(f"{name}1", f"{name}{count}")
            report(f"{name}: weights on {count} devices against one", apart, most=1e-4)
        words += ["--cpu", 1, "--job", f"{name}.job", "-o", f"{name}.killed"]
        for step in (2, 6):
            kill_after(step, [*words, "--checkpoint-seconds", 0], Path(f"{name}.job"))
        gpushard(*words, cwd=folder)
        apart = largest_difference(f"{name}1", f"{name}.killed")
        report(f"{name}: weights after two kills", apart, most=1e-4)
        for path in folder.glob(f"{name}[123.]*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def rounding(folder):
    """Show how the full network amplifies a difference in rounding, step by step."""
    write_features("hundred.tsv", 100, stride=11)
    words = [*TRAIN, "-i", "hundred.tsv", "--keep-prob", 1, "--batch-size", 20]
    for steps in (1, 4, 7, 10):
        for count in (1, 2):
            flags = ["--precision", "float64", "--steps", steps, "--cpu", count]
            gpushard(*words, *flags, "--job", f"wide{count}.job", "-o", f"wide{count}", cwd=folder)
        one, two = (
            checkpoints.load(Path(f"wide{count}.job/training/1/checkpoint-{steps}.npz")).values
            for count in (1, 2)
        )
        apart = max(np.abs(first - second).max() for first, second in zip(one, two, strict=True))
        print(f"float64, two devices against one, after step {steps}: {apart:.2g}")


def kill_after(step, words, job):
    run = subprocess.Popen([*GPUSHARD, *map(str, words)], stderr=subprocess.DEVNULL)
    while progress(job) < step and run.poll() is None:
        time.sleep(0.01)
    for pid in [run.pid, *descendants(run.pid)]:
        kill(pid, signal.SIGKILL)
    confirm("it was still training when it was killed", run.wait() == -9, quietly=True)


def study(folder):
    """The five commands of the manual, with every default, on reads with a planted shift."""
    for seed, (name, shift) in enumerate([("treated", 20), ("control", 0)]):
        simulated_sample(name, 800, shift, seed)
        simulated_sample(f"new-{name}", 40, shift, seed + 2)
    gpushard("extract", "-i", "treated", "--label", 1, "-o", "pos.tsv.gz", cwd=folder)
    gpushard("extract", "-i", "control", "--label", 0, "-o", "neg.tsv.gz", cwd=folder)
    inputs = ["-i", "pos.tsv.gz", "-i", "neg.tsv.gz"]
    cost = gpushard(
        "train", "--cpu", 2, "--deepsignal", *inputs, "--balance", "-o", "model", cwd=folder
    )
    print(Path("gpushard-job/training/history.tsv").read_text(), f"in {cost.seconds:.0f} s")
    for name in ("treated", "control"):
        flags = ["-i", f"new-{name}", "--job", f"{name}.job", "-o", f"{name}.calls.tsv"]
        gpushard("run", "--model", "model", *flags, cwd=folder)
    calls = {"positive": "treated.calls.tsv", "negative": "control.calls.tsv"}
    everything, *_ = api.evaluate(**calls, output="accuracy.tsv")
    print(f"accuracy on {everything['calls']:,} calls: {everything['accuracy']:.3f}")
    report("AUC on new reads", everything["auc"], least=0.95)


if __name__ == "__main__":
    parts = [extracting, gradients, loading, speed, memory, devices, rounding, study]
    with workspace() as folder, chdir(folder):
        for part in parts:
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part(folder)
