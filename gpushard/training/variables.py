"""Build the environment variables that tell each member of a gang about the others."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpushard.runner.gpus import visibility
from gpushard.runner.scheduling.slots import Slot

# The roles of a gang's members, under the names that TF_CONFIG uses.
WORKER = "worker"
SERVER = "ps"
#: The signals that torchrun passes on to its workers.
_TORCHRUN_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"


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


@dataclass(frozen=True)
class Start:
    """One start of a gang."""

    members: Sequence[Member]
    #: A free HOST:PORT for each member, and then one for PyTorch's rendezvous. Empty if the members
    #: do not communicate.
    addresses: Sequence[str]
    #: How many starts came before this one, and how many more than the first there may be.
    restarts: int
    max_restarts: int
    #: A name that is the same for all starts of the gang.
    gang_name: str


#: Returns a member's variables, given the member's log. A value of None unsets its variable.
MakeVariables = Callable[[Start, Member, Path], dict[str, str | None]]


def with_own_gpu(start: Start, member: Member, _log: Path) -> dict[str, str | None]:
    """Describe the gang to TensorFlow and PyTorch, for a member that sees only its own GPU."""
    if not start.addresses:
        return {"TF_CONFIG": "{}"}  # This overrides any inherited value.
    cluster: dict[str, list[str]] = {}
    for peer, address in zip(start.members, start.addresses[:-1], strict=True):
        cluster.setdefault(peer.role, []).append(address)
    tf_config = json.dumps(
        {"cluster": cluster, "task": {"type": member.role, "index": member.rank}}
    )
    if member.role == SERVER:  # A parameter server gets no GPU.
        return {"TF_CONFIG": tf_config, visibility.VISIBLE: "", visibility.HIP: "-1"}
    return {
        "TF_CONFIG": tf_config,
        "RANK": str(member.rank),
        "WORLD_SIZE": str(len(cluster[WORKER])),
        # Each worker sees only its own GPU, which therefore has the number 0.
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        **_rendezvous(start),
    }


def like_torchrun(start: Start, member: Member, log: Path) -> dict[str, str | None]:
    """Return what torchrun sets, for a member that sees the GPUs of all members on its node."""
    nodes = list(dict.fromkeys(peer.slot.node for peer in start.members))
    neighbours = [peer for peer in start.members if peer.slot.node == member.slot.node]
    gpus = ",".join(peer.slot.gpus for peer in neighbours if peer.slot.gpus)
    # torchrun limits only OpenMP's threads, so the runner's other defaults are taken back.
    inherited = {name: os.environ.get(name) for name in visibility.WORKER_DEFAULTS}
    if len(neighbours) > 1:
        inherited["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    return {
        **inherited,
        **visibility.variables_for(gpus),
        **_rendezvous(start),
        "RANK": str(member.rank),
        "WORLD_SIZE": str(len(start.members)),
        "LOCAL_RANK": str(neighbours.index(member)),
        "LOCAL_WORLD_SIZE": str(len(neighbours)),
        "GROUP_RANK": str(nodes.index(member.slot.node)),
        "GROUP_WORLD_SIZE": str(len(nodes)),
        "ROLE_NAME": "default",
        "ROLE_RANK": str(member.rank),
        "ROLE_WORLD_SIZE": str(len(start.members)),
        "TORCHELASTIC_RUN_ID": start.gang_name,
        "TORCHELASTIC_RESTART_COUNT": str(start.restarts),
        "TORCHELASTIC_MAX_RESTARTS": str(start.max_restarts),
        "TORCHELASTIC_ERROR_FILE": str(log.with_suffix(".error.json")),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": _TORCHRUN_SIGNALS,
        # There is no agent that could host the rendezvous, so PyTorch lets rank 0 host it.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }


def _rendezvous(start: Start) -> dict[str, str]:
    host, _, port = start.addresses[-1].rpartition(":")
    return {"MASTER_ADDR": host.strip("[]"), "MASTER_PORT": port}
