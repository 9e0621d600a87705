"""Two small training scripts of a user's, for benchmarks/training.py. Each learns y = 3x."""

import json
import os
import sys


def with_parameter_server():
    """Asynchronous, in FFN's way: the weight lives on the server, and each worker updates it."""
    import tensorflow.compat.v1 as tf

    tf.disable_eager_execution()
    config = json.loads(os.environ["TF_CONFIG"])
    cluster, (role, rank) = tf.train.ClusterSpec(config["cluster"]), config["task"].values()
    server = tf.distribute.Server(cluster, role, rank)
    if role == "ps":
        server.join()
    own = f"/job:worker/task:{rank}"
    with tf.device(tf.train.replica_device_setter(worker_device=own, cluster=cluster)):
        weight, x = tf.get_variable("weight", initializer=0.0), tf.random.normal([32])
        step = tf.train.GradientDescentOptimizer(0.05).minimize(
            tf.reduce_mean((weight * x - 3 * x) ** 2)
        )
    filters = tf.ConfigProto(device_filters=["/job:ps", own])
    with tf.train.MonitoredTrainingSession(server.target, rank == 0, config=filters) as session:
        for _ in range(100):
            session.run(step)
        return session.run(weight) if "/job:ps" in weight.device else None


def with_ddp():
    """Each worker's data have another slope, so only the averaged gradient finds 3."""
    import torch

    torch.distributed.init_process_group("gloo")
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.ones(4, 1)
    for _ in range(100):
        optimizer.zero_grad()
        ((model(x) - (3 + rank - (size - 1) / 2) * x) ** 2).mean().backward()
        optimizer.step()
    torch.distributed.destroy_process_group()
    return model.module.weight.item()


if __name__ == "__main__":
    name, rank = sys.argv[1:]
    weight = globals()[name]()
    with open(f"{name}.{rank}", "w") as file:
        print(weight, file=file)
