"""Read what a batch scheduler, such as Slurm, tells its jobs through environment variables."""

import math
import os
import re
import subprocess
import time
from dataclasses import dataclass

#: Multiples of this number, modulo 1, are evenly spread however many of them there are.
_GOLDEN_RATIO = 0.6180339887498949
#: The time that a job has left, as squeue prints it: 1-02:03:04, 02:03:04 or 03:04.
_TIME_LEFT = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_SQUEUE_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Scheduler:
    """The names of one batch scheduler's environment variables."""

    name: str
    #: A variable that is set in every job.
    job_variable: str
    #: A variable that has the same value in all tasks of an array.
    array_variable: str
    #: The variable with a task's index in its array.
    index_variable: str
    #: The variables with the array's first index, last index and step. A name is empty if the
    #: scheduler has no such variable.
    range_variables: tuple[str, str, str] = ("", "", "")
    #: The lowest index of an array task. LSF gives the index 0 to a job that is not an array.
    lowest_index: int = 0


_SLURM_RANGE = ("SLURM_ARRAY_TASK_MIN", "SLURM_ARRAY_TASK_MAX", "SLURM_ARRAY_TASK_STEP")
_LSF_RANGE = ("", "LSB_JOBINDEX_END", "LSB_JOBINDEX_STEP")
_SGE_RANGE = ("SGE_TASK_FIRST", "SGE_TASK_LAST", "SGE_TASK_STEPSIZE")
SCHEDULERS = (
    Scheduler("Slurm", "SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", _SLURM_RANGE),
    Scheduler("PBS", "PBS_JOBID", "PBS_ARRAY_ID", "PBS_ARRAY_INDEX"),
    Scheduler("Torque", "PBS_JOBID", "PBS_JOBID", "PBS_ARRAYID"),
    Scheduler("LSF", "LSB_JOBID", "LSB_JOBID", "LSB_JOBINDEX", _LSF_RANGE, lowest_index=1),
    # JOB_ID is too common a name to prove that this is an SGE job. SGE_TASK_ID is set in every job,
    # and has the value "undefined" outside an array.
    Scheduler("SGE", "SGE_TASK_ID", "JOB_ID", "SGE_TASK_ID", _SGE_RANGE, lowest_index=1),
)


@dataclass(frozen=True)
class ArrayTask:
    """One task of an array job."""

    array: str | None  # A name for the whole array job, if the scheduler gives its ID.
    label: str  # The task's name in messages.
    position: float  # Where in the plan the task begins, as a fraction from 0 up to 1.
    tasks: int = 1  # The number of tasks in the array, or 1 if that is not known.


def enclosing_scheduler() -> str | None:
    """Return the name of the scheduler whose job this process runs in, or None outside a job."""
    for scheduler in SCHEDULERS:
        if os.environ.get(scheduler.job_variable):
            return scheduler.name
    return None


def array_task() -> ArrayTask | None:
    """Return the array task that this process runs in, or None outside an array job."""
    for scheduler in SCHEDULERS:
        index = _read_int(scheduler.index_variable)
        if index is None or index < scheduler.lowest_index:
            continue
        # Torque's job ID includes the index, as in 123[4].server.
        array_id = os.environ.get(scheduler.array_variable, "").partition("[")[0]
        return ArrayTask(
            array=f"{scheduler.name} {array_id}" if array_id else None,
            label=f"{scheduler.name} array task {index}",
            position=_start_position(scheduler, index),
            tasks=_task_count(scheduler),
        )
    return None


def end_time() -> float | None:
    """Return the Unix time at which the scheduler will end this job.

    Return infinity if there is no time limit, and None if the scheduler does not report the limit.
    """
    if not enclosing_scheduler():
        return math.inf
    if end := _read_int("SLURM_JOB_END_TIME"):
        return end
    # Slurm sets that variable only from version 23.02. An earlier version must be asked.
    job_id = os.environ.get("SLURM_JOB_ID")
    if not job_id:
        return None
    if index := os.environ.get("SLURM_ARRAY_TASK_ID"):
        array_id = os.environ.get("SLURM_ARRAY_JOB_ID", job_id)
        job_id = f"{array_id}_{index}"
    return _query_slurm_end_time(job_id)


def _query_slurm_end_time(job_id: str) -> float | None:
    """Ask squeue when a job ends. The return value is as for `end_time`."""
    command = ["squeue", "--noheader", f"--jobs={job_id}", "--format=%L"]
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, timeout=_SQUEUE_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    time_left = answer.stdout.strip()
    if match := _TIME_LEFT.fullmatch(time_left):
        days, hours, minutes, seconds = map(int, match.groups(default="0"))
        return time.time() + ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return math.inf if time_left == "UNLIMITED" else None


def _index_range(scheduler: Scheduler) -> tuple[int, int | None, int]:
    """Return the array's first index, its last index (None if not known) and its step."""
    first, last, step = map(_read_int, scheduler.range_variables)
    if first is None:
        first = scheduler.lowest_index
    return first, last, step or 1


def _task_count(scheduler: Scheduler) -> int:
    if count := _read_int("SLURM_ARRAY_TASK_COUNT"):
        return count
    first, last, step = _index_range(scheduler)
    if last is None:
        return 1
    return max(1, len(range(first, last + 1, step)))


def _start_position(scheduler: Scheduler, index: int) -> float:
    """Return a fraction from 0 up to 1, such that an array's tasks are spread over the plan."""
    first, last, step = _index_range(scheduler)
    if last is not None and first <= index <= last:
        return (index - first) / (last - first + step)
    # The size of the array is not known.
    return (abs(index - first) * _GOLDEN_RATIO) % 1


def _read_int(variable: str) -> int | None:
    """Return an environment variable's value if that is a whole number, or else None."""
    text = os.environ.get(variable, "")
    return int(text) if text.isascii() and text.isdigit() else None
