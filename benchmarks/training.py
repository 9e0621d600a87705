"""`train`, on logical CPU devices and on the two-node test cluster for Ray.

The parts are `devices`, `cluster`, `torchrun`, `denoising` and `speed`; name some to run only
those. `cluster` and `torchrun` need root, and run in private namespaces, as their processes listen
on all interfaces.
"""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import h5py
import numpy as np
from care import peer
from common import GPUSHARD, HERE, PUBLIC, confirm, gpushard, measure, report, workspace
from support.chaos import descendants, kill
from support.training import make_data, make_model, progress, weights

TRAIN = "train -i data.h5:/ --model model.keras --targets label --batch-size 50 --epochs 30".split()  # noqa: SIM905
DENOISE = ["--denoise", "--depth", 2, "--filters", 16, "--patch", 16, "--batch-size", 8]
DENOISE += ["--steps", 300, "--learning-rate", 0.001]
CSBDEEP = """
import json, numpy as np
from csbdeep.models import CARE, Config
halves, rng = np.array([np.load("even.npy"), np.load("odd.npy")]), np.random.default_rng(0)
scaled = (halves - halves.mean()) / halves.std()
corners = rng.integers(0, np.array(halves.shape[1:]) - 15, (2656, 3))
pairs = np.array([scaled[rng.permutation(2), z:z + 16, y:y + 16, x:x + 16] for z, y, x in corners])
X, Y = pairs[:, 0, ..., None], pairs[:, 1, ..., None]
settings = dict(train_loss="mse", train_learning_rate=0.001, train_batch_size=8)
settings["train_tensorboard"] = False
model = CARE(Config("ZYX", unet_n_depth=2, unet_n_first=16, **settings), "theirs")
model.train(X[256:], Y[256:], (X[:256], Y[:256]), epochs=3, steps_per_epoch=100)
restored = np.mean([model.predict(half, "ZYX", normalizer=None) for half in scaled], 0)
np.save("theirs.npy", restored * halves.std() + halves.mean())
ours, norm = CARE(None, "pair"), json.load(open("pair/norm.json"))
both = [ours.predict(one, "ZYX", normalizer=None) for one in (halves - norm["mean"]) / norm["std"]]
np.save("loaded.npy", np.mean(both, 0) * norm["std"] + norm["mean"])
"""
FIT = """
import time, h5py, keras
with h5py.File("small.h5") as file:
    x, y = file["x"][:], file["label"][:]
model = keras.models.load_model("wide.keras")
model.fit(x, y, 256, verbose=0)
began = time.perf_counter()
model.fit(x, y, 256, 2, verbose=0)
print(2 * len(x) / (time.perf_counter() - began), file=open("rate", "w"))
"""


def apart(name):
    return np.abs(weights(f"{name}.keras") - weights("1.keras")).max()


def on_one_device(folder):
    if not Path("1.keras").exists():
        make_data(), make_model()
        gpushard(*TRAIN, "--cpu", 1, "--job", 1, "-o", "1.keras", cwd=folder)


def killed(words, job, choices, kills):
    """Each start has another number of devices, and is killed once it has made some steps."""
    rng, words = random.Random(0), [*words, "--job", job, "-o", f"{job}.keras"]
    for number in range(kills):
        until, flags = progress(Path(job)) + rng.randrange(3, 25), ["--checkpoint-seconds", "0"]
        run = subprocess.Popen(
            [*words, *flags, "--cpu", choices[number % len(choices)]], stderr=subprocess.DEVNULL
        )
        while progress(Path(job)) < until and run.poll() is None:
            time.sleep(0.002)
        for pid in [run.pid, *descendants(run.pid)]:
            kill(pid, signal.SIGKILL)
        confirm("it was still training when it was killed", run.wait() == -9, quietly=True)
        time.sleep(1.5)  # for its processes to end
    measure(*words, "--cpu", choices[kills % len(choices)])


def devices(folder):
    on_one_device(folder)
    for count in (2, 3):
        gpushard(*TRAIN, "--cpu", count, "--job", count, "-o", f"{count}.keras", cwd=folder)
        report(
            f"{count} devices against 1: largest difference in a weight", apart(count), most=1e-4
        )
    killed([*GPUSHARD, *TRAIN], "killed", "231", 10)
    report("the same after ten kills, on other devices each time", apart("killed"), most=1e-4)


def cluster(folder):
    on_one_device(folder)
    inside = [
        HERE.parent / "tests/support/local-ray",
        "run",
        sys.executable,
        HERE / "training.py",
        "inside",
    ]
    confirm(
        "the cluster's part ran",
        not subprocess.call(inside, env=os.environ | {"LOCAL_RAY_PYTHON": sys.executable}),
    )


def inside_the_cluster():
    on_ray = [*GPUSHARD, *TRAIN, "--ray", "auto"]
    for count in (2, 3):
        measure(*on_ray, "--cpu", count, "--job", f"r{count}", "-o", f"r{count}.keras")
        report(f"{count} processes on Ray against 1 device", apart(f"r{count}"), most=1e-4)
    killed(on_ray, "ray-killed", "231", 10)
    report("the same after ten kills", apart("ray-killed"), most=1e-4)
    script = ["--", sys.executable, HERE / "training_scripts.py"]
    for name, flags in (("with_parameter_server", ["--parameter-servers", 1]), ("with_ddp", [])):
        measure(
            *GPUSHARD,
            "train",
            "--ray",
            "auto",
            "--cpu",
            2,
            "--retries",
            0,
            *flags,
            *script,
            name,
            "{rank}",
        )
        error = max(abs(float(Path(f"{name}.{rank}").read_text()) - 3) for rank in (0, 1))
        report(f"a script {name.replace('_', ' ')}: error of its weight", error, most=0.01)


