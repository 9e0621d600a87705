"""Build the two batch scripts of a submission: the array of tasks, and the merge that follows.

This module does no I/O.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass
from itertools import takewhile

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, Value, flag

# Each of the next four patterns finds certain sbatch options in a value of --sbatch or
# --merge-sbatch, such as "--qos=long".

#: Options that `submit` sets itself in both scripts. The user may not give them.
_RESERVED = re.compile(
    r"(?:^|\s)(--array|-a|--wait|-W|--wrap|--output|-o|--no-requeue)(?:[=\s\d]|$)"
)
#: Further options that `submit` sets itself in the merge's script.
_RESERVED_FOR_MERGE = re.compile(r"(?:^|\s)(--dependency|-d|--job-name|-J|--clusters?(?=[=\s])|-M)")
#: Options of the tasks that the merge never inherits, because the merge needs no GPU.
_TASKS_ONLY = re.compile(
    r"(?:^|\s)(?:--gres|--gpu|-G|--\w+-per-gpu|--tres-per-task|--exclusive|--signal)"
)
#: Options that choose nodes. The merge inherits them only if --merge-sbatch is not given.
_CHOOSES_NODES = re.compile(
    r"(?:^|\s)(?:--constraint|-C|--prefer|--qos|-q|--nodelist|-w|--reservation)"
)

#: Finds an option that decides how many cores a task gets.
_CHOOSES_CORES = re.compile(
    r"(?:^|\s)(?:--cpus-per-|-c|--exclusive|--mincpus|--ntasks|-n|--tres-per-task)"
)
#: Finds the cluster in "--clusters=name", "--cluster name", "-M name" or "-Mname".
_CLUSTER_OPTION = re.compile(r"(?:^| )(?:--clusters?[= ]|-M ?)(\S+)")
_PARTITION_OPTION = re.compile(r"(?:^| )(?:--partition[= ]|-p ?)(\S+)")
#: A time limit, such as 90, 01:30:00, 2-12:00:00 or unlimited.
_TIME_LIMIT = re.compile(r"(\d+-)?\d+(:\d+){0,2}|(?i:unlimited)")
#: An amount of memory, such as 4096, 16G or 16gb.
_MEMORY_SIZE = re.compile(r"(?i)\d+([kmgt]b?)?")
#: The characters that would need quoting in a directive.
_SPECIAL_CHARACTER = re.compile(r"""[\s"'\\#]""")
_DIRECTIVE = "#SBATCH "


@dataclass(frozen=True)
class SlurmOptions(Options):
    """The options of `submit` that concern Slurm."""

    heading = "Slurm"
    tasks: int = flag(
        flags.number(1),
        "Number of tasks in the array. It need not match the number of shards.",
        default=MISSING,
    )
    gpus_per_task: int | None = flag(
        flags.number(0),
        "Number of GPUs for each task. The default is enough for one worker, or none with --cpu.",
    )
    time: str | None = flag(Value("HH:MM:SS"), "Time limit for each task.")
    memory: str | None = flag(Value("SIZE"), "Memory for each task, such as 16G.", also=("--mem",))
    cpus: int | None = flag(
        flags.number(1),
        "Number of cores for each task. The default is up to 4 for each GPU.",
        also=("--cpus-per-task",),
    )
    queue: str | None = flag(Value("NAME"), "The partition to submit to.", also=("--partition",))
    merge_queue: str | None = flag(
        Value("NAME"), "A different partition for the merge, which needs no GPU."
    )
    account: str | None = flag(Value("NAME"), "The account to charge.")
    setup: Sequence[str] = flag(
        flags.several("LINE"),
        "A shell line to run first, such as 'module load samtools'.",
        default=(),
    )
    sbatch: Sequence[str] = flag(
        flags.several("OPTION"), "An extra sbatch option, as in --sbatch=--qos=long.", default=()
    )
    merge_sbatch: Sequence[str] = flag(
        flags.several("OPTION"),
        "An extra sbatch option for the merge. The merge then ignores any --sbatch option that "
        "chooses nodes.",
        default=(),
    )
    max_requeues: int = flag(
        flags.number(0), "How many times a pre-empted or timed-out task is requeued.", default=3
    )
    dry_run: bool = flag(SWITCH, "Print the scripts, and change nothing.")
    wait: bool = flag(
        SWITCH, "Wait for the Slurm jobs to end, and exit 0 only if the job is complete."
    )

    def __post_init__(self) -> None:
        if self.time and not _TIME_LIMIT.fullmatch(self.time):
            raise UsageError(f"--time takes minutes, HH:MM:SS or DAYS-HH:MM:SS, not {self.time!r}.")
        if self.memory and not _MEMORY_SIZE.fullmatch(self.memory):
            raise UsageError(f"--memory takes a size such as 16G, not {self.memory!r}.")
        for name in (self.queue, self.merge_queue, self.account):
            if name and _SPECIAL_CHARACTER.search(name):
                raise UsageError(f"{name!r} cannot be the name of a Slurm partition or account.")
        for option in self.sbatch:
            _check_option("--sbatch", option, [_RESERVED])
        for option in self.merge_sbatch:
            _check_option("--merge-sbatch", option, [_RESERVED, _RESERVED_FOR_MERGE])


