"""Talk to Slurm through its commands.

SBATCH_* variables outrank a script's directives, and the command line outranks both. So sbatch is
given each directive on its command line too.
"""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import Error, UsageError, console
from gpushard.runner.clusters import slurm_scripts

_POLL_SECONDS = 30
_PATIENCE = 20  # failures of squeue in a row


@dataclass(frozen=True)
class Queued:
    id: str
    cluster: str | None  # on a site that has several, each numbers its own jobs


def require() -> None:
    if not shutil.which("sbatch"):
        raise UsageError(
            "sbatch was not found: `submit` needs a Slurm login node. --dry-run prints the "
            "scripts, and docs/clusters.md has one for each other scheduler."
        )


def array_limit(script: str) -> int | None:
    """The most tasks in an array, on the cluster that the script is for."""
    if not shutil.which("scontrol"):
        return None
    cluster = slurm_scripts.cluster_of(script) or os.environ.get("SBATCH_CLUSTERS")
    shown = _call("scontrol", *_on(cluster), "show", "config").stdout
    limits = re.findall(r"(?:^MaxArraySize\s*|\bmax_array_tasks)=\s*(\d+)", shown, re.M)
    return min(map(int, limits), default=None)


def check(script: str, unset: Sequence[str], *, is_merge: bool) -> None:
    """Have Slurm judge a script without running it."""
    words = slurm_scripts.directives(script)
    done = _call("sbatch", *words, "--test-only", script=script, unset=unset)
    if done.returncode and "allocation failure" in done.stderr:
        # That test leaves out nodes that are down or drained, for which a real job would wait. So
        # an empty job is queued for later, and cancelled. One that is held would not be judged.
        words += ["--parsable", "--begin=now+1day", "--mail-type=NONE", f"--output={os.devnull}"]
        done = _call("sbatch", *words, script="#!/bin/sh\n", unset=unset)
        if trial := _queued(done):
            cancel(trial)
            what = "merge" if is_merge else "tasks"
            console.warn(
                f"no node for the {what} is available just now, so Slurm will wait for one."
            )
    if done.returncode:
        what = "merge, which has no GPU (see --merge-queue and --merge-sbatch)"
        raise UsageError(
            f"Nothing was submitted. Slurm refuses the {what if is_merge else 'tasks'}:\n"
            f"{done.stderr.strip()}"
        )


def submit(
    path: Path, log: Path, unset: Sequence[str], *, after: Sequence[Queued] | None = None
) -> Queued:
    """Queue a saved script. The name of `log` is a Slurm pattern, and its folder is not.

    A job that comes `after` others also waits for earlier jobs of its own name.
    """
    words = slurm_scripts.directives(os.fsdecode(path.read_bytes()))
    words += ["--parsable", f"--output={str(log.parent).replace('%', '%%')}/{log.name}"]
    if after is not None:
        waits = [*(f"afterany:{job.id}" for job in after), "singleton"]
        words += [f"--dependency={','.join(waits)}", *_on(after[0].cluster if after else None)]
    done = _call("sbatch", *words, str(path), unset=unset)
    if not (queued := _queued(done)):
        raise Error(f"sbatch failed on {path}:\n{(done.stderr or done.stdout).strip()}")
    return queued


def cancel(job: Queued) -> None:
    _call("scancel", *_on(job.cluster), job.id)


def wait(jobs: Sequence[Queued]) -> None:
    """Wait until the jobs have left the queue. Only the job folder can say how they ended."""
    began, failures, waiting = time.monotonic(), 0, list(jobs)
    # Asked by user, because squeue treats an id that it has forgotten as an error.
    words = "--noheader", "--all", f"--user={os.getuid()}", "--format=%F"
    while waiting:
        done = _call("squeue", *_on(waiting[0].cluster), *words)
        failures = failures + 1 if done.returncode else 0
        if failures > _PATIENCE:
            raise Error(f"squeue keeps failing, but the jobs may be running: {done.stderr.strip()}")
        if not failures and waiting[0].id not in done.stdout.split():
            del waiting[0]
        else:
            time.sleep(min(1 + (time.monotonic() - began) / 20, _POLL_SECONDS))


def _queued(done: subprocess.CompletedProcess[str]) -> Queued | None:
    found = re.search(r"^(\d+)(?:;(\S+))?$", done.stdout, re.M)  # sites add lines of their own
    return Queued(found[1], found[2]) if found and not done.returncode else None


def _on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _call(
    *words: str, script: str = "", unset: Sequence[str] = ()
) -> subprocess.CompletedProcess[str]:
    """`unset` has the beginnings of the names of further variables to leave out."""
    # A job that is submitted from an array task would inherit its index.
    dropped = (
        "SLURM_ARRAY_",
        "SLURM_RESTART_COUNT",
        "SBATCH_ARRAY",
        "SBATCH_WAIT",
        "SQUEUE_",
        *unset,
    )
    env = {key: value for key, value in os.environ.items() if not key.startswith(dropped)}
    return subprocess.run(
        words, input=script, env=env, capture_output=True, text=True, errors="surrogateescape"
    )
