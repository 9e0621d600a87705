"""Seats on a Ray cluster. Ray only carries the pool's messages; data goes by the job folder."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from gpushard.base import Error, UsageError, console, storage
from gpushard.job import Job
from gpushard.runner.clusters.ray.actor import Host, NodeReport
from gpushard.runner.gpus.devices import DeviceOptions
from gpushard.runner.gpus.visibility import VISIBLE
from gpushard.runner.scheduling.slots import Slot

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from gpushard.runner.clusters.ray.channel import Link
except ModuleNotFoundError as error:
    raise UsageError(
        "--ray needs Ray. Install gpushard with its `ray` extra, in the cluster's version."
    ) from error

Node = Mapping[str, Any]
_START_SECONDS = 60


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Join a running cluster; never start one."""
    if ray.is_initialized():
        yield
        return
    _check_reachable(os.environ.get("RAY_ADDRESS", address) if address == "auto" else address)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise UsageError(f"--ray {address}: cannot join a Ray cluster. {error}") from error
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray installs one of its own
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(
            f"--ray takes auto or the head node's HOST:PORT, not {address!r}. "
            "Run it on a node of the cluster."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise UsageError(f"--ray: no Ray cluster answers at {address} ({error}).") from error


def groups(nodes: Sequence[Node], size: int) -> list[Node]:
    """Each node, once for every `size` GPUs that it has."""
    found = [
        node
        for node in nodes
        for _ in range(int(node["Resources"].get("GPU", 0)) // size if node["Alive"] else 0)
    ]
    if not found:
        wanted = "a GPU" if size == 1 else f"the {size} GPUs of --gpus-per-worker"
        raise UsageError(
            f"No node of the Ray cluster has {wanted}. `ray status` shows what it has."
        )
    return found


@contextmanager
def slots(
    job: Job,
    directory: str,
    options: DeviceOptions,
    *,
    on_cpus: int | None = None,
    all_or_none: bool = False,
) -> Iterator[list[Slot]]:
    """An actor holds whole GPUs and shares them out itself, so Ray's fractions play no part.

    `on_cpus` asks instead for that many workers without a GPU, dealt out among the nodes.
    """
    if on_cpus:
        nodes = list(islice(cycle(node for node in ray.nodes() if node["Alive"]), on_cpus))
        options = replace(options, gpus_per_worker=0)
    else:
        nodes = groups(ray.nodes(), options.gpus_per_worker)
    found: list[Slot] = []
    with ExitStack() as stack:
        actors = [_actor(node, nodes, options) for node in nodes]
        for actor in actors:
            stack.callback(ray.kill, actor)
        described = _describe(actors, job, directory)
        if all_or_none and len(described) < len(actors):
            raise Error("Other work holds some of the Ray cluster's GPUs. See `ray status`.")
        if late := (len(actors) - len(described)) * options.gpus_per_worker:
            busy = console.count(late, "GPU")
            console.warn(f"going on without {busy} that other work on the Ray cluster is holding.")
        for at, description in described.items():
            link = Link(actors[at])
            stack.callback(link.end)
            namesakes = {
                nodes[n]["NodeID"] for n, d in described.items() if d.host == description.host
            }
            node = description.host + (f"/{nodes[at]['NodeID'][:6]}" if len(namesakes) > 1 else "")
            device = f"the CPU of {node}" if on_cpus else f"GPU {description.gpus} of {node}"
            for _ in range(options.workers_per_gpu):
                console.info(
                    f"Worker {len(found)}: {device}, with {VISIBLE}={description.gpus} (from Ray)."
                )
                found.append(
                    Slot(len(found), description.host, device, link.launch, address=link.address)
                )
        yield found


def _actor(node: Node, nodes: Sequence[Node], options: DeviceOptions) -> Any:
    workers = nodes.count(node) * options.workers_per_gpu
    remote: Any = ray.remote(Host)
    return remote.options(
        num_gpus=options.gpus_per_worker,
        num_cpus=0,
        max_concurrency=2,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
    ).remote(int(node["Resources"].get("CPU", 1)) // workers)


def _describe(actors: Sequence[Any], job: Job, directory: str) -> dict[int, NodeReport]:
    """Ask each actor about its node. One that is late, as other work holds its GPU, is left out."""
    probe = storage.temporary(job.root)  # a folder of the same name on a node's own disk lacks it
    probe.touch()
    try:
        asked = [actor.describe.remote([str(probe), directory]) for actor in actors]
        ready, late = ray.wait(asked, num_returns=len(asked), timeout=_START_SECONDS)
        described = {asked.index(answer): ray.get(answer) for answer in ready}
    except ray.exceptions.RayError as error:
        raise Error(
            "A Ray node could not start a worker. Each needs the same gpushard in Ray's Python "
            f"environment. Ray says: {str(error).strip().splitlines()[-1]}"
        ) from error
    finally:
        probe.unlink()
    for description in described.values():
        if description.unseen:
            what = directory if description.unseen == directory else f"the job folder {job.root}"
            raise UsageError(
                f"The Ray node {description.host} cannot see {what}. The job folder, the input and "
                "the worker's directory must be on a file system that all nodes share, at one path."
            )
    if not ready:
        raise Error(f"No GPU of the Ray cluster came free in {_START_SECONDS} s. See `ray status`.")
    for answer in late:
        ray.kill(actors[asked.index(answer)])
    return dict(sorted(described.items()))
