"""Provide worker slots on a Ray cluster.

Ray carries only the pool's messages. All data passes through the job folder.
"""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import cycle, islice

from gpushard.base import Error, UsageError, console, storage
from gpushard.base.json_types import JsonObject
from gpushard.job import Job
from gpushard.runner.clusters.ray.actor import Host, NodeReport
from gpushard.runner.gpus.devices import DeviceOptions
from gpushard.runner.gpus.visibility import VISIBLE
from gpushard.runner.scheduling.slots import Slot

try:
    import ray
    from ray.actor import ActorHandle
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from gpushard.runner.clusters.ray.channel import Link
except ModuleNotFoundError as error:
    raise UsageError(
        "--ray needs Ray. Install gpushard with its `ray` extra, and use the same version of Ray "
        "as the cluster."
    ) from error

#: How long an actor may take to get its GPUs and start.
_START_SECONDS = 60
_CONNECT_SECONDS = 10
_MAX_PORT = 65535
#: How much of a node's ID is shown, to tell apart nodes that have the same host name.
_NODE_ID_LENGTH = 6


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Join a running Ray cluster during the `with` block. Never start a cluster."""
    if ray.is_initialized():
        yield
        return
    _check_reachable(os.environ.get("RAY_ADDRESS", address) if address == "auto" else address)
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise UsageError(f"--ray {address}: cannot join a Ray cluster. {error}") from error
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)  # Ray has installed its own handler.
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Raise UsageError if nothing answers at the address. Ray would retry for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > _MAX_PORT:
        raise UsageError(
            f"--ray takes auto or the head node's HOST:PORT, not {address!r}. Run gpushard on a "
            "node of the cluster."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECT_SECONDS).close()
    except OSError as error:
        raise UsageError(f"--ray: no Ray cluster answers at {address} ({error}).") from error


def gpu_groups(nodes: Sequence[JsonObject], size: int) -> list[JsonObject]:
    """List each live node once for every group of `size` GPUs that the node has.

    `nodes` is what `ray.nodes()` returns.
    """
    group_nodes = []
    for node in nodes:
        if node["Alive"]:
            group_count = int(node["Resources"].get("GPU", 0)) // size
            group_nodes += [node] * group_count
    if not group_nodes:
        needed = "a GPU" if size == 1 else f"the {size} GPUs that --gpus-per-worker asks for"
        raise UsageError(
            f"No node of the Ray cluster has {needed}. `ray status` shows the cluster's resources."
        )
    return group_nodes


@contextmanager
def slots(
    job: Job,
    directory: str,
    options: DeviceOptions,
    *,
    on_cpus: int | None = None,
    all_or_none: bool = False,
) -> Iterator[list[Slot]]:
    """Start an actor for each group of GPUs, and provide the slots for the actors' workers.

    An actor reserves whole GPUs and shares them among its workers, so Ray's fractional GPUs are not
    used.

    Args:
        job: The job folder, which every node must be able to see.
        directory: The worker's directory, which every node must be able to see.
        options: The numbers of GPUs per worker and of workers per GPU.
        on_cpus: If set, start this many actors without a GPU instead, spread over the nodes.
        all_or_none: If True, raise if any GPU is busy with other work, instead of leaving it out.
    """
    if on_cpus:
        live_nodes = [node for node in ray.nodes() if node["Alive"]]
        actor_nodes = list(islice(cycle(live_nodes), on_cpus))
        options = replace(options, gpus_per_worker=0)
    else:
        actor_nodes = gpu_groups(ray.nodes(), options.gpus_per_worker)
    with ExitStack() as stack:
        actors = [_start_actor(node, actor_nodes.count(node), options) for node in actor_nodes]
        for actor in actors:
            stack.callback(ray.kill, actor)
        reports = _collect_reports(actors, job, directory)
        late_count = len(actors) - len(reports)
        if late_count and all_or_none:
            raise Error("Other work is using some of the Ray cluster's GPUs. See `ray status`.")
        if late_count and options.gpus_per_worker:
            busy = console.count(late_count * options.gpus_per_worker, "GPU")
            console.warn(f"continuing without {busy} that other work on the Ray cluster is using.")
        ray_slots: list[Slot] = []
        for index, report in reports.items():
            link = Link(actors[index])
            stack.callback(link.end)
            node_name = _node_name(index, actor_nodes, reports)
            device = f"the CPU of {node_name}" if on_cpus else f"GPU {report.gpus} of {node_name}"
            for _ in range(options.workers_per_gpu):
                number = len(ray_slots)
                console.info(f"Worker {number}: {device}, with {VISIBLE}={report.gpus} (from Ray).")
                ray_slots.append(
                    Slot(
                        number,
                        report.host,
                        device,
                        link.launch,
                        address=link.address,
                        gpus=report.gpus,
                        node=node_name,
                        cards=report.cards,
                    )
                )
        yield ray_slots


def _node_name(
    index: int, actor_nodes: Sequence[JsonObject], reports: Mapping[int, NodeReport]
) -> str:
    """Return an actor's host name, followed by the node's ID if several nodes share that name."""
    host = reports[index].host
    node_ids = {
        actor_nodes[other]["NodeID"] for other, report in reports.items() if report.host == host
    }
    if len(node_ids) == 1:
        return host
    return f"{host}/{actor_nodes[index]['NodeID'][:_NODE_ID_LENGTH]}"


def _start_actor(node: JsonObject, actors_on_node: int, options: DeviceOptions) -> ActorHandle:
    """Start an actor on the node. The node's cores are divided equally among all of its workers."""
    workers_on_node = actors_on_node * options.workers_per_gpu
    cores_per_worker = int(node["Resources"].get("CPU", 1)) // workers_on_node
    actor_class = ray.remote(Host).options(
        num_gpus=options.gpus_per_worker,
        num_cpus=0,
        max_concurrency=2,  # One thread for `poll`, and one for all other calls.
        scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
    )
    return actor_class.remote(cores_per_worker)


def _collect_reports(
    actors: Sequence[ActorHandle], job: Job, directory: str
) -> dict[int, NodeReport]:
    """Return each actor's report on its node, keyed by the actor's index.

    An actor that does not answer in time, because other work holds its GPU, is killed and left out.
    Raise if any node cannot see the job folder or `directory`.
    """
    # Create a new file for the nodes to look for. A node's own disk may have a folder with the same
    # path as the job folder, but that folder will not contain the file.
    probe = storage.temporary(job.root)
    probe.touch()
    try:
        futures = [actor.describe.remote([str(probe), directory]) for actor in actors]
        ready, late = ray.wait(futures, num_returns=len(futures), timeout=_START_SECONDS)
        reports = {futures.index(future): ray.get(future) for future in ready}
    except ray.exceptions.RayError as error:
        raise Error(
            "A Ray node could not start a worker. Every node needs the same version of gpushard in "
            f"Ray's Python environment. Ray says: {str(error).strip().splitlines()[-1]}"
        ) from error
    finally:
        probe.unlink()
    for report in reports.values():
        if report.missing_path:
            missing = (
                directory if report.missing_path == directory else f"the job folder {job.root}"
            )
            raise UsageError(
                f"The Ray node {report.host} cannot see {missing}. The job folder, the input and "
                "the worker's directory must be on a file system that all nodes share, and must "
                "have the same paths on every node."
            )
    if not ready:
        raise Error(
            f"No GPU of the Ray cluster became free within {_START_SECONDS} s. See `ray status`."
        )
    for future in late:
        ray.kill(actors[futures.index(future)])
    return dict(sorted(reports.items()))
