"""Run a user's own training script, once for each GPU and parameter server."""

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
from gpushard.training import gang
from gpushard.training.gang import Gang, Member
from gpushard.training.logs import Follower
from gpushard.training.options import GangOptions

_PLACEHOLDER = re.compile(r"(?<!\$)\{(rank|role)\}")


def check(command: Sequence[str], *, elsewhere: bool) -> None:
    if not shutil.which(command[0]) and (os.sep in command[0] or not elsewhere):
        raise UsageError(f"The command {command[0]!r} was not found, or is not executable.")


def train(home: Job, command: Sequence[str], slots: Sequence[Slot], options: GangOptions) -> None:
    """What the first worker prints is passed on."""
    log = Follower()

    def words(member: Member) -> list[str]:
        values = {"rank": str(member.rank), "role": member.role}
        return [_PLACEHOLDER.sub(lambda found: values[found[1]], word) for word in command]

    def watch(path: Path) -> None:
        print(log.new_text(path), end="", flush=True)

    if options.parameter_servers:
        console.info(
            f"{console.count(options.parameter_servers, 'parameter server')}, with no GPU."
        )
    # A script manages its own data and checkpoints, so only its code must stay as it is.
    named = command_files.find(WorkerSpec(os.getcwd()), command, look_up=False)
    code = [file for file in named.files if is_script(Path(file.paths[0]))]
    members = gang.members_of(slots, options.parameter_servers)
    Gang(home, members, words, watch, files=code).run(options.retries)
    console.info(f"Done. The logs are in {home.logs}.")
