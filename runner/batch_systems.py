"""What each batch scheduler tells a job about itself through the environment."""

import math
import os
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Scheduler:
    name: str
    job: str  # set in every job; this and the rest are names of variables
    array: str  # the same in all tasks of an array
    index: str
    range: tuple[str, str, str] = ("", "", "")  # the first index, the last, and the step
    lowest: int = 0  # LSF gives the index 0 to a job that is not an array


_SLURM_RANGE = "SLURM_ARRAY_TASK_MIN", "SLURM_ARRAY_TASK_MAX", "SLURM_ARRAY_TASK_STEP"
_LSF_RANGE = "", "LSB_JOBINDEX_END", "LSB_JOBINDEX_STEP"
_SGE_RANGE = "SGE_TASK_FIRST", "SGE_TASK_LAST", "SGE_TASK_STEPSIZE"
SCHEDULERS = (
    Scheduler("Slurm", "SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", _SLURM_RANGE),
    Scheduler("PBS", "PBS_JOBID", "PBS_ARRAY_ID", "PBS_ARRAY_INDEX"),
    Scheduler("Torque", "PBS_JOBID", "PBS_JOBID", "PBS_ARRAYID"),
    Scheduler("LSF", "LSB_JOBID", "LSB_JOBID", "LSB_JOBINDEX", _LSF_RANGE, lowest=1),
    # JOB_ID is too common a name to prove anything. SGE_TASK_ID is "undefined" outside an array.
    Scheduler("SGE", "SGE_TASK_ID", "JOB_ID", "SGE_TASK_ID", _SGE_RANGE, lowest=1),
)


@dataclass(frozen=True)
class ArrayTask:
    array: str | None  # names the whole array job
    label: str
    position: float  # where in the plan it begins, from 0 up to 1
    tasks: int = 1  # in the array, if that is known


def enclosing() -> str | None:
    """The name of the scheduler in whose job this process runs."""
    return next((row.name for row in SCHEDULERS if os.environ.get(row.job)), None)


def array_task() -> ArrayTask | None:
    for row in SCHEDULERS:
        index = _number(row.index)
        if index is None or index < row.lowest:
            continue
        array = os.environ.get(row.array, "").partition("[")[0]  # Torque's is 123[4].server
        name = f"{row.name} {array}" if array else None
        return ArrayTask(name, f"{row.name} array task {index}", _position(row, index), _tasks(row))
    return None


def end_time() -> float | None:
    """When the scheduler will end this job, by the host's clock. None if it does not say."""
    if not enclosing():
        return math.inf
    if end := _number("SLURM_JOB_END_TIME"):
        return end
    if job := os.environ.get("SLURM_JOB_ID"):  # a Slurm before 23.02 must be asked
        if index := os.environ.get("SLURM_ARRAY_TASK_ID"):
            job = f"{os.environ.get('SLURM_ARRAY_JOB_ID', job)}_{index}"
        with suppress(OSError, subprocess.SubprocessError):
            words = ["squeue", "--noheader", f"--jobs={job}", "--format=%L"]
            left = subprocess.run(words, capture_output=True, text=True, timeout=10).stdout.strip()
            if found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", left):
                days, hours, minutes, seconds = map(int, found.groups("0"))
                return time.time() + ((days * 24 + hours) * 60 + minutes) * 60 + seconds
            return math.inf if left == "UNLIMITED" else None
    return None


def _tasks(row: Scheduler) -> int:
    first, last, step = map(_number, row.range)
    listed = len(range(row.lowest if first is None else first, (last or 0) + 1, step or 1))
    return _number("SLURM_ARRAY_TASK_COUNT") or listed or 1


def _position(row: Scheduler, index: int) -> float:
    first, last, step = map(_number, row.range)
    first = row.lowest if first is None else first
    if last is not None and first <= index <= last:
        return (index - first) / (last - first + (step or 1))
    # The size is unknown. Multiples of the golden ratio spread evenly however many there are.
    return abs(index - first) * 0.6180339887498949 % 1


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isascii() and text.isdigit() else None
