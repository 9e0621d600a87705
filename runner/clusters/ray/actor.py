"""The Ray actor that holds one group of GPUs, and starts that group's workers on its node."""

import os
import queue
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import processes
from gpushard.runner.gpus import gpu_meter, visibility
from gpushard.runner.messages import Launch, Reply, Request, Setup
from gpushard.runner.scheduling.channel import LocalChannel

_POLL_SECONDS = 5
_APPEAR_SECONDS = 5


@dataclass(frozen=True)
class NodeReport:
    host: str
    gpus: str
    unseen: str | None  # a path that this node ought to share with the driver


class Host:
    """Its methods are called from several threads."""

    def __init__(self, cores: int) -> None:
        import ray

        # Not CUDA_VISIBLE_DEVICES, which Ray can be told to leave listing all of the node's GPUs.
        self._gpus = ",".join(map(str, ray.get_gpu_ids()))
        self._cores = cores
        self._channels: dict[int, LocalChannel] = {}
        self._replies: queue.SimpleQueue[tuple[int, Reply]] = queue.SimpleQueue()
        # Ray sets this to 1 in its own processes, unless it was set before they started.
        if b"\0OMP_NUM_THREADS=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            os.environ.pop("OMP_NUM_THREADS", None)

    def describe(self, paths: list[str]) -> NodeReport:
        deadline = time.monotonic() + _APPEAR_SECONDS
        while (unseen := next((p for p in paths if not os.path.exists(p)), None)) is not None:
            if time.monotonic() > deadline:
                break
            time.sleep(0.5)
        return NodeReport(socket.gethostname(), self._gpus, unseen)

    def address(self) -> str:
        import ray

        return processes.free_address(ray.util.get_node_ip_address())

    def launch(self, setup: Setup | Launch) -> None:
        def deliver(reply: Reply) -> None:
            self._replies.put((setup.number, reply))

        variables = visibility.variables(self._gpus, self._cores)
        metered = gpu_meter.metered(gpu_meter.cards_of(self._gpus), deliver)
        self._channels[setup.number] = LocalChannel(setup, variables, metered)

    def send(self, number: int, request: Request) -> None:
        self._channels[number].send(request)

    def close(self, number: int, at_once: bool) -> None:
        self._channels[number].close(at_once=at_once)

    def poll(self) -> list[tuple[int, Reply]]:
        try:
            replies = [self._replies.get(timeout=_POLL_SECONDS)]
        except queue.Empty:
            return []
        while not self._replies.empty():
            replies.append(self._replies.get())
        return replies
