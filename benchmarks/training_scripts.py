"""Small training scripts of a user's, for benchmarks/training.py. Each learns y = 3x."""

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


def with_lightning():
    """The data are divided between the processes, and only all of them together find 3."""
    import pytorch_lightning as lightning
    import torch

    class Slope(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return ((self.weight - batch) ** 2).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model = Slope()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=60, **quiet
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.tensor([2.0, 4.0])))
    assert (trainer.world_size, trainer.global_step) == (2, 60)
    return model.weight.item()


def with_accelerate():
    """The same, with Accelerate."""
    import accelerate
    import torch

    accelerator = accelerate.Accelerator(cpu=True)
    model = torch.nn.Linear(1, 1, bias=False)
    loader = torch.utils.data.DataLoader(torch.tensor([2.0, 4.0]))
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), loader
    )
    for _ in range(60):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(((model(torch.ones(1)) - batch) ** 2).mean())
            optimizer.step()
    assert (accelerator.num_processes, len(loader)) == (2, 1)
    accelerator.end_training()
    return model.module.weight.item()


if __name__ == "__main__":
    name, rank = sys.argv[1:]
    weight = globals()[name]()
    with open(f"{name}.{rank}", "w") as file:
        print(weight, file=file)
