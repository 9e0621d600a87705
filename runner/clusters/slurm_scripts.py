"""The two batch scripts of a submission: the array of tasks, and the merge after it. No I/O."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass
from itertools import filterfalse, takewhile

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, Value, flag

_OURS = re.compile(r"(?:^|\s)(--array|-a|--wait|-W|--wrap|--output|-o|--no-requeue)(?:[=\s\d]|$)")
_NOT_FOR_MERGE = re.compile(
    r"(?:^|\s)(?:--gres|--gpu|-G|--\w+-per-gpu|--tres-per-task|--exclusive|--signal)"
)
_CHOOSES_NODES = re.compile(
    r"(?:^|\s)(?:--constraint|-C|--prefer|--qos|-q|--nodelist|-w|--reservation)"
)
_OURS_FOR_MERGE = re.compile(r"(?:^|\s)(--dependency|-d|--job-name|-J|--clusters?(?=[=\s])|-M)")
_DIRECTIVE = "#SBATCH "


@dataclass(frozen=True)
class SlurmOptions(Options):
    heading = "Slurm"
    tasks: int = flag(
        flags.number(1), "Tasks in the array, whatever the number of shards.", default=MISSING
    )
    gpus_per_task: int | None = flag(
        flags.number(0), "By default one worker's, or none with --cpu."
    )
    time: str | None = flag(Value("HH:MM:SS"), "Each task's time limit.")
    memory: str | None = flag(Value("SIZE"), "Each task's memory, such as 16G.", also=("--mem",))
    cpus: int | None = flag(flags.number(1), "Each task's cores.", also=("--cpus-per-task",))
    queue: str | None = flag(Value("NAME"), "The partition.", also=("--partition",))
    merge_queue: str | None = flag(
        Value("NAME"), "Another partition for the merge, which has no GPU."
    )
    account: str | None = flag(Value("NAME"), "The account to charge.")
    setup: Sequence[str] = flag(
        flags.several("LINE"),
        "A shell line to run first, such as 'module load samtools'.",
        default=(),
    )
    sbatch: Sequence[str] = flag(
        flags.several("OPTION"), "A further option, as in --sbatch=--qos=long.", default=()
    )
    merge_sbatch: Sequence[str] = flag(
        flags.several("OPTION"),
        "An option for the merge, which then drops those that choose the tasks' nodes.",
        default=(),
    )
    max_requeues: int = flag(
        flags.number(0), "How often a pre-empted or timed-out task is requeued.", default=3
    )
    dry_run: bool = flag(SWITCH, "Print the scripts, and change nothing.")
    wait: bool = flag(SWITCH, "Wait for the end, and exit 0 only if the job is complete.")

    def __post_init__(self) -> None:
        if self.time and not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}|(?i:unlimited)", self.time):
            raise UsageError(f"--time takes minutes, HH:MM:SS or DAYS-HH:MM:SS, not {self.time!r}.")
        if self.memory and not re.fullmatch(r"(?i)\d+([kmgt]b?)?", self.memory):
            raise UsageError(f"--memory takes a size such as 16G, not {self.memory!r}.")
        for name in filter(None, (self.queue, self.merge_queue, self.account)):
            if re.search(r"""[\s"'\\#]""", name):
                raise UsageError(f"{name!r} cannot be the name of a Slurm partition or account.")
        for option in self.sbatch:
            _check_option("--sbatch", option, _OURS)
        for option in self.merge_sbatch:
            _check_option("--merge-sbatch", option, _OURS, _OURS_FOR_MERGE)


def array(options: SlurmOptions, name: str, directory: str, run: Sequence[str], tasks: int) -> str:
    directives = {
        "job-name": name,
        "array": f"0-{tasks - 1}",
        "gres": f"gpu:{options.gpus_per_task}" if options.gpus_per_task else None,
        "cpus-per-task": options.cpus,
        "partition": options.queue,
        "open-mode": "append",
        "signal": "B:USR1@30",
    }
    top = _top(options, directives, ["--requeue", *options.sbatch], directory)
    return f"""{top}
# Slurm requeues a pre-empted task by itself, unless the site has it cancelled. USR1 warns of the
# time limit. Finished shards are kept, so a requeued task goes on where it stopped.
task=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
requeues_left=$(({options.max_requeues} - ${{SLURM_RESTART_COUNT:-0}}))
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
    options: SlurmOptions, name: str, directory: str, command: Sequence[str], again: str
) -> str:
    directives = {
        "job-name": name,
        "partition": options.merge_queue or options.queue,
    }
    raw = [option for option in options.sbatch if not _NOT_FOR_MERGE.search(option)]
    if options.merge_sbatch:
        raw = [*filterfalse(_CHOOSES_NODES.search, raw), *options.merge_sbatch]
    advice = shlex.quote(f"If shards are missing, this submits only those: {again}")
    return f"""{_top(options, directives, raw, directory)}
{shlex.join(command)} && exit
printf '%s\\n' {advice} >&2
exit 1
"""


def unset_for_merge(options: SlurmOptions) -> list[str]:
    """The beginnings of the names of those variables of sbatch that are only for the tasks."""
    gpus = ["SBATCH_GRES", "SBATCH_GPU", "SBATCH_CPUS_PER_GPU", "SBATCH_MEM_PER_GPU"]
    nodes = ["SBATCH_CONSTRAINT", "SBATCH_QOS", "SBATCH_RESERVATION"]
    return gpus + nodes if options.merge_sbatch else gpus


def directives(script: str) -> list[str]:
    """The script's directives, as words for sbatch's command line."""
    lines = takewhile(lambda line: line.startswith(_DIRECTIVE), script.split("\n")[1:])
    return [word for line in lines for word in _words(line.removeprefix(_DIRECTIVE))]


def cluster_of(script: str) -> str | None:
    found = re.findall(r"(?:^| )(?:--clusters?[= ]|-M ?)(\S+)", " ".join(directives(script)))
    return found[-1] if found else None


def _words(option: str) -> list[str]:
    return shlex.split(option, comments=True)


def _check_option(spelled: str, option: str, *ours: re.Pattern[str]) -> None:
    try:
        is_one = option.startswith("-") and len(option.splitlines()) == 1 and _words(option)
    except ValueError:  # an open quote
        is_one = False
    if not is_one:
        raise UsageError(f"{spelled} takes one option, as in {spelled}=--qos=long, not {option!r}.")
    for found in filter(None, (pattern.search(option) for pattern in ours)):
        raise UsageError(f"{spelled} {found[1]} cannot be used, as `submit` decides that.")


def _top(
    options: SlurmOptions, directives: Mapping[str, object], raw: Sequence[str], directory: str
) -> str:
    shared = {"time": options.time, "mem": options.memory, "account": options.account}
    named = [f"--{key}={value}" for key, value in {**directives, **shared}.items() if value]
    lines = ["#!/bin/bash", *(_DIRECTIVE + option for option in (*named, *raw)), ""]
    lines += ["set -e", f"cd {shlex.quote(directory)}", *options.setup, "set +e", ""]
    return "\n".join(lines)
