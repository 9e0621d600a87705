"""Start processes that work together, monitor them, and restart all of them if one fails."""

import math
import os
import queue
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from textwrap import indent

from gpushard.base import (
    AttemptError,
    ChangedError,
    IncompleteError,
    StorageError,
    console,
    processes,
    storage,
)
from gpushard.job import Job, heartbeats
from gpushard.job.dependencies import Dependency
from gpushard.models.runtimes import faults
from gpushard.runner import causes
from gpushard.runner.messages import Busy, Connected, Exited, Launch, Lost, Reply
from gpushard.runner.scheduling import stalls
from gpushard.runner.scheduling.slots import Slot
from gpushard.training import variables
from gpushard.training.contacts import Contacts
from gpushard.training.hangs import HangDetector
from gpushard.training.variables import SERVER, WORKER, MakeVariables, Member, Start

_POLL_SECONDS = 0.1
#: A failure is blamed on a full disk if fewer bytes than this are free.
_FULL_DISK_BYTES = 1 << 16

#: If a script's processes have not connected by now, the user is told without waiting for the end.
_SECONDS_TO_CONNECT = 600
_SEPARATE_TRAININGS = (
    "Each is then a separate training on all of the data, and they may overwrite each other's "
    "files. A script must itself share the work, by RANK and WORLD_SIZE or by TF_CONFIG. Lightning "
    "and Accelerate do so only under --torchrun, and if they are set to use all devices. If the "
    "script can use only one GPU, choose one with --gpus."
)

#: A queue that receives each reply of a member, together with the member's index.
_Replies = queue.SimpleQueue[tuple[int, Reply]]


class _MemberFailedError(AttemptError):
    """The first failure in a gang. Later failures may only be consequences of the first."""


def members_of(slots: Sequence[Slot], server_count: int) -> list[Member]:
    """Return a worker for each slot, followed by parameter servers that share those slots."""
    workers = [Member(WORKER, rank, slot) for rank, slot in enumerate(slots)]
    servers = [Member(SERVER, rank, slots[rank % len(slots)]) for rank in range(server_count)]
    return workers + servers


