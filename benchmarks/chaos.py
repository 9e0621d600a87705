"""The long run of tests/support/chaos.py, which kills processes at random moments."""

import sys
from collections import Counter

from common import workspace
from support.chaos import survive

if __name__ == "__main__":
    wanted = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    total, jobs = Counter(), 0
    with workspace() as folder:
        while total.total() < wanted:
            (folder / str(jobs)).mkdir()
            total += survive(folder / str(jobs), jobs, kills=50, shards=400)
            jobs += 1
            print(f"{total.total()} kills {dict(total)}, {jobs} jobs: all identical", flush=True)