def without_network(*words):
    """Run a command with nothing but a private loopback interface, and return its messages."""
    private = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    done = subprocess.run([*private, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stderr


def torchrun(_folder):
    ours = [*GPUSHARD, "train", "--cpu", 2, "--retries", 0, "--torchrun", "--"]
    theirs = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--no-python"]
    save = "import json, os, sys; env = dict(os.environ); "
    save += "json.dump(env, open(sys.argv[1] + env['RANK'], 'w'))"
    without_network(*ours, sys.executable, "-c", save, "ours")
    without_network(*theirs, sys.executable, "-c", save, "theirs")
    for rank in (0, 1):
        our_set, their_set = (
            json.loads(Path(f"{who}{rank}").read_text()) for who in ("ours", "theirs")
        )
        differing = {
            name for name in our_set | their_set if our_set.get(name) != their_set.get(name)
        }
        print(f"rank {rank}: variables that differ from torchrun's:", *sorted(differing))
        confirm("none of torchrun's variables is missing", their_set.keys() <= our_set.keys())
    for name in ("with_lightning", "with_accelerate"):
        said = without_network(*ours, sys.executable, HERE / "training_scripts.py", name, "{rank}")
        confirm("the two processes were seen to connect", "never connected" not in said)
        error = max(abs(float(Path(f"{name}.{rank}").read_text()) - 3) for rank in (0, 1))
        report(f"a script {name.replace('_', ' ')}: error of its weight", error, most=0.01)


def denoising(folder):
    if not (PUBLIC / "volumes/em_image.h5").exists():
        print(f"Denoising is left out, as {PUBLIC} is absent.", flush=True)
        return
    with h5py.File(PUBLIC / "volumes/em_image.h5") as file:
        clean = next(iter(file.values()))[:].astype("f4")
    clean = clean[tuple(slice(length // 4 * 4) for length in clean.shape)]
    even, odd = clean + np.random.default_rng(0).normal(0, clean.std(), (2, *clean.shape)).astype(
        "f4"
    )
    np.save("even.npy", even), np.save("odd.npy", odd)
    for name, inputs in (
        ("pair", ["-i", "even.npy", "-i", "odd.npy"]),
        ("one", ["-i", "even.npy"]),
    ):
        gpushard("train", *inputs, *DENOISE, "--job", f"{name}.job", "-o", name, cwd=folder)
        gpushard(
            "run", *inputs, "--model", name, "--job", f"{name}.job", "-o", f"{name}.npy", cwd=folder
        )
    measure(peer("csbdeep"), "-c", CSBDEEP, cwd=folder)

    def gain(name, over):
        return 10 * np.log10(
            ((over - clean) ** 2).mean() / ((np.load(f"{name}.npy") - clean) ** 2).mean()
        )

    ours, theirs = (gain(name, (even + odd) / 2) for name in ("pair", "theirs"))
    print(f"gain over the halves' mean: {ours:.2f} dB, and {theirs:.2f} for csbdeep", flush=True)
    report("dB by which csbdeep's training is better", theirs - ours, most=0.5)
    report("dB gained from one half alone", gain("one", even), least=3)
    loaded = np.abs(np.load("loaded.npy") - np.load("pair.npy")).max() / clean.std()
    report("csbdeep with our folder: largest error over the deviation", loaded, most=1e-3)


def speed(folder):
    import keras

    layers = [keras.layers.Dense(width, "relu") for width in (256, 256, 1)]
    model = keras.Sequential([keras.Input((256,), name="x"), *layers])
    model.compile("adam", "mse")
    model.save("wide.keras")
    costs, x = {}, np.random.default_rng(0).random((200_000, 256), "f4")
    for name, copies in (("small", 1), ("large", 10)):
        with h5py.File(f"{name}.h5", "w") as file:
            data = file.create_dataset("x", (copies * len(x), 256), "f4")
            for copy in range(copies):
                data[copy * len(x) : (copy + 1) * len(x)] = x
            file["label"] = np.tile(x[:, 0], copies)
        os.sync()
        words = [
            "-i",
            f"{name}.h5:/",
            "--model",
            "wide.keras",
            "--targets",
            "label",
            "--validation",
            0,
        ]
        words += ["--batch-size", 256, "--steps", 4000, "--job", name, "-o", f"{name}.keras"]
        costs[name] = gpushard("train", *words, cwd=folder).peak_mb
        if name == "small":
            measure(sys.executable, "-c", FIT, cwd=folder)
    ours = json.loads(Path("small/training/1/progress.json").read_text())["records_per_second"]
    theirs = float(Path("rate").read_text())
    print(f"{ours:.0f} records/s against {theirs:.0f} for fit; {costs} MB", flush=True)
    report("time of a step over that of fit in memory", theirs / ours, most=1.1)
    report(
        "peak memory at 2 GB of data over that at 200 MB", costs["large"] / costs["small"], most=1.1
    )


if __name__ == "__main__":
    with workspace() as folder:
        if sys.argv[1:] == ["inside"]:
            inside_the_cluster()
        for part in (devices, cluster, torchrun, denoising, speed):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                with chdir(folder):
                    part(folder)
