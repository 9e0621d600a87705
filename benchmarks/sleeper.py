"""Workers for the benchmarks. The GPUs are simulated: computing is sleeping."""

import os
import sys
import time


def nothing(lines):
    return lines


def sleep(lines):
    """Each line asks for a number of seconds. Its result says when they began and ended."""
    slowdown = 3 if os.environ["CUDA_VISIBLE_DEVICES"] == os.environ.get("SLOW_GPU") else 1
    began = time.time()
    time.sleep(slowdown * sum(map(float, lines)))
    return [(os.environ["CUDA_VISIBLE_DEVICES"], began, time.time())] * len(lines)


class Counted:
    def __init__(self):
        os.makedirs(f"loaded/{os.getpid()}-{time.time()}")

    def __call__(self, lines):
        return sleep(lines)


def logged(lines):
    """Waits until $RUNS workers have started, so that they really are concurrent."""
    os.makedirs(f"started/{os.getpid()}", exist_ok=True)
    while len(os.listdir("started")) < int(os.environ["RUNS"]):
        time.sleep(0.5)
    time.sleep(0.5)
    with open("computed", "a") as file:
        file.write(" ".join(lines) + "\n")
    return lines


class Timed:
    """Takes 50 ms for each call: in a loop of Python, or waiting as for a GPU."""

    def __init__(self, log, waits):
        self.waits = waits
        self.log = open(log, "a", buffering=1)  # noqa: SIM115
        print("Python", sys.version.split()[0], file=self.log)

    def __call__(self, batch):
        began = time.monotonic()
        print(began, file=self.log)
        time.sleep(0.05 * self.waits)
        while time.monotonic() < began + 0.05:
            pass
        return [len(line) for line in batch] if isinstance(batch, list) else batch[:, :8]
