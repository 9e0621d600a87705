"""Start processes that work together, watch them, and start all again if one fails."""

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

WORKER, SERVER = "worker", "ps"  # as TF_CONFIG calls them
_TICK_SECONDS = 0.1
_LEAST_FREE_BYTES = 1 << 16


@dataclass(frozen=True)
class Member:
    role: str
    rank: int  # among those of its role
    slot: Slot

    def __str__(self) -> str:
        return f"worker {self.rank}" if self.role == WORKER else f"parameter server {self.rank}"


@dataclass(frozen=True)
class Gang:
    home: Job
    members: Sequence[Member]
    words: Callable[[Member], list[str]]  # it is asked anew for each start
    watch: Callable[[Path], None]  # is called often with the first worker's log, and may raise
    is_done: Callable[[], bool] = lambda: False  # whether a failure has come too late to matter
    talk: bool = True  # whether the members need addresses
    files: Sequence[Dependency] = ()  # which every start must find as the first one did
    full_disk_status: int | None = None  # the exit status by which a member says that

    def run(self, retries: int) -> None:
        try:
            for start in range(retries + 1):
                self._check_files()
                try:
                    self._attempt(start)
                    return
                except _FailedError as error:
                    if start == retries:
                        raise IncompleteError(str(error)) from None
                    console.warn(f"{error}\nAll processes are started again.")
        finally:
            heartbeats.remove(self.home)

    def _check_files(self) -> None:
        for file in self.files:
            if not file.has_same_content():
                raise ChangedError(
                    f"{file.paths[0]} changed during the training, so its processes are not "
                    "started again. Restore it, or begin anew with the changed file."
                )

    def _attempt(self, start: int) -> None:
        ended: queue.SimpleQueue[tuple[int, Reply]] = queue.SimpleQueue()
        name, channels = processes.unique(), []
        logs = [self.home.logs / f"{one.role}-{one.rank}.{name}.log" for one in self.members]
        addresses = self._addresses() if self.talk else []

        def deliver(number: int, reply: Reply) -> None:
            if isinstance(reply, Exited | Lost):
                ended.put((number, reply))

        try:
            for number, member in enumerate(self.members):
                variables = self._variables(member, addresses) | {"GPUSHARD_RESTARTS": str(start)}
                launch = Launch(
                    self.words(member), variables, os.getcwd(), number, str(logs[number])
                )
                channels.append(member.slot.launch(launch, partial(deliver, number)))
            self._wait(ended, logs)
        finally:
            for channel in channels:
                channel.close(at_once=True)
            for channel in channels:
                channel.wait()

    def _wait(self, ended: "queue.SimpleQueue[tuple[int, Reply]]", logs: list[Path]) -> None:
        """Until every worker has ended well. Parameter servers never end by themselves."""
        working = {at for at, member in enumerate(self.members) if member.role == WORKER}
        beat = 0.0
        while working:
            if time.monotonic() > beat:
                beat = time.monotonic() + heartbeats.INTERVAL_SECONDS
                heartbeats.write(self.home, heartbeats.Heartbeat(0, [], [], 0, 0))
            try:
                number, reply = ended.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                continue
            finally:
                self.watch(logs[0])
            if isinstance(reply, Lost):
                raise IncompleteError(
                    f"The node of {self.members[number]} is lost: {reply.reason}. The same "
                    "command resumes on the devices that are left."
                )
            if isinstance(reply, Exited) and reply.status and not self.is_done():
                self._check_room(reply.status)
                raise _FailedError(
                    self._described(self.members[number], reply.status, logs[number])
                )
            working.discard(number)

    def _check_room(self, status: int) -> None:
        """On a full disk, another start would only fail in the same way."""
        is_full = shutil.disk_usage(self.home.root).free < _LEAST_FREE_BYTES
        if is_full or status in (self.full_disk_status, -signal.SIGXFSZ):
            raise StorageError(
                f"The training cannot write in {self.home.root}: no space is left, or a quota or "
                "file size limit is reached. Free some space, then repeat the command; the "
                "checkpoints are kept."
            )

    def _addresses(self) -> list[str]:
        found: list[str] = []
        for member in [*self.members, self.members[0]]:  # the last is for PyTorch's meeting point
            found.append(next(one for one in iter(member.slot.address, None) if one not in found))
        return found

    def _variables(self, member: Member, addresses: list[str]) -> dict[str, str]:
        if not addresses:
            return {"TF_CONFIG": "{}"}  # in place of any that is inherited
        cluster: dict[str, list[str]] = {}
        for one, address in zip(self.members, addresses, strict=False):
            cluster.setdefault(one.role, []).append(address)
        task = {"type": member.role, "index": member.rank}
        variables = {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}
        if member.role == SERVER:
            return variables | {visibility.VISIBLE: "", visibility.HIP: "-1"}
        host, _, port = addresses[-1].rpartition(":")
        # Each sees only its own GPU, which is therefore number 0.
        ranks = {"RANK": member.rank, "WORLD_SIZE": len(cluster[WORKER]), "LOCAL_RANK": 0}
        ranks["LOCAL_WORLD_SIZE"] = 1
        variables |= {name: str(value) for name, value in ranks.items()}
        return variables | {"MASTER_ADDR": host.strip("[]"), "MASTER_PORT": port}

    @staticmethod
    def _described(member: Member, status: int, log: Path) -> str:
        tail = causes.log_tail(log)
        place = f" on {member.slot.device}" * (member.role == WORKER)
        text = f"{causes.describe_exit(f'{member}{place}', status)}. Its log is {log}"
        text += f", which ends:\n{indent(tail, '  | ')}" if tail else "."
        return "\n".join(filter(None, (text, faults.remedy(tail))))


class _FailedError(AttemptError):
    """Tells of the first process that failed. The others may only have followed it."""


def members_of(slots: Sequence[Slot], servers: int) -> list[Member]:
    workers = [Member(WORKER, rank, slot) for rank, slot in enumerate(slots)]
    return workers + [Member(SERVER, rank, slots[rank % len(slots)]) for rank in range(servers)]
