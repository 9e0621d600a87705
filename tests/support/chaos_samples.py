"""Edit and add samples, and kill runs of --each --rerun-changed, at seeded random moments.

At every look, each output must be whole and from one version of its input. After the last run
it must be from the latest. Every fourth job is a single dataset, without --each.
"""

import random
import signal
import subprocess
import time
from collections import Counter

from support.chaos import WORKERS, descendants, kill
from support.places import GPUSHARD


def survive(folder, seed, kills):
    """One job, with two runs on it at a time. Returns the count of each kind of event."""
    rng, events, versions = random.Random(seed), Counter(), {}
    has_samples = seed % 4 != 3
    places = ["--each", "-i", "in", "-o", "out/{name}.txt"]
    places = places if has_samples else ["-i", "in/s0.txt", "-o", "out/s0.txt"]
    run = [*GPUSHARD, "run", *places, "--rerun-changed", "--cpu", "2", *WORKERS[seed % 3]]
    (folder / "in").mkdir(), (folder / "out").mkdir()

    def edit(number):
        """In place, and most often to the same size."""
        rows = 40 * (number + 1) + (rng.random() < 0.3)
        text = "".join(f"s{number} {rng.randbytes(50).hex()}\n" for _ in range(rows))
        versions.setdefault(f"s{number}.txt", []).append(text.upper())
        (folder / f"in/s{number}.txt").write_text(text)

    def start():
        return subprocess.Popen(run, cwd=folder, stderr=subprocess.DEVNULL)

    def look():
        for path in folder.glob("out/s*"):
            assert path.read_text() in versions[path.name], path

    for number in range(6 if has_samples else 1):
        edit(number)
    runs = [start(), start()]
    while events["workers"] + events["runs"] < kills:
        time.sleep(rng.uniform(0, 1.2))
        look()
        if rng.random() < 0.5:
            edit(rng.randrange(len(versions) + 1) if has_samples else 0)
            events["edits"] += 1
        victim = rng.choice(runs)
        below = descendants(victim.pid) if victim.poll() is None else []
        if below and rng.random() < 0.4:
            events["workers"] += kill(rng.choice(below), signal.SIGKILL)
        elif victim.poll() is None:
            events["runs"] += 1
            victim.send_signal(rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
            victim.wait()
        runs = [process if process.poll() is None else start() for process in runs]
    for process in runs:
        process.wait()
    look()
    last = subprocess.run(run, cwd=folder, capture_output=True, text=True)
    assert last.returncode == 0, last.stderr
    for name, texts in versions.items():
        assert (folder / "out" / name).read_text() == texts[-1], name
    return events
