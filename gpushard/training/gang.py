"""Start processes that work together, monitor them, and restart all of them if one fails."""

import json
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
)
from gpushard.job import Job, heartbeats
from gpushard.job.dependencies import Dependency
from gpushard.models.runtimes import faults
from gpushard.runner import causes
from gpushard.runner.gpus import visibility
from gpushard.runner.messages import Exited, Launch, Lost, Reply
from gpushard.runner.scheduling.slots import Slot

# The roles of a gang's members, under the names that TF_CONFIG uses.
WORKER = "worker"
SERVER = "ps"

_POLL_SECONDS = 0.1
#: A failure is blamed on a full disk if fewer bytes than this are free.
_FULL_DISK_BYTES = 1 << 16

#: A queue that receives a member's index and its last reply when that member ends.
_EndQueue = queue.SimpleQueue[tuple[int, Exited | Lost]]


class _MemberFailedError(AttemptError):
    """The first failure in a gang. Later failures may only be consequences of the first."""


@dataclass(frozen=True)
class Member:
    """One process of a gang."""

    #: `WORKER` or `SERVER`.
    role: str
    #: The member's number among the members that have the same role.
    rank: int
    slot: Slot

    def __str__(self) -> str:
        return f"worker {self.rank}" if self.role == WORKER else f"parameter server {self.rank}"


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

    def run(self, retries: int) -> None:
        """Run until all workers have succeeded. After a failure, restart up to `retries` times."""
        try:
            for restarts in range(retries + 1):
                self._check_files()
                try:
                    self._attempt(restarts)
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

    def _attempt(self, restarts: int) -> None:
        """Start all members, wait for the workers, and then end any remaining members."""
        ended: _EndQueue = queue.SimpleQueue()
        attempt_name = processes.unique()
        logs = [
            self.training_dir.logs / f"{member.role}-{member.rank}.{attempt_name}.log"
            for member in self.members
        ]
        addresses = self._choose_addresses() if self.needs_addresses else []

        def on_reply(index: int, reply: Reply) -> None:
            if isinstance(reply, Exited | Lost):
                ended.put((index, reply))

        channels = []
        try:
            for index, member in enumerate(self.members):
                variables = self._variables(member, addresses)
                variables["GPUSHARD_RESTARTS"] = str(restarts)
                launch = Launch(
                    self.command_for(member), variables, os.getcwd(), index, str(logs[index])
                )
                channels.append(member.slot.launch(launch, partial(on_reply, index)))
            self._wait_for_workers(ended, logs)
        finally:
            for channel in channels:
                channel.close(at_once=True)
            for channel in channels:
                channel.wait()

    def _wait_for_workers(self, ended: _EndQueue, logs: list[Path]) -> None:
        """Wait until every worker has succeeded, and raise as soon as any member fails.

        Parameter servers are not waited for, because they never end by themselves.
        """
        running = {index for index, member in enumerate(self.members) if member.role == WORKER}
        next_heartbeat_time = 0.0
        while running:
            if time.monotonic() > next_heartbeat_time:
                next_heartbeat_time = time.monotonic() + heartbeats.INTERVAL_SECONDS
                # The heartbeat only shows that the training is alive, so its fields are empty.
                heartbeats.write(self.training_dir, heartbeats.Heartbeat(0, [], [], 0, 0))
            try:
                index, reply = ended.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            finally:
                self.on_poll(logs[0])
            member = self.members[index]
            if isinstance(reply, Lost):
                raise IncompleteError(
                    f"The node of {member} is lost: {reply.reason}. Repeat the command to resume "
                    "on the remaining devices."
                )
            if reply.status and not self.is_done():
                self._check_disk_space(reply.status)
                raise _MemberFailedError(_describe_failure(member, reply.status, logs[index]))
            running.discard(index)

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

    def _variables(self, member: Member, addresses: list[str]) -> dict[str, str]:
        """Return the environment variables that describe the gang to TensorFlow and PyTorch."""
        if not addresses:
            return {"TF_CONFIG": "{}"}  # This overrides any inherited value.
        *member_addresses, rendezvous = addresses
        cluster: dict[str, list[str]] = {}
        for peer, address in zip(self.members, member_addresses, strict=True):
            cluster.setdefault(peer.role, []).append(address)
        task = {"type": member.role, "index": member.rank}
        variables = {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}
        if member.role == SERVER:  # A parameter server gets no GPU.
            return variables | {visibility.VISIBLE: "", visibility.HIP: "-1"}
        host, _, port = rendezvous.rpartition(":")
        return variables | {
            "RANK": str(member.rank),
            "WORLD_SIZE": str(len(cluster[WORKER])),
            # Each worker sees only its own GPU, which therefore has the number 0.
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
            "MASTER_ADDR": host.strip("[]"),
            "MASTER_PORT": port,
        }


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
