"""Talk to Slurm through its commands."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from gpushard.base import Error, UsageError

_POLL_SECONDS = 30
_PATIENCE = 20  # failures of squeue in a row


def require() -> None:
    if not shutil.which("sbatch"):
        raise UsageError(
            "sbatch was not found: `submit` needs a Slurm login node. --dry-run prints the "
            "scripts, and docs/clusters.md has one for each other scheduler."
        )


def max_array_size() -> int | None:
    if not shutil.which("scontrol"):
        return None
    found = re.search(
        r"^MaxArraySize\s*=\s*(\d+)", _call("scontrol", "show", "config").stdout, re.M
    )
    return int(found[1]) if found else None


def check(script: str, *, gpus: bool) -> None:
    """Have Slurm judge a script without queueing it."""
    done = _call("sbatch", "--test-only", script=script, gpus=gpus)
    if done.returncode:
        what = "tasks" if gpus else "merge, which has no GPU (see --merge-queue)"
        raise UsageError(f"Nothing was submitted. Slurm refuses the {what}:\n{done.stderr.strip()}")


def submit(script: Path, log: Path, *, gpus: bool, dependency: str | None = None) -> str:
    """The job's id. The name of `log` is a Slurm pattern, and its folder is not."""
    words = [f"--output={str(log.parent).replace('%', '%%')}/{log.name}"]
    words += [f"--dependency={dependency}"] if dependency else []
    done = _call("sbatch", "--parsable", *words, str(script), gpus=gpus)
    found = re.search(r"^(\d+)(?:;\S+)?$", done.stdout, re.M)  # sites add lines of their own
    if done.returncode or not found:
        raise Error(f"sbatch failed on {script}:\n{(done.stderr or done.stdout).strip()}")
    return found[1]


def cancel(job_id: str) -> None:
    _call("scancel", job_id)


def wait(job_ids: Sequence[str]) -> None:
    """Wait until the jobs have left the queue. Only the job folder can say how they ended."""
    began, failures = time.monotonic(), 0
    while True:
        # Asked by user, because squeue treats an id that it has forgotten as an error.
        done = _call("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%F")
        failures = failures + 1 if done.returncode else 0
        if failures > _PATIENCE:
            raise Error(f"squeue keeps failing, but the jobs may be running: {done.stderr.strip()}")
        if not failures and not set(job_ids) & set(done.stdout.split()):
            return
        time.sleep(min(1 + (time.monotonic() - began) / 20, _POLL_SECONDS))


def _call(
    *words: str, script: str | None = None, gpus: bool = True
) -> subprocess.CompletedProcess[str]:
    # A job that is submitted from an array task would inherit its index.
    dropped = ["SLURM_ARRAY_", "SLURM_RESTART_COUNT", "SBATCH_ARRAY", "SBATCH_WAIT", "SQUEUE_"]
    dropped += [] if gpus else ["SBATCH_GRES", "SBATCH_GPU"]
    env = {key: value for key, value in os.environ.items() if not key.startswith(tuple(dropped))}
    return subprocess.run(
        words, input=script or "", env=env, capture_output=True, text=True, errors="surrogateescape"
    )
