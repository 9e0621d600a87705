"""One job in each library of busy_card.py: decode JPEGs, and score them on a simulated card.

As a script, this file runs a peer: `image_pipelines.py PEER FOLDER`. It is also gpushard's preparer
and worker. The card sleeps for 3 ms an image, and logs when it was busy.
"""

import io
import os
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

SECONDS_AN_IMAGE = 0.003
PEER_BATCH = 64


def decode(path):
    image = Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
    return np.asarray(image, np.float32).transpose(2, 0, 1) / 255


def decode_sample(sample):
    return decode(io.BytesIO(sample["jpg"]))


def read_without_decoding(path):
    return np.frombuffer(path.read_bytes()[-192:], np.uint8).reshape(3, 8, 8)


def pretend_to_decode(_path):
    """Eight of these can just supply one card, with a sixth of their time to spare."""
    time.sleep(0.02)
    return np.zeros((3, 8, 8), np.float32)


def card(images):
    began = time.time()
    time.sleep(SECONDS_AN_IMAGE * len(images))
    with open(f"card-{os.getpid()}.log", "a") as log:
        print(began, time.time(), len(images), file=log)
    return {"score": np.array([float(image[0, 0, 0]) for image in images])}


def with_data_loader(paths):
    import pyarrow as pa
    import pyarrow.parquet as pq
    from torch.utils.data import DataLoader

    class Images:
        def __len__(self):
            return len(paths)

        def __getitem__(self, index):
            return decode(paths[index])

    loader = DataLoader(Images(), PEER_BATCH, num_workers=len(os.sched_getaffinity(0)))
    scores = np.concatenate([card(batch.numpy())["score"] for batch in loader])
    pq.write_table(pa.table({"path": paths, "score": scores}), "scores")


def with_ray_data(paths):
    import ray

    folder = os.getcwd()

    def decode_batch(batch):
        return {"path": batch["item"], "image": np.stack([decode(path) for path in batch["item"]])}

    class Card:
        def __call__(self, batch):
            os.chdir(folder)
            return {"path": batch["path"], **card(batch["image"])}

    ray.init()
    ray.data.DataContext.get_current().execution_options.preserve_order = True
    images = ray.data.from_items(paths, override_num_blocks=len(paths) // PEER_BATCH)
    # The cluster has two nodes on this host. Staying on one of them saves copies between the nodes.
    on_one_node = {"batch_size": PEER_BATCH, "resources": {"n1": 1}}
    decoded = images.map_batches(decode_batch, **on_one_node)
    one_actor = ray.data.ActorPoolStrategy(size=1)
    scores = decoded.map_batches(Card, num_cpus=0, num_gpus=1, compute=one_actor, **on_one_node)
    scores.write_parquet(f"{folder}/scores")


def with_daft(paths):
    import daft

    tensor = daft.DataType.tensor(daft.DataType.float32(), (3, 224, 224))

    @daft.func.batch(return_dtype=tensor, batch_size=PEER_BATCH)
    def decode_batch(batch):
        return [decode(path) for path in batch.to_pylist()]

    @daft.cls(max_concurrency=1)
    class Card:
        @daft.method.batch(return_dtype=daft.DataType.float64(), batch_size=PEER_BATCH)
        def score(self, images):
            return card(images.to_pylist())["score"]

    frame = daft.from_pydict({"path": paths}).into_batches(PEER_BATCH)
    frame = frame.with_column("image", decode_batch(daft.col("path")))
    frame.select("path", Card().score(daft.col("image")).alias("score")).write_parquet("scores")


if __name__ == "__main__":
    peer = {"loader": with_data_loader, "ray": with_ray_data, "daft": with_daft}[sys.argv[1]]
    peer(sorted(map(str, Path(sys.argv[2]).iterdir())))
