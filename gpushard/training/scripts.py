"""Run a user's own training script, with one process for each GPU and each parameter server."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from gpushard.base import UsageError, console
from gpushard.job import Job, WorkerSpec
from gpushard.runner.scheduling.slots import Slot
from gpushard.runner.workers.discovery import command_files
from gpushard.runner.workers.discovery.scripts import is_script
from gpushard.training import gang, variables
from gpushard.training.gang import Gang
from gpushard.training.logs import LogFollower
from gpushard.training.options import GangOptions
from gpushard.training.variables import Member

#: Matches {rank} or {role}, but not the shell variable ${rank}.
_PLACEHOLDER = re.compile(r"(?<!\$)\{(rank|role)\}")


def check_program(command: Sequence[str], *, elsewhere: bool) -> None:
    """Raise UsageError if the command's program cannot be found.

    If the command runs `elsewhere`, on a cluster, a bare name need not be on this host's PATH.
    """
    program = command[0]
    must_exist_here = os.sep in program or not elsewhere
    if must_exist_here and not shutil.which(program):
        raise UsageError(f"The command {program!r} was not found, or is not executable.")


def train(
    training_dir: Job, command: Sequence[str], slots: Sequence[Slot], options: GangOptions
) -> None:
    """Run the command in a gang, and copy the first worker's log to standard output."""
    log = LogFollower()

    def command_for(member: Member) -> list[str]:
        values = {"rank": str(member.rank), "role": member.role}
        return [_PLACEHOLDER.sub(lambda match: values[match[1]], argument) for argument in command]

    def print_log(path: Path) -> None:
        print(log.new_text(path), end="", flush=True)

    if options.parameter_servers:
        console.info(
            f"{console.count(options.parameter_servers, 'parameter server')}, with no GPU."
        )
    # A script manages its own data and checkpoints, so only its code must stay unchanged.
    discovered = command_files.find(WorkerSpec(os.getcwd()), command, look_up=False)
    code_files = [file for file in discovered.files if is_script(Path(file.paths[0]))]
    if options.torchrun:
        slots = _in_torchruns_order(slots)
    members = gang.members_of(slots, options.parameter_servers)
    Gang(
        training_dir,
        members,
        command_for,
        print_log,
        files=code_files,
        make_variables=variables.like_torchrun if options.torchrun else variables.with_own_gpu,
        stall_timeout=options.stall_timeout,
        expects_contact=len(members) > 1,
    ).run(options.retries)
    console.info(f"Done. The logs are in {training_dir.logs}.")


def _in_torchruns_order(slots: Sequence[Slot]) -> list[Slot]:
    """Return the slots of each node together, as torchrun numbers its ranks."""
    if len(slots) > 1 and any("MIG-" in slot.gpus for slot in slots):
        raise UsageError(
            "With --torchrun each process sees all GPUs, but a process can use only one MIG "
            "instance. Leave out --torchrun, or choose one instance with --gpus."
        )
    nodes = [slot.node for slot in slots]
    console.info("As under torchrun, each process sees the GPUs of all processes on its node.")
    return sorted(slots, key=lambda slot: nodes.index(slot.node))