@dataclass(frozen=True)
class Gang:
    """The processes of one training, which start and fail together."""

    #: The training's folder, which receives the logs and the heartbeat.
    training_dir: Job
    members: Sequence[Member]
    #: Returns a member's command. It is called for every member, in order, at each start.
    command_for: Callable[[Member], list[str]]
    #: Called frequently with the path of the first worker's log. It may raise to end the training.
    on_poll: Callable[[Path], None]
    #: Returns whether the result is complete already, so that a failure no longer matters.
    is_done: Callable[[], bool] = lambda: False
    #: Whether the members need network addresses to communicate.
    needs_addresses: bool = True
    #: The files that must have the same content at every start.
    files: Sequence[Dependency] = ()
    #: The exit status with which a member reports that it cannot write.
    full_disk_status: int | None = None
    #: Builds each member's environment variables.
    make_variables: MakeVariables = variables.with_own_gpu
    #: Returns a value that changes whenever the training advances, or None before its first step.
    #: Without this function, only the growth of the logs shows progress.
    read_progress: Callable[[], object] | None = None
    #: The value of --stall-timeout.
    stall_timeout: float | None = None
    #: Whether to warn if the members never connect to each other.
    expects_contact: bool = False

    def run(self, retries: int) -> None:
        """Run until all workers have succeeded. After a failure, restart up to `retries` times."""
        gang_name = processes.unique()
        try:
            for restarts in range(retries + 1):
                self._check_files()
                addresses = self._choose_addresses() if self.needs_addresses else []
                try:
                    self._attempt(Start(self.members, addresses, restarts, retries, gang_name))
                    return
                except _MemberFailedError as error:
                    if restarts == retries:
                        raise IncompleteError(str(error)) from None
                    console.warn(f"{error}\nAll processes are started again.")
        finally:
            heartbeats.remove(self.training_dir)

    def _check_files(self) -> None:
        for file in self.files:
            if not file.has_same_content():
                raise ChangedError(
                    f"{file.paths[0]} changed during the training, so the processes are not "
                    "started again. Restore the file, or begin a new training with the changed "
                    "file."
                )

    def _attempt(self, start: Start) -> None:
        """Start all members, wait for the workers, and then end any remaining members."""
        replies: _Replies = queue.SimpleQueue()
        attempt_name = processes.unique()
        logs = [
            self.training_dir.logs / f"{member.role}-{member.rank}.{attempt_name}.log"
            for member in self.members
        ]
        ports = []
        if self.expects_contact:
            ports = [int(address.rpartition(":")[2]) for address in start.addresses]

        def on_reply(index: int, reply: Reply) -> None:
            replies.put((index, reply))

        channels = []
        try:
            for index, (member, log) in enumerate(zip(self.members, logs, strict=True)):
                environment = self.make_variables(start, member, log)
                environment["GPUSHARD_RESTARTS"] = str(start.restarts)
                command = self.command_for(member)
                launch = Launch(command, environment, os.getcwd(), index, str(log), ports)
                channels.append(member.slot.launch(launch, partial(on_reply, index)))
            self._wait_for_workers(replies, logs, Contacts(ports))
        finally:
            for channel in channels:
                channel.close(at_once=True)
            for channel in channels:
                channel.wait()

    def _wait_for_workers(self, replies: _Replies, logs: list[Path], contacts: Contacts) -> None:
        """Wait until every worker has succeeded, and raise as soon as any member fails or hangs.

        Parameter servers are not waited for, because they never end by themselves.
        """
        running = {index for index, member in enumerate(self.members) if member.role == WORKER}
        clock = stalls.waking_clock()
        hangs = HangDetector(
            self.stall_timeout, reports_steps=bool(self.read_progress), now=clock()
        )
        contact_deadline = clock() + _SECONDS_TO_CONNECT
        progress = None
        next_heartbeat_time = 0.0
        while running:
            if time.monotonic() > next_heartbeat_time:
                next_heartbeat_time = time.monotonic() + heartbeats.INTERVAL_SECONDS
                # The heartbeat only shows that the training is alive, so its fields are empty.
                heartbeats.write(self.training_dir, heartbeats.Heartbeat(0, [], [], 0, 0))
            if (latest := self._progress(logs)) not in (None, progress):
                progress = latest
                hangs.note_progress(clock())
            _check_for_hang(hangs, clock())
            if clock() > contact_deadline:
                contact_deadline = math.inf
                self._warn_unless_met(contacts, "have not connected to each other so far")
            try:
                index, reply = replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            finally:
                self.on_poll(logs[0])
            if isinstance(reply, Busy):
                hangs.note_busy(clock())
            elif isinstance(reply, Connected):
                contacts.add(index, reply)
            elif isinstance(reply, Exited | Lost):
                self._check_end(self.members[index], reply, logs[index])
                running.discard(index)
        self._warn_unless_met(contacts, "never connected to each other, as far as could be seen")

    def _progress(self, logs: list[Path]) -> object:
        if self.read_progress:
            return self.read_progress()
        return sum(storage.fresh_stat(log).st_size for log in logs if log.exists()) or None

    def _warn_unless_met(self, contacts: Contacts, finding: str) -> None:
        if self.expects_contact and not contacts.have_met:
            console.warn(f"the {len(self.members)} processes {finding}. {_SEPARATE_TRAININGS}")

    def _check_end(self, member: Member, reply: Exited | Lost, log: Path) -> None:
        """Raise if a member has ended with a failure that matters."""
        if isinstance(reply, Lost):
            raise IncompleteError(
                f"The node of {member} is lost: {reply.reason}. Repeat the command to resume on "
                "the remaining devices."
            )
        if reply.status and not self.is_done():
            self._check_disk_space(reply.status)
            raise _MemberFailedError(_describe_failure(member, reply.status, log))

    def _check_disk_space(self, status: int) -> None:
        """Raise StorageError if a member failed for lack of space, as a restart would fail too."""
        is_full = shutil.disk_usage(self.training_dir.root).free < _FULL_DISK_BYTES
        if is_full or status in (self.full_disk_status, -signal.SIGXFSZ):
            raise StorageError(
                f"The training cannot write in {self.training_dir.root}: no space is left, or a "
                "quota or file size limit is reached. Free some space, then repeat the command. "
                "The checkpoints are kept."
            )

    def _choose_addresses(self) -> list[str]:
        """Return a distinct free address for each member, and then one for PyTorch's rendezvous."""
        addresses: list[str] = []
        for member in [*self.members, self.members[0]]:
            address = member.slot.address()
            while address in addresses:
                address = member.slot.address()
            addresses.append(address)
        return addresses


def _check_for_hang(hangs: HangDetector, now: float) -> None:
    if verdict := hangs.verdict(now):
        raise _MemberFailedError(verdict)
    if warning := hangs.warning(now):
        console.warn(warning)


def _describe_failure(member: Member, status: int, log: Path) -> str:
    """Return the message for a failed member, with the end of its log and any known remedy."""
    tail = causes.log_tail(log)
    subject = f"{member} on {member.slot.device}" if member.role == WORKER else str(member)
    message = f"{causes.describe_exit(subject, status)}. Its log is {log}"
    if tail:
        message += f", which ends:\n{indent(tail, '  | ')}"
    else:
        message += "."
    if remedy := faults.remedy(tail):
        message += f"\n{remedy}"
    return message