def array_script(
    options: SlurmOptions, name: str, directory: str, run: Sequence[str], tasks: int
) -> str:
    """Return the script for the array of tasks.

    Args:
        options: The user's options.
        name: The Slurm job's name.
        directory: The working directory.
        run: The `gpushard run` command line that each task executes.
        tasks: The number of tasks.
    """
    settings = {
        "job-name": name,
        "array": f"0-{tasks - 1}",
        "gres": f"gpu:{options.gpus_per_task}" if options.gpus_per_task else None,
        "cpus-per-task": options.cpus,
        "partition": options.queue,
        "open-mode": "append",
        "signal": "B:USR1@30",
    }
    preamble = _preamble(options, settings, ["--requeue", *options.sbatch], directory)
    return f"""{preamble}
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


def merge_script(
    options: SlurmOptions, name: str, directory: str, command: Sequence[str], resubmit: str
) -> str:
    """Return the script for the merge.

    Args:
        options: The user's options.
        name: The Slurm job's name.
        directory: The working directory.
        command: The `gpushard merge` command line.
        resubmit: The command that the script suggests to the user if the merge fails.
    """
    settings = {"job-name": name, "partition": options.merge_queue or options.queue}
    extra_options = [option for option in options.sbatch if not _TASKS_ONLY.search(option)]
    if options.merge_sbatch:
        extra_options = [option for option in extra_options if not _CHOOSES_NODES.search(option)]
        extra_options += options.merge_sbatch
    advice = shlex.quote(f"If shards are missing, this submits only those: {resubmit}")
    return f"""{_preamble(options, settings, extra_options, directory)}
{shlex.join(command)} && exit
printf '%s\\n' {advice} >&2
exit 1
"""


def unset_for_merge(options: SlurmOptions) -> list[str]:
    """Return the prefixes of the SBATCH_* variables that must not apply to the merge."""
    prefixes = ["SBATCH_GRES", "SBATCH_GPU", "SBATCH_CPUS_PER_GPU", "SBATCH_MEM_PER_GPU"]
    if options.merge_sbatch:
        prefixes += ["SBATCH_CONSTRAINT", "SBATCH_QOS", "SBATCH_RESERVATION"]
    return prefixes


def chooses_cores(options: SlurmOptions, environment: Mapping[str, str]) -> bool:
    """Return whether --sbatch or an SBATCH_* variable decides how many cores a task gets."""
    has_variable = any(name.startswith(("SBATCH_CPUS", "SBATCH_EXCLUSIVE")) for name in environment)
    return has_variable or any(map(_CHOOSES_CORES.search, options.sbatch))


def directives(script: str) -> list[str]:
    """Return the script's #SBATCH directives as arguments for sbatch's command line."""
    _shebang, *lines = script.split("\n")
    arguments = []
    for line in takewhile(lambda line: line.startswith(_DIRECTIVE), lines):
        arguments += _split_option(line.removeprefix(_DIRECTIVE))
    return arguments


def cluster_of(script: str) -> str | None:
    """Return the last cluster that the script's directives name, or None if they name none."""
    clusters = _CLUSTER_OPTION.findall(" ".join(directives(script)))
    return clusters[-1] if clusters else None


def partitions_of(script: str) -> set[str]:
    """Return the partitions that the script's last such directive names. There may be none."""
    lists = _PARTITION_OPTION.findall(" ".join(directives(script)))
    return set(lists[-1].split(",")) if lists else set()


def _split_option(option: str) -> list[str]:
    """Split the text of one directive into shell words."""
    return shlex.split(option, comments=True)


def _check_option(flag_name: str, option: str, reserved: Sequence[re.Pattern[str]]) -> None:
    """Raise UsageError unless `option` is one sbatch option that no `reserved` pattern matches."""
    if not _is_one_option(option):
        raise UsageError(
            f"{flag_name} takes one option, as in {flag_name}=--qos=long, not {option!r}."
        )
    for pattern in reserved:
        if match := pattern.search(option):
            raise UsageError(
                f"{flag_name} {match[1]} cannot be used, because `submit` decides that option "
                "itself."
            )


def _is_one_option(option: str) -> bool:
    if not option.startswith("-") or len(option.splitlines()) != 1:
        return False
    try:
        return bool(_split_option(option))
    except ValueError:  # A quote is not closed.
        return False


def _preamble(
    options: SlurmOptions,
    settings: Mapping[str, object],
    extra_options: Sequence[str],
    directory: str,
) -> str:
    """Return the start of a script: the directives, the `cd` and the lines of --setup.

    Each item of `settings` becomes a `--key=value` directive, unless its value is empty. Each of
    the `extra_options` becomes a directive unchanged.
    """
    shared = {"time": options.time, "mem": options.memory, "account": options.account}
    named = [f"--{key}={value}" for key, value in {**settings, **shared}.items() if value]
    lines = ["#!/bin/bash", *(_DIRECTIVE + option for option in (*named, *extra_options)), ""]
    lines += ["set -e", f"cd {shlex.quote(directory)}", *options.setup, "set +e", ""]
    return "\n".join(lines)
