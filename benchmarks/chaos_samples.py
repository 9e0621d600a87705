"""The long run of tests/support/chaos_samples.py, which kills processes at random moments."""

import sys
from collections import Counter

from common import workspace
from support.chaos_samples import survive

if __name__ == "__main__":
    total, jobs = Counter(), int(sys.argv[1]) if len(sys.argv) > 1 else 12
    with workspace() as folder:
        for seed in range(jobs):
            (folder / str(seed)).mkdir()
            total += survive(folder / str(seed), seed, kills=25)
            print(f"{dict(total)}, {seed + 1} jobs: every output was right", flush=True)
