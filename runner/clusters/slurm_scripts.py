"""The two batch scripts of a submission: the array of tasks, and the merge after it. No I/O."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpushard.base.errors import UsageError

_OURS = re.compile(r"(?:^|\s)(--array|-a|--wait|-W|--wrap|--output|-o|--no-requeue)(?:[=\s\d]|$)")
_NOT_FOR_MERGE = re.compile(
    r"(?:^|\s)(?:--gres|--gpu|-G|--\w+-per-gpu|--tres-per-task|--exclusive|--signal)"
)


@dataclass(frozen=True)
class Resources:
    tasks: int
    gpus_per_task: int
    time: str | None
    memory: str | None
    cpus: int | None
    queue: str | None
    merge_queue: str | None
    account: str | None
    setup: Sequence[str]
    sbatch: Sequence[str]
    max_requeues: int

    def __post_init__(self) -> None:
        if self.time and not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}|(?i:unlimited)", self.time):
            raise UsageError(f"--time takes minutes, HH:MM:SS or DAYS-HH:MM:SS, not {self.time!r}.")
        if self.memory and not re.fullmatch(r"(?i)\d+([kmgt]b?)?", self.memory):
            raise UsageError(f"--memory takes a size such as 16G, not {self.memory!r}.")
        for name in filter(None, (self.queue, self.merge_queue, self.account)):
            if re.search(r"""[\s"'\\#]""", name):
                raise UsageError(f"{name!r} cannot be the name of a Slurm partition or account.")
        for option in self.sbatch:
            if not option.startswith("-") or len(option.splitlines()) > 1:
                raise UsageError(
                    f"--sbatch takes one option, as in --sbatch=--qos=long, not {option!r}."
                )
            if found := _OURS.search(option):
                raise UsageError(f"--sbatch {found[1]} cannot be used, as `submit` decides that.")


def array(resources: Resources, name: str, directory: str, run: Sequence[str]) -> str:
    directives = {
        "job-name": name,
        "array": f"0-{resources.tasks - 1}",
        "gres": f"gpu:{resources.gpus_per_task}" if resources.gpus_per_task else None,
        "cpus-per-task": resources.cpus,
        "partition": resources.queue,
        "open-mode": "append",
        "signal": "B:USR1@30",
    }
    top = _top(resources, directives, ["--requeue", *resources.sbatch], directory)
    return f"""{top}
# Slurm requeues a pre-empted task by itself, unless the site has it cancelled. USR1 warns of the
# time limit. Finished shards are kept, so a requeued task goes on where it stopped.
task=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
requeues_left=$(({resources.max_requeues} - ${{SLURM_RESTART_COUNT:-0}}))
if ((requeues_left < 0)); then
    echo "This task has been requeued more often than --max-requeues allows." >&2
    exit 1
fi
requeue() {{ if ((requeues_left > 0)); then scontrol requeue "$task"; fi; }}
trap requeue USR1
trap 'scontrol show job "$task" | grep -q " PreemptTime=[0-9]" && requeue' TERM

{shlex.join(run)} &
while kill -0 $! 2>/dev/null; do wait $!; done  # each signal interrupts the wait
wait $!
"""


def merge(
    resources: Resources, name: str, directory: str, command: Sequence[str], again: str
) -> str:
    directives = {
        "job-name": name,
        "partition": resources.merge_queue or resources.queue,
    }
    raw = [option for option in resources.sbatch if not _NOT_FOR_MERGE.search(option)]
    advice = shlex.quote(f"If shards are missing, this submits only those: {again}")
    return f"""{_top(resources, directives, raw, directory)}
{shlex.join(command)} && exit
printf '%s\\n' {advice} >&2
exit 1
"""


def _top(
    resources: Resources, directives: Mapping[str, object], raw: Sequence[str], directory: str
) -> str:
    shared = {"time": resources.time, "mem": resources.memory, "account": resources.account}
    options = [f"--{key}={value}" for key, value in {**directives, **shared}.items() if value]
    lines = ["#!/bin/bash", *(f"#SBATCH {option}" for option in (*options, *raw)), ""]
    lines += ["set -e", f"cd {shlex.quote(directory)}", *resources.setup, "set +e", ""]
    return "\n".join(lines)
