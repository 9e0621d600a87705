"""Talk to Slurm through its command-line programs.

SBATCH_* environment variables override a script's directives, and sbatch's command line overrides
both. Each directive is therefore also passed on the command line.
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

#: squeue is polled every second at first. The interval grows by this fraction of the time waited.
_POLL_BACKOFF = 0.05
_MAX_POLL_SECONDS = 30
#: How many times in a row squeue may fail before `wait` gives up.
_MAX_SQUEUE_FAILURES = 20
#: The limits in `scontrol show config`: "MaxArraySize = 1001" and "max_array_tasks=100".
_ARRAY_LIMIT = re.compile(r"(?:^MaxArraySize\s*|\bmax_array_tasks)=\s*(\d+)", re.MULTILINE)
#: One field of a node in `scontrol show nodes`, such as "CPUTot=64".
_NODE_FIELD = re.compile(r"(\w+)=(\S*)")
#: The number in a node's "gpu:4" or "gpu:a100:4(S:0-1)".
_GPU_COUNT = re.compile(r"(?:^|,)gpu:(?:[^:,(]+:)?(\d+)(?=[,(]|$)")
#: The answer of `sbatch --parsable`: "123" or "123;cluster". Sites may print other lines too.
_JOB_ID_LINE = re.compile(r"^(?P<id>\d+)(?:;(?P<cluster>\S+))?$", re.MULTILINE)
#: Variables that start with these prefixes are hidden from Slurm's programs. For example, a job
#: that is submitted from an array task would otherwise inherit that task's index.
_HIDDEN_PREFIXES = ("SLURM_ARRAY_", "SLURM_RESTART_COUNT", "SBATCH_ARRAY", "SBATCH_WAIT", "SQUEUE_")


@dataclass(frozen=True)
class Queued:
    """A job that Slurm has accepted."""

    id: str
    cluster: str | None  # Set if the site has several clusters, each with its own job IDs.


def require() -> None:
    """Raise UsageError if sbatch is not installed."""
    if not shutil.which("sbatch"):
        raise UsageError(
            "sbatch was not found, and `submit` must be run on a Slurm login node. Use --dry-run "
            "to print the scripts. For other schedulers, see the scripts in docs/clusters.md."
        )


def array_limit(script: str) -> int | None:
    """Return the most tasks that an array may have on the script's cluster, or None if unknown."""
    if not shutil.which("scontrol"):
        return None
    cluster = slurm_scripts.cluster_of(script) or os.environ.get("SBATCH_CLUSTERS")
    config = _run("scontrol", *_cluster_arguments(cluster), "show", "config").stdout
    return min(map(int, _ARRAY_LIMIT.findall(config)), default=None)


