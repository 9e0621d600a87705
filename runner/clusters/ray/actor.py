"""The Ray actor that reserves one group of GPUs, and starts that group's workers on its node."""

import os
import queue
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import processes
from gpushard.base.json_types import JsonObject
from gpushard.runner.gpus import gpu_meter, visibility
from gpushard.runner.messages import Launch, Reply, Request, Setup
from gpushard.runner.scheduling.channel import LocalChannel

#: How long `poll` waits for a first reply.
_POLL_SECONDS = 5
#: How long a new file may take to become visible on a shared file system.
_APPEAR_SECONDS = 5
_RECHECK_SECONDS = 0.5


@dataclass(frozen=True)
class NodeReport:
    """An actor's description of its node."""

    host: str
    gpus: str  # The actor's GPUs, as a value for CUDA_VISIBLE_DEVICES.
    missing_path: str | None  # A path that the node should share with the run, but cannot see.
    cards: list[JsonObject]


class Host:
    """The actor's class. Ray calls its methods from several threads.

    Workers are identified by the numbers of their slots.
    """

    def __init__(self, cores: int) -> None:
        """`cores` is the number of cores for each worker."""
        import ray

        # CUDA_VISIBLE_DEVICES is unreliable here, as Ray can be configured not to narrow it.
        self._gpus = ",".join(map(str, ray.get_gpu_ids()))
        self._cores = cores
        self._channels: dict[int, LocalChannel] = {}
        self._replies: queue.SimpleQueue[tuple[int, Reply]] = queue.SimpleQueue()
        # Ray sets OMP_NUM_THREADS to 1 in its own processes, unless the variable was already set
        # when the process started. Keep only a value that came from the user.
        initial_environment = Path("/proc/self/environ").read_bytes().split(b"\0")
        if not any(item.startswith(b"OMP_NUM_THREADS=") for item in initial_environment):
            os.environ.pop("OMP_NUM_THREADS", None)

    def describe(self, paths: list[str]) -> NodeReport:
        """Describe the node, after waiting a few seconds for all of the paths to be visible."""
        deadline = time.monotonic() + _APPEAR_SECONDS
        while True:
            missing_path = next((path for path in paths if not os.path.exists(path)), None)
            if missing_path is None or time.monotonic() > deadline:
                cards = gpu_meter.describe(gpu_meter.visible_gpus(self._gpus))
                return NodeReport(socket.gethostname(), self._gpus, missing_path, cards)
            time.sleep(_RECHECK_SECONDS)

    def address(self) -> str:
        """Return a HOST:PORT on this node that a process can listen on."""
        import ray

        return processes.free_address(ray.util.get_node_ip_address())

    def launch(self, setup: Setup | Launch) -> None:
        """Start a worker, whose replies are then collected for `poll`."""

        def deliver(reply: Reply) -> None:
            self._replies.put((setup.number, reply))

        variables = visibility.worker_environment(self._gpus, self._cores)
        deliver_with_load = gpu_meter.with_gpu_load(gpu_meter.visible_gpus(self._gpus), deliver)
        self._channels[setup.number] = LocalChannel(setup, variables, deliver_with_load)

    def send(self, number: int, request: Request) -> None:
        """Pass a request on to a worker."""
        self._channels[number].send(request)

    def close(self, number: int, *, at_once: bool) -> None:
        """Begin to end a worker."""
        self._channels[number].close(at_once=at_once)

    def poll(self) -> list[tuple[int, Reply]]:
        """Wait briefly for replies, and return each reply together with its worker's number."""
        try:
            replies = [self._replies.get(timeout=_POLL_SECONDS)]
        except queue.Empty:
            return []
        while not self._replies.empty():
            replies.append(self._replies.get())
        return replies
