"""Kill workers, runs and merges at seeded random moments. The output must equal a serial run's."""

import os
import random
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from support.places import GPUSHARD

FUNCTIONS = Path(__file__).parent / "slow_upper.py"
WORKERS = (
    ["--python", f"{FUNCTIONS}:slow_upper", "--batch-size", "100"],
    ["--", "sh", "-c", 'sleep 0.04; tr a-z A-Z <"$1" >"$2"', "sh", "{input}", "{output}"],
    ["--", "sh", "-c", "sleep 0.2; tr a-z A-Z"],
    [f"--prepare={FUNCTIONS}:upper", f"--python={FUNCTIONS}:slow_copy", "--batch-budget=20000"],
)
SPANNED = WORKERS[2]


def descendants(pid):
    found = []
    with suppress(OSError):
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            found += map(int, path.read_text().split())
    return found + [deeper for child in found for deeper in descendants(child)]


def kill(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)
        return True
    return False


def survive(folder, seed, kills, shards):
    """One job, with two runs on it at a time. Returns how many of each kind were killed."""
    rng = random.Random(seed)
    text = "".join(
        f"row{n} {rng.randbytes(rng.randrange(90, 110)).hex()}\n" for n in range(200 * shards)
    )
    (folder / "in.txt").write_text(text)
    output = folder / "out.txt"
    worker = WORKERS[seed % len(WORKERS)]
    run = ["run", "-i", "in.txt", "--shards", str(shards), "--cpu", "2", *worker]
    killed = Counter()

    def start(words):
        if words is run and worker is SPANNED:  # each run cuts the job differently
            words = ["run", "--shards-per-start", rng.choice(["2", "3", "7", "auto"]), *run[1:]]
        environment = {**os.environ, "TMPDIR": str(folder)}
        return subprocess.Popen(
            [*GPUSHARD, *words], cwd=folder, env=environment, stderr=subprocess.DEVNULL
        )

    runs = [start(run), start(run)]
    while killed.total() < kills * 0.8 and not any(process.poll() == 0 for process in runs):
        victim = rng.choice(runs)
        if rng.random() < 0.9:  # or on a busy machine every kill would hit a run as it starts
            deadline = time.monotonic() + 10
            while (
                victim.poll() is None
                and not descendants(victim.pid)[2:]
                and time.monotonic() < deadline
            ):
                time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.3))
        if worker is SPANNED and rng.random() < 0.3:  # so that the two runs' spans overlap
            for claim in folder.glob("gpushard-job/claims/1/*"):
                claim.unlink(missing_ok=True)
        below = descendants(victim.pid) if victim.poll() is None else []
        if below and rng.random() < 0.8:
            killed["workers"] += kill(rng.choice(below), signal.SIGKILL)
        else:
            killed["runs"] += victim.poll() is None
            victim.send_signal(rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
            victim.wait()
            runs[runs.index(victim)] = start(run)
    for process in runs:
        process.wait()
    assert start(run).wait() == 0

    for _ in range(kills // 5):
        output.unlink(missing_ok=True)
        drafts = set(folder.glob(".gpushard-tmp-*"))
        merge = start(["merge", "-o", "out.txt"])
        while merge.poll() is None and drafts.issuperset(folder.glob(".gpushard-tmp-*")):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.02))
        merge.kill()
        killed["merges"] += merge.wait() == -signal.SIGKILL
        assert not output.exists() or output.read_text() == text.upper()
    output.unlink(missing_ok=True)
    assert start(["merge", "-o", "out.txt"]).wait() == 0
    assert output.read_text() == text.upper()
    return killed
