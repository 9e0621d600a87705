"""Run a bash script against a real two-node cluster with simulated GPUs, on loopback only."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.helpers import read
from support.places import ROOT

PRELUDE = """
set -eu
await() { for _ in $(seq 3000); do eval "$1" && return; sleep .1; done; echo "no $1" >&2; exit 9; }
"""


def on_cluster(kind, programs, script, **settings):
    starter = Path(__file__).with_name(f"local-{kind}")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
    missing = [name for name in programs if not shutil.which(name, path=path)]
    if missing or os.geteuid():
        pytest.skip(f"the {kind} test cluster needs root and {', '.join(programs)}")
    # Their sockets' paths would be too long under the test's own TMPDIR.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("CUDA_", "TMPDIR"))}
    done = subprocess.run(
        [starter, "run", "bash", "-c", PRELUDE + script],
        env={**inherited, "PATH": path, "GPUSHARD_LEASE_SECONDS": "4", **settings},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=1200,
    )
    logs = "".join(f"\n{log}:\n{log.read_text()}" for log in Path().rglob("slurm-*"))
    assert done.returncode == 0, done.stdout + done.stderr + logs
    assert "Traceback" not in done.stderr + logs
    return done


def documented(scheduler):
    page = read(ROOT / "docs/clusters.md")
    return re.search(rf"### {scheduler}\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]