def cores_per_gpu(script: str) -> int | None:
    """Return the fewest cores for each GPU on any node that the script could run on, if known."""
    if not shutil.which("scontrol"):
        return None
    cluster = slurm_scripts.cluster_of(script) or os.environ.get("SBATCH_CLUSTERS")
    partitions = slurm_scripts.partitions_of(script)
    listing = _run("scontrol", *_cluster_arguments(cluster), "--oneliner", "show", "nodes").stdout
    shares = []
    for line in listing.splitlines():
        node = dict(_NODE_FIELD.findall(line))
        gpus = sum(map(int, _GPU_COUNT.findall(node.get("Gres", ""))))
        is_candidate = not partitions or partitions & set(node.get("Partitions", "").split(","))
        cores = node.get("CPUEfctv") or node.get("CPUTot", "")
        if gpus and is_candidate and cores.isdigit():
            shares.append(max(1, int(cores) // gpus))
    return min(shares, default=None)


def could_start(script: str) -> bool:
    """Return whether Slurm has a node that could run the script, now or once the node is free."""
    arguments = slurm_scripts.directives(script)
    return _run("sbatch", *arguments, "--test-only", script=script).returncode == 0


def check(script: str, unset: Sequence[str], *, is_merge: bool) -> None:
    """Have Slurm validate a script without running it, and raise UsageError if Slurm rejects it.

    Args:
        script: The text of the script.
        unset: Prefixes of environment variables to hide from sbatch.
        is_merge: True for the merge's script, and False for the tasks' script.
    """
    arguments = slurm_scripts.directives(script)
    result = _run("sbatch", *arguments, "--test-only", script=script, unset=unset)
    if result.returncode and "allocation failure" in result.stderr:
        # --test-only ignores nodes that are down or drained, although a real job would wait for
        # them. So queue an empty job and cancel it. The job is delayed rather than held, because
        # Slurm does not validate a held job.
        arguments += ["--parsable", "--begin=now+1day", "--mail-type=NONE"]
        arguments.append(f"--output={os.devnull}")
        result = _run("sbatch", *arguments, script="#!/bin/sh\n", unset=unset)
        if test_job := _parse_queued(result):
            cancel(test_job)
            subject = "merge" if is_merge else "tasks"
            console.warn(
                f"no node for the {subject} is available at the moment, so Slurm will wait for one."
            )
    if result.returncode:
        subject = "tasks"
        if is_merge:
            subject = "merge, which has no GPU (see --merge-queue and --merge-sbatch)"
        raise UsageError(
            f"Nothing was submitted. Slurm refuses the {subject}:\n{result.stderr.strip()}"
        )


def submit(
    path: Path, log: Path, unset: Sequence[str], *, after: Sequence[Queued] | None = None
) -> Queued:
    """Queue a saved script.

    Args:
        path: The script.
        log: The job's log. Patterns such as %j are expanded in the file name only.
        unset: Prefixes of environment variables to hide from sbatch.
        after: If not None, the job waits for these jobs, and for earlier jobs of the same name.
    """
    arguments = slurm_scripts.directives(os.fsdecode(path.read_bytes()))
    escaped_folder = str(log.parent).replace("%", "%%")
    arguments += ["--parsable", f"--output={escaped_folder}/{log.name}"]
    if after is not None:
        conditions = [*(f"afterany:{job.id}" for job in after), "singleton"]
        arguments.append(f"--dependency={','.join(conditions)}")
        if after:
            arguments += _cluster_arguments(after[0].cluster)
    result = _run("sbatch", *arguments, str(path), unset=unset)
    queued = _parse_queued(result)
    if queued is None:
        raise Error(f"sbatch failed on {path}:\n{(result.stderr or result.stdout).strip()}")
    return queued


def cancel(job: Queued) -> None:
    """Cancel a job, ignoring any error."""
    _run("scancel", *_cluster_arguments(job.cluster), job.id)


def wait(jobs: Sequence[Queued]) -> None:
    """Wait until the jobs have left the queue. This does not show whether they succeeded."""
    began = time.monotonic()
    failures = 0
    pending = list(jobs)
    # List all of the user's jobs, because squeue fails if it is given the ID of an old job.
    arguments = ["--noheader", "--all", f"--user={os.getuid()}", "--format=%F"]
    while pending:
        result = _run("squeue", *_cluster_arguments(pending[0].cluster), *arguments)
        failures = failures + 1 if result.returncode else 0
        if failures > _MAX_SQUEUE_FAILURES:
            raise Error(
                f"squeue keeps failing, but the jobs may be running: {result.stderr.strip()}"
            )
        if not failures and pending[0].id not in result.stdout.split():
            del pending[0]
        else:
            waited = time.monotonic() - began
            time.sleep(min(1 + waited * _POLL_BACKOFF, _MAX_POLL_SECONDS))


def _parse_queued(result: subprocess.CompletedProcess[str]) -> Queued | None:
    """Return the job that `sbatch --parsable` queued, or None if sbatch failed."""
    match = _JOB_ID_LINE.search(result.stdout)
    if result.returncode or not match:
        return None
    return Queued(match["id"], match["cluster"])


def _cluster_arguments(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _run(
    *command: str, script: str = "", unset: Sequence[str] = ()
) -> subprocess.CompletedProcess[str]:
    """Run a Slurm program with `script` as its standard input, and capture its output.

    `unset` has the prefixes of further environment variables to hide.
    """
    hidden = (*_HIDDEN_PREFIXES, *unset)
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    return subprocess.run(
        command, input=script, env=env, capture_output=True, text=True, errors="surrogateescape"
    )
